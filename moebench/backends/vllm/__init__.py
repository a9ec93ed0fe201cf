"""vLLM's own MoE layer, fed through its loader, its post-load conversion and its backend selection."""

import importlib.util
import os
from functools import partial

from moebench.backends.base import Builder

# vLLM and the hub client read these while they are imported.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def load(variant: str | None) -> Builder:
    """`variant` is a value of vLLM's `--moe-backend`; None leaves the choice to vLLM."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:  # without an origin it is a mere folder of that name
        raise NotImplementedError("vLLM is not installed for this interpreter")
    os.environ.update(OFFLINE)
    try:
        from vllm.platforms import current_platform

        if has_device := not current_platform.is_unspecified():
            from moebench.backends.vllm import engine, layer

            engine.start()
    except NotImplementedError as error:  # left as it is, a broken import would pass for a skipped case
        raise RuntimeError(f"vLLM raised {error!r} while starting") from error
    if not has_device:
        raise NotImplementedError("this build of vLLM finds no device that it supports")
    return partial(layer.build, variant.lower().replace("-", "_") if variant else "auto")
