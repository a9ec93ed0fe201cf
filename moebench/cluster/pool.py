"""Keeps GPUs busy. Threads only wait for them: every event is handled on the caller's thread."""

import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from moebench.cluster.agent import RAISED, RETURNED, UNDER_WAY, AgentClient, Call, Event, GpuAgent, GpuLost
from moebench.errors import InputError, JobError

LOST = "lost"
MOST_LOSSES = 2  # of GPUs, during one case. One may be its machine's own fault
Handlers = Mapping[str, Callable[[Any], None]]  # by the kind of event


class AgentPool:
    def __init__(self, gpus: list[AgentClient], say: Callable[[str], None]) -> None:
        self.gpus, self._say = list(gpus), say
        self.names: dict[AgentClient, str] = {}
        self.losses: dict[str, list[str]] = {}  # by case, the GPUs that were lost while it was under way on them
        self._events: queue.Queue[tuple[AgentClient, Event]] = queue.Queue()

    def each(self, calls: Mapping[AgentClient, Call], drop_failing: bool = False) -> dict[AgentClient, Any]:
        """The results of the GPUs that were not lost meanwhile. If every GPU fails, that is an error in any case."""
        if drop_failing:
            results = self.each({gpu: partial(_attempt, call) for gpu, call in calls.items()})
            failed = {gpu: error for gpu, error in results.items() if isinstance(error, InputError | JobError)}
            if len(failed) == len(self.gpus):
                raise next(iter(failed.values()))
            for gpu, error in failed.items():
                self.leave_out(gpu, str(error))
            return {gpu: result for gpu, result in results.items() if gpu not in failed}
        waiting, results = dict(calls), {}
        self.work(lambda gpu: waiting.pop(gpu, None), results.__setitem__)
        return results

    def any(self, call: Call) -> Any:
        while True:
            for result in self.each({self.gpus[0]: call}).values():
                return result

    def work(
        self,
        next_call: Callable[[AgentClient], Call | None],
        returned: Callable[[AgentClient, Any], None],
        lost: Callable[[AgentClient], None] = lambda _: None,
        handlers: Handlers | None = None,
    ) -> None:
        """Offers every idle GPU a call whenever one ends, until all are idle and none gets one."""
        busy: dict[AgentClient, list[str]] = {}  # with the cases that are under way
        every = {"say": self._say, **(handlers or {})}
        while True:
            for gpu in self.gpus:
                if gpu not in busy and (call := next_call(gpu)):
                    busy[gpu] = []
                    threading.Thread(target=self._follow, args=(gpu, call), daemon=True).start()
            if not busy:
                return
            gpu, (kind, value) = self._events.get()
            while kind not in (RETURNED, RAISED, LOST):
                if kind == UNDER_WAY:
                    busy[gpu] = value
                else:
                    every[kind](value)
                gpu, (kind, value) = self._events.get()
            under_way = busy.pop(gpu)
            if kind == RAISED:
                raise value
            if kind == LOST:
                self._lose(gpu, value, under_way)
                lost(gpu)
            else:
                returned(gpu, value)

    def one_for_each_host(self) -> list[AgentClient]:
        return list({gpu.host: gpu for gpu in reversed(self.gpus)}.values())

    def leave_out(self, gpu: AgentClient, reason: str) -> None:
        self._say(f"Leaving out {self.names.get(gpu, 'a GPU')}: {reason}")
        self._drop(gpu)

    def has_given_up(self, case: str) -> bool:
        return len(self.losses.get(case, ())) >= MOST_LOSSES

    def giving_up(self, cases: Iterable[str], the_rest: str) -> JobError:
        return JobError(
            f"gave up on what was under way on {MOST_LOSSES} GPUs when they were lost: {self._losses_during(cases)}. "
            f"A kernel can end its GPU's process, as by using up the host's memory. {the_rest} "
            "Use --resume to try again."
        )

    def _losses_during(self, cases: Iterable[str]) -> str:
        return "; ".join(f"'{case}' ({', '.join(self.losses[case])})" for case in cases)

    def _drop(self, gpu: AgentClient) -> None:
        self.gpus.remove(gpu)
        gpu.close()

    def _lose(self, gpu: AgentClient, cause: str, under_way: list[str]) -> None:
        self._drop(gpu)
        name = self.names.get(gpu, "a GPU")
        for case in under_way:
            self.losses.setdefault(case, []).append(name)
        if not self.gpus:
            suspects = f" Cards were lost during {self._losses_during(self.losses)}." if self.losses else ""
            raise JobError(f"lost {name}, the last GPU: {cause}.{suspects} Finished records are safe; use --resume.")
        during = f" during {', '.join(map(repr, under_way))}" if under_way else ""
        self._say(f"Lost {name}{during}: {cause}. Its unfinished cases go to the others")

    def _follow(self, gpu: AgentClient, call: Call) -> None:
        """Nothing of a GPU is heard after its loss, so no record can arrive twice."""
        try:
            gpu.start(call)
            while (event := gpu.receive())[0] not in (RETURNED, RAISED):
                self._events.put((gpu, event))
        except GpuLost as error:
            event = (LOST, str(error))
        except Exception as error:
            event = (RAISED, error)
        self._events.put((gpu, event))


def _attempt(call: Call, agent: GpuAgent) -> Any:
    try:
        return call(agent)
    except (InputError, JobError) as error:
        return error
