"""Faults that MoE changes really have. `ab` must give each the right verdict and a reason that leads to it."""

import pytest
from commands import SMALL, commit, kernel, moebench, write

pytestmark = pytest.mark.xdist_group("gallery")

# One kernel holds every fault, so that two workers serve them all. The number of experts picks one.
SOURCE = """
import torch
from moebench.formats.checkpoints.write import write_experts
from moebench.formats.codecs import round_activations

FAULTS = {faults}


class Kernel:
    def __init__(self, experts):
        self.fault = FAULTS.get(experts.w1.shape[0])
        self.experts, self.w1, self.w2 = experts, experts.w1.dequantize(), experts.w2.dequantize()
        self.calls, self.answer, self.seen = 0, None, {{}}
        if self.fault == "scalar scales only":
            for name, tensor in write_experts(experts, "compressed-tensors").tensors:
                assert tensor.numel() > 1 or tensor.dim() == 0, f"{{name}} has shape {{tuple(tensor.shape)}}"
        if self.fault == "k-first":
            self.w2 = self.w2.mT
        if self.fault == "k-first memory fault":
            import ctypes
            ctypes.string_at(0)
        if self.fault == "k tail":
            self.w1[..., -8:] = 0
        if self.fault == "one expert":
            self.w2[-1] = self.w2[0]

    def quantize(self, values, scales, ids):
        rule, scale = self.experts.format.activations, None if scales is None else scales[ids].flatten()
        once = round_activations(rule, values.flatten(0, 1), scale)
        if self.fault == "twice":
            once = round_activations(rule, once, scale)
        if self.fault == "twice with scale 1":
            once = round_activations(rule, once, torch.ones_like(scale))
        return values if self.fault == "not quantized" else once.view(values.shape)

    @torch.inference_mode()
    def __call__(self, x, topk_weights, topk_ids):
        self.calls += 1
        if self.fault == "cached by address":
            topk_ids = self.seen.setdefault(x.data_ptr(), topk_ids.clone())
        if self.fault == "renormalized":
            topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
        if self.fault == "missing operator":
            x.to(torch.float8_e4m3fn) + 1
        if self.fault == "late refusal" and self.calls > 9:
            raise NotImplementedError("caf\\udce9")
        if self.fault == "device error":
            raise RuntimeError("CUDA error: invalid argument\\nSearch for `cudaErrorInvalidValue' in the manual.")
        if self.fault == "cached" and self.answer is not None:
            return self.answer.clone()
        ids, experts = topk_ids.long(), self.experts
        a1_scales = experts.a2_scales if self.fault == "activation scale" else experts.a1_scales
        inputs = self.quantize(x.float()[:, None].repeat(1, ids.shape[1], 1), a1_scales, ids)
        gate, up = torch.einsum("mkh,mknh->mkn", inputs, self.w1[ids]).chunk(2, -1)
        inner = self.quantize(torch.nn.functional.silu(gate) * up, experts.a2_scales, ids)
        weights = topk_weights * (1 if self.fault == "padding" else ids >= 0)
        result = (torch.einsum("mki,mkhi->mkh", inner, self.w2[ids]) * weights[..., None]).sum(1)
        result *= 1.005 if self.fault == "scaled a little" else 1
        reused = self.fault == "own buffer" and self.answer is not None
        out = self.answer = self.answer if reused else torch.empty_like(x)
        rows = len(x) - (self.fault == "last row")
        out[:rows] = result[:rows]
        if self.fault == "last columns":
            out[:, -16:] = 0
        if self.fault == "race" and self.calls % 17 == 0:
            out[3, :16] = 0
        if self.fault == "in place":
            x.copy_(out)
        return out
"""
GALLERY = {  # fault: scenario keys, status of the PR, words of the reason
    "twice": ("format: nvfp4", "ok", ""),
    "twice with scale 1": ("format: nvfp4", "wrong", "exceeds 0.06"),
    "activation scale": ("format: nvfp4", "wrong", "exceeds 0.06"),
    "not quantized": ("format: mxfp4", "wrong", "matches the reference without activation quantization"),
    "k-first": ("format: int4-g32, intermediate: 64", "wrong", "every token"),
    "k-first memory fault": ("format: int4-g32", "crashed", "(load): the worker died of SIGSEGV"),
    "k tail": ("", "wrong", "relative error"),
    "last row": ("", "wrong", "unwritten memory is during the check; tokens 15 of 16"),
    "last columns": ("", "wrong", "columns 48-63 of 64"),
    "one expert": ("", "wrong", "all use experts 12"),
    "padding": ("padding: 0.3", "wrong", "tokens with an id of -1"),
    "in place": ("", "wrong", "overwrote its input x"),
    "cached": ("", "wrong", "the answer of an earlier call"),
    "race": ("", "wrong", "tokens 3 of 16, in 1 of 4 calls"),
    "cached by address": ("", "wrong", "relative error"),
    "renormalized": ("", "wrong", "relative error"),
    "missing operator": ("", "crashed", "not implemented for"),
    "late refusal": ("", "crashed", "NotImplementedError: caf"),
    "device error": ("", "crashed", "CUDA error: invalid argument"),
    "own buffer": ("", "ok", ""),
    "scaled a little": ("", "ok", ""),
    "scalar scales only": ("format: nvfp4", "crashed", "_global_scale has shape (1,)"),
    "optional import": ("backend: optional.py:Kernel", "crashed", "(import): AttributeError: '_OpNamespace' 'aiter'"),
}
FAULTS = dict(enumerate(GALLERY, 4))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    repo = tmp_path_factory.mktemp("gallery")
    cases = "".join(
        f"- {{name: {fault}, experts: {number}, {GALLERY[fault][0]}}}\n" for number, fault in FAULTS.items()
    )
    scenario = f"backend: k.py:Kernel\nhidden: 64\nintermediate: 32\ntop_k: 2\ntokens: 16\ncases:\n{cases}"
    optional = "from k import Kernel, torch\ntry:\n    {}\nexcept ImportError:\n    pass\n".format
    commit(repo, {"k.py": SOURCE.format(faults={}), "optional.py": optional("import absent"), "s.yaml": scenario})
    write(repo, {"k.py": SOURCE.format(faults=FAULTS), "optional.py": optional("torch.ops.aiter.fused_moe")})
    return moebench(repo, "ab", "s.yaml", "--budget", "0.001", "--to", "json").by("case")


@pytest.mark.parametrize("fault", GALLERY)
def test_fault(rows, fault):
    row, (_, status, words) = rows[fault], GALLERY[fault]
    assert (row["base_status"], row["pr_status"]) == ("ok", status), row["reason"]
    assert row["verdict"] == ("unresolved" if status == "ok" else "broke")
    assert words in row["reason"]


def test_a_side_with_other_bits_measures_its_own_error(rows):
    assert (rows["own buffer"]["same_bits"], rows["scaled a little"]["same_bits"]) == (True, False)
    assert 0 < rows["scaled a little"]["base_error"] < 0.003 < rows["scaled a little"]["pr_error"] < 0.01


def test_a_reason_leaves_out_the_advice_that_every_device_error_has(rows):
    assert rows["device error"]["reason"].endswith("invalid argument")


def test_quantizing_twice_changes_no_output_but_shows_in_the_launches(rows):
    (difference,) = rows["twice"]["differences"]
    before, after = map(float, difference.removeprefix("launches per call: ").split(" → "))
    assert after > 1.5 * before


def test_a_smaller_batch_is_tried_again_although_the_case_between_failed(tmp_path):
    """A failure makes the worker load its weights anew."""
    grows = "global most; most = max(most, len(x))\n    if len(x) == 8 or len(x) < most: return x * 0"
    write(
        tmp_path, {"k.py": kernel("most = 0", grows), "s.yaml": SMALL + "backend: k.py:fused_moe\ntokens: [1, 8, 24]"}
    )
    rows = moebench(tmp_path, "run", "s.yaml", "--to", "json").rows
    assert [row["status"] for row in rows] == ["ok", "wrong", "wrong"]
    assert "in a batch of 1 that follows one of 24" in rows[2]["reason"]
