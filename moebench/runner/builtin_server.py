"""What the runner does for the built-in server: its model's folder, its size, and which kernel it loaded."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from moebench.engine.architecture import DENSE_FAMILIES, ELSEWHERE, MOE_FAMILIES, architecture_of
from moebench.errors import InputError
from moebench.formats.checkpoints.locate import fetch_model
from moebench.formats.detect import Config, read_object
from moebench.results.records import Loaded
from moebench.runner.cache import cached, digest
from moebench.runner.origins import name_loaded, scrub_log
from moebench.runner.process import boot_arguments
from moebench.runner.side import Side
from moebench.scenario.case import Case, local_path
from moebench.scenario.routing import located_routing
from moebench.serving import weightless
from moebench.serving.client import Client
from moebench.serving.launchers.base import EngineSpec, ServerSpec, Speculation
from moebench.serving.prompts import read_prompts
from moebench.serving.workload import Workload

LEAST_CONTEXT = 2048
TEMPLATE_TOKENS = 256  # that a chat template may add
OPEN_SLOTS = 8  # for a request rate without a limit of concurrency


def builtin_spec(case: Case, workload: Workload, side: Side, held: ExitStack) -> ServerSpec:
    settings = case.settings
    prompts = read_prompts(workload.prompts, workload.requests) if workload.prompts else ()
    try:
        if case.skip or any(prompt.image for prompt in prompts):
            raise NotImplementedError(case.skip or f"the built-in server has no vision: {ELSEWHERE}")
        model, speculation = _folders(case, held)
    except NotImplementedError as error:
        return ServerSpec("builtin", engine=EngineSpec(refusal=str(error)))
    # A token holds at least a byte, and cases of much the same length should share a launch.
    longest = max((len(str(prompt.turns).encode()) for prompt in prompts), default=workload.input_tokens or 0)
    tokens = workload.system_tokens + longest + TEMPLATE_TOKENS + workload.output_tokens
    keys = {key: settings[key] for key in ("format", "lm_head", "timing")} | located_routing(case)
    engine = EngineSpec(
        boot=boot_arguments(side),
        name=Path(settings["model"]).name,
        backend=side.backend(settings["backend"], case.folders.get("backend")),
        **{key: value for key, value in keys.items() if value is not None},
        batch=workload.concurrency or OPEN_SLOTS,
        context=-(-tokens // LEAST_CONTEXT) * LEAST_CONTEXT,
    )
    return ServerSpec(
        "builtin", model, settings["weights"] == "dummy", False, speculation, tuple(settings["server_args"]), engine
    )


async def engine_facts(client: Client, side: Side, engine: EngineSpec) -> tuple[list[str], Loaded]:
    """The engine's notes, and the code that it loaded. Raises if that is another side's."""
    status, text = await client.get("/health")
    if status != 200:  # it has just died, which its first request will report
        return [], Loaded()
    facts = json.loads(text)
    loaded = name_loaded(side, facts["loaded"], engine.backend)
    return [scrub_log(side, note) for note in facts["notes"]], loaded


def written(files: dict[str, Any], held: ExitStack) -> str:
    return str(cached("weightless", digest(files), lambda folder: weightless.write_files(files, folder), held))


def _folders(case: Case, held: ExitStack) -> tuple[str, Speculation | None]:
    """Raises NotImplementedError before any weights are downloaded."""
    settings, seeded = case.settings, case.settings["weights"] == "dummy"

    def folder(key: str, name: str, config: Config) -> str:
        if seeded:
            return written(weightless.files_for(config) if key == "model" else {"config.json": config}, held)
        return str(local_path(name, case.folders[key]) or fetch_model(name, weights=True))

    config = _config(settings["model"], case.folders["model"])
    config |= {"num_hidden_layers": settings["layers"]} if settings["layers"] else {}
    try:
        architecture_of(config)
    except InputError as error:
        if not seeded:
            raise
        raise NotImplementedError(str(error)) from None  # a config with only the experts' sizes serves kernel cases
    model, keys = folder("model", settings["model"], config), settings["speculative"]
    if keys is None:
        return model, None
    drafter = None
    if keys["model"]:
        own = _config(keys["model"], case.folders["speculative"])
        if keys["method"] == "draft":
            architecture_of(own, (*MOE_FAMILIES, *DENSE_FAMILIES))
        drafter = folder("speculative", keys["model"], own)
    elif keys["method"] == "eagle3":
        drafter = written(weightless.eagle3_files(config), held)
    return model, Speculation(**keys | {"model": drafter})


def _config(name: str, start: Path) -> Config:
    if name.lower() in weightless.SHAPES:
        return weightless.SHAPES[name.lower()](None)
    path = local_path(name, start) or fetch_model(name, weights=False)
    return read_object(path / "config.json" if path.is_dir() else path)
