import pytest
import torch
from safetensors.torch import load_file

from moebench.formats import codecs, elements
from moebench.formats.facts import BITS, NAMES, format_named
from moebench.formats.weights import Matrix

MX_FILES = {"mxfp4": "mxfp4", "mxfp6-e2m3": "mxfp6_e2m3", "mxfp6-e3m2": "mxfp6_e3m2", "mxfp8": "mxfp8_e4m3"}


def golden(shared_data, file, case):
    tensors = load_file(shared_data / "codecs" / f"{file}.safetensors")
    values = tensors["input"].float()
    fields = {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{case}.")}
    agreed = fields.get("agreed", torch.ones(len(values), 1, dtype=torch.bool))
    return values, fields, agreed.repeat_interleave(values.shape[1] // agreed.shape[1], 1)


def codes_of(element, data):
    """One code a byte, with -0 folded into +0."""
    codes = data.view(torch.uint8) if BITS[element] == 8 else elements.unpack(data, BITS[element])
    return folded(element, codes)


def folded(element, codes):
    return codes.masked_fill(codes == 1 << (BITS[element] - 1), 0)


@pytest.mark.parametrize(
    ("element", "table"),
    [("e2m1", "float4_e2m1fn"), ("e2m3", "float6_e2m3fn"), ("e3m2", "float6_e3m2fn"), ("e8m0", "float8_e8m0fnu")],
)
def test_every_code_has_its_value(shared_data, element, table):
    expected = load_file(shared_data / "codecs" / "element_tables.safetensors")[table]
    codes = torch.arange(len(expected)).byte()
    if element == "e8m0":
        torch.testing.assert_close(elements.power_of_two(codes), expected, rtol=0, atol=0, equal_nan=True)
    else:
        packed = elements.pack(codes, BITS[element])
        assert torch.equal(elements.fetch(element, packed), expected)
        assert torch.equal(elements.store(element, expected), packed)


@pytest.mark.parametrize(
    ("name", "scaling"), [*((name, rule) for name in MX_FILES for rule in ("floor", "even", "rceil")), ("mxfp8", "ct")]
)
def test_mx_matches_the_libraries(shared_data, name, scaling):
    values, expected, agreed = golden(shared_data, MX_FILES[name], scaling)
    format = format_named(name)
    element, stored = format.element, expected.get("packed", expected["codes"].view(torch.float8_e4m3fn))
    rounded, scales = codecs.quantize_mx(element, scaling, values.unflatten(1, (-1, 32)))
    assert torch.equal(scales[..., 0][agreed[:, ::32]], expected["scales"][agreed[:, ::32]])
    codes = codes_of(element, elements.store(element, rounded.flatten(1)))
    assert torch.equal(codes[agreed], folded(element, expected["codes"])[agreed])
    assert torch.equal(codes_of(element, stored), folded(element, expected["codes"]))
    assert torch.equal(codecs.round_activations(f"{name}-{scaling}", values)[agreed], expected["output"][agreed])
    assert torch.equal(codecs.decode(format, codecs.Packed(stored, expected["scales"])), expected["output"])


@pytest.mark.parametrize("case", ["unit", "pow2", "calibrated", "saturating", "underflowing"])
def test_nvfp4_matches_the_libraries(shared_data, case):
    values, expected, agreed = golden(shared_data, "nvfp4", case)
    scale = expected["global_scale"].reciprocal()
    rounded, scales = codecs.quantize_nvfp4(values.unflatten(1, (-1, 16)), scale)
    scales = elements.store("e4m3", scales[..., 0]).view(torch.uint8)
    assert torch.equal(scales[agreed[:, ::16]], expected["scales"][agreed[:, ::16]])
    codes = codes_of("e2m1", elements.store("e2m1", rounded.flatten(1)))
    assert torch.equal(codes[agreed], codes_of("e2m1", expected["packed"])[agreed])
    packed = codecs.Packed(expected["packed"], expected["scales"].view(torch.float8_e4m3fn), global_scales=scale[None])
    for output in (codecs.round_activations("nvfp4", values, scale), codecs.decode(format_named("nvfp4"), packed)):
        # The order of the multiplications moves the last bit.
        torch.testing.assert_close(output[agreed], expected["output"][agreed], rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        ("static_unit", "fp8-static"),
        ("static_small", "fp8-static"),
        ("dynamic_tensor", "fp8-tensor"),
        ("per_token", "fp8-token"),
        ("group128", "fp8-group128"),
    ],
)
def test_fp8_matches_the_libraries(shared_data, case, rule):
    values, expected, agreed = golden(shared_data, "fp8_e4m3", case)
    scale = expected["scales"].reshape(()) if rule == "fp8-static" else None
    rounded, scales = codecs.quantize_activations(rule, values, scale)
    assert torch.equal(scales.flatten(), expected["scales"].flatten())
    codes = codes_of("e4m3", elements.store("e4m3", rounded.flatten(1)))
    assert torch.equal(codes[agreed], folded("e4m3", expected["codes"])[agreed])
    assert torch.equal(codecs.round_activations(rule, values, scale)[agreed], expected["output"][agreed])


def test_int8_activations_divide_by_127_and_round_ties_to_even():
    values = torch.tensor([[254.0, 1, 3, -5], [0, 0, 0, 0]])
    assert codecs.round_activations("int8-token", values).tolist() == [[254, 0, 4, -4], [0, 0, 0, 0]]


def test_a_calibrated_rule_refuses_to_guess_its_scale():
    with pytest.raises(ValueError, match="a1_scales"):
        codecs.round_activations("nvfp4", torch.ones(1, 16))


@pytest.mark.parametrize("name", [*NAMES, "int8-a16-g32"])
def test_weights_survive_encoding_and_take_the_stated_bytes(name):
    format = format_named(name)
    values = torch.randn(2, 256, 128, generator=torch.Generator().manual_seed(0))
    values[0, :128] = 0
    values[1, 0] = values[1, 0].abs()
    matrix = Matrix.quantize(format, values)
    decoded = matrix.dequantize()
    assert not decoded[0, :128].any()
    assert (decoded - values).norm() / values.norm() < {16: 0.002, 8: 0.03, 6: 0.06, 4: 0.125}[format.bits]
    # A zero point takes half a byte in checkpoints and kernels, and a whole one in a Matrix.
    stored = sum(tensor.nbytes / (2 if part == "zeros" else 1) for part, tensor in matrix.tensors().items())
    assert stored == 2 * format.weight_bytes(256, 128)
