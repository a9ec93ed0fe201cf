"""Torch twins of the compiled operators that vLLM's MoE layer calls, and of what it takes from amd-quark."""

import importlib.util
import sys
from functools import cache, partial
from importlib.machinery import ModuleSpec
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch

from moebench.formats import codecs, elements

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def replace_operators():
    import vllm._custom_ops  # noqa: F401 - first, or it would register fakes for the twins
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils, quant_utils

    # Triton, but with a program for each row of the weights: minutes in the interpreter.
    nvfp4_emulation_utils._triton_dequantize_nvfp4 = _decode_nvfp4
    for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{question}", lambda capability: True)
    torch.ops._C.silu_and_mul = lambda out, gate_up: out.copy_(_swiglu(gate_up))
    torch.ops._C.swigluoai_and_mul = lambda out, rows: out.copy_(
        activation.SwigluOAIAndMul.forward_native(SimpleNamespace(limit=7.0, alpha=1.702), rows.float())
    )
    # vLLM's own plain versions of these operators.
    for name, approximate in (("gelu_and_mul", "none"), ("gelu_tanh_and_mul", "tanh")):
        setattr(torch.ops._C, name, _native(activation.GeluAndMul, approximate=approximate))
    torch.ops._C.silu_and_mul_with_clamp = _native(activation.SiluAndMulWithClamp, "swiglu_limit", "alpha", "beta")
    torch.ops._C.situ_and_mul = _native(getattr(activation, "SituAndMul", None), "beta", "linear_beta")
    torch.ops._C.relu_squared = lambda out, x: out.copy_(x.relu().square())
    torch.library.impl("aten::mm.dtype", "CPU", lambda left, right, dtype: left.to(dtype) @ right.to(dtype))
    torch.ops._C.static_scaled_fp8_quant = _quantize_fp8
    torch.ops._C.dynamic_scaled_fp8_quant = lambda out, x, scale: _quantize_fp8(
        out, x, scale.copy_(x.float().abs().max() / 448)
    )
    torch.ops._C.dynamic_per_token_scaled_fp8_quant = lambda out, x, scales, bound: _quantize_groups(
        x, out, scales, x.shape[1]
    )
    torch.ops._C.per_token_group_fp8_quant = _quantize_groups
    torch.ops._C.silu_and_mul_per_block_quant = lambda out, gate_up, scales, group, *rest: _quantize_groups(
        _swiglu(gate_up), out, scales, group
    )
    # The real one shuffles for the tensor cores. The GEMM below takes GPTQ's order.
    torch.ops._C.gptq_marlin_repack = lambda words, *rest: words.reshape(_marlin_rows(rest), -1)
    torch.ops._C.awq_marlin_repack = _repack_awq
    torch.ops._moe_C.topk_softmax = partial(_top_k, lambda logits: logits.softmax(1), scales=False)
    torch.ops._moe_C.topk_sigmoid = partial(_top_k, torch.sigmoid)
    torch.ops._moe_C.topk_softplus_sqrt = _top_k_of_softplus
    torch.ops._moe_C.grouped_topk = _grouped_top_k
    torch.ops._moe_C.moe_sum = _sum
    torch.ops._moe_C.moe_align_block_size = _align
    torch.ops._moe_C.moe_wna16_gemm = _int4_gemm
    torch.ops._moe_C.moe_permute_unpermute_supported = lambda: False  # which only spares vLLM its scratch buffers
    torch.ops._moe_C.moe_permute = _permute
    torch.ops._moe_C.moe_unpermute = _unpermute
    torch.ops._C.get_cutlass_moe_mm_problem_sizes_from_expert_offsets = _problem_sizes
    torch.ops._C.cutlass_moe_mm = _cutlass_gemm
    # The real ones shuffle, and make a table of each scale's multiples.
    torch.ops._C.cutlass_encode_and_reorder_int4b_grouped = lambda words: (words, torch.zeros(len(words), 3))
    torch.ops._C.cutlass_pack_scale_fp8 = lambda scales: scales
    torch.ops._C.cutlass_w4a8_moe_mm = _cutlass_w4a8_gemm
    for name in ("convert_bf16_scales_to_fp8", "convert_packed_uint4b8_to_signed_int4_inplace"):
        setattr(quant_utils, name, mock.patch.object(torch.Tensor, "is_cuda", True)(getattr(quant_utils, name)))
    # Its parameters differ between versions, so they are read by name from vLLM's wrapper.
    torch.ops._moe_C.moe_wna16_marlin_gemm = lambda *positional: _marlin_gemm(
        _marlin_orders(), **sys._getframe(1).f_locals
    )


def _native(operator, *names, **fields):
    def twin(out, rows, *constants):
        own = SimpleNamespace(**{"alpha": 1.0, "beta": 0.0} | fields | dict(zip(names, constants, strict=False)))
        return out.copy_(operator.forward_native(own, rows.float()))

    return twin


def _marlin_orders():
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    return get_scale_perms()


def _marlin_rows(arguments):
    size_k = next(argument for argument in arguments if isinstance(argument, int))
    return size_k // 16


def _repack_awq(words, size_k, *rest):
    codes = _nibbles(words, 1).long().view(size_k, -1, 8)[..., torch.tensor(AWQ_ORDER).argsort()]
    shifted = codes.view(size_k // 8, 8, -1) << torch.arange(0, 32, 4)[:, None]
    return shifted.sum(1).int().view(size_k // 16, -1)


def _decode_nvfp4(data, scales, global_scales, dtype, block):
    factors = scales.float() * global_scales[:, None, None]
    return (elements.fetch("e2m1", data).unflatten(-1, (-1, block)) * factors[..., None]).flatten(-2).to(dtype)


def _swiglu(gate_up):
    gate, up = gate_up.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _quantize_fp8(out, x, scale, group_shape=None):
    out.copy_((x.float() * scale.reciprocal()).clamp(-448, 448))


def _quantize_groups(x, out, scales, group, eps=1e-10, low=-448, high=448, powers_of_two=False, *layout):
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).clamp_min(eps) / high
    scales.copy_(scale.log2().ceil().exp2() if powers_of_two else scale)
    out.copy_((groups / scales[..., None]).clamp(low, high).flatten(-2))


def _top_k(score, weights, ids, places, logits, renormalize, bias, scale=1.0, *rest, scales=True):
    scores = score(logits.float())
    ids.copy_((scores if bias is None else scores + bias).topk(ids.shape[1]).indices)
    weights.copy_(scores.gather(1, ids.long()))
    weights *= (scale if scales else 1) / (weights.sum(1, keepdim=True) if renormalize else 1)


def _top_k_of_softplus(weights, ids, places, logits, renormalize, scale, bias, *rest):
    _top_k(lambda x: torch.nn.functional.softplus(x).sqrt(), weights, ids, places, logits, renormalize, bias, scale)


def _grouped_top_k(logits, groups, top_groups, top_k, renormalize, scale, bias, is_sigmoid, *rest):
    """By vLLM's own plain version."""
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router as router

    with mock.patch.object(router.envs, "VLLM_USE_FUSED_MOE_GROUPED_TOPK", False):
        assert is_sigmoid
        return router.grouped_topk(logits, logits, top_k, renormalize, groups, top_groups, "sigmoid", scale, bias)


def _sum(parts, out, ids=None, expert_map=None):
    if ids is not None:
        here = ids >= 0 if expert_map is None else (ids >= 0) & (expert_map[ids] >= 0)
        parts = torch.where(here[..., None], parts, 0)
    out.copy_(parts.float().sum(1))


def _align(ids, experts, block, sorted_pairs, block_experts, padded_count, expert_map=None, scatter=None):
    assert scatter is None
    ids = ids.flatten() if expert_map is None else expert_map[ids.flatten()]
    sorted_pairs.fill_(len(ids))
    block_experts.fill_(-1)
    at = 0
    for expert in range(experts):
        pairs = (ids == expert).nonzero().flatten()
        blocks = -(-len(pairs) // block)
        sorted_pairs[at * block :][: len(pairs)] = pairs
        block_experts[at : at + blocks] = expert
        at += blocks
    padded_count.fill_(at * block)


def _grouped_gemm(
    x, out, weight_of, routing_weights, sorted_pairs, block_experts, padded_count, block, top_k, biases=None
):
    rows = out.view(-1, out.shape[-1])
    for at in range(int(padded_count) // block):
        pairs = sorted_pairs[at * block :][:block].long()
        pairs = pairs[pairs < len(x) * top_k]
        if block_experts[at] >= 0:
            result = x[pairs // top_k].float() @ weight_of(int(block_experts[at]))
            result += 0 if biases is None else biases[block_experts[at]]
            factor = 1 if routing_weights is None else routing_weights.flatten()[pairs, None]
            rows[pairs] = (result * factor).to(rows.dtype)
    return out


def _permute(x, ids, pairs, expert_map, experts, local_experts, top_k, rows, offsets, row_of_pair, pair_of_row):
    ids = ids.flatten() if expert_map is None else expert_map[ids.flatten()]
    ids, order = ids.where(ids >= 0, local_experts).sort(stable=True)
    rows.view(torch.uint8).copy_(x.view(torch.uint8)[order // top_k])
    offsets.copy_(torch.searchsorted(ids, torch.arange(local_experts + 1)))
    row_of_pair.view(-1).copy_(order.argsort())
    pair_of_row.copy_(order)


def _unpermute(rows, weights, row_of_pair, offsets, top_k, out):
    parts = torch.where(row_of_pair[:, None] < offsets[-1], rows[row_of_pair].float() * weights.view(-1, 1), 0)
    out.copy_(parts.unflatten(0, (-1, top_k)).sum(1))


def _problem_sizes(offsets, first, second, *shape):
    first[:, 0] = second[:, 0] = offsets.diff()


def _cutlass_gemm(out, x, weights, x_scales, weight_scales, starts, sizes, *layout):
    per_token, per_channel = layout[-2:]
    for expert, (start, count) in enumerate(zip(starts.tolist(), sizes[:, 0].tolist(), strict=True)):
        rows = slice(start, start + count)
        by_column = weight_scales.view(len(weights), out.shape[1] if per_channel else 1)[expert]
        out[rows] = (
            x[rows].float() @ weights[expert].float().T * (x_scales[rows] if per_token else x_scales) * by_column
        )


def _cutlass_w4a8_gemm(out, x, words, x_scales, row_scales, group_scales, group, starts, sizes, *layout):
    codes = elements.unpack(words.view(torch.uint8), 4).float()
    scales = group_scales.float().view(len(words), -1, out.shape[1]).mT.repeat_interleave(group, 2)
    weights = (torch.where(codes < 8, codes, codes - 16) * scales).to(torch.float8_e4m3fn)
    _cutlass_gemm(out, x, weights, x_scales, row_scales, starts, sizes, True, True)


def _nibbles(packed, axis):
    shifts = range(0, 8 * packed.element_size(), 4)
    return torch.stack([packed >> shift & 15 for shift in shifts], axis + 1).flatten(axis, axis + 1).float()


def _int4_gemm(x, out, data, scales, zeros, weights, pairs, block_experts, padded_count, top_k, block, *tiles):
    def weight_of(expert):
        codes = _nibbles(data[expert], 1).unflatten(1, (scales.shape[2], -1))
        zero = 8 if zeros is None else _nibbles(zeros[expert], 0)[..., None]
        return ((codes - zero) * scales[expert, ..., None]).flatten(1).T

    _grouped_gemm(x, out.zero_(), weight_of, weights, pairs, block_experts, padded_count, block, top_k)


def _marlin_gemm(orders, /, *, input, output, b_qweight, b_scales, b_qzeros, b_q_type, size_k, size_n, top_k, **call):
    many_groups, one_group = orders

    def unshuffled(values, order):
        return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(-1, size_n)

    def scales_of(expert):
        scales = b_scales[expert]
        if scales.itemsize == 1:
            codes = unshuffled(scales.view(torch.uint8), [0, 2, 1, 3])
            if call["global_scale"] is None:
                scales = elements.power_of_two(codes)
            else:  # the top of an fp16 without its sign, under a global scale that makes up for the exponent biases
                scales = (codes.short() << 7).view(torch.half).float() * (call["global_scale"][expert] * 2.0**-126)
        elif b_q_type.is_floating_point():
            scales = scales.float() * 2.0**-120  # the difference of exponent biases, which conversion folds in
        return unshuffled(scales.float(), many_groups if b_scales.shape[1] > 1 else one_group)

    @cache
    def weight_of(expert):
        codes = b_qweight[expert].reshape(-1, size_n).T.contiguous().view(torch.uint8)  # [N, K in bytes]
        if not b_q_type.is_floating_point():
            values = (codes.float() if b_q_type.size_bits == 8 else _nibbles(codes, 1)) - b_q_type.bias
        else:
            values = (
                codes.view(torch.float8_e4m3fn).float() if b_q_type.size_bits == 8 else elements.fetch("e2m1", codes)
            )
        scales = scales_of(expert)
        group_of = torch.arange(size_k) // (size_k // len(scales))
        if call.get("g_idx") is not None and call["g_idx"].numel():  # sorted, as the real repack sorts the rows
            group_of[call["perm"][expert].long()] = call["g_idx"][expert].long()
        if b_qzeros is not None:
            values = values - unshuffled(unshuffled(_nibbles(b_qzeros[expert], 1), AWQ_ORDER), many_groups)[group_of].T
        return values.T * scales[group_of]

    weights = call["topk_weights"] if call["mul_topk_weights"] else None
    routing = (call[name] for name in ("sorted_token_ids", "expert_ids", "num_tokens_past_padded", "moe_block_size"))
    biases = None if call["b_bias"] is None else unshuffled(call["b_bias"].float(), one_group)
    return _grouped_gemm(input, output, weight_of, weights, *routing, top_k, biases)


def replace_quark():
    """The functions that vLLM takes from amd-quark, whose import compiles C++ for minutes."""

    def scaled(values, scales):
        return (values.unflatten(-1, (-1, 32)) * scales[..., None]).flatten(-2)

    def rounded(rule, x):
        return codecs.round_activations(f"{rule}-even", x.float()).to(x.dtype)

    functions = {
        "kernel.mx": {
            "qdq_mxfp4": lambda x, mode: rounded("mxfp4", x),
            "dq_mxfp4": lambda data, scales, dtype: scaled(
                elements.fetch("e2m1", data), elements.power_of_two(scales)
            ).to(dtype),
        },
        "kernel.hw_emulation.hw_emulation_interface": {
            "dequantize_fp4_fp6_per_group": lambda values, scales, **layout: scaled(values, scales),
            "fake_quantize_fp4_fp6_per_group_with_scale": lambda x, scales, quant_dtype, **layout: scaled(
                elements.nearest(quant_dtype[4:], scaled(x.float(), 1 / scales)), scales
            ).to(x.dtype),
        },
        "quantization.utils": {
            "reshape_to_blocks": lambda x, size, axis: x.unflatten(axis, (-1, size)),
            "even_round": lambda largest, dtype: elements.power_of_two(
                codecs.quantize_mx(dtype[4:], "even", largest.float()[..., None])[1][..., 0]
            ),
        },
        "utils.pack": {
            "create_pack_method": lambda scheme, dtype: SimpleNamespace(
                unpack=lambda data, reorder: elements.fetch(dtype[4:], data)
            )
        },
    }
    for path, members in functions.items():
        parts = ["quark", "torch", *path.split(".")]
        for name in accumulate(parts, "{}.{}".format):
            module = sys.modules.setdefault(
                name, importlib.util.module_from_spec(ModuleSpec(name, None, origin=__file__))
            )
        vars(module).update(members)
    sys.modules["quark.torch.kernel"].mx = sys.modules["quark.torch.kernel.mx"]
