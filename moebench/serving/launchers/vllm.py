"""`vllm serve`, from whichever vLLM the side's interpreter finds first."""

import json
from typing import Any

from moebench.serving.launchers.base import HOST, Launch, Place, ServerSpec, Speculation

_METHODS = {"eagle3": "eagle3", "mtp": "mtp", "draft": "draft_model", "ngram": "ngram"}


def launch(spec: ServerSpec, place: Place) -> Launch:
    program = place.package("vllm")
    command = [place.python, "-m", "vllm.entrypoints.cli.main", "serve", str(spec.model), *flags(spec, place.port)]
    return Launch(command, program, {"VLLM_NO_USAGE_STATS": "1"}, packages=("vllm",))


def flags(spec: ServerSpec, port: int) -> list[str]:
    words = ["--host", HOST, "--port", str(port), "--seed", "0", "--enable-prompt-tokens-details"]
    words += ["--generation-config", "vllm"]  # else the checkpoint's own top-k and penalties apply
    if spec.prefix_cache:
        words += ["--enable-prefix-caching"]
    else:
        words += ["--no-enable-prefix-caching", "--mm-processor-cache-gb", "0"]
    words += ["--load-format", "dummy"] if spec.dummy else []
    words += ["--speculative-config", json.dumps(_config(spec.speculation))] if spec.speculation else []
    return [*words, *spec.arguments]


def _config(speculation: Speculation) -> dict[str, Any]:
    config: dict[str, Any] = {"method": _METHODS[speculation.method], "num_speculative_tokens": speculation.tokens}
    if speculation.model:
        config["model"] = speculation.model
    if speculation.acceptance:
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": speculation.acceptance}
    return config
