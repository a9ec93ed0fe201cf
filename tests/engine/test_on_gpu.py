"""What the interpreter and the recorder only stand in for."""

import pytest
import torch
from engine.fused_cases import CASES, differences
from engine.models import PROMPTS, answered

from moebench.backends import builtin
from moebench.engine.load import Options, load
from moebench.serving import weightless

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_its_twin(name):
    assert all(distance < 2**-7 for distance in differences(name, "cuda"))


@pytest.mark.parametrize("method", [None, "eagle3", "mtp", "draft", "ngram"])
def test_graphs_give_the_eager_replies(tmp_path, method):
    """The prompts need no padding, so both ways launch the same kernels, and any difference is a race or a fault."""
    config = weightless.SHAPES["tiny"](None)
    (head := tmp_path / "head").mkdir()
    weightless.write_files({"config.json": config}, tmp_path)
    weightless.write_files(weightless.eagle3_files(config), head)
    options = {"routing": "uniform", "context": 128, "batch": 2, "speculate": method, "acceptance": method and 2.5}
    options |= {"draft_model": head if method == "eagle3" else tmp_path, "lm_head": "int8" if method else "bf16"}
    replies = []
    for timing in ("eager", "graph"):
        decoder = load(Options(tmp_path, timing=timing, **options), builtin.load(None))[0]
        replies.append([request.reply for request in answered(decoder, 1.0, [own * 16 for own in PROMPTS[:2]], 30)])
    assert replies[0] == replies[1]
    assert [len(reply) for reply in replies[0]] == [30, 27]
