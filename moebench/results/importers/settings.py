"""The settings that a result file records, under the tool's own names, sorted by what a difference in one means."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from moebench.privacy import is_secret

# Addresses change with every launch, and neither they nor headers belong in a report that gets pasted.
_PRIVATE = re.compile(r"(^|\.)(host|target|headers)(\.|$)|(^|[._])(urls?|ports?|addr|address)$")


@dataclass(frozen=True)
class Settings:
    workload: dict[str, object] = field(default_factory=dict)  # what was sent: if it differs, no time gets a verdict
    setup: dict[str, object] = field(default_factory=dict)  # may be what is compared, but one side must agree on it
    remarks: dict[str, object] = field(default_factory=dict)  # such as labels and seeds: one side may vary them

    @classmethod
    def of(cls, config: Mapping[str, object], *, ignored: str, workload: str, setup: str) -> Self:
        """The patterns are searched for in dotted keys. A key that matches none is a remark, so none is lost."""
        own = cls()
        for key, value in _flat(config):
            if re.search(ignored, key) or _PRIVATE.search(key) or is_secret(key.rpartition(".")[2], str(value)):
                continue
            kinds = (("seed", own.remarks), (workload, own.workload), (setup, own.setup), ("", own.remarks))
            next(kind for pattern, kind in kinds if re.search(pattern, key))[key] = value
        return own

    @property
    def every(self) -> dict[str, object]:
        return self.workload | self.setup | self.remarks


def _flat(value: object, *path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flat(inner, *path, key)
    elif isinstance(value, list) and any(isinstance(inner, dict | list) for inner in value):
        for index, inner in enumerate(value):
            yield from _flat(inner, *path, *[str(index)] * (len(value) > 1))
    elif value is not None:
        yield ".".join(path), value
