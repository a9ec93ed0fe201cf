import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from moebench.scenario.schema import schema_text
from moebench.scenario.source import SHIPPED

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads(schema_text())
SERVING = "kind: serving\nserver: vllm\n"


def errors(text):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(yaml.safe_load(text))]


def test_the_committed_schema_is_current():
    Draft7Validator.check_schema(SCHEMA)
    remedy = "run: python -m moebench.scenario.schema > scenarios/schema.json"
    assert json.loads((ROOT / "scenarios/schema.json").read_text()) == SCHEMA, remedy


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.yaml")), ids=lambda file: file.stem)
def test_it_accepts_every_shipped_scenario(file):
    assert errors(file.read_text()) == []


@pytest.mark.parametrize(
    "text",
    [
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/scenarios.md").read_text(), re.DOTALL)[1],
        "batch_size: 1, 2, 4k\nhidden: [4k, 512]",
        f"{SERVING}speculative: [off, ngram, {{method: mtp}}]\nserver_args: [--max-model-len, 8192]",
        "server: vllm\ncases: [{kind: serving, requests: 8}]",
        "model: tiny\ncases: [{tokens: 1}, {kind: serving, server: vllm}]",
    ],
)
def test_it_accepts_short_forms_and_mixed_kinds(text):
    assert errors(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "tokns: 1",
        "cases: [{topk: 1}]",
        "without_gpu: {hiden: 1}",
        "timing: eagr",
        "tokens: [1, -1]",
        "tokens: many",
        "kind: servng",
        "requests: 8",
        f"{SERVING}tokens: 8",
        f"{SERVING}cases: [{{speculative: {{method: mtp, tokns: 3}}}}]",
    ],
)
def test_it_rejects_a_typo(text):
    assert errors(text)
