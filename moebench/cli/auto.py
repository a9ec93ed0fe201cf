"""The scenario `auto` of `moebench ab`."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from moebench.auto.plan import Planner, likely_time, scenario_text
from moebench.cli.measuring import Invocation, read_invocation
from moebench.cli.options import Arguments
from moebench.errors import InputError, JobError
from moebench.files import write_whole
from moebench.results import store
from moebench.runner.request import RunRequest
from moebench.scenario.reader import parse_assignments
from moebench.scenario.source import open_scenario
from moebench.sides.side import Side
from moebench.sides.versions import Version

AUTO = "auto"
_SETS_BACKEND = re.compile(r"\s*backend\s*=")


def read_auto(options: Arguments) -> tuple[Invocation, bool]:
    """What is asked apart from `auto`, and whether that is still to be planned. A resumed run keeps its plan."""
    names = tuple(name for name in options["scenarios"] if name != AUTO or Path(name).is_file())
    if names == options["scenarios"]:
        asked = read_invocation("ab", options)
        if options["serving"] and not asked.resumes:
            raise InputError("--serving adds a case to the scenario `auto`. Name that, or a serving scenario.")
        return asked, False
    asked = read_invocation("ab", options | {"scenarios": ()})
    if asked.resumes:
        return asked, False
    if options["placement"].ray:
        raise InputError("`auto` probes on this machine. Write its scenario with --dry-run, then give that to --ray.")
    return replace(asked, scenarios=list(map(open_scenario, names))), True


def with_plan(
    asked: Invocation, options: Arguments, versions: list[Version], sides: list[Side], say: Callable[[str], None]
) -> Invocation:
    """The scenario is written into the run's folder."""
    old, new = (version.snapshot for version in versions[:2])
    if not (old and new):
        raise InputError("`auto` chooses cases from a diff, so it needs a git repository. Name a scenario instead.")
    overrides = parse_assignments("--set", asked.overrides) | versions[1].request.settings
    plan = Planner(sides[0], sides[1], (old, new), overrides, options["placement"].gpus, say).plan(options["serving"])
    if not plan.changed:
        advice = "Name a scenario instead, or steer the probe with --set."
        if not asked.scenarios:
            raise JobError(f"`auto` found no case that reaches the change. {' '.join(plan.notes)} {advice}")
        say(f"`auto` adds no case. {' '.join(plan.notes)}")
        return asked
    if not asked.scenarios:  # the plan has it already, and its controls may need another
        asked = replace(asked, overrides=tuple(text for text in asked.overrides if not _SETS_BACKEND.match(text)))
    elif "backend" in overrides:
        plan.controls = [each for each in plan.controls if each.keys["backend"] != "torch"]
    text, folder = scenario_text(plan), options["out"] or store.new_folder("ab")
    file = _write(folder, text)
    for row in text.splitlines()[1:]:
        say(row)
    say(f"The plan is in {file}. To change it, edit that file and give it in place of `auto`.")
    return replace(asked, scenarios=[open_scenario(str(file)), *asked.scenarios], folder=folder)


def say_time(request: RunRequest, say: Callable[[str], None]) -> None:
    say(likely_time([case.kind for case in request.possible_cases()]))


def _write(folder: Path, text: str) -> Path:
    """Never over a plan that was edited. git must not see it, or --resume would find the working tree changed."""
    folder.mkdir(parents=True, exist_ok=True)
    files = (folder / f"{AUTO}{suffix}.yaml" for suffix in chain([""], (f"-{number}" for number in count(2))))
    file = next(file for file in files if not file.exists() or file.read_bytes() == text.encode())
    write_whole(file, text)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text(f"/.gitignore\n/{AUTO}*.yaml\n")
    return file
