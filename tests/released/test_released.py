"""The first release's flags, keys, exit statuses and outputs. It wrote every pin itself: never edit one."""

import csv
import io
import json
import re
from unittest import mock

import pytest
from released.interface import COMMANDS, HERE, copy_runs, output, parameters, scenario_keys
from report.reading import above_the_fold, rows, sentences
from results.test_frozen import assert_holds

PINS = json.loads((HERE / "interface.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with mock.patch("moebench.report.render.section_plots", return_value=[]):  # they would take most of the time
        yield copy_runs(tmp_path_factory.mktemp("released"))


def pinned(name, form):
    return (HERE / "outputs" / f"{name}.{form}").read_text()


def test_every_command_takes_the_flags_that_it_took():
    now = parameters()
    for command, flags in PINS["parameters"].items():
        for flag, facts in flags.items():
            if (command, flag) == ("ab", "--launches"):  # without it, launches now go on until the rows are settled
                facts = facts | {"default": None}
            choices = facts["type"].get("choices", ())
            assert set(choices) <= set(now[command][flag]["type"].get("choices", ())), (command, flag)
            assert_holds(now[command][flag], facts | ({"type": {}} if choices else {}), f"{command} {flag}")


def test_every_scenario_key_is_still_known():
    for kind, keys in PINS["scenario_keys"].items():
        assert set(keys) <= set(scenario_keys()[kind])


@pytest.mark.parametrize("name", COMMANDS)
def test_text_and_exit_status_are_unchanged(runs, name):
    is_comparison = json.loads(pinned(name, "json"))["is_comparison"]
    for form in ("table",) if is_comparison else ("table", "markdown"):
        done = output(runs, name, form)
        assert (done.status, done.stdout) == (PINS["statuses"][name], pinned(name, form))


@pytest.mark.parametrize("name", [name for name in COMMANDS if json.loads(pinned(name, "json"))["is_comparison"]])
def test_the_markdown_of_a_comparison_still_says_all_that_it_said(runs, name):
    """Its layout is for people, and may change. Every cell stays in its row and column, and every sentence stays."""
    done, before = output(runs, name, "markdown"), pinned(name, "markdown")
    assert (done.status, done.stdout.splitlines()[0]) == (PINS["statuses"][name], before.splitlines()[0])
    old, new = rows(before), rows(done.stdout)
    assert len(old) >= len({row["case"] for row in json.loads(pinned(name, "json"))["rows"]})
    for row in old:
        assert any({key: cell for key, cell in row.items() if cell}.items() <= other.items() for other in new), row
    said = re.sub(r"speed-up \S+, change ", "", "\n".join(sentences(done.stdout)))  # the mean gained its speed-up
    assert [text for text in sentences(before) if re.sub(r"^\(\d+\) ", "", text) not in said] == []
    warnings = re.findall(r"^> .*", before, re.MULTILINE)
    assert [line for line in warnings if line not in above_the_fold(done.stdout)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_json_and_csv_only_gain_keys(runs, name):
    assert_holds(output(runs, name, "json").json, json.loads(pinned(name, "json")))
    now, before = (
        csv.DictReader(io.StringIO(text)) for text in (output(runs, name, "csv").stdout, pinned(name, "csv"))
    )
    if name not in ("1-serving-ab", "mixed-ab", "compare-several", "compare-unmatched"):  # those hold both kinds of row
        assert now.fieldnames[: len(before.fieldnames)] == before.fieldnames
    assert_holds(list(now), [{key: cell for key, cell in row.items() if cell} for row in before])  # JSON pins the nulls
