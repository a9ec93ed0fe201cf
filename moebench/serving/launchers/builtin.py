"""moebench's own server. It belongs to the harness, and only the kernel that it calls is the side's."""

from dataclasses import asdict

from moebench.errors import UNSUPPORTED, WRONG_KERNEL
from moebench.results.records import Status
from moebench.serving.launchers.base import LaunchCommand, Place, ServerSpec, Traits, Unavailable

_ENDINGS: dict[str, Status] = {UNSUPPORTED: "skipped", WRONG_KERNEL: "wrong"}
TRAITS = Traits(2.5e9, 3e9, ("--context", "--batch"))


def launch(spec: ServerSpec, place: Place) -> LaunchCommand:
    assert spec.engine
    options = asdict(spec.engine)
    boot, refusal = options.pop("boot"), options.pop("refusal")
    if refusal:
        raise Unavailable(refusal)
    for package in ("aiohttp", "safetensors", "tokenizers"):
        place.package(package)
    options |= {"model": spec.model, "port": place.port}
    options["profile"] = place.profile_folder if options["timing"] == "graph" or place.limits else None  # on a GPU
    if speculation := spec.speculation:
        options |= {"speculate": speculation.method, "draft_model": speculation.model}
        options |= {"draft_tokens": speculation.tokens, "acceptance": speculation.acceptance}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    # One thread, as in a kernel worker, so that a kernel takes as long here as there.
    command = [place.python, *boot, *flags, *spec.arguments]
    return LaunchCommand(command, boot[0], {"OMP_NUM_THREADS": "1"}, profile_options={} if options["profile"] else None)


def declared_failure(last_line: str | None) -> tuple[Status, str] | None:
    """The status and reason that the engine gave for not starting."""
    line = last_line or ""
    return next(
        ((status, line.removeprefix(start)) for start, status in _ENDINGS.items() if line.startswith(start)), None
    )
