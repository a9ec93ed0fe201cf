"""tokenizers changed its interface at 1.0. A fresh install gets that, and transformers holds others below it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from moebench.serving import weightless

PROBE = """
import json, pathlib, sys, tokenizers
from moebench.engine.text import Text

texts = [Text(pathlib.Path(folder)) for folder in sys.argv[1:]]
ids = [texts[0].encode("Größe: 数 of an expert"), [5, 6, 7]]
pieces = [list(map(text.decoder(), ([token] for token in own))) for text, own in zip(texts, ids)]
print(json.dumps([tokenizers.__version__[0], ids, pieces, texts[1].encode("".join(pieces[1]))]))
"""


def test_both_interfaces_give_the_same_text(need, tmp_path):
    servers = Path(os.environ.get("MOEBENCH_TEST_SERVERS", "missing"))
    need((servers / "tokenizers-1").exists(), "tokenizers 1.0 (.ci/install-servers, MOEBENCH_TEST_SERVERS)")
    real = shutil.copytree(servers / "smolvlm", tmp_path / "real", ignore=shutil.ignore_patterns("*.safetensors"))
    cutting = {"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}}
    (real / "tokenizer.json").write_text(json.dumps(json.loads((real / "tokenizer.json").read_text()) | cutting))
    (seeded := tmp_path / "seeded").mkdir()
    weightless.write_files(weightless.model_files("tiny", None, None, None), seeded)

    def probe(*first):
        path = {"PYTHONPATH": os.pathsep.join([*first, str(Path(__file__).parents[2])])}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROBE, real, seeded], env=os.environ | path))

    (_, *old), (major, *new) = probe(), probe(str(servers / "tokenizers-1"))
    assert (major, new) == ("1", old)
    assert ("".join(new[1][0]), new[2]) == ("Größe: 数 of an expert", [5, 6, 7])
