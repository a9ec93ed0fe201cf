"""`moebench tune` in the test's own process, and what it leaves behind."""

import json
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from commands import Done

from moebench.cli import cli


def tune(*arguments):
    with mock.patch("moebench.report.render.section_plots", return_value=[]):  # they would take most of the time
        result = CliRunner().invoke(cli, ["tune", *map(str, arguments)], catch_exceptions=False)
    return Done(result.exit_code, result.stdout, result.stderr)


def journal(folder, kind=None):
    """Of whole lines only."""
    file = Path(folder, "trials.jsonl")
    entries = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else ())
    return [entry for entry in entries if kind in (None, entry["kind"])]


def tables(folder):
    return {file.name: json.loads(file.read_text()) for file in Path(folder, "configs").iterdir()}
