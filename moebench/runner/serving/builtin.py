"""What the runner does for the built-in server: its model's folder, its size, and which kernel it loaded."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from moebench.engine.architecture import DENSE_FAMILIES, ELSEWHERE, MOE_FAMILIES, architecture_of
from moebench.errors import InputError
from moebench.formats.checkpoints.locate import fetch_model
from moebench.formats.detect import Config, read_object
from moebench.host.cache import cached, digest
from moebench.results.records import Loaded
from moebench.runner.kernel.process import boot_arguments
from moebench.scenario.case import SideCase, local_path
from moebench.scenario.routing import located_routing
from moebench.serving import weightless
from moebench.serving.client import Client
from moebench.serving.launchers.base import EngineSpec, ServerSpec
from moebench.serving.prompts import read_prompts
from moebench.serving.workload import Workload
from moebench.sides.origins import name_loaded, scrub_log
from moebench.sides.side import Side
from moebench.specs import Speculation

LEAST_CONTEXT = 2048
OPEN_SLOTS = 8  # for a request rate without a limit of concurrency


def builtin_spec(case: SideCase, side: Side, exit_stack: ExitStack) -> ServerSpec:
    spec = case.serving
    prompts = read_prompts(spec.prompts, spec.requests) if spec.prompts else ()
    try:
        if case.skip or any(prompt.image for prompt in prompts):
            raise NotImplementedError(case.skip or f"the built-in server has no vision: {ELSEWHERE}")
        model, speculation = _folders(case, exit_stack)
    except NotImplementedError as error:
        return ServerSpec("builtin", engine=EngineSpec(refusal=str(error)))
    tokens = Workload("", spec).most_tokens  # rounded up below, so that cases of much the same length share a launch
    engine = EngineSpec(
        boot=boot_arguments(side),
        name=Path(str(spec.model)).name,
        backend=side.backend_of(case),
        format=spec.format,
        routing=located_routing(case),
        lm_head=spec.lm_head or "bf16",
        timing=spec.timing or "eager",
        batch=spec.concurrency or OPEN_SLOTS,
        context=-(-tokens // LEAST_CONTEXT) * LEAST_CONTEXT,
    )
    return ServerSpec("builtin", model, spec.weights == "dummy", False, speculation, spec.server_args, engine)


async def engine_facts(client: Client, side: Side, engine: EngineSpec) -> tuple[list[str], Loaded]:
    """The engine's notes, and the code that it loaded. Raises if that is another side's."""
    status, text = await client.get("/health")
    if status != 200:  # it has just died, which its first request will report
        return [], Loaded()
    facts = json.loads(text)
    loaded = name_loaded(side, facts["loaded"], engine.backend)
    return [scrub_log(side, note) for note in facts["notes"]], loaded


def written(files: dict[str, Any], exit_stack: ExitStack) -> str:
    return str(cached("weightless", digest(files), lambda folder: weightless.write_files(files, folder), exit_stack))


def _folders(case: SideCase, exit_stack: ExitStack) -> tuple[str, Speculation | None]:
    """Raises NotImplementedError before any weights are downloaded."""
    spec, seeded = case.serving, case.spec.weights == "dummy"

    def folder(key: str, name: str, config: Config) -> str:
        if seeded:
            return written(weightless.files_for(config) if key == "model" else {"config.json": config}, exit_stack)
        return str(local_path(name, case.folders[key]) or fetch_model(name, weights=True))

    config = weightless.with_experts(_config(str(spec.model), case.folders["model"]), spec.experts)
    config |= {"num_hidden_layers": spec.layers} if spec.layers else {}
    try:
        architecture_of(config)
    except InputError as error:
        if not seeded:
            raise
        raise NotImplementedError(str(error)) from None  # a config with only the experts' sizes serves kernel cases
    model, speculation = folder("model", str(spec.model), config), spec.speculative
    if speculation is None:
        return model, None
    drafter = None
    if speculation.model:
        own = _config(speculation.model, case.folders["speculative"])
        if speculation.method == "draft":
            architecture_of(own, (*MOE_FAMILIES, *DENSE_FAMILIES))
        drafter = folder("speculative", speculation.model, own)
    elif speculation.method == "eagle3":
        drafter = written(weightless.eagle3_files(config), exit_stack)
    return model, replace(speculation, model=drafter)


def _config(name: str, start: Path) -> Config:
    if name.lower() in weightless.SHAPES:
        return weightless.SHAPES[name.lower()](None)
    path = local_path(name, start) or fetch_model(name, weights=False)
    return read_object(path / "config.json" if path.is_dir() else path)
