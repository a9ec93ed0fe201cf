import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moebench.backends.tuned import FOLDER_VARIABLES
from moebench.cli.options import budget_option, looks_option, margin_option, measuring_options, placement_options
from moebench.errors import JobError

if TYPE_CHECKING:
    from moebench.cli.measuring import Target
    from moebench.runner.sides import Version

DEFAULT_SCENARIO = "tuning"
SEARCH_SHARE = 0.6  # of a budget; the comparison has the rest


@click.command(short_help="Search tile sizes, and compare old against new.")
@measuring_options
@click.option("--backend", type=click.Choice(list(FOLDER_VARIABLES)), help="Short for --set backend=NAME.")
@budget_option("For the search and the comparison together. Winners are still confirmed, and every case checked.")
@click.option("--from-scratch", is_flag=True, help="Search without the tuned file in force, then compare with it.")
@margin_option
@looks_option
@placement_options
def tune(**options: Any) -> None:
    """Search tile sizes, write the tuned file, and compare old against new.

    The default SCENARIO is `tuning`: the 18 batch sizes of vLLM's files.
    """
    from moebench.cli.measuring import measure
    from moebench.cli.outcome import conclude, show
    from moebench.cli.progress import ProgressDisplay
    from moebench.compare.verdict import DEFAULT_LOOKS
    from moebench.report.build import document_of
    from moebench.results import store
    from moebench.results.records import BASE, PR, Rule
    from moebench.runner import execute, sides
    from moebench.runner.machine import may_have_gpu
    from moebench.runner.side import find_interpreter
    from moebench.scenario.reader import Given
    from moebench.tuning import session
    from moebench.tuning.folder import TABLES
    from moebench.tuning.target import targets_of

    began, budget, here = time.monotonic(), options["budget"] or math.inf, Path.cwd().resolve()
    asked, from_scratch = _asked(options)
    request = sides.Request(find_interpreter("--python", options["python"]))
    with ExitStack() as held:
        versions, working = sides.resolve_versions(here, {BASE: request, PR: request}, True)
        backend = Given("vllm-triton" if sides.default_settings(working) else "triton", "the default backend", here)
        rule = Rule(margin=options["margin"] / 100, looks=options["looks"] or DEFAULT_LOOKS, rows=0)
        order = execute.Order(asked.scenarios, asked.overrides, {BASE: {}, PR: {}}, [], {"backend": backend}, rule)
        order = replace(order, placement=options["placement"])
        gpu = may_have_gpu() or bool(order.placement.ray)
        backends = sorted({target.backend for target in targets_of(order.cases(gpu), from_scratch)})
        order.check()
        if options["dry_run"]:
            order = replace(order, command=["moebench", "tune", *asked.words[2:]])
            show(document_of(execute.dry_run(order, sides.in_place(versions, here))), options["to"])
            return
        folder = asked.folder or store.new_folder("tune")
        variables = {FOLDER_VARIABLES[name]: str(folder.resolve() / TABLES) for name in backends}
        progress = held.enter_context(ProgressDisplay())
        versions = [versions[0], _with_variables(versions[1], variables)]
        old, new = sides.check_out(versions, working, here, None, held, progress.say)
        progress.working_on("searching")
        seconds = SEARCH_SHARE * budget - (time.monotonic() - began)
        tuning = session.tune_all(order, old, folder, from_scratch, seconds, held, progress.say)
        new.record.notes += [warning for tuned in tuning.results for warning in tuned.warnings]
        spent = time.monotonic() - began - tuning.waited_seconds
        order = replace(
            order,
            command=_ab_words(asked, backends, variables, options),
            budget_seconds=max(budget - spent, (1 - SEARCH_SHARE) * budget) if options["budget"] else None,
            placement=replace(order.placement, ray_gpu=tuning.device if order.placement.ray else None),
        )
        continued = store.read_header(folder) if store.is_run(folder) else None
        report = measure(replace(asked, folder=folder, continued=continued), order, [old, new], progress)
        if missed := session.unloaded(folder, order, tuning.results):
            raise JobError(f"{missed[0]} ran without reading its table in {folder / TABLES}, so the report is void.")
    conclude(report, options["to"])


def _asked(options: dict[str, Any]) -> tuple["Target", bool]:
    """With whether to search from scratch. A resumed tuning supplies what the command leaves out."""
    from moebench.cli.measuring import Target, refuse_to_replace_report
    from moebench.scenario.source import open_scenario
    from moebench.tuning.folder import existing_tuning, read_header

    names, from_scratch = options["scenarios"], options["from_scratch"]
    overrides = (*options["overrides"], *([f"backend={options['backend']}"] if options["backend"] else []))
    continued = None if options["dry_run"] else existing_tuning(options["out"], options["resume"])
    if options["out"] and not (continued or options["dry_run"]):
        refuse_to_replace_report(options["out"])
    if continued and not names:
        header = read_header(continued)
        names, from_scratch = header.scenarios, from_scratch or header.from_scratch
        overrides = (*(kept for kept in header.overrides if kept not in overrides), *overrides)
    scenarios = [open_scenario(name) for name in names or (DEFAULT_SCENARIO,)]
    return Target("ab", scenarios, overrides, continued or options["out"]), from_scratch


def _with_variables(version: "Version", variables: dict[str, str]) -> "Version":
    from moebench.privacy import scrub

    record = version.record.model_copy(update={"env": {name: scrub(value) for name, value in variables.items()}})
    return replace(version, record=record, request=replace(version.request, variables=variables))


def _ab_words(asked: "Target", backends: list[str], variables: dict[str, str], options: dict[str, Any]) -> list[str]:
    """The `ab` that repeats the comparison."""
    named = len(backends) > 1 or f"backend={backends[0]}" in asked.overrides
    values = [
        ("--set", None if named else f"backend={backends[0]}"),
        ("--python", options["python"]),
        *(("--pr-env", f"{name}={value}") for name, value in variables.items()),
        ("--margin", None if options["margin"] == 1 else f"{options['margin']:g}"),
        ("--looks", ",".join(map(str, options["looks"] or ()))),
    ]
    return [*asked.words, *(word for option, value in values if value for word in (option, value))]
