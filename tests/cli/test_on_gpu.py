"""Faults that only a CUDA graph shows."""

import os

import pytest
import torch
from commands import SMALL, commit, kernel, moebench, write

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
    commit(tmp_path, {"k.py": kernel(), "s.yaml": SMALL + "backend: k.py:fused_moe\ntokens: 8"})
    write(tmp_path, {"k.py": source})
    done = moebench(tmp_path, "ab", "s.yaml", "--budget", "0.001", "--to", "json", env=VISIBLE)
    (row,) = done.rows
    assert (done.status, row["verdict"], row["base_status"], row["pr"]) == (3, "broke", "ok", None)
    assert any(f"({phase})" in row["reason"] for phase in phases), row["reason"]
