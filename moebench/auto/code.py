"""The cases of changed code: the backends and formats that a probe saw reach it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moebench.auto.choice import Choice, Plan
from moebench.auto.edits import EVERYWHERE, Span
from moebench.auto.probe import Probed
from moebench.common import some

CONTROLS = 2  # formats


def add_code(
    plan: Plan,
    results: Sequence[Probed],
    watched: Mapping[str, list[Span]],
    others: Collection[str],
    native: Collection[str],
    layer: dict[str, Any],
) -> None:
    """`others` are the changed files that are not Python, and `native` those of them that get compiled."""
    executed = {path for result in results for path in result.executed}
    # No line shows who uses these. So all who load them count, unless the file's own functions tell.
    unseen = {path for path, spans in watched.items() if EVERYWHERE in spans and path not in executed} | set(others)
    kernels, reached = set[tuple[str, str | None]](), set(executed)
    for result in results:
        keys, outcome = layer | {"backend": result.backend, "format": result.format}, result.outcome
        loaded, works = sorted(unseen & result.loaded), outcome.status != "skipped"
        if outcome.kernel and ":" not in result.backend:
            # Asked for by name, a kernel is the same as when its engine chooses it.
            if (kernel := (result.format, outcome.kernel)) in kernels:
                continue
            kernels.add(kernel)
        if result.executed:
            reason = f"at tokens={result.last_tokens}, it runs what changed in {some(sorted(result.executed), 3)}"
            tokens = result.tokens if works else [result.last_tokens]  # the change may be why it is skipped
            plan.changed.append(Choice(reason, keys, tokens, result.last_tokens if works else None))
        elif works and (loaded or native) and outcome.phase != "import":
            reason = f"it loads {some(loaded, 3)}" if loaded else f"it may call {some(sorted(native), 3)}"
            plan.changed.append(Choice(reason, keys, result.tokens, result.tokens[0]))
            reached |= {*loaded, *native}
        elif result.failed_at is not None:  # a worker that dies, or misses a file, cannot say what it reached
            plan.changed.append(Choice("it fails on the PR", keys, [result.failed_at]))
        elif outcome.status == "ok" and len(plan.controls) < CONTROLS:
            middle = result.tokens[(len(result.tokens) - 1) // 2]
            plan.controls.append(Choice("it reached no changed code", keys, [middle]))
    if results and all(result.outcome.status == "skipped" for result in results):
        reasons = {result.backend: f"{result.backend}: {result.outcome.reason}" for result in reversed(results)}
        plan.notes.append(f"No backend can run here ({'; '.join(reversed(reasons.values()))}).")
    elif (missed := sorted({*watched, *others} - reached)) and any(each.outcome.phase != "import" for each in results):
        plan.notes.append(f"No probe reached what changed in {some(missed)}.")
