"""Runs that earlier versions stored. Never edit or regenerate one: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import pytest

import moebench
from moebench.compare.build import compare_results
from moebench.report.render import Report
from moebench.report.sources import read_document
from moebench.results import store
from moebench.results.records import FORMAT_VERSION
from moebench.tuning import folder as tuning

FROZEN = Path(__file__).parent / "frozen"
RUNS = store.stored_runs(FROZEN)
KINDS = {"run", "ab", "serving-run", "serving-ab", "tune"}
PROSE = ("reason", "notes", "warnings", "differences")


def assert_holds(now, stored, path=""):
    """Later versions may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value, f"{path}.{key}")
    elif isinstance(stored, list):
        for place, (one, other) in enumerate(zip(now, stored, strict=True)):
            assert_holds(one, other, f"{path}[{place}]")
    else:
        assert now == (pytest.approx(stored, rel=1e-6) if isinstance(stored, float) else stored), path


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_every_format_has_a_run_of_each_kind():
    assert {run.name for run in RUNS} >= {f"{n}-{kind}" for n in range(1, FORMAT_VERSION + 1) for kind in KINDS}


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_a_stored_run_opens_whole_and_gives_the_rows_that_it_gave(folder):
    run = store.read_run(folder)
    assert_holds(run.header.model_dump(mode="json"), json.loads((folder / store.HEADER).read_text()))
    records = {(r.case, r.replicate): r.model_dump(mode="json") for own in run.records.values() for r in own}
    for stored in lines(folder / store.RECORDS):
        assert_holds(records[stored["case"], stored["replicate"]], stored)

    expected, report = lines(folder / "rows.jsonl"), Report(read_document(folder))
    rows = json.loads(report.text("json"))["rows"]
    assert_holds(rows, [{key: value for key, value in row.items() if key not in PROSE} for row in expected])
    assert [[bool(row.get(key)) for key in PROSE] for row in rows] == [
        [bool(r.get(k)) for k in PROSE] for r in expected
    ]
    assert list(moebench.load(folder)["case"]) == [row["case"] for row in expected]
    assert report.document.headline in report.text("markdown").replace("*", "")


@pytest.mark.parametrize("folder", sorted(FROZEN.glob("*-tune")), ids=lambda folder: folder.name)
def test_a_stored_search_opens_whole(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    with tuning.open_journal(copy, tuning.read_header(copy)) as journal:
        assert_holds([entry.model_dump(mode="json") for entry in journal.entries], lines(folder / "trials.jsonl"))


def test_the_time_of_a_new_run_counts_the_pairs_that_it_must_make_again():
    row = read_document(FROZEN / "1-ab").rows[1]
    records = [record for record in lines(FROZEN / "1-ab" / store.RECORDS) if record["case"] == row["case"]]
    seconds = 4 * sum(record["seconds"] + record["start_seconds"] for record in records) / len(records)
    assert row["reason"].startswith(f"3 of about 4 pairs needed, some {seconds:.0f} s in all")


@pytest.mark.parametrize("name", ["1-run", "1-serving-run"])
def test_the_advice_of_compare_shows_no_backticks_on_github(name):
    runs = [store.read_run(FROZEN / name)]
    markdown = Report(compare_results(runs, runs, 0.01, "moebench compare a b")).text("markdown")
    assert "moebench ab" in markdown
    assert "`` `" not in markdown
