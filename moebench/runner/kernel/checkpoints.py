"""Brings a case's checkpoint to this machine. Downloads belong to the controller, never to a worker."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from moebench.formats.checkpoints.locate import fetch_checkpoint
from moebench.formats.facts import format_named
from moebench.scenario.case import Case, SideCase


def with_local_checkpoints(cases: list[Case], say: Callable[[str], None]) -> list[Case]:
    @cache
    def announce(source: str) -> None:
        say(f"Reading one layer of {source}; 'weights: seeded' would use only its shape")

    fetch = cache(fetch_checkpoint)

    def localized(case: SideCase) -> SideCase:
        if case.checkpoint is None or case.skip:
            return case
        announce(case.checkpoint)
        format = format_named(case.kernel.format)
        checkpoint = fetch(case.checkpoint, case.kernel.layer, format)
        skip = checkpoint.misfit(case.kernel.tp, case.kernel.ep, format)
        return replace(case, checkpoint=str(checkpoint.folder), skip=skip)

    return [replace(case, sides={name: localized(own) for name, own in case.sides.items()}) for case in cases]
