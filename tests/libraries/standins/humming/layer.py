import json
import re
from collections import namedtuple
from types import SimpleNamespace

import torch

LayerConfig = namedtuple("LayerConfig", "rows columns")
SCALES = {"float8e8m0": torch.float8_e8m0fnu, "float8e4m3": torch.float8_e4m3fn, None: torch.bfloat16}


def unpack(words, bits):
    stream = (words[..., None] >> torch.arange(32)).flatten(-2) & 1
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def floats(codes, exponent_bits, mantissa_bits):
    exponent, fraction = codes >> mantissa_bits & 2**exponent_bits - 1, codes % 2**mantissa_bits / 2**mantissa_bits
    size = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp_min(1) + 1 - 2 ** (exponent_bits - 1))
    return size * (1 - 2 * (codes >> exponent_bits + mantissa_bits))


class HummingLayer(torch.nn.Module):
    def __init__(self, shape_n, shape_k, weight_config, input_config, *, num_experts, has_bias, **padding_and_dtype):
        super().__init__()
        self.shape_n, self.shape_k, self.weight_schema, self.inputs = shape_n, shape_k, weight_config, input_config
        self.input_schema = SimpleNamespace(is_compatible_with=lambda weights, dtype: True)
        self.bits, *self.fields = map(int, re.findall(r"\d", weight_config["dtype"]))
        groups, block = shape_k // weight_config.get("group_size", shape_k), weight_config.get("group_size_n", 1)
        scale_dtype = torch.float32 if block > 1 else SCALES[weight_config.get("scale_dtype")]
        second = {"tensor": (torch.float32, 1), "channel": (torch.bfloat16, shape_n)}
        shapes = {
            "weight": (torch.int32, shape_n, shape_k * self.bits // 32),
            "weight_scale": (scale_dtype, shape_n // block, groups),
            "weight_scale_2": second.get(weight_config.get("scale_2_type")),
            "zero_point": weight_config.get("has_zero_point") and (torch.int32, shape_n * self.bits // 32, groups),
            "bias": has_bias and (torch.bfloat16, shape_n),
        }
        for name, form in shapes.items():
            tensor = torch.empty(num_experts, *form[1:], dtype=form[0]) if form else None
            self.register_parameter(name, torch.nn.Parameter(tensor, False) if form else None)

    def transform(self):
        def spread(scales):
            by_row = scales.float().repeat_interleave(self.shape_n // scales.shape[1], 1)
            return by_row.repeat_interleave(self.shape_k // scales.shape[2], 2)

        codes = unpack(self.weight, self.bits)
        zeros = 2 ** (self.bits - 1) if self.zero_point is None else spread(unpack(self.zero_point.mT, self.bits).mT)
        self.dense = (floats(codes, *self.fields) if self.fields else codes - zeros) * spread(self.weight_scale)
        if self.weight_scale_2 is not None:
            self.dense *= spread(self.weight_scale_2[..., None])
        self.humming_config = LayerConfig(self.shape_n, self.shape_k)

    def forward(self, inputs, outputs, input_scale, valid_shape_m, compute_config, tuning_config, top_k=1, **tables):
        compute, tile, values = json.loads(compute_config), json.loads(tuning_config)["block_shape"][0], inputs.float()
        assert inputs.dtype == {"int8": torch.int8, "float8e4m3": torch.float8_e4m3fn}.get(
            self.inputs.get("dtype"), torch.bfloat16
        )
        assert outputs.shape == (len(inputs) * top_k, self.shape_n) and (input_scale is None) == (not self.inputs)
        if self.inputs:
            group, major = self.inputs["group_size"] or self.shape_k, compute["use_m_major_input_scale"]
            assert input_scale.is_contiguous() and not (major and input_scale.shape[1] % 4)
            values = values * (input_scale.T if major else input_scale).repeat_interleave(group, 1)
        if compute["gemm_type"] == "indexed":
            tiles = tables["sorted_ids"][: int(tables["num_tokens_padded"])].view(-1, tile)
            assert (tiles >= 0).all()
            work = zip(tables["expert_ids"].tolist(), (own[own < len(outputs)] for own in tiles), strict=False)
        else:
            starts = tables["expert_layout"].tolist()
            assert len(starts) == len(self.dense) + 1
            work = enumerate(map(torch.arange, starts, starts[1:]))
        for expert, rows in work:
            bias = 0 if self.bias is None else self.bias[expert]
            outputs[rows] = (values[rows // top_k] @ self.dense[expert].T + bias).to(outputs.dtype)
        return outputs
