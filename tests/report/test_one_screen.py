"""What a reviewer sees of a comparison before opening anything, and that the rest is all there."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report.documents import H200, SHAPES, TIMES, broken, compared, comparison_of, render
from report.reading import above_the_fold, rows, sentences

from moebench.compare.findings import ON_A_CPU, method_notes
from moebench.report.blocks import Image
from moebench.report.render import Report
from moebench.report.sources import read_document

MIXED = read_document(Path(__file__).parents[1] / "released" / "runs" / "mixed-ab")


def markdown(cases, **fields):
    return render(comparison_of(cases, **fields), "markdown")


def name(case):
    return sorted(case["case"].split())


def chart_lines(text):
    return [[float(y) for y in line.split(",")] for line in re.findall(r"line \[(.*)\]", text)]


def test_a_short_table_is_whole_and_names_its_shape_once():
    text = above_the_fold(markdown([compared(-0.5 * (tokens == 1), tokens=tokens) for tokens in (96, 1, 2, 4096)]))
    assert [(row["Speed-up"], row["Verdict"]) for row in rows(text)] == [("2.00×", "faster")] + [("1.00×", "same")] * 3
    assert text.partition("```mermaid")[0].count("qwen3-30b-a3b") == 1


def test_a_long_report_shows_the_largest_changes_both_ways_and_folds_every_other_row():
    points = [(model, f"f{number}", tokens) for model in SHAPES for number in range(9) for tokens in TIMES]
    cases = [compared(-0.005 * n, model=m, format=f, tokens=t) for n, (m, f, t) in enumerate(points)]
    cases = [case | {"pr_launches": None} for case in cases]  # their tables would not all fit
    slower = compared(0.02, model="olmoe")
    failures = [broken(tokens=tokens) for tokens in range(1, 10)] + [broken("another cause", tokens=10)]
    text = markdown([*cases, slower, *failures], warnings=["a warning"], notes=["a method", ON_A_CPU])
    screen = above_the_fold(text)
    expected = [*failures[:4], failures[-1], *cases[-9:], slower]
    assert [row["name"] for row in rows(screen)] == list(map(name, expected))
    assert ("a warning" in screen, ON_A_CPU in screen, "a method" in screen) == (True, True, False)
    assert text.startswith(screen.rstrip()), "something is open below a fold"
    listed = [row["name"] for row in rows(text) if "Verdict" in row or "Reason" in row]
    assert sorted(listed) == sorted(map(name, [*cases, slower, *failures]))


@settings(max_examples=40)
@given(st.sets(st.tuples(st.sampled_from(["a", "b", "a b", "b a", "a a"]), st.sampled_from("xy"), st.integers(0, 2))))
def test_every_row_can_be_told_from_its_caption_and_the_rows_above(points):
    cases = [compared(base=n + 1, model=m, format=f, tokens=t) for n, (m, f, t) in enumerate(sorted(points))]
    read = {float(row["Base µs"]): row["name"] for row in rows(markdown(cases))}
    assert read == {case["base"]: name(case) for case in cases}


def test_without_a_change_the_unresolved_rows_lead_and_their_advice_is_folded():
    cases = [compared(0.005, tokens=tokens) for tokens in range(1, 20)]
    cases += [compared(half_width=0.02, tokens=t) | {"reason": f"advice {t}", "notes": ["hot"]} for t in (20, 21, 22)]
    text = markdown(cases)
    shown = [row for row in rows(text)[:5] if row["Verdict"] == "unresolved"]
    assert [row["Notes"] for row in shown] == [f"[advice {tokens}] [hot]" for tokens in (20, 21, 22)]
    assert ("hot" in above_the_fold(text), "advice" in above_the_fold(text)) == (True, False)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (
            {"pr_error": 0.0031, "same_bits": False},
            "Both sides are correct in 2 of 2 cases, with relative errors up to 0.0029 on the base and 0.0031 on the "
            "PR. Their outputs have the same bits in 1 of those.",
        ),
        (
            {"base_error": 0.001, "pr_error": 0.002},
            "error grew in qwen3-30b-a3b bf16 triton tokens=2: from 0.001 to 0.002",
        ),
        ({"same_bits": None}, "the same bits in all of the 1 in which they were compared."),
        ({"pr_status": "wrong", "pr_error": 0.5}, "The PR is wrong in 1 case. Both sides are correct in 1 of 2 cases"),
        ({"base_status": "wrong", "pr_error": 0.004}, "correct in 1 case that failed or did not run on the base, with"),
    ],
)
def test_the_line_on_correctness(second, expected):
    before_any_table = markdown([compared(), compared(tokens=2) | second]).partition("|")[0]
    assert expected in before_any_table


def test_what_an_older_run_did_not_record_is_not_made_up():
    assert (
        "The PR is wrong in 1 case, and crashed in 1 case. Both sides are correct in 3 of 6 cases, with relative "
        "errors up to 0.0016 on the base (the PR's were not recorded). Their bits were not compared."
    ) in sentences(render(MIXED, "markdown"))


def test_a_mixed_report_has_both_tables_and_then_one_plot():
    screen = above_the_fold(render(MIXED, "markdown"))
    assert screen.count("```mermaid") == 1
    assert screen.index("| Speed-up |") < screen.index("| TTFT ms base |") < screen.index("```mermaid")
    posted = Report(MIXED).markdown(20_000, [Image(name, Path(f"{name}.png")) for name in "ab"])
    assert (above_the_fold(posted).count("!["), posted.count("!["), "mermaid" in posted) == (1, 2, False)


def test_kernel_and_serving_cases_share_the_screen():
    cases = [compared(-0.01 * tokens, tokens=tokens) for tokens in range(2, 20)] + [compared(0.02, tokens=20)]
    served = [row | {"case": f"c{n}"} for n in range(14) for row in MIXED.rows if row["kind"] == "serving"]
    served[-1] |= {"verdict": "slower", "delta": 0.05, "low": 0.04, "high": 0.06}
    text = markdown([*cases, *served])
    shown = rows(above_the_fold(text))
    assert [row["Verdict"] for row in shown[:4]] == ["faster"] * 3 + ["slower"]
    assert [row["name"] for row in shown[4:]] == [["c0"], ["c1"], ["c2"], ["c13"]]
    assert sum("Speed-up" in row or "TPOT Δ" in row for row in rows(text)) == 19 + 14


def test_a_long_serving_table_keeps_its_changed_cases_above_the_fold():
    served = [row | {"case": f"c{n}"} for n in range(14) for row in MIXED.rows if row["kind"] == "serving"]
    served[-1] |= {"verdict": "slower", "delta": 0.05, "low": 0.04, "high": 0.06}
    text = render(replace(MIXED, rows=served), "markdown")
    assert [row["name"] for row in rows(above_the_fold(text))] == [[f"c{n}"] for n in (*range(9), 13)]
    assert sum("TPOT Δ" in row for row in rows(text)) == 14
    assert 'x-axis ["c13 TPOT", " "]' in text


def test_the_chart_puts_ten_times_faster_as_far_out_as_ten_times_slower():
    cases = [
        compared(ratio - 1, tokens=tokens) | {"low": ratio / 2 - 1, "high": ratio * 2 - 1}
        for tokens, ratio in ((1, 0.1), (8, 10))
    ]
    ten = round(math.log2(10), 3)
    expected = [[-ten - 1, ten - 1], [-ten + 1, ten + 1], [-ten, ten]]
    assert chart_lines(markdown(cases))[2:] == list(map(pytest.approx, expected))


def test_the_chart_has_no_estimate_without_its_interval():
    bare = compared(0.2, tokens=8) | {"low": None, "high": None}
    assert "mermaid" not in markdown([bare])
    text = markdown([bare, compared(0.1, half_width=0.05)], margin=None)
    assert [line[0] for line in chart_lines(text)] == [0, *(round(100 * math.log(y), 3) for y in (1.05, 1.15, 1.1))]
    assert "It shows 1 of 2 timed cases." in text


def test_names_in_the_chart_are_only_words_and_stay_apart():
    text = markdown([compared(delta, model=model) for delta, model in ((0.1, 'a"]\n%%{'), (0.2, "a<@>"))])
    assert 'x-axis ["1. a", "2. a"]' in text


@pytest.mark.parametrize(("gains", "said"), [(3, "the cases that changed."), (30, "9 of 30 changed cases")])
def test_gains_do_not_hide_a_row_that_may_be_slower(gains, said):
    cases = [compared(-0.2 * (tokens <= gains), tokens=tokens) for tokens in range(1, 40)]
    cases += [compared(delta, half_width=0.6, tokens=tokens) for delta, tokens in ((0.4, 40), (-0.4, 41))]
    screen = above_the_fold(markdown(cases))
    assert [row["Change"] for row in rows(screen) if row["Verdict"] != "faster"] == ["+40.00%"]
    assert (said in screen, "It also has 1 that may be slower." in screen) == (True, True)


def test_serving_gains_do_not_hide_a_case_that_may_be_slower():
    gain = {"verdict": "faster", "delta": -0.2, "low": -0.21, "high": -0.19}
    served = [row | gain | {"case": f"c{n}"} for n in range(14) for row in MIXED.rows if row["kind"] == "serving"]
    served[-1] |= {"verdict": "unresolved", "delta": 0.1, "low": -0.01, "high": 0.2}
    assert rows(above_the_fold(render(replace(MIXED, rows=served), "markdown")))[-1]["name"] == ["c13"]


@pytest.mark.parametrize(("delta", "open_rows"), [(-0.004, 10), (-0.1, 0)])
def test_stages_are_open_if_they_are_all_that_changed_and_gains_hide_no_slower_one(delta, open_rows):
    cases = [compared(delta, tokens=tokens) for tokens in range(1, 31)]
    stages = [case | compared(-0.3) | {"case": case["case"], "name": "sort", "share": -0.004} for case in cases]
    stages += [compared(0.05) | {"name": "sum", "share": 0.001}]
    text = markdown(cases, details=[stage | {"metric": "stage_us"} for stage in stages])
    assert sum("Stage" in row for row in rows(above_the_fold(text))) == open_rows
    assert [row["Change"] for row in rows(text) if row.get("Verdict") == "slower"] == ["+5.00%"]


@pytest.mark.parametrize(
    ("scopes", "span"),
    [
        ([None], "expert ids to summed output, in"),
        (["block"], "hidden states to hidden states, in"),
        ([None, "block"], "expert ids to summed output (with scope=block, the whole block), in"),
    ],
)
def test_the_method_says_what_a_call_spans(scopes, span):
    assert f"from {span}" in next(method_notes([{"scope": scope} for scope in scopes], H200))
