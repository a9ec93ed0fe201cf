"""All the searches of one command: from its cases to the tables in its folder."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from moebench.backends import TUNABLE
from moebench.backends.tuned import Table, content_hash
from moebench.cluster.placement import open_executor
from moebench.errors import JobError
from moebench.host.cache import digest
from moebench.privacy import scrub
from moebench.results import store
from moebench.results.records import BASE, PR, Environment
from moebench.runner.request import RunRequest
from moebench.runner.state import Progress
from moebench.sides.side import Side
from moebench.specs import identity, keys_of
from moebench.tuning import folder as files
from moebench.tuning.dispatch import search_all
from moebench.tuning.entries import Tuned
from moebench.tuning.target import Target, name_of, targets_of

_ALWAYS_HASHED = "model weights layer variant tp ep producer scale_shape routing padding seed"


@dataclass(frozen=True)
class Tuning:
    results: list[Tuned]
    device: str  # the name of the GPUs that it ran on
    waited_seconds: float  # for the GPUs, which is no part of a budget


def tune_all(
    request: RunRequest,
    side: Side,
    folder: Path,
    from_scratch: bool,
    seconds: float,
    exit_stack: ExitStack,
    progress: Progress,
) -> Tuning:
    """The GPUs are free again when this returns. The folder stays locked until `exit_stack` closes."""
    deadline, say = time.monotonic() + seconds, progress.say
    like = {BASE: files.read_header(folder).environment} if (folder / files.HEADER).exists() else None
    with ExitStack() as gpus:
        executor = open_executor(replace(request.placement, like=like), [side], request.possible_cases(), gpus, say)
        environment = executor.environments[BASE]
        targets = targets_of(request.cases(environment.gpu), from_scratch)
        executor.prepare([case for target in targets for case in target.cases], say)
        journal = exit_stack.enter_context(
            files.open_journal(folder, _header(request, targets, from_scratch, environment))
        )
        asked = time.monotonic()
        executor.lock_gpus(say)
        waited = time.monotonic() - asked
        say(f"Tuning into {folder}")
        found = _settled(journal, files.is_comparing(folder))
        open_targets = [target for target in targets if target.name not in found]
        found |= search_all(executor, open_targets, journal, deadline - asked, progress)
    results = list(_without_clashes(found[target.name] for target in targets))
    texts = {
        file: text
        for target, tuned in zip(targets, results, strict=True)
        if tuned.file
        for file, text in _texts(tuned.file, tuned.table, target, environment)
    }
    if not texts:
        reasons = " ".join(warning for tuned in results for warning in tuned.warnings) or "No case has anything to run."
        raise JobError(f"nothing could be tuned. {reasons} `moebench doctor` shows what works here.")
    if kept := files.write_tables(folder, texts):
        say(f"What the new tables replace is kept in {kept}")
    for name in texts:
        say(f"Wrote {folder / files.TABLES / name}")
    return Tuning(results, environment.device, waited)


def unloaded(folder: Path, request: RunRequest, results: Sequence[Tuned]) -> list[str]:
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
        for case in request.cases(bool(run.header.environment and run.header.environment.gpu))
        if (outcome := firsts.get(case.name)) and outcome.status == "ok" and case.sides[PR].kernel.tokens
        if (content := wanted.get(name_of(case.sides[PR]))) and hashes.get(outcome.tuned_file or "") != content
    ]


def _header(
    request: RunRequest, targets: list[Target], from_scratch: bool, environment: Environment
) -> files.TuningHeader:
    return files.TuningHeader(
        scenarios=[scrub(scenario.name) for scenario in request.scenarios],
        overrides=[scrub(override) for override in request.overrides],
        from_scratch=from_scratch,
        targets={target.name: _digest(target) for target in targets},
        environment=environment,
    )


def _digest(target: Target) -> str:
    """Format 1 hashes these keys whatever their values. Others count only where they are not at their default."""
    keys = keys_of(target.spec)
    hashed = identity(target.spec.kind, keys) | {key: keys[key] for key in _ALWAYS_HASHED.split()} | {"timeout": 0}
    return digest(sorted(item for item in hashed.items() if item[0] != "tokens"), target.sizes)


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


def _texts(name: str, table: Table, target: Target, environment: Environment) -> Iterator[tuple[str, str]]:
    """Of each file that holds the table, with its path."""
    tuning = TUNABLE[target.spec.backend]
    version = {"triton_version": environment.triton} if tuning.names_triton and environment.triton else {}
    for file, own in tuning.files(name, table).items():
        yield file, json.dumps(version | {str(size): entry for size, entry in own.items()}, indent=4) + "\n"
