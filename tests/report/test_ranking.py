"""Backends ranked by their speed over triton, in one run and across runs."""

from dataclasses import replace
from pathlib import Path

import pytest
from report.documents import H200, measured, unmeasured

from moebench.compare.document import Document
from moebench.compare.ranking import ranked
from moebench.errors import InputError
from moebench.report.render import Report
from moebench.report.sections import section_plots
from moebench.report.sources import read_joined


def run(environment=H200, **times):
    """Each backend's times at 1 and at 512 tokens, where a word is a status."""
    rows = [
        unmeasured(time, "why", backend=name, tokens=tokens)
        if isinstance(time, str)
        else measured(time, backend=name, tokens=tokens)
        for name, own in times.items()
        for tokens, time in zip((1, 512), own, strict=True)
    ]
    return Document(False, "", rows, [], environment, command="moebench run backends")


def table(document):
    lines = [line for line in Report(document).text("markdown").splitlines() if line.startswith("| ")]
    rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines)
    return [row for row in rows if row[0] in ("triton", "vllm", "sglang", "humming")]


SKIPPED = ("skipped", "skipped")


def test_each_backend_is_held_to_the_triton_of_its_own_run():
    first = run(triton=(10, 100), vllm=(20, 50), sglang=SKIPPED, humming=SKIPPED)
    slower_card = run(triton=(20, 200), vllm=SKIPPED, sglang=(25, 62.5), humming=SKIPPED)
    document = ranked({"a": first, "b": slower_card})
    assert table(document) == [
        ["sglang", "1.60×", "0.800×", "3.20×"],
        ["triton", "1.00×", "1.00×", "1.00×"],
        ["vllm", "1.00×", "0.500×", "2.00×"],
    ]
    assert {row["backend"]: row["run"] for row in document.rows if row["speed"]} == {
        "triton": "a",
        "vllm": "a",
        "sglang": "b",
    }
    assert "triton itself took 2.00 times as long in b as in a" in document.warnings[0]
    assert "humming: why" in Report(document).text("markdown")


def test_a_size_that_one_backend_fails_counts_for_none_and_is_not_hidden_by_a_later_run():
    first, second = run(triton=(10, 100), vllm=(5, "wrong"), sglang=(8, 10)), run(triton=(10, 100), vllm=(5, 1))
    document = ranked({"a": first, "b": second})
    assert table(document)[:2] == [["vllm", "2.00×", "2.00×", "wrong"], ["sglang", "1.25×", "1.25×", "10.0×"]]
    assert not document.warnings and "Several runs measured vllm. The first of them counts." in document.notes


def test_repeats_and_runs_that_share_no_timed_triton_case_are_no_ranking():
    assert ranked({name: run(triton=(1, 2), vllm=(1, 2)) for name in "ab"}) is None
    assert ranked({"a": run(triton=(1, 2), vllm=(1, 2)), "b": run(triton=SKIPPED, sglang=(1, 2))}) is None


def test_other_cards_are_refused():
    other = run(H200.model_copy(update={"device": "NVIDIA H100"}), triton=(1, 2), vllm=(1, 2))
    with pytest.raises(InputError, match="a ran on NVIDIA H200 and b ran on NVIDIA H100"):
        ranked({"a": run(triton=(1, 2)), "b": other})


def test_the_plot_lists_the_fastest_first():
    three = run(triton=(10, 100), vllm=(20, "crashed"), sglang=(5, 200))
    for document in (three, ranked({"a": three, "b": run(triton=(10, 100))})):
        (plot,) = (plot for plot in section_plots(document) if plot.name == "ranking")
        texts = [(text.get_text(), text.get_weight()) for text in plot.figure.texts]
        assert [text for text, _ in texts if text[1:3] == ". "] == ["1. sglang", "2. triton", "3. vllm"]
        assert [text for text, weight in texts if weight == "bold" and "×" in text] == ["2.00×", "2.00×", "1.00×"]
    assert "ranking" not in [plot.name for plot in section_plots(replace(three, rows=three.rows[:4]))]


def test_a_triton_that_is_slower_in_one_format_of_many_is_a_warning():
    first, second = run(triton=(10, 100), vllm=(5, 50)), run(H200.model_copy(update={"torch": "9.9"}), triton=(10, 100))
    for own, time in ((first, 10), (second, 13)):
        own.rows.extend(measured(time if n == 3 else 10, backend="triton", format=f"f{n}") for n in range(9))
    document = ranked({"a": first, "b": second})
    assert "1.30 times as long in b as in a for qwen3-30b-a3b f3. " in document.warnings[0]
    context = Report(document).text("markdown").splitlines()[2]
    assert (H200.device in context, "torch" in context) == (True, False)


def test_a_backend_without_a_speed_is_explained():
    document = ranked({"a": run(triton=(10, "crashed"), vllm=(5, 50)), "b": run(triton=(10, 100))})
    assert table(document)[0] == ["vllm", "2.00×", "2.00×", "–", "(1)"]
    assert "(1) where it has no speed, it ran but triton did not" in Report(document).text("markdown")


def test_runs_that_cannot_be_ranked_are_told_what_a_ranking_needs():
    tests = Path(__file__).parents[1]
    with pytest.raises(InputError, match=r"in two of the runs.*To rank their backends"):
        read_joined(
            [
                str(tests / "released/runs/base-1"),
                str(tests / "released/runs/base-2"),
                str(tests / "results/frozen/1-serving-run"),
            ]
        )


def test_a_warning_names_its_run_unless_every_run_has_it():
    first, second = run(triton=(10, 100), vllm=(5, 50)), run(triton=(10, 100), sglang=(8, 10))
    document = ranked({"a": replace(first, warnings=["hot", "idled"]), "b": replace(second, warnings=["hot"])})
    assert document.warnings == ["hot", "a: idled"]
