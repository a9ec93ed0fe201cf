"""Slips on the command line end with status 2 and their cause."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from commands import as_process

from moebench.cli import cli

FILES = {
    "empty.json": "",
    "comma.json": '{"completed": 1,\n}',
    "comment.json": "// mine\n{}",
    "two.json": '{"hidden_size": 1}\n{}',
    "twice.json": '{"hidden_size": 1, "hidden_size": 2}',
    "deep.json": "[" * 100_000,
    "lost/records.jsonl": "",
    "report.md": "My own notes",
}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("report " + "x" * 300, "does not exist"),
        ("report lost", "it has no run.json"),
        ("report .", "Name one of the runs inside it: vast."),
        ("report empty.json", "empty.json is empty"),
        ("run batch-size --dry-run --set requests=8", "belongs to 'kind: serving'"),
        ("report comma.json", "comma.json:2: not valid JSON: a comma follows the last item"),
        ("report comment.json", "allows no comment"),
        ("report deep.json", "nested too deeply"),
        ("report huge.json", "limit of 1024 MiB"),
        ("report vast", "limit of 4096 MiB"),
        *((f"{command} --out .", "report.md belongs to no run") for command in ("run", "ab", "tune")),
        ("trace absent.npy t.safetensors", "absent.npy: cannot read it"),
        ("compare a-1 a-2 b-1 b-2", "Put each glob in quotes"),
        ("run --dry-run " + "x" * 300, "neither a file nor a shipped name"),
        ("run --dry-run quick.yaml", "Did you mean 'quick'?"),
        ("run --dry-run huge.json", "limit of 4 MiB"),
        ("run --dry-run --set model=empty.json", "the file is empty"),
        ("run --dry-run --set model=two.json", "two.json:2: not valid JSON: a second value"),
        ("run --dry-run --set model=twice.json", "'hidden_size' is given twice"),
    ],
    ids=lambda value: value[:40],
)
def test_a_slip_is_named(tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    Path("lost").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("vast").mkdir()
    Path("vast/run.json").symlink_to(Path(__file__).parents[2] / "results/h200-identical/run.json")
    for name, size in (("huge.json", 2**30), ("vast/records.jsonl", 2**32)):
        with Path(name).open("wb") as sparse:
            sparse.truncate(size + 1)
    done = CliRunner().invoke(cli, shlex.split(line), catch_exceptions=False)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


def test_help_is_whole_and_answers_to_h(tmp_path):
    """In a process of its own, since click keeps the help option that a command was first given."""
    assert "--dry-run" in as_process(tmp_path, "run", "-h").stdout
    summaries = CliRunner().invoke(cli, ["--help"]).stdout.partition("Commands:")[2]
    assert (summaries.count("."), "..." in summaries) == (len(cli.commands), False)


@pytest.mark.parametrize(("mishap", "status"), [(KeyboardInterrupt, 130), (OSError, 1)])
@pytest.mark.parametrize("command", ["run", "doctor"])
def test_resume_is_advised_only_where_it_exists(monkeypatch, command, mishap, status):
    def fail(**options):
        raise mishap

    monkeypatch.setattr(cli.commands[command], "callback", fail)
    done = CliRunner().invoke(cli, [command])
    assert (done.exit_code, "--resume" in done.stderr) == (status, command == "run")
