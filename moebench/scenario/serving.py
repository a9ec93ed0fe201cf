"""The keys of `kind: serving`, and how they become a case."""

import hashlib
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from moebench.errors import InputError, suggest
from moebench.privacy import hide_host, is_secret
from moebench.results.serving import BUILTIN_KEYS
from moebench.scenario import builtin
from moebench.scenario.case import Kind, SideCase, Size, local_path, validate
from moebench.scenario.kernel import Backend, FormatName, Lower
from moebench.scenario.reader import Given
from moebench.scenario.routing import Routing
from moebench.serving import images, weightless
from moebench.serving.launchers import MODULES
from moebench.serving.launchers.base import is_url
from moebench.serving.prompts import ON_THE_HUB, read_prompts
from moebench.specs import ServingSpec, Speculation

MOST_PROMPT_TOKENS = 2**26  # of all requests of a case, which are built before the first is sent
_OFF = ("none", "off", "false", "no")
_SPELLINGS = {"llama-cpp": "llama.cpp", "llamacpp": "llama.cpp", "llama-server": "llama.cpp"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:\w+)?")
_TASK = re.compile(r"(.*?)(?::(\d{1,9}))?", re.DOTALL)  # with the number of questions, as in gsm8k:250
_SHORT = {"input_tokens": "in", "output_tokens": "out", "system_tokens": "system", "request_rate": "rate"}


def _server(text: str) -> str:
    name = _SPELLINGS.get(text.lower(), text.lower())
    if name in MODULES:
        return name
    if is_url(text):
        return _url(text)
    if "{port}" not in text:
        others = "A URL starts with http://, and a command says where its port goes, as in --port {port}."
        raise InputError(f"unknown server '{text}'. {suggest(text, MODULES)} {others}")
    _without_secrets(_split(text))
    return text


def _url(text: str) -> str:
    parts = urlsplit(text)
    if "@" in parts.netloc or parts.query:
        raise InputError("the server's URL holds a user or a query. Remove it, and put a key in MOEBENCH_API_KEY.")
    if not parts.hostname or parts.port == 0 or re.search(r"\s", text):
        raise InputError(f"'{text}' is no URL of a server. Write it as http://127.0.0.1:8000.")
    hide_host(parts.hostname)
    path = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", parts.path)
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def _split(value: object) -> object:
    try:
        return shlex.split(value) if isinstance(value, str) else value or []
    except ValueError:
        raise InputError(f"a quote is not closed in: {value}") from None


def _without_secrets(words: Any) -> Any:
    flags = (word.partition("=")[0] for word in words if word.startswith("--"))
    if secret := next((flag for flag in flags if re.search(r"api.key$|hf.token$", flag) and is_secret(flag)), None):
        raise InputError(f"{secret} would be stored with the run. Give the key in the environment instead.")
    return words


def _arguments(words: list[str]) -> list[str]:
    if taken := {"--port", "--host"} & {word.partition("=")[0] for word in words}:
        raise InputError(f"server_args has {taken.pop()}, but moebench picks a free loopback port. Remove it.")
    return list(_without_secrets(words))


def _speculative(value: object) -> object:
    if isinstance(value, dict) and (unknown := value.keys() - SpeculativeKeys.model_fields.keys()):
        key = unknown.pop()
        raise InputError(f"unknown key '{key}' in speculative. {suggest(key, SpeculativeKeys.model_fields)}")
    if isinstance(value, str):
        return None if value.lower() in _OFF else {"method": value}
    return value


def _weights(value: object) -> object:
    """A kernel case's words work too, since one --set may reach both kinds."""
    return {"checkpoint": "real", "seeded": "dummy"}.get(str(value).lower(), str(value).lower()) if value else value


def _optional(value: object) -> object:
    return None if str(value).lower() in (*_OFF, "inf", ".inf") else value


def _range(value: object) -> tuple[int, int] | None:
    """Such as 100-1k."""
    match = re.fullmatch(r"(\d{1,9}) ?(k?) *(?:-|–|\.\.|to) *(\d{1,9}) ?(k?)", str(value).lower())
    if match is None:
        return None
    fewest, most = (int(match[place]) * (1024 if match[place + 1] else 1) for place in (1, 3))
    if not 1 <= fewest <= most:
        raise InputError(f"'{value}' is no range of lengths. Write the shorter first, as in 100-400.")
    return fewest, most


def _longest(value: object) -> object:
    return lengths[1] if (lengths := _range(value)) else value


class SpeculativeKeys(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    method: Annotated[Literal["eagle3", "mtp", "draft", "ngram"], Lower]
    model: str | None = None
    tokens: Annotated[int, Field(ge=1, le=256)] = 3
    acceptance: Annotated[float, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _possible(self) -> "SpeculativeKeys":
        if self.acceptance and self.acceptance > self.tokens + 1:
            raise InputError(f"an acceptance length of {self.acceptance:g} needs more than {self.tokens} draft tokens.")
        return self


Tokens = Annotated[Size, Field(ge=1, le=2**24)]
Count = Annotated[Size, Field(ge=1, le=100_000)]


class ServingKeys(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    server: Annotated[str, AfterValidator(_server)]
    model: str | None = None
    weights: Annotated[Literal["real", "dummy"], BeforeValidator(_weights)] = "real"
    layers: Annotated[int, Field(ge=4, le=1024)] | None = None
    experts: Annotated[Size, Field(ge=1, le=2**16)] | None = None
    tp: Annotated[int, Field(ge=1, le=1024)] = 1
    format: FormatName | None = None
    backend: Backend | None = None
    routing: Routing | None = None
    timing: Annotated[Literal["graph", "eager"], Lower] | None = None
    lm_head: Annotated[Literal["bf16", "int8"], Lower] | None = None
    speculative: Annotated[SpeculativeKeys | None, BeforeValidator(_speculative)] = None
    prefix_cache: bool = False
    server_args: Annotated[list[str], BeforeValidator(_split), AfterValidator(_arguments)] = []
    prompts: str | None = None
    system_tokens: Annotated[Size, Field(ge=0, le=2**24)] = 0
    input_tokens: Annotated[Tokens, BeforeValidator(_longest)] = 128
    output_tokens: Annotated[Tokens, BeforeValidator(_longest)] = 128
    image: Annotated[str | None, BeforeValidator(_optional)] = None
    endpoint: Annotated[Literal["chat", "completions"], Lower] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    ignore_eos: bool = True
    concurrency: Annotated[Size, Field(ge=1, le=16_384)] | None = None
    request_rate: Annotated[Annotated[float, Field(gt=0, le=1e6)] | None, BeforeValidator(_optional)] = None
    requests: Count | None = None
    warmup: Count | None = None
    launches: Annotated[int, Field(ge=1, le=1000)] | None = None
    evaluate: Annotated[str | None, BeforeValidator(_optional)] = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 1200.0


def _build(values: Mapping[str, Given], gpu: bool) -> SideCase:
    keys = validate(ServingKeys, values)
    concurrency = keys.concurrency or (None if keys.request_rate else 1)
    requests = keys.requests or max(8, 4 * (concurrency or 1))
    settings: dict[str, Any] = keys.model_dump(exclude=set(BUILTIN_KEYS)) | {
        "input_tokens": None if keys.prompts else keys.input_tokens,
        "concurrency": concurrency,
        "requests": requests,
        "warmup": keys.warmup or 1 + min(concurrency or 1, requests),
    }
    for key in ("input_tokens", "output_tokens"):
        lengths = settings[key] and key in values and _range(values[key].plain)
        settings[f"fewest_{key}"] = lengths[0] if lengths and lengths[0] < lengths[1] else None
    if requests * (keys.system_tokens + keys.input_tokens) > MOST_PROMPT_TOKENS:
        given = values.get("requests") or values.get("input_tokens") or values["server"]
        raise given.error(f"the case's prompts hold more than {MOST_PROMPT_TOKENS:,} tokens. Send fewer or shorter.")
    is_builtin = keys.server == "builtin"
    for check in (_check_server, *([] if is_builtin else [_check_model]), _check_draft_model, _check_task):
        if problem := check(keys, values):
            raise values[problem[0]].error(problem[1])
    settings["data"] = _data_digest(keys, requests, values)
    folders = {key: given.folder for key, given in values.items()}
    chosen = {key: value for key in BUILTIN_KEYS if (value := getattr(keys, key))}
    if keys.backend in ("vllm", "sglang") and keys.server not in MODULES.keys() - {keys.backend}:
        del chosen["backend"]  # the default in an engine's checkout, and what that checkout's server runs
    # Other servers keep these keys too, so that the row can say that they had no effect.
    speculation = Speculation(**settings["speculative"]) if keys.speculative else None
    spec = replace(ServingSpec(**settings, **chosen), speculative=speculation, server_args=tuple(keys.server_args))
    case = SideCase(spec, _labels(keys, settings) | chosen, folders)
    return builtin.completed(case, values, gpu) if is_builtin else case


def is_weightless(server: str, model: str | None, weights: str) -> bool:
    """Whether moebench writes the model's folder itself."""
    return weights == "dummy" and (model or "").lower() in weightless.SHAPES and not is_url(server)


def task_of(evaluate: str, folder: Path) -> tuple[str, int | None]:
    """The name of an lm-eval task or the absolute path of its file, and how many of its questions to ask."""
    match = _TASK.fullmatch(evaluate)
    assert match
    file = local_path(match[1], folder) if match[1].endswith((".yaml", ".yml")) else None
    return str(file or match[1]), None if match[2] is None else int(match[2])


def _check_task(keys: ServingKeys, values: Mapping[str, Given]) -> tuple[str, str] | None:
    if keys.evaluate is None:
        return None
    task, limit = task_of(keys.evaluate, folder := values["evaluate"].folder)
    if limit == 0:
        return "evaluate", "evaluate asks no question. Write 1 or more after the colon, or nothing for all."
    if task.endswith((".yaml", ".yml")):
        missing = f"the task file '{task}' does not exist. Paths start at {folder}."
        return None if local_path(task, folder) else ("evaluate", missing)
    if not re.fullmatch(r"[^\s,:/]+", task):
        forms = "Give one name or YAML file, as in gsm8k, or gsm8k:250 for its first 250 questions."
        return "evaluate", f"'{keys.evaluate}' is no lm-eval task. {forms}"
    return None


def _check_server(keys: ServingKeys, values: Mapping[str, Given]) -> tuple[str, str] | None:
    if is_url(keys.server) and keys.server_args:
        return "server_args", "server_args cannot reach a server that is already running. Remove them."
    if keys.model is None and (keys.server in MODULES or "{model}" in keys.server):
        return "server", "'model' is missing. Give a folder, a file or a hub id."
    if keys.image and keys.endpoint == "completions":
        return "endpoint", "images go only to the chat endpoint. Remove 'endpoint'."
    return None


def _check_model(keys: ServingKeys, values: Mapping[str, Given]) -> tuple[str, str] | None:
    presets = ", ".join(weightless.SHAPES)
    if is_weightless(keys.server, keys.model, keys.weights):
        if keys.experts and (misfit := weightless.experts_misfit(str(keys.model).lower(), keys.experts)):
            return "experts", f"{misfit}."
        if keys.format in (None, *weightless.FORMATS):
            return None
        return "format", f"no dummy model has the format '{keys.format}'. {suggest(keys.format, weightless.FORMATS)}"
    if key := next((key for key in ("layers", "experts", "format", "lm_head") if getattr(keys, key)), None):
        return key, f"'{key}' needs 'weights: dummy' and a preset ({presets}). For other models use server_args."
    if keys.server in MODULES and keys.model and not _exists(keys.model, values["model"].folder):
        return "model", f"model '{keys.model}' is no path or hub id. With 'weights: dummy' these work too: {presets}."
    return None


def _check_draft_model(keys: ServingKeys, values: Mapping[str, Given]) -> tuple[str, str] | None:
    if keys.speculative is None or keys.server not in MODULES:
        return None
    method, model = keys.speculative.method, keys.speculative.model
    seeded = keys.server == "builtin" and builtin.is_seeded(str(keys.model), keys.weights)
    generated = method == "eagle3" and (seeded or is_weightless(keys.server, keys.model, keys.weights))
    if model is None and method in ("eagle3", "draft") and not generated:
        return "speculative", f"{method} needs a draft model. Add it, as in {{method: {method}, model: PATH}}."
    if method == "eagle3" and keys.layers and keys.layers < 7:
        return "layers", "EAGLE3 reads three different layers of its target, which needs 7 or more. Raise 'layers'."
    if model and method == "ngram":
        return "speculative", "ngram drafts from the text so far, and takes no model. Remove it."
    is_preset = seeded and method == "draft" and str(model).lower() in weightless.SHAPES
    if model and not is_preset and not _exists(model, values["speculative"].folder):
        return "speculative", f"the draft model '{model}' is no path or hub id. Check its name."
    return None


def _exists(model: str, folder: Path) -> bool:
    return bool(local_path(model, folder) or (_HUB_ID.fullmatch(model) and not model.endswith(".gguf")))


def _data_digest(keys: ServingKeys, requests: int, values: Mapping[str, Given]) -> str | None:
    """Reads the case's files now, so that a mistake shows before a launch and an edit stops --resume."""
    content: list[object] = []
    for key, text in (("prompts", keys.prompts), ("image", keys.image)):
        if text is None or (key == "prompts" and ON_THE_HUB.fullmatch(text)):
            continue
        if key == "image" and (size := images.size_of(text)):
            if not 1 <= min(size) <= max(size) <= images.LONGEST_SIDE:
                raise values[key].error(f"each side of an image should be 1 to {images.LONGEST_SIDE} pixels.")
            continue
        if (path := local_path(text, values[key].folder)) is None:
            size_hint = " A size is written as 320x240." if key == "image" else ""
            raise values[key].error(f"{key} '{text}' does not exist. Paths start at {values[key].folder}.{size_hint}")
        content.append(read_prompts(str(path), requests) if key == "prompts" else images.from_file(path))
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16] if content else None


def _labels(keys: ServingKeys, settings: dict[str, Any]) -> dict[str, str]:
    """A URL or a command is left out, so that runs against two of them have the same cases."""
    usual = {key: field.default for key, field in ServingKeys.model_fields.items() if key not in BUILTIN_KEYS}
    usual |= {key: settings[key] for key in ("server_args", "warmup", "timeout", "weights", "launches")}
    usual |= {"input_tokens": None, "output_tokens": None, "concurrency": None if keys.request_rate else 1}
    usual |= {"requests": max(8, 4 * (settings["concurrency"] or 1))}
    usual |= {} if keys.server in MODULES else {"server": keys.server}
    labels = {"speculative": "plain"} if "speculative" in keys.model_fields_set and not keys.speculative else {}
    for key, value in ((key, settings[key]) for key in usual if settings[key] != usual[key]):
        if key == "speculative":
            drafter = f"{Path(value['model']).name}-" if value["model"] else ""
            synthetic = f"-accept{value['acceptance']:g}" if value["acceptance"] else ""
            labels[key] = f"{value['method']}-{drafter}k{value['tokens']}{synthetic}"
        elif key in ("server", "model", "format", "prompts", "image", "endpoint", "evaluate"):
            labels[key] = Path(value).name
        elif fewest := settings.get(f"fewest_{key}"):
            labels[key] = f"{_SHORT[key]}={fewest}-{value}"
        else:
            labels[key] = f"{_SHORT.get(key, key)}={f'{value:g}' if isinstance(value, float) else str(value).lower()}"
    return labels


SERVING = Kind(
    ServingKeys,
    _build,
    unswept=frozenset({"server_args"}),
    numeric=frozenset({*_SHORT, "concurrency", "requests", "layers", "seed", "tp", "experts"} - {"request_rate"}),
)
