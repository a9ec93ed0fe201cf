"""Where a command's work runs: on one GPU beside the controller, or on several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from moebench.results.records import Environment, Roofline
from moebench.runner.state import Progress, RunState
from moebench.scenario.case import Case

if TYPE_CHECKING:
    from moebench.runner.local import LocalExecutor

Emit = Callable[[Any], None]
# Given the executor beside the GPU, the task's cases as that machine sees them, and its share of the budget.
Work = Callable[["LocalExecutor", list[Case], float, Emit, Progress], Any]


@dataclass(frozen=True)
class Placement:
    gpus: tuple[int, ...] = ()
    ray: str | None = None
    ray_gpu: str | None = None  # part of a device's name
    like: dict[str, Environment] | None = None  # by side, of the run that is resumed


@dataclass(frozen=True)
class Task:
    """Work that has one GPU to itself from start to end."""

    name: str
    cases: list[Case]
    work: Callable[[], Work]  # asked anew if a GPU is lost. What it returns is pickled
    gpu_id: str | None = None  # it waits for this GPU, if that is there


class Executor(Protocol):
    @property
    def environments(self) -> dict[str, Environment]:
        """By side. Empty if no case needed to know."""

    def prepare(self, cases: list[Case], say: Callable[[str], None]) -> list[Case]:
        """Fetches what the cases need, so that a mistake shows before anything is stored."""

    def lock_gpus(self, say: Callable[[str], None]) -> None:
        """Returns when no other moebench has them. Only then does anything of ours allocate on them."""

    def roofline(self) -> Roofline | None: ...

    def measure(self, cases: list[Case], state: RunState) -> None: ...

    def run(self, tasks: Sequence[Task], seconds: float, emit: Emit, progress: Progress) -> dict[str, Any]:
        """Each task's result, by name. A task gets an even share of the time that is left when it begins."""
