"""Stored runs after an editor, another system or a careless hand has had them."""

import copy
import json
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from report.documents import render

from moebench.cli import cli
from moebench.compare.build import compare_results, document_of
from moebench.errors import InputError
from moebench.report.sources import read_document
from moebench.results import store
from moebench.results.records import CaseRecord, Header, Outcome, Record, SideRecord

RESULTS = Path(__file__).parents[2] / "results"


def first_case(name):
    header = json.loads((RESULTS / name / "run.json").read_text())
    case = header["cases"][0]
    lines = (RESULTS / name / "records.jsonl").read_text().splitlines()
    return {"header": header | {"cases": [case]}, "records": [json.loads(x) for x in lines if f'"{case["name"]}"' in x]}


RUNS = [first_case("h200-versus-vllm"), first_case("h200-identical")]


def save(folder, run, change=str, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    lines = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in run["records"])
    (folder / "run.json").write_bytes(change(json.dumps(run["header"], indent=1)).encode(encoding))
    (folder / "records.jsonl").write_bytes(change(lines).encode(encoding))
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", " \n\n"])
def test_any_encoding_and_line_end_gives_the_same_rows(tmp_path, encoding, end):
    saved = save(tmp_path / "é [1] x", RUNS[1], lambda text: text.replace("\n", end), encoding)
    (row,) = read_document(saved).rows
    assert row == read_document(save(tmp_path / "clean", RUNS[1])).rows[0]
    assert (row["verdict"], row["pairs"], round(row["base"], 2)) == ("same", 8, 20.98)


def test_nothing_is_added_to_or_cut_from_records_that_are_not_utf8(tmp_path):
    before = (save(tmp_path, RUNS[0], encoding="utf-16") / "records.jsonl").read_bytes()
    with pytest.raises(InputError, match="Save it as UTF-8"), store.recording(tmp_path, store.read_header(tmp_path)):
        pass
    assert (tmp_path / "records.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"margin": 0.01', '"margin": 0.01, "margin": 0.5', r"run\.json:1: 'margin' is given twice"),
        ('"replicate":5', '"replicate":5,"replicate":6', r"records\.jsonl:6: 'replicate' is given twice"),
        ('"tokens": 1', '"tokens": "1"', "has the tokens '1'"),
        ('"name": "pr"', '"name": "new"', r"its sides \(base, new\) do not suit its rule"),
        (
            '"samples_us":[',
            '"samples_us":[0,',
            r"jsonl:1: damaged record: sides\.base\.samples_us\.0: .* greater than 0",
        ),
        ('"replicate":7', '"replicate":"last"', r"records\.jsonl:8: damaged record: replicate"),
    ],
)
def test_an_edit_that_changes_the_meaning_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_document(save(tmp_path, RUNS[1], lambda text: text.replace(old, new).rstrip()))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list) and path[-1:] not in (("files",), ("config",), ("packages",)):
        for key in value if isinstance(value, dict) else range(len(value))[:2]:
            yield from places(value[key], (*path, key))


EDITS = [(number, path) for number, run in enumerate(RUNS) for path in places(run) if len(path) > 1]
VALUES = ["removed", None, 0, -1, 1e300, "", "text", [], {}, [1], True]


def edited(original, path, value):
    parent = whole = copy.deepcopy(original)
    for key in path[:-1]:
        parent = parent[key]
    if value == "removed":
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return whole


@settings(max_examples=80)
@given(st.sampled_from(EDITS), st.sampled_from(VALUES))
def test_any_edit_gives_a_report_or_a_message(tmp_path_factory, edit, value):
    number, path = edit
    folder = save(tmp_path_factory.getbasetemp() / "edited", edited(RUNS[number], path, value))
    with suppress(InputError):
        documents = [read_document(folder)]
        if number == 0:
            documents.append(compare_results([store.read_run(folder)], [store.read_run(folder)], 0.01, ""))
        for document in documents:
            assert all(document.headline in render(document, to) for to in ("table", "markdown", "json"))


@pytest.mark.parametrize("key", ["server", "routing", "concurrency", "requests", "speculative"])
def test_a_serving_case_may_lack_a_key_but_not_have_it_of_another_type(tmp_path, key):
    folder = Path(__file__).parent / "frozen" / "1-serving-ab"
    records = [json.loads(line) for line in (folder / "records.jsonl").read_text().splitlines()]
    run = {"header": json.loads((folder / "run.json").read_text()), "records": records}
    place = [case["kind"] for case in run["header"]["cases"]].index("serving")
    path = ("header", "cases", place, "sides", "base", key)
    document = read_document(save(tmp_path, edited(run, path, "removed")))
    assert document.headline == read_document(folder).headline
    with pytest.raises(InputError, match=rf"has the {key} \[1\]"):
        read_document(save(tmp_path, edited(run, path, [1])))


def test_a_number_in_quotes_is_still_read(tmp_path):
    quoted = save(tmp_path / "quoted", RUNS[1], lambda text: text.replace('"replicate":5', '"replicate":"5"'))
    assert read_document(quoted).rows == read_document(save(tmp_path / "clean", RUNS[1])).rows


OUTCOMES = st.builds(
    Outcome, status=st.just("ok"), reason=st.text(max_size=5), samples_us=st.lists(st.floats(1e-3, 1e9), max_size=3)
)
NAMES = ["a", 'a"b', "a\\", "é\n\u2028", ""]


@given(st.lists(st.tuples(st.sampled_from(NAMES), OUTCOMES), max_size=5))
def test_what_is_appended_is_read_back_by_case_and_in_order(tmp_path_factory, written):
    cases = [CaseRecord(name=name, kind="kernel", sides={"run": {}}) for name in NAMES]
    header = Header(moebench="0", created="", command=[], scenarios={}, sides=[SideRecord(name="run")], cases=cases)
    records = [Record(case=name, replicate=n, sides={"run": outcome}) for n, (name, outcome) in enumerate(written)]
    with store.recording(folder := tmp_path_factory.mktemp("run"), header) as recorder:
        for record in records:
            recorder.append(record)
    assert dict(store.read_run(folder).records) == {name: [r for r in records if r.case == name] for name, _ in written}


def on_cards(run, *cards):
    return run | {"records": [record | {"card": cards[n % len(cards)]} for n, record in enumerate(run["records"])]}


def test_rows_name_their_cards_and_a_note_counts_several(tmp_path):
    def said(document):
        return document.rows[0]["cards"], [note for note in document.notes if "cards" in note]

    assert said(read_document(save(tmp_path / "old", RUNS[1]))) == (None, [])
    assert said(read_document(save(tmp_path / "a", on_cards(RUNS[0], "a")))) == (["a"], [])
    spread = read_document(save(tmp_path / "two", on_cards(RUNS[1], "b", "a")))
    assert said(spread) == (["a", "b"], ["Measured on 2 cards; each pair shared one card."])
    assert "Measured on 2 cards" in render(spread, "table")
    base, pr = store.read_run(tmp_path / "a"), store.read_run(save(tmp_path / "b", on_cards(RUNS[0], "b")))
    note = "Measured on 2 cards; a difference between times may be one between cards."
    assert said(compare_results([base], [pr], 0.01, "")) == (["a", "b"], [note])


def test_serving_rows_name_their_cards():
    case = CaseRecord(name="s", kind="serving", sides={"run": {"server": "vllm"}})
    header = Header(moebench="0", created="", command=[], scenarios={}, sides=[SideRecord(name="run")], cases=[case])
    record = Record(case="s", replicate=0, card="a", sides={"run": Outcome(status="crashed")})
    assert document_of(store.Run(header, {"s": [record]})).rows[0]["cards"] == ["a"]


def test_records_of_a_renamed_case_are_not_dropped_in_silence(tmp_path):
    run = copy.deepcopy(RUNS[0])
    run["header"]["cases"][0]["name"] = "mine"
    (warning,) = read_document(save(tmp_path, run)).warnings
    assert "run.json does not list" in warning
    assert run["records"][0]["case"] in warning


def test_a_large_run_is_drawn_again_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("moebench.cli.report"), "MOST_DRAWN", 0)
    folder = save(tmp_path, RUNS[0] | {"records": []})
    assert f"add --out {folder}" in CliRunner().invoke(cli, ["report", str(folder)]).stderr
    assert "</html>" in CliRunner().invoke(cli, ["report", str(folder), "--to", "html"]).stdout
    assert not list(folder.glob("report.*"))
    assert CliRunner().invoke(cli, ["report", str(folder), "--out", str(folder)]).stderr == ""
    assert (folder / "report.html").exists()


def test_a_run_is_listed_with_a_command_that_can_be_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("results").mkdir()
    header = RUNS[0]["header"] | {"command": ["moebench", "run", "--set", "tokens=[1, 8]"]}
    save(Path("results/mine"), RUNS[0] | {"header": header})
    assert "1 case: moebench run --set 'tokens=[1, 8]'" in " ".join(CliRunner().invoke(cli, ["list"]).stdout.split())
