"""Lets real SGLang source run on a CPU while it believes in an H200.

Its Triton kernels run in the interpreter and its CUDA kernels have torch twins. All else is SGLang's own code.
"""

import gc
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from backends import sglang_twins
from backends.vllm_standin import interpret_kernels
from torch.overrides import TorchFunctionMode

VARIABLES = {
    "TRITON_INTERPRET": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
}
ABSENT = (
    "sgl_kernel",
    "flashinfer",
    "torchvision",
    "cuda",
    "sentencepiece",
    "soundfile",
    "xxhash",
    "tiktoken",
    "zstandard",
    "easydict",
)
MEMORY = 139 * 2**30
H200 = SimpleNamespace(
    name="NVIDIA H200", major=9, minor=0, multi_processor_count=132, total_memory=MEMORY,
    shared_memory_per_block_optin=232448, warp_size=32, max_threads_per_block=1024,
)  # fmt: skip


def install(folders, cache_folder):
    gc.disable()  # until `sglang_probes.start`
    torch.set_grad_enabled(False)
    sys.path[:0] = folders
    os.environ.update(VARIABLES, SGLANG_CACHE_DIR=cache_folder)
    interpret_kernels()
    _claim_h200()
    _OnCpu().__enter__()
    sys.meta_path.append(_Absent())
    sys.modules["kernels"] = None  # the project's own is too new for the transformers that SGLang pins
    sys.modules["sglang.srt.configs.utils"] = mock.Mock()  # it registers image processors, which want torchvision
    importlib.import_module("transformers")  # before it could take a stand-in for the real library
    import sglang.kernels.jit.utils as jit

    jit.load_jit = sglang_twins.compiled
    jit.is_arch_support_pdl = lambda: False  # the interpreter lacks it


def _asked_by_sglang(depth=2):
    return sys._getframe(depth).f_globals["__name__"].startswith(("sglang", "moebench.backends.sglang"))


def _claim_h200():
    """To SGLang and its backend alone: the harness and torch itself go on seeing a CPU."""
    answers = {
        "get_device_capability": (9, 0),
        "get_device_name": H200.name,
        "get_device_properties": H200,
        "current_device": 0,
        "mem_get_info": (MEMORY, MEMORY),
        "max_memory_allocated": 0,
        "is_current_stream_capturing": False,
        "synchronize": None,
        "empty_cache": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *arguments, answer=answer, **keywords: answer)
    torch.cuda.is_available = lambda: _asked_by_sglang()
    torch.cuda.device_count = lambda: int(_asked_by_sglang())
    torch.version.cuda = "13.0"
    register = torch.library.Library.impl

    def register_for_cpu(library, name, function, key="", **options):
        return register(library, name, function, "CPU" if key == "CUDA" and _asked_by_sglang() else key, **options)

    torch.library.Library.impl = register_for_cpu


def _is_cuda(device=None):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.cuda or (function is torch.Tensor.to and _is_cuda(*arguments[1:2])):
            return arguments[0]
        if keywords and _is_cuda(keywords.get("device")):
            keywords = keywords | {"device": "cpu"}
        return function(*arguments, **keywords or {})


class _Absent:
    """Stands in for the libraries that SGLang imports without a guard. What has no twin raises when it is called."""

    def find_spec(self, name, path=None, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib._bootstrap", "_frozen_importlib")):
            frame = frame.f_back
        wanted = name.partition(".")[0] in ABSENT and frame.f_globals["__name__"].startswith("sglang")
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        def member(name):
            if name.startswith("__"):
                raise AttributeError(name)
            absent = mock.MagicMock(name=name, side_effect=RuntimeError(f"{module.__name__}.{name} has no twin"))
            return sglang_twins.EXTENSION.get(name, absent)

        module.__getattr__ = member
