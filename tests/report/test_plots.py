import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.markers import CARETDOWN, CARETLEFT, CARETRIGHT, CARETUP
from matplotlib.text import Text
from PIL import Image
from report.awkward import TEXT, full_of
from report.documents import (
    broken,
    compared,
    comparison_of,
    measured,
    render,
    run_of,
    typical_comparison,
    typical_run,
    unmeasured,
)

from moebench.report.render import Report
from moebench.report.sections import section_plots
from moebench.report.sources import read_document, read_joined


def figures(document):
    return {plot.name: plot.figure for plot in section_plots(document)}


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def curves(axes):
    """The heights of each solid or dashed line; None is a gap."""
    drawn = [line for line in axes.lines if line.get_linestyle() != "None"]
    return [[None if math.isnan(y) else round(y, 6) for y in line.get_ydata()] for line in drawn]


def ratios(axes):
    return [[None if y is None else round(math.exp(y), 4) for y in curve] for curve in curves(axes)]


def test_the_files_are_whole_and_the_same_every_time(tmp_path):
    first = Report(typical_comparison()).write(tmp_path / "first")
    with matplotlib.rc_context({"font.size": 30, "savefig.bbox": "tight", "text.usetex": True}):
        second = Report(typical_comparison()).write(tmp_path / "second")
    plots = [f"{name}.{ending}" for name in ("change", "latency", "heatmap") for ending in ("png", "svg")]
    assert [path.name for path in first] == ["report.md", "report.html", *plots]
    assert sorted(first) == sorted((tmp_path / "first").iterdir())
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]
    assert first[0].read_text(encoding="utf-8") == render(typical_comparison(), "markdown")
    with Image.open(first[2]) as image:
        assert (image.width, image.getpixel((0, 0))) == (1600, (255, 255, 255, 255))
    assert '[style*="fill: #ffffff"]{fill:#0d1117' in first[3].read_text(encoding="utf-8")
    assert 'style="fill: #ffffff"' in first[3].read_text(encoding="utf-8")


def test_a_dry_run_has_no_plots(tmp_path):
    assert [path.name for path in Report(run_of([unmeasured(None)])).write(tmp_path)] == ["report.md", "report.html"]


def test_the_change_plot_draws_each_interval_and_leaves_a_gap_for_a_broken_case():
    rows = [compared(0.05, tokens=0), broken(tokens=1), compared(-0.02, tokens=8) | {"low": None, "high": None}]
    drawn = figures(comparison_of(rows))
    figure = drawn["change"]
    (axes,) = figure.axes
    assert ratios(axes)[0] == [1.05, None, None]
    assert [list(map(math.exp, bar[:, 1])) for bar in axes.collections[0].get_segments()] == [
        pytest.approx([1.046, 1.054])
    ]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0", "1", "8"]
    assert axes.get_ylim()[0] < 0 < math.log(1.054) < axes.get_ylim()[1]
    assert "×" in texts(figure)
    assert {"+5.0%", "+4.6 to +5.5", "no interval"} <= set(texts(drawn["heatmap"]))
    assert "-2.0%" not in texts(drawn["heatmap"])
    assert "change" not in figures(comparison_of(rows[1:]))


def test_a_sweep_without_any_interval_is_in_no_legend_and_has_no_panel():
    bare = {"low": None, "high": None}
    rows = [compared(0.05), compared(model="mixtral-8x7b") | bare, broken(model="deepseek-v3")]
    drawn = figures(comparison_of([*rows, compared(format="int8") | bare]))
    (legend,) = drawn["change"].legends
    assert [text.get_text() for text in legend.get_texts()] == ["qwen3-30b-a3b", "deepseek-v3"]
    assert "overview" not in drawn


@pytest.mark.parametrize(
    ("ratio", "labels"),
    [(10, {"10× faster": 0.1, "10× slower": 10}), (1e5, {"100× faster": 0.01}), (1.1, {"-5%": 0.95, "+5%": 1.05})],
)
def test_the_change_plot_has_a_ratio_axis(ratio, labels):
    rows = [compared(own - 1, half_width=0, tokens=tokens) for tokens, own in ((1, ratio), (8, 1 / ratio))]
    (axes,) = figures(comparison_of(rows))["change"].axes
    low, high = axes.get_ylim()
    assert low == pytest.approx(-high)
    ticks = {tick.get_text(): math.exp(tick.get_position()[1]) for tick in axes.get_yticklabels()}
    assert {label: ticks.get(label) for label in labels} == pytest.approx(labels), ticks


def test_a_wild_interval_is_cut_with_arrows_and_flattens_no_other():
    rows = [compared(0.05), compared(0.05, tokens=8) | {"low": -1.0, "high": 7e24, "verdict": "unresolved"}]
    (axes,) = figures(comparison_of(rows))["change"].axes
    assert max(map(abs, axes.get_ylim())) < 0.5
    assert [line.get_marker() for line in axes.lines[-2:]] == [CARETDOWN, CARETUP]


def test_the_serving_plot_names_an_interval_too_wide_to_draw_and_draws_no_change_that_has_none():
    document = read_document(str(Path(__file__).with_name("noisy-serving")))
    ttft, tpot = figures(document)["serving"].axes
    assert [text.get_text() for text in ttft.texts] == ["too noisy", "no interval"]
    assert max(map(abs, ttft.get_xlim())) < 0.1
    assert not [line for line in tpot.lines if line.get_marker() in (CARETLEFT, CARETRIGHT)]
    assert [line.get_xdata()[0] for line in tpot.lines if line.get_marker() == "o"] == [
        math.log1p(document.rows[1]["delta"])
    ]


def test_the_serving_plot_gives_no_case_the_labels_of_another():
    runs = Path(__file__).parents[2] / "results" / "h200-vllm-serving"
    figure = figures(read_joined([str(runs / "plain"), str(runs / "image")]))["serving"]
    assert "NVIDIA H200, dummy weights. In some cases: 16 experts" in [text.get_text() for text in figure.texts]


def test_cases_that_differ_in_more_than_tokens_share_no_line_or_cell():
    rows = [
        compared(delta, tokens=tokens) | {"routing": routing, "case": f"m {routing} tokens={tokens}"}
        for routing, delta in (("uniform", 0.1), ("zipf-1.2", 0.2))
        for tokens in (1, 8)
    ]
    drawn = figures(comparison_of(rows))
    assert ratios(drawn["change"].axes[0])[:2] == [[1.1, 1.1], [1.2, 1.2]]
    assert len(drawn["latency"].axes) == 2
    assert [text for text in texts(drawn["heatmap"]) if text.endswith("%")] == ["+10.0%"] * 2 + ["+20.0%"] * 2


def test_a_run_plots_the_ratio_and_the_roofline():
    rows = [
        measured(us * tokens, 10, backend=name, tokens=tokens)
        for name, us in (("a", 100), ("b", 1000))
        for tokens in (1, 10)
    ]
    drawn = figures(run_of(rows))
    assert ratios(drawn["speedup"].axes[0])[0] == [10, 10]
    assert curves(drawn["latency"].axes[0]) == [[1, 1], [2, 3], [3, 4]]  # powers of ten
    assert {"Speed of a against b", "10.0×"} <= set(texts(drawn["heatmap"]))


def test_a_run_without_a_roofline_maps_its_times():
    drawn = figures(run_of([measured(123.0) | {"floor_us": None, "roofline_share": None}]))
    assert list(drawn) == ["latency", "heatmap"]
    assert "measured roofline" not in texts(drawn["latency"])
    assert "123" in texts(drawn["heatmap"])


def test_a_huge_sweep_keeps_what_changed_and_says_what_it_shows():
    rows = [compared(model=f"m{m}", format=f"f{f}", tokens=t) for m in range(7) for f in range(10) for t in range(15)]
    drawn = figures(comparison_of([*rows, compared(0.3, model="culprit", format="f9", tokens=13)]))
    assert [len(drawn[name].axes) for name in ("overview", "change", "latency")] == [1, 6, 9]
    assert next(iter(drawn)) == "overview"
    assert "+30.0%" in texts(drawn["heatmap"])
    for figure in drawn.values():
        words = " ".join(texts(figure)).replace("\n", " ")
        assert "culprit" in words
        assert "of 1,051 cases" in words


@pytest.mark.filterwarnings("error::UserWarning")  # as for a missing glyph
def test_awkward_names_are_drawn_as_text():
    for plot in section_plots(full_of("_$\\nope{$ 模型 -->" + TEXT, is_comparison=True)):
        assert any(text.startswith("_$\\nope{") for text in texts(plot.figure))
        assert not [node for node in ElementTree.fromstring(plot.svg()).iter() if node.tag.endswith("script")]


@pytest.mark.parametrize("make", [typical_run, typical_comparison])
def test_any_key_may_be_null(make):
    document = make()
    document = replace(document, rows=document.rows[:6])  # one format: each further panel repeats the same code
    used = ("case", "tokens", "format", "backend", "experts", "status", "time_us", "floor_us", "roofline_share")
    for key in {*used, "base", "pr", "delta", "low", "verdict"} & set(document.rows[0]):
        rows = [row if n % 3 == 2 else row | {key: None} for n, row in enumerate(document.rows)]
        assert "heatmap" in figures(replace(document, rows=rows)), key
