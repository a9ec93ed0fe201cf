"""The slowest imports that the versions of vLLM share. A fork server makes them once for both."""

import gc
import importlib

gc.disable()  # until `vllm_probes.start`: every collection would walk all that has been imported so far
for name in ("torch._inductor.compile_fx", "transformers.modeling_utils", "openai", "fastapi", "aiohttp"):
    importlib.import_module(name)
