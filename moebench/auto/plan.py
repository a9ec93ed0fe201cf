"""From the two sides' files to a plan, and from the plan to text."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from moebench.auto.backends import backends_in, is_test
from moebench.auto.choice import Choice, Plan, merge_plans
from moebench.auto.code import add_code
from moebench.auto.edits import edited_spans
from moebench.auto.probe import probe
from moebench.auto.serving import add_serving
from moebench.auto.tuned import TunedFile, add_tuned, tuned_file
from moebench.cluster.local_gpus import selecting
from moebench.common import changes, counted, grouped, some
from moebench.errors import InputError
from moebench.host.machine import Machine, may_have_gpu
from moebench.report.text import line
from moebench.results.records import PR
from moebench.runner.local import LocalExecutor
from moebench.scenario.kernel import KernelKeys
from moebench.scenario.plan import plan_cases
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario
from moebench.scenario.sweep import Values, canonical_key
from moebench.sides.checkout import native_sources
from moebench.sides.git import Snapshot
from moebench.sides.side import Side

FORMATS = ("bf16", "fp8-block", "fp8-channel", "fp8-tensor", "int8", "int4-g128", "nvfp4", "mxfp4")
LAYERS = {True: ("qwen3-30b-a3b", [1, 32, 512, 2048]), False: ("tiny", [1, 8, 64])}  # by whether there is a GPU
_NEVER_LOADED = (".md", ".rst", ".png", ".svg", ".jpg", ".html", ".ipynb")
# From docs/performance.md: on Hopper with empty caches, 21 kernel cases took 107 s, and six pairs of servers 220 s.
_SECONDS_A_CASE, _LEAST_SECONDS, _SECONDS_OF_SERVING = 5, 40, 220


@dataclass
class Planner:
    base: Side
    pr: Side
    snapshots: tuple[Snapshot, Snapshot]
    overrides: Values
    gpus: tuple[int, ...]  # of --gpus
    say: Callable[[str], None]

    def plan(self, with_serving: bool) -> Plan:
        of_tuned, of_code, paths = Plan(), Plan(), self._paths
        tuned = {path: file for path in paths if (file := tuned_file(path)) and not is_test(path)}
        with ExitStack() as self._exit_stack:
            for file in tuned.values():
                self._add_tuned(of_tuned, file)
            others = [path for path in paths if path not in tuned and not path.lower().endswith(_NEVER_LOADED)]
            self._add_code(of_code, others)
            plan = merge_plans(of_tuned, of_code)
            if plan.changed and not plan.controls:
                plan.controls += self._other_controls(plan.changed, only_tuned=not of_code.changed)
            if plan.changed and with_serving:
                add_serving(plan, self._has_gpu)
        if not (plan.changed or plan.notes):
            plan.notes.append(f"No code differs in {some(paths)}." if paths else "The sides have the same files.")
        return plan

    @cached_property
    def _paths(self) -> list[str]:
        """Those that differ between the sides."""
        return sorted(path for path, *_ in changes(*(each.files for each in self.snapshots)))

    @cached_property
    def _side(self) -> Side:
        return replace(self.pr, variables=self.pr.variables | (selecting(self.gpus[:1]) if self.gpus else {}))

    @cached_property
    def _executor(self) -> LocalExecutor:
        return LocalExecutor([self._side], self._exit_stack)

    @cached_property
    def _machine(self) -> Machine:
        return self._executor.describe_machine()

    @property
    def _has_gpu(self) -> bool:
        return may_have_gpu() and self._machine.first.gpu

    @cached_property
    def _backends(self) -> Any:
        """As a scenario's value."""
        if "backend" in self.overrides:
            return self.overrides["backend"].plain
        sides = zip((self.pr, self.base), reversed(self.snapshots), strict=True)
        of_sides = (backends_in(side.root, snapshot.files, self._paths) for side, snapshot in sides)
        if found := next(filter(None, of_sides), None):
            return found
        raise InputError(
            "`auto` found no kernel in this repository: it holds no engine that moebench knows, and no file defines "
            "fused_moe. Name yours with --set backend=FILE.py:NAME."
        )

    def _add_tuned(self, plan: Plan, file: TunedFile) -> None:
        if self._has_gpu and not file.is_read_on(self._machine.first.device, self.pr.root):
            plan.notes.append(f"{file.name} is not read on this {self._machine.first.device}.")
            return
        backend = "triton" if file.is_builtin and "backend" not in self.overrides else self._backends
        if "backend" not in self.overrides and isinstance(backend, list):  # only one of an engine's kernels reads it
            engines = (name.removesuffix("-triton") for name in backend if name.endswith("-triton"))
            backend = next((f"{engine}-{file.kernel}" for engine in engines), backend[0])
        if "backend" not in self.overrides and ":" not in backend and not file.is_in_place:
            plan.notes.append(f"{file.path} is not in the folder where {backend} looks for it.")
            return
        if not self._has_gpu and file.device != "CPU":
            plan.notes.append(f"This machine has no GPU. Measure {file.name} on the one that it names.")
        triton = self._machine.first.triton if self._has_gpu else None
        add_tuned(plan, file, backend, self.base.root, self.pr.root, triton)

    def _add_code(self, plan: Plan, paths: list[str]) -> None:
        paths = [path for path in paths if path not in self.base.former_paths.values()]  # the new name stands for it
        sources = [path for path in paths if path.endswith(".py")]
        native = {path for snapshot in self.snapshots for path in native_sources(snapshot)}.intersection(paths)
        edits = {path: edited_spans(*(_read(side.root / path) for side in (self.base, self.pr))) for path in sources}
        watched, others = {path: spans for path, spans in edits.items() if spans}, native | (set(paths) - set(sources))
        if not (watched or others):
            return
        backends = self._backends
        for path in sorted(self._borrowed_kernels().intersection(watched)):
            del watched[path]
            plan.notes.append(
                f"{path} is new, so both sides would run the PR's copy. To compare it with another kernel, "
                "give `ab` a scenario with --base-set backend=OLD and --pr-set backend=NEW."
            )
        if not (watched or others):
            return
        machine = self._machine
        model, tokens = LAYERS[machine.first.gpu]
        layer = {"model": self.overrides["model"].plain if "model" in self.overrides else model}
        text = yaml.safe_dump(layer | {"backend": backends, "format": list(FORMATS), "tokens": tokens})
        own = {key: given for key, given in self.overrides.items() if canonical_key(key) in KernelKeys.model_fields}
        scenario = Scenario("auto", text, parse(text, "auto", self.pr.repository or Path.cwd()))
        cases = self._executor.prepare(plan_cases([scenario], {}, own, {PR: {}}, machine.first.gpu), self.say)
        self.say(f"Probing {counted(len(cases), 'case')} for the changed code")
        self._executor.lock_gpus(self.say)
        self._executor.stop_idle_workers()
        results = probe(self._side, [case.sides[PR] for case in cases if not case.sides[PR].skip], watched, machine)
        add_code(plan, results, watched, others, native, layer)

    def _borrowed_kernels(self) -> set[str]:
        """The backends' files that the base lacks under any name."""
        names = self._backends if isinstance(self._backends, list) else [self._backends]
        files = {str(PurePosixPath(str(name).rpartition(":")[0])) for name in names}
        return files - self.snapshots[0].files.keys() - self.base.former_paths.keys()

    def _other_controls(self, changed: list[Choice], only_tuned: bool) -> list[Choice]:
        """For a change that reaches all its backend's cases, as a new tuned file does."""
        used = {str(choice.keys.get("model")) for choice in changed}
        models = ("olmoe-1b-7b", "qwen3-30b-a3b") if self._has_gpu else ("tiny",)
        if only_tuned and (model := next((model for model in models if model not in used), None)):
            backend = changed[0].keys["backend"]
            keys = {
                "model": model,
                "backend": "vllm-triton" if backend == "vllm-emulation" else backend,
                "format": "bf16",
            }
            return [Choice("no changed file is for this layer", keys, [1, 32])]
        keys = {"model": models[0], "backend": "torch", "format": "bf16"}
        return [Choice("this backend is moebench's own, and the same on both sides", keys, [1, 32])]


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def scenario_text(plan: Plan) -> str:
    """Its comments give the reasons, so a report that quotes it does too."""
    lines = ["# Written by `moebench ab auto`.", *(f"# {line(note)}" for note in plan.notes), "cases:"]
    commented = [(f"{'Changed' if each.tokens else 'Served'}: {each.reason}", each) for each in plan.changed]
    commented += [(f"Control: {each.reason}", each) for each in plan.controls]
    for comment, own in grouped(commented, lambda pair: pair[0]).items():
        lines += [f"  # {line(comment)}.", *(f"  - {_entry(choice)}" for _, choice in own)]
    return "\n".join(lines) + "\n"


def _entry(choice: Choice) -> str:
    keys = choice.keys | ({"tokens": choice.tokens} if choice.tokens else {})
    return yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=math.inf, allow_unicode=True).strip()


def likely_time(kinds: Sequence[str]) -> str:
    """From the kind of each case."""
    seconds = max(_SECONDS_A_CASE * kinds.count("kernel"), _LEAST_SECONDS) + _SECONDS_OF_SERVING * kinds.count(
        "serving"
    )
    minutes = counted(math.ceil(seconds / 60), "minute")
    return f"{counted(len(kinds), 'case')}: roughly {minutes} on an H200 with empty caches, or more if rows are noisy."
