"""Adapters from a kernel's own interface to the harness, one per file. This module needs no torch.

It holds all that the controller knows about a backend.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from moebench.backends.tuned import Table, file_per_projection, one_file
from moebench.errors import InputError, suggest
from moebench.formats.facts import format_named
from moebench.specs import KernelSpec


@dataclass(frozen=True)
class TuningInfo:
    folder_variable: str  # names the folder of its tuned tables
    space: str  # the class of its search space, as MODULE:NAME
    file_key: Callable[[KernelSpec], tuple[object, ...]]  # equal for layers that are sure to share a tuned file
    variant: str | None = None  # the only one that can be tuned
    names_triton: bool = False  # its files say which Triton they were tuned with
    files: Callable[[str, Table], dict[str, Table]] = one_file  # that hold the table of that name, by their paths


@dataclass(frozen=True)
class LibraryInfo:
    """Of a kernel library. Its variants are the only ones, and its checkout marker lies in its package."""

    title: str
    how_to_get: str
    versions: str  # whose interface the adapter knows
    own_launches: str | None = None  # if built-in kernels supply the rest of the layer, part of its launches' names
    untested: str | None = None  # what `doctor` adds to its outcome
    doctor_variables: Mapping[str, str] = field(default_factory=dict)  # that keep `doctor` from a long build


@dataclass(frozen=True)
class JitInfo:
    """Of the checkout of a library that compiles its sources on first use. Paths are relative to its root."""

    links: Mapping[str, str] = field(default_factory=dict)  # through which its package finds those sources
    stale: tuple[str, ...] = ()  # patterns of ignored files that were made from them, and so suit no other side
    cache_variables: tuple[str, ...] = ()  # that are left alone in any other repository
    modules_variable: str | None = None  # names a folder of modules, which it reuses by their names alone
    module_sources: tuple[str, ...] = ()  # the starts of all paths that those are made from
    module_settings: tuple[str, ...] = ()  # and of the variables that change them
    timeout: int | None = None  # of a case, by default; a first call gets several times that


@dataclass(frozen=True)
class BackendInfo:
    module: str  # imported only in a worker; it has `load(variant: str | None) -> Builder`
    packages: tuple[str, ...] = ()  # its code under test, whose loaded files are hashed
    variants: tuple[str, ...] = ()  # examples of NAME in BACKEND-NAME, if it takes one
    harness_folder: str | None = None  # the part of moebench that is its code under test
    checkout_marker: str | None = None  # in a repository with this file, it is the default backend
    cache_variables: tuple[str, ...] = ()  # of compile caches that one checkout must never share with another
    autotuned_variables: tuple[str, ...] = ()  # those of them whose caches also remember an autotuner's choices
    config_variables: tuple[str, ...] = ()  # if set, they hide a checkout's own tuned configs
    download_variables: tuple[str, ...] = ()  # if set, its build fetches binaries in place of compiling
    jit_folders: tuple[str, ...] = ()  # of its checkout, whose native sources are compiled on first use, by no build
    tuning: TuningInfo | None = None
    library: LibraryInfo | None = None
    jit: JitInfo = field(default_factory=JitInfo)
    format: str | None = None  # one that it runs, if bf16 is none


def _builtin_file(spec: KernelSpec) -> tuple[object, ...]:
    return spec.experts, spec.intermediate, spec.hidden, spec.top_k, spec.format, spec.variant


def _vllm_file(spec: KernelSpec) -> tuple[object, ...]:
    format = format_named(spec.format)
    element = "16 bits" if format.bits == 16 else format.element
    return spec.experts, spec.intermediate, element, bool(format.activations), format.scaling == "block"


def _sglang_file(spec: KernelSpec) -> tuple[object, ...]:
    format = format_named(spec.format)
    return *_vllm_file(spec), format.scaling == "channel"


BACKENDS = {
    "torch": BackendInfo("moebench.backends.torch_grouped"),
    "transformers": BackendInfo("moebench.backends.transformers_experts", packages=("transformers",)),
    "triton": BackendInfo(
        "moebench.backends.builtin",
        harness_folder="kernels",
        tuning=TuningInfo("MOEBENCH_TUNED_FOLDER", "moebench.tuning.builtin_space:BuiltinSpace", _builtin_file),
    ),
    "vllm": BackendInfo(
        "moebench.backends.vllm",
        packages=("vllm",),
        variants=("triton", "marlin"),
        checkout_marker="vllm/__init__.py",
        cache_variables=("VLLM_CACHE_ROOT",),
        autotuned_variables=("VLLM_CACHE_ROOT",),
        config_variables=("VLLM_TUNED_CONFIG_FOLDER",),
        download_variables=("VLLM_USE_PRECOMPILED", "VLLM_PRECOMPILED_WHEEL_LOCATION"),
        tuning=TuningInfo(
            "VLLM_TUNED_CONFIG_FOLDER", "moebench.tuning.vllm_space:VllmSpace", _vllm_file, "triton", True
        ),
    ),
    "sglang": BackendInfo(
        "moebench.backends.sglang",
        packages=("sglang", "sgl_kernel"),
        variants=("triton", "marlin"),
        checkout_marker="python/sglang/__init__.py",
        cache_variables=("SGLANG_CACHE_DIR",),
        autotuned_variables=("SGLANG_CACHE_DIR",),
        config_variables=("SGLANG_MOE_CONFIG_DIR",),
        jit_folders=tuple(f"python/sglang/kernels/{name}/" for name in ("jit", "ops", "kda_kernels")),
        tuning=TuningInfo(
            "SGLANG_MOE_CONFIG_DIR",
            "moebench.tuning.sglang_space:SglangSpace",
            _sglang_file,
            "triton",
            files=file_per_projection,
        ),
    ),
    "deepgemm": BackendInfo(
        "moebench.backends.libraries.deepgemm",
        packages=("deep_gemm",),
        variants=("contiguous", "psum", "masked"),
        checkout_marker="deep_gemm/__init__.py",
        cache_variables=("DG_JIT_CACHE_DIR",),
        # Its extension includes the other headers too.
        jit_folders=tuple(
            f"deep_gemm/include/deep_gemm/{name}" for name in ("impls/", "mma/", "ptx/", "scheduler/gemm")
        ),
        library=LibraryInfo(
            "DeepGEMM",
            "Clone deepseek-ai/DeepGEMM and run its install.sh.",
            "2.5.0 to 2.8.1",
            "deep_gemm",
        ),
        jit=JitInfo(
            links={f"deep_gemm/include/{name}": f"third-party/cutlass/include/{name}" for name in ("cute", "cutlass")},
            stale=("deep_gemm/include/*",),
        ),
    ),
    "humming": BackendInfo(
        "moebench.backends.libraries.humming",
        packages=("humming",),
        variants=("indexed", "grouped"),
        checkout_marker="humming/layer.py",
        cache_variables=("HUMMING_CACHE_DIR",),
        jit_folders=("humming/include/", "humming/csrc/"),  # it drops a prebuilt helper whose source has changed
        library=LibraryInfo("Humming", "Run `pip install humming-kernels`.", "0.1.21", "humming"),
        format="int4-g128",
    ),
    "flashinfer": BackendInfo(
        "moebench.backends.libraries.flashinfer",
        packages=("flashinfer",),
        checkout_marker="flashinfer/jit/core.py",
        cache_variables=("FLASHINFER_WORKSPACE_BASE", "TRTLLM_DG_CACHE_DIR"),
        jit_folders=("3rdparty/", "csrc/", "flashinfer/", "include/"),
        library=LibraryInfo(
            "FlashInfer",
            "Run `pip install flashinfer-python`, and then `flashinfer download-kernels`.",
            "0.6.12 to 0.7.8",
            doctor_variables={"FLASHINFER_DISABLE_JIT": "1"},
        ),
        jit=JitInfo(
            links={
                f"flashinfer/data/{path.rpartition('/')[2]}": path
                for path in ("3rdparty/cccl", "3rdparty/cutlass", "3rdparty/spdlog", "csrc", "include")
            },
            stale=("flashinfer/data/*",),
            modules_variable="MOEBENCH_FLASHINFER_MODULES",
            module_sources=("3rdparty/", "csrc/", "flashinfer/compilation_context.py", "flashinfer/jit/", "include/"),
            module_settings=("FLASHINFER_", "CUDA_HOME", "CXX"),
            timeout=3600,
        ),
    ),
    "aiter": BackendInfo(
        "moebench.backends.libraries.aiter",
        packages=("aiter",),
        checkout_marker="aiter/fused_moe.py",
        cache_variables=("AITER_JIT_DIR",),
        config_variables=("AITER_CONFIG_FMOE",),
        jit_folders=("3rdparty/", "aiter/", "csrc/", "hsa/"),
        library=LibraryInfo(
            "AITER",
            "Clone ROCm/aiter with its submodules, and run `python setup.py develop` there.",
            "0.1.20",
            untested="has not run on an AMD GPU",
        ),
        jit=JitInfo(
            stale=("aiter/jit/*.so", "aiter/jit/build/*", "aiter/jit/flydsl_cache/*", "aiter/install_mode"),
            cache_variables=("FLYDSL_RUNTIME_CACHE_DIR",),
            modules_variable="AITER_JIT_DIR",
            module_sources=("3rdparty/", "aiter/jit/", "csrc/", "hsa/"),
            module_settings=("AITER_", "CK_", "ENABLE_CK", "GPU_ARCHS", "ROCM_"),
            timeout=900,
        ),
    ),
}
USER = BackendInfo(  # FILE.py:NAME or MODULE:NAME, which may import anything
    "moebench.backends.user",
    cache_variables=("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    autotuned_variables=("TORCHINDUCTOR_CACHE_DIR",),
)
EVERY_BACKEND = (*BACKENDS.values(), USER)
TUNABLE = {
    "-".join(filter(None, (name, info.tuning.variant))): info.tuning for name, info in BACKENDS.items() if info.tuning
}


def locate(backend: str) -> tuple[BackendInfo, str | None]:
    """With the variant to ask its module for."""
    if ":" in backend:
        return USER, backend
    if backend in BACKENDS:
        return BACKENDS[backend], None
    name, _, variant = backend.partition("-")
    if (info := BACKENDS.get(name)) and variant and (variant in info.variants if info.library else info.variants):
        return info, variant
    if backend.endswith(".py"):
        raise InputError(f"backend '{backend}' names no function or class. Write it as '{backend}:NAME'.")
    examples = [f"{name}-{variant}" for name, info in BACKENDS.items() for variant in info.variants]
    hint = suggest(backend, [*BACKENDS, *examples])
    raise InputError(f"unknown backend '{backend}'. {hint} Your own kernel is FILE.py:NAME or MODULE:NAME.")
