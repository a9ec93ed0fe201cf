from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moebench.report.text import change, duration, interval, tail


@given(st.floats(-1, 1e6), st.floats(0, 10))
def test_an_interval_is_printed_no_narrower_and_barely_wider(low, width):
    high = low + width
    printed = [Decimal(end.strip("%").replace(",", "")) / 100 for end in interval(low, high).split(" to ")]
    assert 0 <= Decimal(str(low)) - printed[0] <= Decimal("0.0001")
    assert 0 <= printed[1] - Decimal(str(high)) <= Decimal("0.0001")


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (-0.003, 0.005, "-0.30% to +0.50%"),
        (-1e-9, 1e-9, "-0.01% to +0.01%"),
        (0.01009, 0.02001, "+1.00% to +2.01%"),
        (-0.02, -1e-9, "-2.00% to 0.00%"),
        (None, 0.1, "–"),
        (0.1, float("inf"), "–"),
    ],
)
def test_intervals(low, high, text):
    assert interval(low, high) == text


def test_times_keep_four_digits_and_the_whole_part():
    assert [duration(us) for us in (0.01234, 21.3, 99.996, 1234567.8)] == ["0.01234", "21.30", "100.0", "1,234,568"]


def test_a_change_that_rounds_to_nothing_has_no_sign():
    assert [change(delta) for delta in (-1e-7, 0.0123, None)] == ["0.00%", "+1.23%", "–"]


def test_a_log_keeps_its_end():
    assert tail("\n".join(map(str, range(100))), count=2) == "…\n98\n99"
