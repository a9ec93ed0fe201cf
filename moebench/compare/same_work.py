"""Whether two sides of a serving case did the same work, without which their times say nothing."""

from moebench.compare.launches import Launches
from moebench.compare.serving import fails_more

OTHER_REQUESTS = "the sides were sent different requests"


def more_failures(base: Launches, pr: Launches) -> str | None:
    """Says so, if clearly more requests failed on the PR."""
    old, new = ((side.failed or 0, sum(launch.requests or 0 for launch in side.launches)) for side in (base, pr))
    if not (base.status == pr.status == "ok" and base.failed is not None and fails_more(old, new)):
        return None
    where = f"against {old[0]:,} of {old[1]:,} on the base" if base.failed else "on the PR alone"
    return f"{where}, {next(pr.doubts())}"


def have_same_requests(base: Launches, pr: Launches) -> bool:
    old, new = ({outcome.inputs for outcome in side.outcomes if outcome.serving} for side in (base, pr))
    return old == new


def unlike_forms(base: Launches, pr: Launches) -> str | None:
    """With the same keys, requests differ only if one side's server refused their first form."""
    unlike = base.served and pr.served and base.keys == pr.keys and not have_same_requests(base, pr)
    return OTHER_REQUESTS if unlike else None
