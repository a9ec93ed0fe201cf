import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from moebench.backends import TUNABLE
from moebench.cli.options import budget_option, looks_option, margin_option, measuring_options, placement_options
from moebench.errors import JobError

SEARCH_SHARE = 0.6  # of a budget; the comparison has the rest


@click.command(short_help="Search tile sizes, and compare old against new.")
@measuring_options
@click.option("--backend", type=click.Choice(list(TUNABLE)), help="Short for --set backend=NAME.")
@budget_option("For the search and the comparison together. Winners are still confirmed, and every case checked.")
@click.option("--from-scratch", is_flag=True, help="Search without the tuned file in force, then compare with it.")
@margin_option
@looks_option
@placement_options
def tune(**options: Any) -> None:
    """Search tile sizes, write the tuned file, and compare old against new.

    The default SCENARIO is `tuning`: the 18 batch sizes of vLLM's files.
    """
    from moebench.cli.measuring import measure, read_invocation, rule_of, rule_words, show_plan
    from moebench.cli.outcome import conclude
    from moebench.cli.progress import ProgressDisplay
    from moebench.host.machine import may_have_gpu
    from moebench.privacy import scrub
    from moebench.results import store
    from moebench.results.records import BASE, PR
    from moebench.runner.request import RunRequest
    from moebench.scenario.reader import Given
    from moebench.sides import versions as sides
    from moebench.sides.side import find_interpreter
    from moebench.tuning import command
    from moebench.tuning.folder import TABLES, read_header
    from moebench.tuning.target import targets_of

    began, budget, here = time.monotonic(), options["budget"] or math.inf, Path.cwd().resolve()
    options["overrides"] += (f"backend={options['backend']}",) if options["backend"] else ()
    asked, from_scratch = read_invocation("tune", options), options["from_scratch"]
    if asked.folder and asked.resumes and not options["scenarios"]:
        from_scratch |= read_header(asked.folder).from_scratch
    request = sides.SideRequest(find_interpreter("--python", options["python"]))
    with ExitStack() as exit_stack:
        versions, working = sides.resolve_versions(here, {BASE: request, PR: request}, True)
        engine = tuple(f"{given.plain}-" for given in sides.default_settings(working).values())
        backend = Given(
            next((name for name in TUNABLE if name.startswith(engine)), "triton"), "the default backend", here
        )
        wanted = RunRequest(asked.scenarios, asked.overrides, {BASE: {}, PR: {}}, asked.words, {"backend": backend})
        wanted = replace(wanted, rule=rule_of(options), placement=options["placement"])
        gpu = may_have_gpu() or bool(wanted.placement.ray)
        backends = sorted({target.spec.backend for target in targets_of(wanted.cases(gpu), from_scratch)})
        wanted.possible_cases()  # a mistake shows before any process starts
        if options["dry_run"]:
            show_plan(wanted, sides.in_place(versions, here), options["to"])
            return
        folder = asked.folder or store.new_folder("tune")
        variables = {TUNABLE[name].folder_variable: str(folder.resolve() / TABLES) for name in backends}
        progress = exit_stack.enter_context(ProgressDisplay())
        versions[1].record.env = {name: scrub(value) for name, value in variables.items()}
        versions[1] = replace(versions[1], request=replace(request, variables=variables))
        old, new = sides.check_out(versions, working, here, None, exit_stack, progress.say)
        progress.working_on("searching")
        seconds = SEARCH_SHARE * budget - (time.monotonic() - began)
        tuning = command.tune_all(wanted, old, folder, from_scratch, seconds, exit_stack, progress)
        new.record.notes += [warning for tuned in tuning.results for warning in tuned.warnings]
        spent = time.monotonic() - began - tuning.waited_seconds
        named = len(backends) > 1 or f"backend={backends[0]}" in asked.overrides
        words = [] if named else ["--set", f"backend={backends[0]}"]
        words += ["--python", options["python"]] if options["python"] else []
        words += [word for name, value in variables.items() for word in ("--pr-env", f"{name}={value}")]
        wanted = replace(
            wanted,
            command=["moebench", "ab", *asked.words[2:], *words, *rule_words(options)],  # which repeats the comparison
            budget_seconds=max(budget - spent, (1 - SEARCH_SHARE) * budget) if options["budget"] else None,
            placement=replace(wanted.placement, ray_gpu=tuning.device if wanted.placement.ray else None),
        )
        report = measure(replace(asked, folder=folder, resumes=store.is_run(folder)), wanted, [old, new], progress)
        if missed := command.unloaded(folder, wanted, tuning.results):
            raise JobError(f"{missed[0]} ran without reading its table in {folder / TABLES}, so the report is void.")
    conclude(report, options["to"])
