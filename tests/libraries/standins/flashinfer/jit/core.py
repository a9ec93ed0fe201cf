import os
from functools import cache
from types import SimpleNamespace

from . import env


class MissingJITCacheError(RuntimeError):
    pass


class _Module:
    name, sources, extra_include_dirs = "fused_moe_90", (env.FLASHINFER_CSRC_DIR / "moe.cu",), None
    jit_library_path = env.FLASHINFER_WORKSPACE_DIR / name / f"{name}.so"
    is_aot = property(lambda self: (env.FLASHINFER_AOT_DIR / self.name / self.jit_library_path.name).exists())
    is_compiled = property(lambda self: self.is_aot or self.jit_library_path.exists())


_modules = {}
jit_spec_registry = SimpleNamespace(get_all_specs=_modules.copy)


@cache
def build_and_load():
    module = _modules.setdefault(_Module.name, _Module())
    if not module.is_aot:
        if os.environ.get("FLASHINFER_DISABLE_JIT"):
            raise MissingJITCacheError
        module.jit_library_path.parent.mkdir(parents=True, exist_ok=True)
        module.jit_library_path.write_text("built")
