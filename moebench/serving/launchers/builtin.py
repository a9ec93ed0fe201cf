"""moebench's own server. It belongs to the harness, and only the kernel that it calls is the side's."""

from dataclasses import asdict

from moebench.results.records import Status
from moebench.serving.launchers.base import Launch, Place, ServerSpec, Unavailable

_ENDINGS: dict[str, Status] = {"UnsupportedError": "skipped", "WrongKernelError": "wrong"}


def launch(spec: ServerSpec, place: Place) -> Launch:
    assert spec.engine
    options = asdict(spec.engine)
    boot, refusal = options.pop("boot"), options.pop("refusal")
    if refusal:
        raise Unavailable(refusal)
    for package in ("aiohttp", "safetensors", "tokenizers"):
        place.package(package)
    options |= {"model": spec.model, "port": place.port}
    if speculation := spec.speculation:
        options |= {"speculate": speculation.method, "draft_model": speculation.model}
        options |= {"draft_tokens": speculation.tokens, "acceptance": speculation.acceptance}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    # One thread, as in a kernel worker, so that a kernel takes as long here as there.
    return Launch([place.python, *boot, *flags, *spec.arguments], boot[0], {"OMP_NUM_THREADS": "1"})


def declared_failure(last_line: str | None) -> tuple[Status, str] | None:
    """The status and reason that the engine gave for not starting."""
    kind, _, reason = (last_line or "").partition(": ")
    return (_ENDINGS[kind], reason) if kind in _ENDINGS else None
