"""What a checkout of a kernel library needs, which compiles its own sources on first use."""

import os
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from moebench.backends import BACKENDS, JitInfo
from moebench.host.cache import digest, reserved_folder
from moebench.sides.git import Snapshot


def _jit_of(snapshot: Snapshot | None) -> JitInfo:
    own = (info.jit for info in BACKENDS.values() if snapshot and info.checkout_marker in snapshot.files)
    return next(own, JitInfo())


def without_stale(snapshot: Snapshot, ignored: list[str]) -> list[str]:
    """Leaves out what the library compiled or copied from the sources of one side."""
    patterns = _jit_of(snapshot).stale
    return [path for path in ignored if not any(fnmatchcase(path, pattern) for pattern in patterns)]


def link_sources(snapshot: Snapshot, root: Path) -> None:
    """As the library's editable install does, but to this checkout's own folders."""
    for path, target in _jit_of(snapshot).links.items():
        if not os.path.lexists(link := root / path):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(root / target, link.parent))


def jit_caches(
    snapshot: Snapshot | None, python: str, variables: dict[str, str], per_checkout: Path, exit_stack: ExitStack
) -> dict[str, str]:
    """A folder of modules is shared by every side and every edit with the same sources, so those build once."""
    jit = _jit_of(snapshot)
    caches = {name: str(per_checkout / name.lower()) for name in jit.cache_variables}
    if snapshot and jit.modules_variable:
        sources = sorted(item for item in snapshot.files.items() if item[0].startswith(jit.module_sources))
        inherited = {name: value for name, value in os.environ.items() if name.startswith(jit.module_settings)}
        key = digest(jit.modules_variable, sources, python, sorted((inherited | variables).items()))
        caches[jit.modules_variable] = str(reserved_folder("modules", key, exit_stack))
    return caches


def sglang_caches(root: Path, lasting: Path) -> dict[str, str]:
    """In its checkout, SGLang keys a CUDA module by its sources, so these lie in a folder that outlasts edits.

    The key of 0.5.17 leaves out the flags and exports that its Python code gives, so the folder's name has those.
    """
    kernels = root / "python" / "sglang" / "kernels"
    texts = ((file.relative_to(kernels), file.read_bytes()) for file in sorted(kernels.rglob("*.py")) if file.is_file())
    callers = [(str(path), text) for path, text in texts if b"load_jit" in text or path.is_relative_to("jit/utils")]
    folders = {"SGLANG_JIT_CACHE_DIR": "sglang", "TVM_FFI_CACHE_DIR": f"tvm-ffi-{digest(callers)}"}
    return {name: str(lasting / folder) for name, folder in folders.items() if callers}
