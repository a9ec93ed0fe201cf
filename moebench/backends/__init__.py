"""Adapters from a kernel's own interface to the harness, one per file. This module needs no torch."""

from moebench.errors import InputError, suggest

# A backend's module is imported only in a worker, and has `load(variant: str | None) -> Builder`.
MODULES = {
    "torch": "moebench.backends.torch_grouped",
    "transformers": "moebench.backends.transformers_experts",
    "triton": "moebench.backends.builtin",
    "vllm": "moebench.backends.vllm",
}
WITH_VARIANTS = ("vllm",)  # `vllm-marlin` is the variant `marlin` of `vllm`
USER_MODULE = "moebench.backends.user"


def locate(backend: str) -> tuple[str, str | None]:
    """The adapter's module, and the variant to ask it for."""
    if ":" in backend:
        return USER_MODULE, backend
    if backend in MODULES:
        return MODULES[backend], None
    family, _, variant = backend.partition("-")
    if family in WITH_VARIANTS and variant:
        return MODULES[family], variant
    if backend.endswith(".py"):
        raise InputError(f"backend '{backend}' names no function or class. Write it as '{backend}:NAME'.")
    hint = suggest(backend, [*MODULES, "vllm-triton", "vllm-marlin"])
    raise InputError(f"unknown backend '{backend}'. {hint} Your own kernel is FILE.py:NAME or MODULE:NAME.")
