"""For benchmarks that keep a server alive themselves, and measure it by its URL."""

import contextlib
import io
import itertools
import os
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import moebench
from moebench.cli import cli
from moebench.host.process import ManagedProcess, free_port
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import Place, ServerSpec

START_SECONDS = 400


class Started(NamedTuple):
    process: ManagedProcess
    url: str


def start_server(spec: ServerSpec, folder: Path, exit_stack: contextlib.ExitStack) -> Started:
    port = free_port()
    launch = plan_launch(spec, Place(sys.executable, folder, dict(os.environ), port))
    process = ManagedProcess(launch.command, folder, launch.variables | dict(os.environ), grace_seconds=5)
    exit_stack.callback(process.stop)
    return Started(process, f"http://127.0.0.1:{port}")


def wait_until_ready(server: Started) -> None:
    began = time.monotonic()
    while not server.process.exit_reason(0.5) and time.monotonic() - began < START_SECONDS:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{server.url}/health", timeout=5):
            print(f"Ready after {time.monotonic() - began:.0f} s", flush=True)
            return
    sys.exit(f"The server did not start:\n{server.process.log_tail()}")


def our_client(url: str, out: Path, requests: int) -> Callable[[], float]:
    """Each call is a `moebench run`, and gives its TPOT in milliseconds."""
    out.mkdir(exist_ok=True)
    scenario, turns = out / "client.yaml", itertools.count()
    scenario.write_text(f"kind: serving\nserver: {url}\nweights: dummy\nrequests: {requests}\nwarmup: 1\n")

    def tpot_ms() -> float:
        run = out / str(next(turns))
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            cli(["run", str(scenario), "--out", str(run)])
        return float(moebench.load(run).tpot_ms[0])

    return tpot_ms
