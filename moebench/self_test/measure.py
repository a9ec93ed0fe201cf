"""Measures the self-test's cases by the same path as `moebench ab`."""

from dataclasses import dataclass

from moebench.cluster.placement import open_executor
from moebench.compare.stopping import stopping_rules
from moebench.host.scratch import scratch_folder
from moebench.results.records import BASE, ONLY, PR, Rule, SideRecord
from moebench.results.store import Run
from moebench.runner.execute import execute
from moebench.runner.kernel.checkup import measure_spin_rate
from moebench.runner.request import RunRequest
from moebench.runner.state import Progress
from moebench.self_test.cases import known_cases, scenario_of, variables_of
from moebench.sides.side import Side

MARGIN = 0.01
LOOKS = (6, 12)  # processes on an H200 differ by about 0.25%, so this many pairs resolve the margin


@dataclass(frozen=True)
class Measurement:
    run: Run
    spin_rate: float | None  # a GPU's, in cycles a second of the host's clock


def measure(python: str, progress: Progress) -> Measurement:
    folder = scratch_folder()  # so that no file of the user's is on a worker's path
    spin_rate = measure_spin_rate(Side(SideRecord(name=ONLY), python, folder), progress.say)
    cases = known_cases(spin_rate)
    sides = [Side(SideRecord(name=name), python, folder, variables_of(name, cases)) for name in (BASE, PR)]
    command, rule = ["moebench", "doctor", "--self-test"], Rule(margin=MARGIN, looks=LOOKS, rows=0)
    request = RunRequest([scenario_of(cases)], (), {side.name: {} for side in sides}, command, rule=rule)
    _, run = execute(request, sides, scratch_folder, open_executor, stopping_rules, progress)
    return Measurement(run, spin_rate)
