"""All the searches of one command: from its cases to the tables in its folder."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from moebench.backends.tuned import content_hash
from moebench.errors import JobError
from moebench.privacy import scrub
from moebench.results import store
from moebench.results.records import BASE, PR, Environment
from moebench.runner.cache import digest
from moebench.runner.cards.placement import open_executor
from moebench.runner.execute import Order
from moebench.runner.side import Side
from moebench.tuning import folder as files
from moebench.tuning.dispatch import search_all
from moebench.tuning.entries import Tuned
from moebench.tuning.search import Say
from moebench.tuning.target import Target, name_of, targets_of


@dataclass(frozen=True)
class Tuning:
    results: list[Tuned]
    device: str  # the name of the cards that it ran on
    waited_seconds: float  # for their turn, which is no part of a budget


def tune_all(
    order: Order, side: Side, folder: Path, from_scratch: bool, seconds: float, held: ExitStack, say: Say
) -> Tuning:
    """The cards are free again when this returns. The folder stays locked until `held` closes."""
    deadline = time.monotonic() + seconds
    like = {BASE: files.read_header(folder).environment} if (folder / files.HEADER).exists() else None
    with ExitStack() as cards:
        executor = open_executor(replace(order.placement, like=like), [side], order.possible_cases(), cards, say)
        environment = executor.environments[BASE]
        targets = targets_of(order.cases(environment.gpu), from_scratch)
        executor.prepare([case for target in targets for case in target.cases], say)
        journal = held.enter_context(files.open_journal(folder, _header(order, targets, from_scratch, environment)))
        asked = time.monotonic()
        executor.take_turn(say)
        waited = time.monotonic() - asked
        say(f"Tuning into {folder}")
        found = _settled(journal, files.is_comparing(folder))
        open_targets = [target for target in targets if target.name not in found]
        found |= search_all(executor, open_targets, journal, deadline - asked, say)
    results = list(_without_clashes(found[target.name] for target in targets))
    texts = {
        tuned.file: _text(tuned, target, environment)
        for target, tuned in zip(targets, results, strict=True)
        if tuned.file
    }
    if not texts:
        reasons = " ".join(warning for tuned in results for warning in tuned.warnings) or "No case has anything to run."
        raise JobError(f"nothing could be tuned. {reasons} `moebench doctor` shows what works here.")
    if kept := files.write_tables(folder, texts):
        say(f"What the new tables replace is kept in {kept}")
    for name in texts:
        say(f"Wrote {folder / files.TABLES / name}")
    return Tuning(results, environment.device, waited)


def unloaded(folder: Path, order: Order, results: Sequence[Tuned]) -> list[str]:
    """The cases of the comparison whose new side ran without reading its table from the folder."""
    run = store.read_run(folder)
    firsts = {
        name: record.sides[PR] for name, records in run.records.items() for record in records if not record.replicate
    }
    # The name alone would not do: the backend's own folder may hold a file of that name.
    hashes = {
        name.partition(":")[2]: content
        for outcome in firsts.values()
        for name, content in (outcome.loaded.files if outcome.loaded else {}).items()
    }
    wanted = {tuned.target: content_hash(folder / files.TABLES / tuned.file) for tuned in results if tuned.file}
    return [
        case.name
        for case in order.cases(bool(run.header.environment and run.header.environment.gpu))
        if (outcome := firsts.get(case.name)) and outcome.status == "ok" and case.sides[PR].settings["tokens"]
        if (content := wanted.get(name_of(case.sides[PR]))) and hashes.get(outcome.tuned_file or "") != content
    ]


def _header(order: Order, targets: list[Target], from_scratch: bool, environment: Environment) -> files.Header:
    return files.Header(
        scenarios=[scrub(scenario.name) for scenario in order.scenarios],
        overrides=[scrub(override) for override in order.overrides],
        from_scratch=from_scratch,
        targets={
            target.name: digest(sorted((target.settings | {"timeout": 0}).items()), target.sizes) for target in targets
        },
        environment=environment,
    )


def _settled(journal: files.Journal, comparing: bool) -> dict[str, Tuned]:
    """A search that its budget ended goes on, unless new tables would void a comparison that is under way."""
    latest = {entry.target: entry for entry in journal.entries if isinstance(entry, Tuned)}
    return {name: tuned for name, tuned in latest.items() if tuned.exhausted or comparing}


def _without_clashes(results: Iterable[Tuned]) -> Iterator[Tuned]:
    owners: dict[str, str] = {}
    for tuned in results:
        if tuned.file and (owner := owners.setdefault(tuned.file, tuned.target)) != tuned.target:
            warning = f"{tuned.target} reads the same file as {owner}, whose tiles it holds. Tune each on its own."
            tuned = Tuned(target=tuned.target, warnings=(warning,))
        yield tuned


def _text(tuned: Tuned, target: Target, environment: Environment) -> str:
    version = {"triton_version": environment.triton} if target.backend == "vllm-triton" and environment.triton else {}
    return json.dumps(version | {str(size): entry for size, entry in tuned.table.items()}, indent=4) + "\n"
