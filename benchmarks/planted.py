"""The built-in kernels, then a launch that spins: longer by PLANTED_PERCENT of the call, if that is set.

PLANTED_CYCLES names a JSON file with each call's usual duration in clock cycles, which verdicts.py writes.
"""

import json
import os
from pathlib import Path

import torch
from torch import Tensor

from moebench.backends import builtin
from moebench.backends.base import Setting
from moebench.formats.weights import Experts

BASE_CYCLES = 1000  # on both sides, so that they differ in nothing but the length of the spin
CYCLES = json.loads(Path(os.environ["PLANTED_CYCLES"]).read_text())
SHARE = float(os.environ.get("PLANTED_PERCENT", 0)) / 100
_build = builtin.load(None)


class Planted:
    def __init__(self, experts: Experts) -> None:
        self._key = f"{experts.format.name} {experts.w1.shape[2]}"
        self._layer = _build(experts, Setting(CYCLES[self._key]["top_k"], max_tokens=512))

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        out = self._layer(x, topk_weights, topk_ids)
        torch.cuda._sleep(BASE_CYCLES + round(SHARE * CYCLES[self._key][str(len(x))]))
        return out
