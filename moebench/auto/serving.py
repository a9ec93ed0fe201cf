"""One serving case, in a format that reaches the change."""

from typing import Any

from moebench.auto.choice import Choice, Plan
from moebench.backends import locate
from moebench.serving.weightless import FORMATS, SHAPES

LAYERS = 8
_MOST_AT_ONCE = 32  # a larger batch of tokens is a prompt
_FLAGS = {"vllm": ("--max-model-len", "--moe-backend"), "sglang": ("--context-length", "--moe-runner-backend")}


def add_serving(plan: Plan, gpu: bool) -> None:
    for choice in plan.changed:
        if choice.reached_at and (server := _server(choice.keys)):
            tokens, model = choice.reached_at, choice.keys["model"]
            load = {"input_tokens": tokens} if tokens > _MOST_AT_ONCE else {"concurrency": tokens}
            size = {"layers": LAYERS} if gpu else {"input_tokens": 16, "output_tokens": 16}
            keys = {"kind": "serving", "model": model, "weights": "dummy", "format": choice.keys["format"]}
            what = "its prompt" if tokens > _MOST_AT_ONCE else "each decoding step"
            plan.changed.append(Choice(f"{what} reaches the change, at tokens={tokens}", keys | server | size | load))
            return
    plan.notes.append(
        "There is no serving case: none of the models and formats that can be served with dummy weights on one GPU "
        "reaches the change. Add your own serving scenario beside `auto`."
    )


def _server(keys: dict[str, Any]) -> dict[str, Any] | None:
    """An engine's kernels are served by that engine, and any others by the built-in server."""
    backend = keys["backend"]
    if str(keys.get("model")) not in SHAPES or keys.keys() & {"tp", "ep"} or not isinstance(backend, str):
        return None
    engine, variant = backend.partition("-")[0], locate(backend)[1]
    if ":" in backend or engine not in _FLAGS:
        return {"server": "builtin", "backend": backend}
    if keys["format"] not in FORMATS:
        return None
    length_flag, kernel_flag = _FLAGS[engine]
    forced = [kernel_flag, variant.replace("-", "_")] if variant else []
    return {"server": engine, "server_args": [length_flag, 8192, *forced]}
