"""Whether a comparison of two versions of a repository ran any of that repository."""

from collections.abc import Sequence

from moebench.compare.differences import CodeSeen, changed_files, other_copies
from moebench.compare.findings import NOTHING_LOADED
from moebench.compare.matching import Match, sides_of
from moebench.results.records import SideRecord

NOTHING_COMPARED = "Nothing compared: the sides differ in git, but the PR's changes were not loaded from the repository"
REMEDY = (
    "These rows say nothing about the PR. "
    "Name your kernel with the key backend, and check that its packages come from this checkout."
)


def missed_the_repository(
    base: SideRecord, pr: SideRecord, kernels: tuple[CodeSeen, CodeSeen], served: Sequence[Match]
) -> bool:
    """Only where that is sure, and the sides differ in nothing else that could be what is compared."""
    same_setup = (base.interpreter, base.settings, base.env) == (pr.interpreter, pr.settings, pr.env)
    if not (base.commit and base.tree != pr.tree and same_setup):
        return False
    servers = CodeSeen(), CodeSeen()
    for match in served:
        for seen, side in zip(servers, sides_of(match), strict=True):
            if side.is_url or "{port}" in str(side.key("server")):  # it may use the repository unseen
                return False
            seen.add(side.outcomes)
    ran = [pair for pair in (kernels, servers) if any(seen.statuses - {"skipped"} for seen in pair)]
    return bool(ran) and all(_same_and_from_elsewhere(*pair, pr.changed_files) for pair in ran)


def with_remedy(warnings: Sequence[str]) -> list[str]:
    """For a comparison that missed the repository. Its headline says so, and no other warning need."""
    return [REMEDY, *(warning.removesuffix(f" {NOTHING_LOADED}") for warning in warnings)]


def _same_and_from_elsewhere(before: CodeSeen, after: CodeSeen, changed: Sequence[str]) -> bool:
    """A case that fails on both sides compares nothing either. One that fails on one side shows a difference."""
    if before.loaded is None or after.loaded is None or before.statuses != after.statuses or "ok" not in after.statuses:
        return False
    own = (name.startswith(("checkout:", "working-tree:")) for name in before.loaded.files | after.loaded.files)
    bypassed = not any(own) or bool(other_copies(changed, after.loaded))
    return bypassed and not changed_files(before.loaded, after.loaded)
