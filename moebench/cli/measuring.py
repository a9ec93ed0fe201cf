"""What `run`, `ab` and `tune` share: finding the scenarios and the folder, measuring, and reporting."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Thread

import click

from moebench.cli.options import Arguments
from moebench.cli.progress import ProgressDisplay
from moebench.cluster.placement import open_executor
from moebench.compare.build import document_of
from moebench.compare.stopping import stopping_rules
from moebench.compare.verdict import DEFAULT_LOOKS, EARLY_LOOKS, SERVING_LOOKS
from moebench.errors import InputError
from moebench.report.render import PAGES, Report
from moebench.results import store
from moebench.results.records import Rule
from moebench.runner.execute import dry_run, execute
from moebench.runner.request import RunRequest
from moebench.scenario.case import of_kind
from moebench.scenario.source import DEFAULT, Scenario, open_scenario
from moebench.sides.side import Side
from moebench.tuning import folder as tuning


@dataclass(frozen=True)
class Invocation:
    """What to measure, and where it goes."""

    label: str  # the command's name
    scenarios: list[Scenario]
    overrides: tuple[str, ...]
    folder: Path | None
    resumes: bool  # that folder holds what is to be continued

    @property
    def words(self) -> list[str]:
        """The start of the command line that repeats the run."""
        settings = [word for override in self.overrides for word in ("--set", override)]
        return ["moebench", self.label, *(scenario.name for scenario in self.scenarios), *settings]


def read_invocation(label: str, options: Arguments) -> Invocation:
    """What is resumed supplies the scenarios and overrides that the command leaves out."""
    out, resume = (None, False) if options["dry_run"] else (options["out"], options["resume"])
    names, overrides, continued = options["scenarios"], options["overrides"], _continued(label, out, resume)
    if continued and not names:
        header = (tuning.read_header if label == "tune" else store.read_header)(continued)
        given = {text.partition("=")[0] for text in overrides}
        kept = (text for text in header.overrides if text.partition("=")[0] not in given)
        names, overrides = header.scenarios, (*kept, *overrides)
    texts = store.read_header(continued).scenarios if continued and store.is_run(continued) else {}
    scenarios = [open_scenario(name, texts.get(name)) for name in names or ("tuning" if label == "tune" else DEFAULT,)]
    return Invocation(label, scenarios, overrides, continued or out, bool(continued))


def _continued(label: str, out: Path | None, resume: bool) -> Path | None:
    """Without `--out`, that is the newest folder of the same command under results/."""
    what, header = ("tuning", tuning.HEADER) if label == "tune" else ("run", store.HEADER)
    if out is None:
        pattern = "*" if label == "tune" else f"{'[0-9]' * 8}-*-{label}*"
        newest = max(store.DEFAULT_PARENT.glob(f"{pattern}/{header}"), default=None) if resume else None
        if resume and not newest:
            raise InputError(f"--resume found no `moebench {label}` under results/. Name its folder with --out.")
        return newest and newest.parent
    if os.path.isfile(out / header):  # noqa: PTH113 - pathlib raises on a name that is too long
        if not resume:
            raise InputError(f"{out} already holds a {what}. Continue it with --resume, or name another folder.")
        return out
    # An empty file is what a shell leaves when it redirects the command's output.
    present = [
        name
        for name in (store.HEADER, tuning.JOURNAL, *PAGES)
        if (out / name).is_file() and (out / name).stat().st_size
    ]
    if label == "tune" and set(present) - set(PAGES):
        raise InputError(f"{out} already holds a run, but no {header}. Name another folder.")
    if page := next((name for name in present if name in PAGES), None):
        raise InputError(f"{out / page} belongs to no run, and would be replaced. Move it, or name another --out.")
    return None


def rule_of(options: Arguments) -> Rule:
    """Looks that the user names are the only ones."""
    looks, early = (options["looks"], None) if options["looks"] else (DEFAULT_LOOKS, EARLY_LOOKS)
    return Rule(margin=options["margin"] / 100, looks=looks, rows=0, early=early)


def serving_looks(launches: int | None, asked: Invocation) -> tuple[int, ...]:
    """A resumed run keeps its own, if `--launches` is one of them or is not given."""
    stored = store.read_header(asked.folder).serving_rule if asked.folder and asked.resumes else None
    if stored and launches in (None, *stored.looks):
        return stored.looks
    return (launches,) if launches else SERVING_LOOKS


def rule_words(options: Arguments, launches: Sequence[str] = ()) -> list[str]:
    """Those of the command line that repeats the run."""
    margin = ["--margin", f"{options['margin']:g}"] if options["margin"] != 1 else []
    return [*margin, *launches, *(["--looks", ",".join(map(str, options["looks"]))] if options["looks"] else [])]


def show_plan(request: RunRequest, sides: list[Side], to: str) -> None:
    click.echo(Report(document_of(dry_run(request, sides))).text(to), nl=False)


def measure(asked: Invocation, request: RunRequest, sides: list[Side], progress: ProgressDisplay) -> Report:
    def choose_folder() -> Path:
        return asked.folder or store.new_folder(asked.label)

    if of_kind("kernel", request.possible_cases()):  # while the first workers start, the controller is idle
        Thread(target=lambda: [import_module(name) for name in ("scipy.special", "matplotlib.figure")]).start()
    continued = store.read_header(asked.folder) if asked.folder and asked.resumes else None
    rules = partial(stopping_rules, fewest_launches=request.fewest_launches)
    folder, run = execute(request, sides, choose_folder, open_executor, rules, progress, continued)
    progress.working_on("drawing the report")
    report = Report(document_of(run))
    report.write(folder)
    progress.say(f"Report and plots: {folder / 'report.md'}")
    return report
