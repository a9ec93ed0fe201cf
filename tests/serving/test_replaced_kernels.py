"""The net change of kernels that only one side has."""

import pytest

from moebench.compare.comparison import Method
from moebench.compare.details import details_of
from moebench.compare.launches import Launches
from moebench.compare.matching import Match
from moebench.results.records import Outcome, Rule
from moebench.results.serving import Percentiles, Profile, Summary


def side(*launches):
    profiles = {index: Profile(kernels_us={"attention": 500} | own) for index, own in enumerate(launches)}
    summaries = [Summary(tpot=Percentiles(2.0))] * len(launches)
    return Launches({}, dict.fromkeys(profiles, Outcome(status="ok")), [], summaries, profiles)


def net(base, pr):
    match = Match("case", "serving", base, pr, Method(Rule(margin=0.01, looks=(4,), rows=2), True))
    return [detail for detail in details_of([match]) if detail["metric"] == "replaced_us"]


def test_it_counts_whichever_variant_an_autotuner_chose():
    base = side(*({"gate_up": 60 + n / 10, "activation": 40} for n in range(4)))
    (detail,) = net(base, side({"fused_a": 120}, {"fused_b": 121}, {"fused_a": 120}, {"fused_b": 121}))
    assert (detail["verdict"], detail["base"], detail["pr"]) == (
        "slower",
        pytest.approx(100.15, abs=0.01),
        pytest.approx(120.5, abs=0.01),
    )
    assert detail["share"] == pytest.approx(20.35 / 2000)
    assert 0.15 < detail["low"] < detail["delta"] < detail["high"] < 0.25


@pytest.mark.parametrize("pr", [[{}] * 4, [{"old": 100, "new": 5}] * 4, [{"new": 90}, {"old": 100}] * 2])
def test_there_is_none_unless_each_launch_ran_a_kernel_of_its_sides_own(pr):
    assert net(side(*[{"old": 100}] * 4), side(*pr)) == []
