"""A run may be continued only with the cases, code and environment that it began with."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from moebench.common import changes
from moebench.errors import InputError
from moebench.results.records import Environment, Header, Record, depends_on_cpu


def check_resumable(folder: Path, stored: Header, now: Header) -> None:
    if differences := list(_differences(stored, now)):
        more = f" (and {len(differences) - 3} more differences)" if len(differences) > 3 else ""
        raise InputError(
            f"cannot resume {folder}: {'; '.join(differences[:3])}{more}. "
            f"It was started as: {stored.shell_line}. Undo the difference, or start a new run without --resume."
        )


def _differences(stored: Header, now: Header) -> Iterator[str]:
    if [side.name for side in stored.sides] != [side.name for side in now.sides]:
        yield f"its sides were {', '.join(side.name for side in stored.sides)}"
        return
    before, after = ({case.name: case for case in header.cases} for header in (stored, now))
    yield from (f"case '{name}' is gone" for name in before if name not in after)
    yield from (f"case '{name}' is new" for name in after if name not in before)
    for name in (name for name in before if name in after):
        for side, settings in before[name].sides.items():
            # Neither a longer timeout nor a note changes a number.
            yield from _changes(f"of case '{name}'", settings, after[name].sides.get(side, {}), "timeout", "layer_note")
    for old, new in zip(stored.sides, now.sides, strict=True):
        if old.tree != new.tree:
            same_commit = old.commit == new.commit
            cause = "an edit or an untracked file" if same_commit else f"{old.commit!s:.12} is now {new.commit!s:.12}"
            yield f"the code of the {old.name} side changed ({cause})"
        elif old.interpreter != new.interpreter:
            yield f"the {old.name} side has another interpreter"
        elif old.setup != new.setup and old.env == new.env:
            yield f"the variables, built files or kernel files of the {old.name} side changed"
        yield from _changes(f"of the {old.name} side", old.env, new.env)
        if old.environment and new.environment:
            yield from environment_changes(f"of the {old.name} side", old.environment, new.environment)
    on_cpu = any(depends_on_cpu(case.kind, keys) for case in stored.cases for keys in case.sides.values())
    if on_cpu and stored.cpu and now.cpu and stored.cpu != now.cpu:
        yield f"the CPU was {stored.cpu} and is {now.cpu}"
    if stored.rule and now.rule:
        yield from _changes("of the verdict rule", dict(stored.rule), dict(now.rule), "rows", "early")
    if stored.serving_rule and now.serving_rule and stored.serving_rule.looks != now.serving_rule.looks:
        first, *later = stored.serving_rule.looks
        others = f"not given, so it can now only be one of {', '.join(map(str, (first, *later)))}"
        yield f"--launches was {others if later else first}"


def environment_changes(owner: str, old: Environment, new: Environment) -> list[str]:
    """The first release did not store the threads."""
    return _changes(owner, dict(old), dict(new), *["threads"] * (old.threads is None))


def _changes(owner: str, old: dict[str, Any], new: dict[str, Any], *free: str) -> list[str]:
    return sorted(f"{key} {owner} was {was} and is {now}" for key, was, now in changes(old, new) if key not in free)


class CodeWatch:
    """Refuses a record whose worker or server had other code than the run's earlier ones."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._hashes: dict[tuple[str, str | None, str], str] = {}
        self._versions: dict[tuple[str, str | None, str], str] = {}
        for record in records:
            self.check(record)

    def check(self, record: Record) -> None:
        for side, outcome in record.sides.items():
            server = outcome.serving.program if outcome.serving else None  # its hashes are not made as a worker's are
            for name, version in outcome.loaded.packages.items() if outcome.loaded else ():
                if (before := self._versions.setdefault((side, server, name), version)) != version:
                    raise InputError(
                        f"{name} was {before} in this run's earlier records, which are safe, and is {version} now, or "
                        "on another node. Undo the difference and use --resume, or start a new run."
                    )
            for name, content in outcome.loaded.files.items() if outcome.loaded else ():
                is_code = name.endswith((".py", ".so")) or name.partition(":")[2] == outcome.tuned_file
                if (is_code or name == server) and self._hashes.setdefault((side, server, name), content) != content:
                    path = name.partition(":")[2]
                    what = f"the server {path.removesuffix('/__init__.py')}" if name == server else path
                    raise InputError(
                        f"{what} has changed since this run's earlier records, which are safe, or "
                        "differs between nodes. Undo the difference and use --resume, or start a new run."
                    )
