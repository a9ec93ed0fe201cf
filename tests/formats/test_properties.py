"""What holds of the codecs for any values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moebench.formats import elements
from moebench.formats.facts import BITS, NAMES, format_named
from moebench.formats.weights import Matrix


@given(st.sampled_from([4, 6]), st.binary(min_size=12, max_size=12))
def test_any_bytes_unpack_to_a_little_endian_bit_stream_and_back(bits, data):
    packed, stream = torch.tensor(list(data), dtype=torch.uint8), int.from_bytes(data, "little")
    codes = elements.unpack(packed, bits)
    assert codes.tolist() == [stream >> shift & (2**bits - 1) for shift in range(0, 96, bits)]
    assert torch.equal(elements.pack(codes, bits), packed)


@given(numbers=st.lists(st.floats(-512, 512, width=32) | st.floats(-2, 2, width=16), min_size=4, max_size=4))
def test_any_value_rounds_to_the_nearest_that_fnuz_has(numbers):
    """Nothing is stored in that type."""
    grid, values = torch.arange(256).byte().view(torch.float8_e4m3fnuz).float().nan_to_num(0), torch.tensor(numbers)
    rounded = elements.nearest("e4m3fnuz", values).double()
    assert torch.equal((rounded - values).abs(), (grid.double() - values[:, None]).abs().amin(1))


@pytest.mark.parametrize("element", [name for name in elements.FLOATS if name != "e4m3fnuz"])
@settings(max_examples=25)
@given(numbers=st.lists(st.floats(-512, 512, width=32) | st.floats(-2, 2, width=16), min_size=4, max_size=4))
def test_any_value_is_stored_as_the_nearest_that_the_type_has(element, numbers):
    codes = torch.arange(2 ** BITS[element]).byte()
    every = codes.view(torch.float8_e4m3fn) if BITS[element] == 8 else elements.pack(codes, BITS[element])
    grid, values = elements.fetch(element, every).nan_to_num(0).double(), torch.tensor(numbers)
    stored = elements.fetch(element, elements.store(element, elements.nearest(element, values)))
    assert torch.equal((stored.double() - values).abs(), (grid - values[:, None]).abs().amin(1))


@settings(max_examples=60)
@given(st.sampled_from(NAMES), st.integers(0, 2**31), st.integers(-8, 8), st.floats(0, 1))
def test_weights_of_any_magnitude_and_sparsity_come_back_close(name, seed, exponent, zeros):
    format, generator = format_named(name), torch.Generator().manual_seed(seed)
    values = torch.randn(1, 128, 128, generator=generator) * 2.0**exponent
    values *= torch.rand(values.shape, generator=generator) > zeros
    decoded = Matrix.quantize(format, values).dequantize()
    assert not decoded[values == 0].any()
    assert (decoded - values).norm() <= {16: 2**-8, 8: 2**-4, 6: 2**-3, 4: 2**-2}[format.bits] * values.norm()
