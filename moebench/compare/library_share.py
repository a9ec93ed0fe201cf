"""How much of a call is a library's own, where built-in kernels supply the rest of the layer."""

from moebench.backends import BACKENDS
from moebench.compare.document import Row
from moebench.results.records import Outcome


def library_share(backend: str | None, outcome: Outcome | None) -> Row:
    """Of the profiled launches' time. Only such a backend's row has the key, so other runs' columns stay in place."""
    info = BACKENDS.get((backend or "").partition("-")[0])
    if not (info and info.library and (mark := info.library.own_launches)) or ":" in (backend or ""):
        return {}
    launches = outcome.launches if outcome and outcome.status == "ok" else []
    own = sum(launch.time_us for launch in launches if mark in launch.name)
    return {"library_share": own / sum(launch.time_us for launch in launches) if own else None}
