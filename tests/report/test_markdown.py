import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report.awkward import TEXT, full_of
from report.documents import broken, compared, comparison_of, measured, render, run_of, typical_comparison, typical_run

from moebench.report.kernel.launches import short_names
from moebench.report.text import QUOTED_CODE, line
from moebench.results.records import SideRecord

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.mark.parametrize("make", [typical_run, typical_comparison])
def test_golden(make):
    """To accept a change, run with MOEBENCH_UPDATE_GOLDEN=1 and read the diff."""
    path, text = Path(__file__).parent / "golden" / f"{make.__name__}.md", render(make(), "markdown")
    if os.environ.get("MOEBENCH_UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


def structure(markdown):
    """Every element that is not text or a code span."""
    tokens = [token for block in PARSER.parse(markdown) for token in [block, *(block.children or [])]]
    kept = [token for token in tokens if token.type not in ("text", "code_inline")]
    return [(token.type, token.content if token.type.startswith("html") else token.info) for token in kept]


@pytest.mark.parametrize("is_comparison", [False, True])
def test_awkward_text_adds_no_element_and_notifies_nobody(is_comparison):
    markdown = render(full_of(TEXT, is_comparison), "markdown")
    assert structure(markdown) == structure(render(full_of("plain", is_comparison), "markdown"))
    blocks = PARSER.parse(markdown)
    prose = " ".join(child.content for block in blocks for child in block.children or [] if child.type == "text")
    assert not re.search(r"@|#12|GH-3|://|www\.|\$|:tada:", prose)
    (chart,) = [block.content for block in blocks if block.info == "mermaid"]
    assert "octocat" not in chart


@settings(max_examples=120)
@given(st.lists(st.sampled_from([*"\\`|*_-+=#<>[]()!&~.:1a \n", "```", "1.", "&lt;", "<b>"]), min_size=1).map("".join))
def test_any_text_reads_back_from_a_cell_and_a_list(text):
    expected = QUOTED_CODE.sub(r"\1\2\3", line(text))
    blocks = PARSER.parse(render(comparison_of([broken(text)], notes=[text]), "markdown"))
    inlines = [block.children for block in blocks if block.type == "inline"]
    read = ["".join(child.content for child in children) for children in inlines]
    assert not expected or read.count(expected) >= 2


def test_what_a_reason_has_in_backticks_is_shown_as_code():
    reason = "Run `pip install a|b`, or see @me (the key `timeout`) (`<x>`)."
    document = comparison_of([broken(reason)], notes=[reason])
    inlines = [block.children for block in PARSER.parse(render(document, "markdown")) if "pip" in block.content]
    spans = [[child.content for child in children if child.type == "code_inline"] for children in inlines]
    assert spans == [["pip install a|b", "@me", "timeout", "<x>"]] * 2
    marked = "Run <code>pip install a|b</code>, or see @me (the key <code>timeout</code>) (<code>&lt;x&gt;</code>)."
    assert render(document, "html").count(marked) == 2


def test_thousands_of_rows_shed_the_least_important_first():
    rows = [compared(0.02 + n * 1e-5 if n % 2 else 0.0, tokens=n) for n in range(3_000)] + [broken(model="last")]
    markdown = render(comparison_of(rows, warnings=["a warning"], notes=["the method"]), "markdown")
    assert 60_000 < len(markdown) <= 65_536
    kept = (
        "illegal memory",
        "CUDA error",
        "| 2999 |",
        "a warning",
        "the method",
        "```mermaid",
        "moebench ab quick",
    )
    assert [text for text in kept if text not in markdown] == []
    assert 'Left out: the end of "More changed cases: 1,490 slower"; all of "Other cases' in markdown
    assert "| same |" not in markdown


def test_unchanged_rows_go_before_any_explanation():
    rows = [compared(0.05 if n < 40 else 0.0, tokens=n) | {"notes": [f"note {n} " * 9]} for n in range(2_000)]
    markdown = render(comparison_of(rows), "markdown")
    assert markdown.count(": slower**") == 40
    assert 'Left out: the end of "Other cases: 1,960 same".' in markdown
    assert markdown.count("<details>") == markdown.count("</details>") == 4


def test_many_broken_cases_do_not_hide_a_slower_one():
    markdown = render(comparison_of([broken(tokens=n) for n in range(3_000)] + [compared(0.5, model="x")]), "markdown")
    assert len(markdown) <= 65_536
    assert "| +50.00% |" in markdown


@pytest.mark.parametrize("is_comparison", [False, True])
@pytest.mark.parametrize("unit", ["🙂", "` ", "|@"])
def test_huge_text_fits(unit, is_comparison):
    markdown = render(full_of(unit * 70_000, is_comparison), "markdown")
    assert len(markdown.encode("utf-16-le")) // 2 <= 65_536
    assert "**crashed**" in markdown


def test_signatures_are_shortened_only_while_they_stay_distinct():
    alike = [f"void vllm::sum<int>({kind}*)" for kind in ("int", "long")]
    expected = {
        "void vllm::moe::(anonymous namespace)::sort<c10::Half, 2>(int const*, int)": "sort<Half, 2>",
        "void act<float, &(float silu(float))>(float*)": "act<float…",
        "Memcpy DtoD (Device -> Device)": "Memcpy DtoD (Device -> Device)",
        "aten::add": "aten::add",
    }
    assert short_names([*expected, *alike]) == expected | {name: name for name in alike}


def test_instances_of_one_template_are_shown_from_where_they_differ():
    types = ", ".join(["1125899906909960l"] * 4)
    names = [f"void marlin_moe::Marlin<{types}, {tile}, 4>(int4 const*, int4*)" for tile in ("128, true", "128, false")]
    assert list(short_names(names).values()) == ["Marlin<…, true, 4>", "Marlin<…, false, 4>"]
    dense = names[0].replace("marlin_moe::", "marlin::")
    expected = ["marlin_moe::Marlin<…, true, 4>", "Marlin<…, false, 4>", "marlin::Marlin<…, true, 4>"]
    assert list(short_names([*names, dense]).values()) == expected


def test_a_huge_run_sheds_launches_before_times():
    markdown = render(run_of([measured(tokens=n) for n in range(600)]), "markdown")
    assert len(markdown) <= 65_536
    assert "| 599 | 21.30 |" in markdown
    assert 'Left out: the end of "Launches of each call".' in markdown


def test_the_chart_never_fills_a_gap_with_another_case():
    rows = [compared(0.2, tokens=1), compared(0.3, tokens=8), compared(0.05, model="other", tokens=1)]
    markdown = render(comparison_of([*rows, broken(model="other", tokens=8)], margin=None), "markdown")
    zero, _, _, estimates = re.findall(r"line \[(.*)\]", markdown)
    assert (zero, estimates) == ("0.000, 0.000", "0.263, 0.379")  # log2 of 1.2 and 1.3
    assert "shows 2 of 3 timed cases" in markdown


@pytest.mark.parametrize("count", [1, 2])
def test_a_single_case_is_not_given_a_second_interval_as_its_mean(count):
    rows = [compared(0.02, half_width=0.03, tokens=tokens) for tokens in range(1, count + 1)]
    document = comparison_of(rows, geomean={"delta": 0.02, "low": 0.01, "high": 0.03, "rows": count})
    assert ("Geometric mean" in render(document, "markdown")) == (count > 1)


def test_an_also_side_is_named_by_its_ref():
    sides = [SideRecord(name="also-1", ref="v1", commit="ab" * 20)]
    assert "- Also: v1 at abababababab\n" in render(comparison_of([compared()], sides=sides), "markdown")
