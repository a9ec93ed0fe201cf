"""The GPUs of this machine, each served by a child process."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from moebench.cluster.agent import Call, Event, GpuAgent, GpuLost
from moebench.errors import InputError

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
_GRACE_SECONDS = 10.0


def selecting(gpus: tuple[int, ...]) -> dict[str, str]:
    """The variables that show a process only these GPUs. Numbers count among those visible now, as a job's do."""
    rocm = Path("/dev/kfd").exists()  # there HIP's variable wins, and CUDA's works too
    name = next((name for name in ((_HIP, _CUDA) if rocm else (_CUDA,)) if name in os.environ), None)
    if name is None:  # as nvidia-smi numbers them; HIP ignores the order, and keeps its own
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", _CUDA: ",".join(map(str, gpus))}
    visible = [entry for entry in os.environ[name].split(",") if entry.strip()]
    if max(gpus) >= len(visible):
        raise InputError(
            f"--gpus {max(gpus)}: {name}={os.environ[name]} shows {len(visible)} GPUs, and --gpus counts among "
            "those, from 0. Give a lower number, or unset the variable."
        )
    return dict.fromkeys((name, _CUDA), ",".join(visible[number] for number in gpus))  # vLLM wants them to agree


@contextmanager
def variables_set(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class LocalAgentClient:
    host = "here"

    def __init__(self, variables: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, variables))
        usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # it inherits that, until it has left the terminal's group
        try:
            self._process.start()
        finally:
            signal.signal(signal.SIGINT, usual)
        theirs.close()

    def start(self, call: Call) -> None:
        with suppress(OSError):  # `receive` tells
            self._connection.send(call)

    def receive(self) -> Event:
        try:
            event: Event = self._connection.recv()
        except (EOFError, OSError):
            raise GpuLost("its process ended") from None
        return event

    def close(self) -> None:
        self._process.terminate()
        self._process.join(_GRACE_SECONDS)
        self._process.kill()
        self._process.join()


def _serve(connection: Connection, variables: dict[str, str]) -> None:
    os.setsid()  # Ctrl-C is the controller's to handle
    os.environ.update(variables)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=_die_with_controller, daemon=True).start()
    sending = threading.Lock()

    def send(event: Event) -> None:
        with sending:
            connection.send(event)

    agent = GpuAgent(send)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), agent.exit_stack:
        while True:
            agent.do(connection.recv())


def _die_with_controller() -> None:
    controller = multiprocessing.parent_process()
    assert controller
    controller.join()
    os._exit(1)  # workers and servers end with this process in turn
