"""What `run` and `ab` share: finding the scenarios and the folder, measuring, and reporting."""

from dataclasses import dataclass
from pathlib import Path

from moebench.cli.progress import ProgressDisplay
from moebench.compare.stopping import stopping_rule
from moebench.errors import InputError
from moebench.report.build import document_of
from moebench.report.render import PAGES, Report
from moebench.results import store
from moebench.results.records import Header
from moebench.runner.execute import Order, execute, existing_run
from moebench.runner.side import Side
from moebench.scenario.source import DEFAULT, Scenario, open_scenario


@dataclass(frozen=True)
class Target:
    """What to measure, and where it goes."""

    label: str  # the command's name
    scenarios: list[Scenario]
    overrides: tuple[str, ...]
    folder: Path | None
    continued: Header | None = None  # of the run in that folder

    @property
    def words(self) -> list[str]:
        """The start of the command line that repeats the run."""
        settings = [word for override in self.overrides for word in ("--set", override)]
        return ["moebench", self.label, *(scenario.name for scenario in self.scenarios), *settings]


def find_target(
    label: str, names: tuple[str, ...], overrides: tuple[str, ...], out: Path | None, resume: bool
) -> Target:
    continued = existing_run(out, resume, label)
    if out and not continued:
        refuse_to_replace_report(out)
    header = store.read_header(continued) if continued else None
    if header and not names:
        names = tuple(header.scenarios)
        overrides = (*(kept for kept in header.overrides if kept not in overrides), *overrides)
    return Target(label, [open_scenario(name) for name in names or (DEFAULT,)], overrides, continued or out, header)


def refuse_to_replace_report(folder: Path) -> None:
    """For a folder without a run. An empty file is what a shell leaves when it redirects the command's output."""
    for file in (folder / name for name in PAGES):
        if file.is_file() and file.stat().st_size:
            raise InputError(f"{file} belongs to no run, and would be replaced. Move it, or name another --out.")


def measure(target: Target, order: Order, sides: list[Side], progress: ProgressDisplay) -> Report:
    folder, run = execute(
        order, sides, lambda: target.folder or store.new_folder(target.label), stopping_rule, progress, target.continued
    )
    progress.working_on("drawing the report")
    report = Report(document_of(run))
    report.write(folder)
    progress.say(f"Report and plots: {folder / 'report.md'}")
    return report
