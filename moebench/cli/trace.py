import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import click

from moebench.errors import InputError


@click.command(short_help="Write a routing trace for scenarios to replay.")
@click.argument("source")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="For a model, a key of a serving scenario; `prompts` is needed. For vLLM's replies, `experts`.",
)
def trace(source: str, out: Path, overrides: tuple[str, ...]) -> None:
    """Write a routing trace, which scenarios replay with `routing: OUT`.

    SOURCE is a checkpoint folder or hub id, which then answers the prompts, or a file of vLLM's replies with
    their routed experts. OUT ends in .safetensors.
    """
    from moebench.worker.traces import SUFFIX

    if out.suffix != SUFFIX or not out.absolute().parent.is_dir():
        raise InputError(f"{out} should end in {SUFFIX}, and lie in a folder that exists.")
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or name another file.")
    (_convert if Path(source).suffix in (".json", ".jsonl", ".npy") else _record)(source, out, overrides)
    click.echo(f"Wrote {out}", err=True)


def _convert(source: str, out: Path, overrides: tuple[str, ...]) -> None:
    from moebench.scenario.reader import parse_assignments
    from moebench.serving.routed import read_routed_experts
    from moebench.worker.traces import write_trace

    ids, settings = read_routed_experts(Path(source)), parse_assignments("--set", overrides)
    seen = int(ids.max()) + 1
    experts = str(settings.pop("experts").plain) if "experts" in settings else str(seen)
    if settings or not (experts.isdecimal() and seen <= int(experts) < 2**31):
        raise InputError(f"vLLM's replies take only --set experts=N, where N is {seen} or more.")
    write_trace(out, ids, int(experts), "vllm")


def _record(model: str, out: Path, overrides: tuple[str, ...]) -> None:
    from moebench.runner.serving.standalone import plan_server
    from moebench.serving.prompts import read_prompts
    from moebench.sides.versions import only_side

    side, fixed = only_side(None), ("timing=eager", "speculative=none")
    with ExitStack() as exit_stack:
        command, variables, workload = plan_server({"model": model}, (*overrides, *fixed), side, 0, exit_stack)
        if workload.spec.prompts is None or any(word.startswith("--routing=") for word in command):
            raise InputError("a trace needs real weights and real prompts. Give a checkpoint, and --set prompts=FILE.")
        requests = workload.timed(workload.forms[0])[: len(read_prompts(workload.spec.prompts, workload.spec.requests))]
        bodies = json.dumps([request.body for request in requests])
        done = subprocess.run([*command, f"--record={out}"], env=variables, input=bodies, text=True, check=False)
    if done.returncode:
        raise click.exceptions.Exit(done.returncode if done.returncode in (2, 3) else 1)
