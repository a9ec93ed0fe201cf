"""How many launches of a server can be alive together."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from moebench.formats.detect import read_object
from moebench.host.machine import usable_cores
from moebench.serving import memory
from moebench.serving.launchers import traits_of
from moebench.serving.launchers.base import Limits, ServerSpec
from moebench.serving.workload import Workload

USABLE_GPU, USABLE_HOST = 0.97, 0.85  # of the free memory
_CONTEXT_STEP = 1024
_MODEL_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class Footprint:
    """The bytes that one launch holds, on each of its GPUs and on the host."""

    gpu: float
    host: float

    def launches_within(self, free_gpu: float | None) -> int:
        """Each gets a core to start on, but any machine may have a pair."""
        by_gpu = USABLE_GPU * free_gpu / self.gpu if free_gpu is not None and self.gpu > 0 else usable_cores() + 2
        by_host = USABLE_HOST * psutil.virtual_memory().available / max(self.host, 1)
        return int(min(by_gpu, by_host, max(2, usable_cores())))

    def can_sleep(self, launches: int) -> bool:
        """A sleeping server keeps its weights in the host's memory."""
        return launches * (self.gpu + self.host) < USABLE_HOST * psutil.virtual_memory().available


def model_folder(name: str | None, dummy: bool, say: Callable[[str], None]) -> Path | None:
    """A hub model is downloaded here, once and with a progress bar. If that fails, its server says why."""
    if name is None or Path(name).is_absolute():
        return Path(name) if name else None
    from huggingface_hub import snapshot_download  # slow to import

    say(f"Fetching {name} from the hub, unless it is cached")
    with suppress(Exception):  # the hub's client has many kinds, and the side may have other credentials
        patterns = ["*.json"] if dummy else _MODEL_FILES
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"]))
    return None


def size_server(
    spec: ServerSpec, workloads: Sequence[Workload], say: Callable[[str], None]
) -> tuple[Limits | None, Footprint | None]:
    """Fetches the models that `size_launch` reads."""
    if traits_of(spec).gpu_bytes is None:
        return None, None
    names = [spec.model, *([spec.speculation.model] if spec.speculation and spec.speculation.model else [])]
    return size_launch(spec, [model_folder(name, spec.dummy, say) for name in names], workloads)


def size_launch(
    spec: ServerSpec, folders: Sequence[Path | None], workloads: Sequence[Workload]
) -> tuple[Limits | None, Footprint | None]:
    """The limits that keep a launch as small as its workloads allow, and what it then holds. None is unknown.

    `folders` are those of the model, and of its drafter if it has one.
    """
    traits, requests = traits_of(spec), max(workload.most_at_once for workload in workloads)
    if traits.gpu_bytes is None or not all(folders) or spec.gives(*traits.memory_flags):
        return None, None
    with suppress(ValueError, LookupError, TypeError):  # a config that is not understood: the launch is measured
        configs = [(read_object(folder / "config.json"), folder) for folder in folders if folder]
        context = -(-max(workload.most_tokens for workload in workloads) // _CONTEXT_STEP) * _CONTEXT_STEP
        context = min(context, memory.longest_context(configs[0][0]) or context)
        drafts, engine = spec.speculation.tokens if spec.speculation else 0, spec.engine
        if engine:  # its cache is not paged
            context, requests = engine.context, engine.batch
        cached = configs if spec.speculation and spec.speculation.method == "draft" else configs[:1]
        one = max(context, int(spec.value_of(traits.context_flag) or 0))  # it must hold a request of the longest kind
        kv = sum(
            max(memory.kv_bytes(c, context, requests, drafts), memory.kv_bytes(c, one, 1, drafts)) for c, _ in cached
        )
        weights = memory.weight_bytes(*configs[0], spec.dummy, engine.format if engine else None)
        weights += sum(memory.weight_bytes(*own, spec.dummy) for own in configs[1:])
        footprint = Footprint((weights + kv) / spec.tp + traits.gpu_bytes, traits.host_bytes * spec.tp)
        return Limits(context, requests, max(context * requests, one) + _CONTEXT_STEP, kv), footprint
    return None, None
