import csv
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from report.awkward import TEXT, full_of
from report.documents import H200, compared, comparison_of, measured, render, run_of, typical_comparison, typical_run

from moebench.compare.document import Document
from moebench.errors import InputError
from moebench.report import sections
from moebench.report.render import FORMS
from moebench.results.records import SideRecord


def test_json_is_strict_and_has_the_documented_keys():
    rows = [compared() | {"delta": float("nan"), "base_launches": [{"time_us": float("inf")}]}]
    content = json.loads(render(comparison_of(rows), "json"), parse_constant=pytest.fail)
    assert content["rows"] == [rows[0] | {"delta": None, "base_launches": [{"time_us": None}]}]
    assert content["environment"]["device"] == "NVIDIA H200"
    assert set(content) >= {"headline", "warnings", "notes", "sides", "roofline", "command", "margin", "geomean"}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(text):
    (row,) = csv.DictReader(io.StringIO(render(comparison_of([compared(-0.05) | {"case": text}]), "csv")))
    assert row["case"] == "'" + text.replace("\r", "\n")
    assert (row["delta"], row["reason"]) == ("-0.05", "")
    assert json.loads(row["pr_launches"])[0]["name"] == "fused_moe_kernel"


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_a_narrow_terminal_loses_no_number(monkeypatch, columns):
    backends = ["triton", "vllm", "vllm-marlin", "kernels/a_very_long_file_name_indeed.py:fused_moe", "torch"]
    rows = [
        measured(1e6 * (n + 1) + tokens, backend=b, tokens=tokens) for n, b in enumerate(backends) for tokens in (1, 8)
    ]
    monkeypatch.setenv("COLUMNS", str(columns))
    text = render(run_of(rows), "table")
    words = text.split()
    assert [row["case"] for row in rows if f"{row['time_us']:,.0f}" not in words] == []
    assert [words.count(cell) for cell in ("80%", "3.44", "2.9e-3", "1,154", "3", "5.00×")] == [10] * 5 + [2]
    assert all(len(row) <= columns for row in text.splitlines() if re.match(r" +\d|─", row))
    assert "…" not in text


def test_a_comparison_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = render(typical_comparison(), "table")
    assert re.search(r"\n +8 +117.2 +107.7 +-8.12% +-8.52% to -7.71% +faster +ok\n", text)
    assert text.index("illegal memory access") < text.index("RuntimeError: CUDA error") < text.index("Verdict")


def test_a_run_names_its_kernels_and_gives_each_note_once():
    text = render(typical_run(), "table")
    assert text.count("power capped") == 1
    for fact in ("triton at tokens 1: decode", "tuned file E=128,N=768.json", "Phase: capture", "not run", "needs 90"):
        assert fact in text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_colour_is_for_terminals_only(monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert ("\x1b[" in render(typical_comparison(), "table")) == is_terminal


@pytest.mark.parametrize("is_comparison", [False, True])
def test_terminal_escapes_and_markup_stay_text(is_comparison):
    text = render(full_of(TEXT, is_comparison), "table")
    assert "[bold]r[/nope]" in text
    assert ":tada:" in text
    assert not re.search("[\x00\x07\x1b\u202e\ud800]", text)


def elements(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


@pytest.mark.parametrize("is_comparison", [False, True])
def test_the_page_is_self_contained_whatever_the_text(is_comparison):
    page = render(full_of(TEXT, is_comparison), "html")
    found = elements(page)
    assert not {tag for tag, _ in found} & {"script", "a", "link", "iframe"}
    assert [attributes["src"][:19] for _, attributes in found if "src" in attributes] == ["data:image/svg+xml;"] * 3
    assert page.count("<details>") == page.count("</details>")
    assert "&lt;script&gt;x&lt;/script&gt;" in page


@pytest.mark.parametrize("make", [typical_run, typical_comparison])
@pytest.mark.parametrize("to", ["table", "markdown"])
def test_any_key_may_be_null(make, to):
    document = make()
    for key in document.rows[0]:
        for step in (1, 2):
            rows = [row if n % step else row | {key: None} for n, row in enumerate(document.rows)]
            assert document.headline in render(replace(document, rows=rows), to)


@pytest.mark.parametrize("to", FORMS)
@pytest.mark.parametrize("is_comparison", [False, True])
@pytest.mark.parametrize("rows", [[], [{}], [dict.fromkeys(compared())]])
def test_a_document_with_nothing_in_it(rows, is_comparison, to):
    text = render(Document(is_comparison, "nothing", rows, [], None), to)
    assert text.startswith("case") if to == "csv" else "nothing" in text


@pytest.mark.parametrize("to", ["table", "markdown"])
def test_cases_alike_in_every_key_keep_a_row_each(to):
    rows = [measured(111.1) | {"case": "one"}, measured(222.2) | {"case": "two"}, measured(333.3), measured(444.4)]
    text = render(run_of(rows), to)
    assert all(str(row["time_us"]) in text for row in rows)


def test_sides_with_unlike_environments_show_both():
    newer = H200.model_copy(update={"torch": "2.14.0"})
    sides = [SideRecord(name="base", environment=H200), SideRecord(name="pr", environment=newer, env={"A": "1"})]
    text = render(comparison_of([compared()], sides=sides), "markdown")
    assert re.search(r"- Base: NVIDIA H200.*torch 2.13.0.*\n- PR: A=1; NVIDIA H200.*torch 2.14.0", text)


def test_a_kind_without_a_section_is_still_shown_and_a_section_is_one_line(monkeypatch):
    document = run_of([measured(), {"case": "chat", "kind": "other", "status": "ok", "ttft_ms": 184.04}])
    assert "| chat | other | ok | 184.0 |" in render(document, "markdown")
    monkeypatch.setitem(sections.SECTIONS, "other", sections.SECTIONS["kernel"])
    assert "**chat**" in render(document, "markdown")


def test_a_side_note_that_is_a_warning_is_said_once():
    sides = [SideRecord(name="pr", notes=["reuses built files", "a submodule is missing"])]
    text = render(comparison_of([], sides=sides, warnings=["a submodule is missing"]), "markdown")
    assert (text.count("reuses built files"), text.count("a submodule is missing")) == (1, 1)


def test_a_reviewer_gets_the_scenario_that_the_command_names():
    text = render(run_of([], scenarios={"mine.yaml": "tokens: [1, 8]\n"}), "markdown")
    assert "**mine.yaml**\n\n```text\ntokens: [1, 8]\n```" in text


def test_an_unknown_form_is_bad_input():
    with pytest.raises(InputError, match="Did you mean 'markdown'"):
        render(typical_run(), "markdwn")


def test_text_forms_import_no_heavy_library():
    script = (
        "import sys; from report.documents import render, typical_run\n"
        "for to in ('json', 'csv', 'markdown'): render(typical_run(), to)\n"
        "print(*sorted({'matplotlib', 'pandas', 'rich', 'numpy', 'torch'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent.parent, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"")
