"""Small blocks of real models, and the requests that a first replicate's worker gets for them."""

import io
import json
from dataclasses import asdict, replace
from unittest import mock

from moebench.scenario.models import find_model
from moebench.specs import TrialSpec
from moebench.worker.main import Worker
from moebench.worker.timing import Clock


def small(preset, **keys):
    """With the preset's router and variant."""
    model = find_model(preset, None)
    block, grouped = model.preset_block.config, model.preset_block.config.expert_groups > 1
    block = replace(
        block,
        shared_intermediate=64 * bool(block.shared_intermediate),
        model_hidden=192 * bool(block.model_hidden),
        **({"expert_groups": 4, "top_groups": 2} if grouped else {}),
    )
    sizes = {"hidden": 128, "intermediate": 128, "experts": 12 if grouped else 6, "tokens": 5, "draws": 2}
    usual = sizes | {"top_k": min(3, model.sizes["top_k"]), "variant": model.preset.variant.name, "format": "bf16"}
    return TrialSpec(**vars(block) | usual | keys, scope="block")


def outcome(build, spec, steps=("capture", "sample", "check_untimed")):
    """The facts of the case, with a status and a reason if it failed."""
    stream, facts = io.StringIO(), {"status": "ok", "reason": None}
    worker = Worker(stream)
    worker._clock, worker._harness_bytes, worker._build = Clock(), 0, build
    requests = [
        {"do": "load", "spec": asdict(spec), "copies": 2, "second_layer": "check_untimed" in steps},
        {"do": "first_call", "spec": asdict(spec)},
        {"do": "check", "reference_cache": None, "thorough": True},
        *({"do": step} if isinstance(step, str) else step for step in steps if spec.tokens),
        *[{"do": "finish", "soak": False}] * bool(steps),
    ]
    with mock.patch("gc.collect"):
        for request in requests:
            worker.answer(request)
            answer = json.loads(stream.getvalue().splitlines()[-1])
            facts |= answer.get("reply") or answer.get("failure") or {}
            if "failure" in answer:
                break
        worker.unload()
    return facts
