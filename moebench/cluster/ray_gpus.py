"""The GPUs of a Ray cluster, each served by an actor that holds its GPU."""

import logging
import os
import queue
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moebench.cluster.agent import UNDER_WAY, Call, Event, GpuAgent, GpuLost
from moebench.errors import InputError, JobError
from moebench.privacy import hide_host

SILENCE_SECONDS = 120.0  # an actor answers every second, whatever its call is doing
LATECOMER_SECONDS = 60.0  # after the first GPU; a GPU that takes longer was taken by someone else
_CONNECT_SECONDS = 10.0


class _Actor:
    def __init__(self) -> None:
        # Ray's defaults for its workers would pass to a server, and slow it.
        if os.environ.get("OMP_NUM_THREADS") == "1":
            del os.environ["OMP_NUM_THREADS"]
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, 0)
        self._events: queue.Queue[Event] = queue.Queue()
        self._agent = GpuAgent(self._send)
        self._handed_over = 0

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def start(self, call: Call) -> None:
        threading.Thread(target=self._agent.do, args=(call,), daemon=True).start()

    def events(self) -> list[Event]:
        """Asking again shows that the last answer has arrived."""
        for _ in range(self._handed_over):
            self._events.task_done()
        self._handed_over = 0
        try:
            first = self._events.get(timeout=1)
        except queue.Empty:
            return []
        events = [first, *(self._events.get() for _ in range(self._events.qsize()))]
        self._handed_over = len(events)
        return events

    def _send(self, event: Event) -> None:
        self._events.put(event)
        if event[0] == UNDER_WAY:
            self._events.join()


class RayAgentClient:
    def __init__(self, actor: Any, host: str) -> None:
        self._actor, self.host = actor, host
        self._unread: deque[Event] = deque()
        self._started: Any = None
        self._closed = False

    def start(self, call: Call) -> None:
        self._started = self._actor.start.remote(call)

    def receive(self) -> Event:
        try:
            ray.get(self._started, timeout=10 * SILENCE_SECONDS)  # a call may carry a large part of a checkout
            while not (self._unread or self._closed):
                self._unread += ray.get(self._actor.events.remote(), timeout=SILENCE_SECONDS)
        except RayError as error:
            raise GpuLost(f"Ray reports {type(error).__name__}") from None
        if self._closed:
            raise GpuLost("it was closed")
        return self._unread.popleft()

    def close(self) -> None:
        self._closed = True
        ray.kill(self._actor)


def connect(address: str, harness: Path, exit_stack: ExitStack, say: Callable[[str], None]) -> list[RayAgentClient]:
    """One GPU for each free GPU; on a cluster without any GPU, one for each node."""
    exit_stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its warnings to where the result goes
    _join(address, harness)
    exit_stack.callback(ray.shutdown)
    actor: Any = ray.remote(num_cpus=0)(_Actor)
    if ray.cluster_resources().get("GPU"):
        free = int(ray.available_resources().get("GPU", 0))
        if not free:
            say("Waiting for a GPU: all of the cluster's are taken, by another moebench or other work")
        actors = [actor.options(num_gpus=1).remote() for _ in range(max(1, free))]
    else:
        say("The cluster has no GPU, so each node's CPU takes the place of one")
        nodes = (node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
        places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
        actors = [actor.options(scheduling_strategy=place).remote() for place in places]
    answers = [each.node.remote() for each in actors]
    ray.wait(answers, num_returns=min(1, len(answers)))
    ray.wait(answers, num_returns=len(answers), timeout=LATECOMER_SECONDS)
    gpus, cause = [], "it has no node with a CPU or a GPU"
    for each, answer in zip(actors, answers, strict=True):
        try:
            gpus.append(RayAgentClient(each, ray.get(answer, timeout=1)))
            exit_stack.callback(gpus[-1].close)
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            say(f"Leaving out a GPU that did not start: {cause}")
            ray.kill(each)
    if not gpus:
        raise JobError(f"no GPU of the cluster started: {cause}. Every node needs moebench's dependencies.")
    return gpus


def _join(address: str, harness: Path) -> None:
    if address != "auto":
        _require_listener(address)
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    environment = {"py_modules": [str(harness)], "excludes": ["__pycache__"]}  # every node runs this very moebench
    try:
        ray.init(address, runtime_env=environment, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        raise InputError(f"--ray {address}: {' '.join(str(error).split())}") from None  # Ray names the remedy


def _require_listener(address: str) -> None:
    """Ray would try a closed port for minutes."""
    url, port = urlsplit(address if "://" in address else f"//{address}"), None
    with suppress(ValueError):
        port = url.port
    if not (url.hostname and port):
        raise InputError(f"--ray {address}: give HOST:PORT, or auto. For local GPUs, use --gpus.")
    hide_host(url.hostname)
    try:
        socket.create_connection((url.hostname, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"--ray {address}: no cluster answers there ({error.strerror or error}). "
            "`ray start --head` prints a cluster's address."
        ) from None
