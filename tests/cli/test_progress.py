"""The lines that a log gets."""

import time

from moebench.cli.progress import ProgressDisplay
from moebench.results.records import Record


def test_a_batch_is_counted_whole_and_its_start_is_part_of_the_time_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("rich.console.monotonic", time.monotonic)
    with ProgressDisplay() as progress:
        progress.plan(6)
        for replicate in range(3):
            now[0] = 898 + replicate
            progress.recorded(Record(case="a", replicate=replicate, sides={}))
        for _ in range(2):
            progress.working_on("starting a server")
            now[0] += 60
    assert capsys.readouterr().err == "3 of 6 measured, about 900 s left\n"
