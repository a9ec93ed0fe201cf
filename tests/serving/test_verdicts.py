import random

from moebench.compare.serving import summarize
from moebench.report.serving.measured import Measured
from moebench.report.serving.rows import Method, comparison_rows
from moebench.results.records import Outcome, Rule
from moebench.results.serving import Reply, Served, Spread, Summary

FIVE_LAUNCHES = Method(Rule(margin=0.01, looks=(5,), rows=8), paired=True)


def side(draw, slowdown=1.0):
    """With noise between launches of 5% in TTFT and 0.5% in TPOT, about as seen on a GPU."""
    times = [(80 * draw.lognormvariate(0, 0.05), 4 * slowdown * draw.lognormvariate(0, 0.005)) for _ in range(5)]
    return Measured({"temperature": 0}, [Outcome(status="ok")], [Summary(Spread(a), Spread(b)) for a, b in times])


def test_tables_of_identical_builds_rarely_claim_a_change():
    draw = random.Random(0)
    tables = [
        [row["verdict"] for _ in range(4) for row in comparison_rows("a", side(draw), side(draw), FIVE_LAUNCHES)]
        for _ in range(300)
    ]
    assert sum("slower" in table or "faster" in table for table in tables) <= 0.05 * len(tables)


def test_five_launches_find_four_percent():
    draw = random.Random(0)
    rows = [comparison_rows("a", side(draw), side(draw, 1.04), FIVE_LAUNCHES)[1] for _ in range(100)]
    assert sum(row["verdict"] == "slower" for row in rows) >= 95


def test_a_strained_client_is_reported():
    def doubts(**strain):
        summary = summarize(Served(replies=[Reply(ttft_ms=1, latency_ms=2, output_tokens=2)], seconds=5, **strain))
        return " ".join(Measured({}, [Outcome(status="ok")], [summary]).doubts())

    assert "bottleneck" in doubts(client_busy=0.95)
    assert "bottleneck" in doubts(client_lag_ms=20)
    assert doubts(client_busy=0.3, client_lag_ms=1) == ""
