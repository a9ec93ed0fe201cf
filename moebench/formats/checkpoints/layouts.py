"""The tensors that each producer stores for one projection. One table serves reading, validating and writing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moebench.errors import InputError
from moebench.formats.elements import pack, unpack
from moebench.formats.facts import Format

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the columns in a word's nibbles, from the low end
Conversion = Callable[[Tensor], Tensor]


def _same(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Field:
    """One tensor of one expert's projection. Both changes work on stacked experts, [E, ...]."""

    suffix: str  # the end of its name
    part: str  # a field of Matrix, or input_scales [E, 1], bias [E, N] or shape [E, 2]
    shape: tuple[int, ...]  # on disk; () is a per-tensor scale, which is stacked as [E, 1]
    dtypes: tuple[torch.dtype, ...]  # the producer's own first
    from_disk: Conversion = _same
    to_disk: Conversion = _same
    optional: bool = False


def fields_of(producer: str, format: Format, rows: int, columns: int) -> list[Field]:
    dtype = getattr(torch, format.dtype)
    bias = Field("bias", "bias", (rows,), (dtype, *FLOATS), lambda stored: stored.to(dtype), optional=True)
    if format.bits == 16:
        return [Field("weight", "data", (rows, columns), (dtype, *FLOATS), lambda stored: stored.to(dtype)), bias]
    if producer in ("awq", "gptq"):
        return [*_k_first(producer, format, rows, columns), bias]
    if producer == "deepseek":
        return [*_deepseek(rows, columns), bias]
    if format.element == "int4" or (format.element == "int8" and format.activations is None):
        return [*_packed_integers(format, rows, columns), bias]
    return [*_n_first(producer, format, rows, columns), bias]


def _n_first(producer: str, format: Format, rows: int, columns: int) -> list[Field]:
    """Floats and W8A8 integers, whose data every producer stores as a Matrix does."""
    compressed = producer == "compressed-tensors"
    floats = FLOATS if compressed else (torch.float32, *FLOATS)
    data_dtype = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}.get(format.element, torch.uint8)
    name = "weight_packed" if compressed and format.bits < 8 else "weight"
    fields = [Field(name, "data", (rows, columns * format.bits // 8), (data_dtype,))]

    shape = format.scale_shape(rows, columns)
    if shape and format.scaling in ("nvfp4", "mx"):
        dtype = torch.uint8 if format.scaling == "mx" else torch.float8_e4m3fn
        fields.append(Field("weight_scale", "scales", shape, (dtype,)))
    elif shape and format.scaling == "channel" and not compressed:
        fields.append(Field("weight_scale", "scales", (rows,), floats, lambda stored: stored.float()[..., None], _flat))
    elif shape:
        # Despite its name, weight_scale_inv multiplies.
        name = "weight_scale_inv" if producer == "transformers" else "weight_scale"
        fields.append(Field(name, "scales", shape, floats, Tensor.float))

    names = ("weight_scale", "input_scale")
    to_disk: Conversion = _same
    if format.scaling == "nvfp4":
        floats = (torch.float32, *FLOATS)
        names = ("weight_global_scale", "input_global_scale") if compressed else ("weight_scale_2", "input_scale")
        to_disk = Tensor.reciprocal if compressed else _same  # its global scales divide
    wanted = {"global_scales": format.has_global_scales, "input_scales": format.calibrated}
    return fields + [
        Field(name, part, (), floats, lambda stored: to_disk(stored.float()), to_disk)
        for name, part in zip(names, wanted, strict=True)
        if wanted[part]
    ]


def _deepseek(rows: int, columns: int) -> list[Field]:
    """DeepSeek V4's MXFP4: the usual bytes, under other dtypes."""

    def field(suffix: str, part: str, width: int, dtype: torch.dtype) -> Field:
        changes = (lambda stored: stored.view(torch.uint8), lambda data: data.view(dtype))
        return Field(suffix, part, (rows, width), (dtype, torch.uint8), *changes)

    return [
        field("weight", "data", columns // 2, torch.int8),
        field("scale", "scales", columns // 32, torch.float8_e8m0fnu),
    ]


def _packed_integers(format: Format, rows: int, columns: int) -> list[Field]:
    """compressed-tensors' W4A16, W4A8 and W8A16: N-first, in int32 words, as value + 8 or value + 128."""
    shape = format.scale_shape(rows, columns)
    assert shape

    def from_words(words: Tensor) -> Tensor:
        return _bytes(words) if format.bits == 4 else (_bytes(words) ^ 128).view(torch.int8)

    def to_words(data: Tensor) -> Tensor:
        return _words(data if format.bits == 4 else data.view(torch.uint8) ^ 128)

    fields = [
        Field("weight_packed", "data", (rows, columns * format.bits // 32), (torch.int32,), from_words, to_words),
        Field("weight_scale", "scales", shape, FLOATS, _same if format.block else Tensor.float),
        Field("weight_shape", "shape", (2,), (torch.int64, torch.int32)),
    ]
    if format.block:
        fields.append(Field("weight_g_idx", "groups", (columns,), (torch.int32,), _one_projection, _flat, True))
    if format.asymmetric:  # packed along N
        changes = (lambda words: _nibbles(words.mT).mT, lambda zeros: _nibble_words(zeros.mT).mT)
        fields.append(Field("weight_zero_point", "zeros", (rows // 8, shape[1]), (torch.int32,), *changes))
    return fields


def _k_first(producer: str, format: Format, rows: int, columns: int) -> list[Field]:
    """AWQ and GPTQ, which store the transpose."""
    assert format.block
    groups, int32 = columns // format.block[1], (torch.int32,)
    scales = Field("scales", "scales", (groups, rows), (torch.float16, *FLOATS), _transposed, _transposed)
    if producer == "awq":
        data = (lambda words: pack(_from_awq(words), 4), lambda packed: _to_awq(unpack(packed, 4)))
        return [
            Field("qweight", "data", (columns, rows // 8), int32, *data),
            Field("qzeros", "zeros", (groups, rows // 8), int32, _from_awq, _to_awq),
            scales,
        ]
    data = (lambda words: _bytes(words.mT), lambda packed: _words(packed).mT)
    return [
        Field("qweight", "data", (columns // 8, rows), int32, *data),
        Field("qzeros", "zeros", (groups, rows // 8), int32, lambda words: _nibbles(words).mT + 1, _to_gptq_zeros),
        scales,
        Field("g_idx", "groups", (columns,), int32, _one_projection, _flat, optional=True),
    ]


def _to_gptq_zeros(zeros: Tensor) -> Tensor:
    if not zeros.all():
        raise InputError("GPTQ stores each zero point less one, and these weights have a 0. Choose another producer.")
    return _nibble_words(zeros.mT - 1)


def _from_awq(words: Tensor) -> Tensor:
    """int32 [E, K, N/8] to nibbles [E, N, K]."""
    nibbles: Tensor = _nibbles(words).unflatten(-1, (-1, 8))
    return nibbles[..., [AWQ_ORDER.index(column) for column in range(8)]].flatten(-2).mT


def _to_awq(nibbles: Tensor) -> Tensor:
    if nibbles.max() > 15:
        raise InputError("these GPTQ weights have a zero point of 16, which AWQ cannot store. Choose another producer.")
    return _nibble_words(nibbles.mT.unflatten(-1, (-1, 8))[..., list(AWQ_ORDER)].flatten(-2))


def _nibbles(words: Tensor) -> Tensor:
    return unpack(_bytes(words), 4)


def _nibble_words(nibbles: Tensor) -> Tensor:
    return _words(pack(nibbles, 4))


def _bytes(words: Tensor) -> Tensor:
    """int32 [..., n] as uint8 [..., 4n]. Going by one axis makes the view legal for any strides."""
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _words(data: Tensor) -> Tensor:
    return data.contiguous().flatten().view(torch.int32).view(*data.shape[:-1], -1)


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT


def _one_projection(groups: Tensor) -> Tensor:
    return groups[:, None]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.flatten(1)
