"""SGLang's own MoE layer, fed through its loader, its post-load conversion and its choice of a runner."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from moebench.backends.base import Builder

KNOWN_VERSIONS = ("0.5.17", "1.0.1")
# SGLang and the hub client read these while they are imported.
OFFLINE = {"HF_HUB_OFFLINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
DEFAULTS = {
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # a server compiles DeepGEMM for every batch size up to 16,384
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or each worker starts a process for each core, to compile one sum
}


def load(variant: str | None) -> Builder:
    """`variant` is a value of SGLang's `--moe-runner-backend`; None leaves the choice to SGLang."""
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:  # without an origin it is a mere folder of that name
        raise NotImplementedError(
            "SGLang is not installed for this interpreter. Run `pip install sglang`, or name its environment "
            "with --python"
        )
    if not torch.cuda.is_available():
        raise NotImplementedError("the sglang backend needs a GPU")
    os.environ.update(DEFAULTS | os.environ | OFFLINE)
    try:
        with naming_known_versions():
            from moebench.backends.sglang import engine, layer

            engine.start()
    except NotImplementedError as error:  # left as it is, a broken import would pass for a skipped case
        raise RuntimeError(f"SGLang raised {error!r} while starting") from error
    return partial(naming_known_versions()(layer.build), variant.lower().replace("-", "_") if variant else "auto")


@contextmanager
def naming_known_versions() -> Iterator[None]:
    """For the errors that a changed interface gives. They stay crashes, since a PR may be their cause."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        version = getattr(sys.modules.get("sglang"), "__version__", None)
        if version is None or version in KNOWN_VERSIONS:
            raise
        known = " and ".join(KNOWN_VERSIONS)
        raise RuntimeError(
            f"{type(error).__name__}: {error}. This is SGLang {version}, and moebench is known to work with {known}"
        ) from error
