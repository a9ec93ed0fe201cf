"""Faults that only a CUDA graph shows."""

import os

import pytest
import torch
from commands import SMALL, kernel, moebench, write

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VISIBLE = {name: os.environ.get(name, "0") for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")}
ON_ANOTHER_STREAM = "with torch.cuda.stream(OTHER): time.sleep(0.01); return right(x, w1, w2, topk_weights, topk_ids)"


@pytest.mark.parametrize(
    ("source", "phases"),
    [
        (kernel(before="scale = topk_weights[0, 0] or 1.0"), {"capture"}),
        (kernel("OTHER = torch.cuda.Stream()", ON_ANOTHER_STREAM), {"eager", "capture"}),
    ],
    ids=["the truth of a scale tensor", "work left on another stream"],
)
def test_fault(tmp_path, source, phases):
    write(tmp_path, {"k.py": source, "s.yaml": SMALL + "backend: k.py:fused_moe\ntokens: 8"})
    done = moebench(tmp_path, "run", "s.yaml", "--to", "json", env=VISIBLE)
    assert (done.status, done.rows[0]["time_us"]) == (3, None)
    assert done.rows[0]["phase"] in phases
