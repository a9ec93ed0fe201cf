"""Lets real vLLM source run on a CPU while it believes in an H200.

Its Triton kernels run in the interpreter and its compiled operators have torch twins. All else is vLLM's own code.
"""

import os
import sys
from types import ModuleType

import numpy as np
import torch
from backends import vllm_twins

EXTENSIONS = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "_qutlass_C", "vllm_flash_attn._vllm_fa3_C")
# Without a visible device, vLLM keeps Triton on although it finds no driver.
VARIABLES = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1"}


def install(folders, cache_folder):
    sys.path[:0] = folders
    os.environ.update(VARIABLES, VLLM_CACHE_ROOT=cache_folder, VLLM_CONFIG_ROOT=cache_folder)
    interpret_kernels()
    for name in EXTENSIONS:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    _claim_h200()
    vllm_twins.replace_operators()
    vllm_twins.replace_quark()


def interpret_kernels():
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # engines compile some of their plain torch operators
    from moebench.kernels.interpreter import hasten  # only now: Triton reads its mode on import

    _teach_interpreter_small_floats()
    hasten()
    _hide_kernels_from_profiler()


def _claim_h200():
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    def answer(value):
        return classmethod(lambda *arguments, **keywords: value)

    class H200(CudaPlatformBase):
        device_type, dispatch_key = "cpu", "CPU"
        get_device_capability = answer(DeviceCapability(9, 0))
        get_device_name = answer("NVIDIA H200")
        get_device_total_memory = answer(139 * 2**30)
        num_compute_units = answer(132)
        device_count = answer(1)
        is_pin_memory_available = is_integrated_gpu = is_arch_support_pdl = answer(False)

    vllm.platforms._current_platform = H200()
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda: None

    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.utils import torch_utils

    torch_utils._current_stream_tls.value = "the only stream"
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    GroupCoordinator.device = property(lambda group: torch.device("cpu"), lambda group, device: None)


def _hide_kernels_from_profiler():
    """The backend watches calls through Python's profiler. On a GPU, a kernel's own steps are not among them."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def unwatched(*arguments, **named):
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            return launch(*arguments, **named)
        finally:
            sys.setprofile(watcher)

    GridExecutor.__call__ = unwatched


def _teach_interpreter_small_floats():
    """It keeps bf16 and FP8 as integer bits, and would compute with those."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    small = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}

    def wide(handle):
        if handle.dtype.scalar not in small:
            return handle
        values = torch.from_numpy(np.array(handle.data)).view(small[handle.dtype.scalar][0])
        return TensorHandle(values.float().numpy(), tl.float32)

    def narrow(handle, dtype):
        if dtype not in small:
            return handle
        real, bits = small[dtype]
        return TensorHandle(torch.from_numpy(handle.data.astype(np.float32)).to(real).view(bits).numpy(), dtype)

    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    InterpreterBuilder.cast_impl = lambda self, a, to: (
        narrow(wide(a), to.scalar) if to.scalar in small else cast(self, wide(a), to)
    )
    InterpreterBuilder.create_fp_to_fp = lambda self, a, to, rounding: self.cast_impl(a, to)
    InterpreterBuilder.binary_op = lambda self, a, b, op: narrow(binary(self, wide(a), wide(b), op), a.dtype.scalar)
    InterpreterBuilder.get_bf16 = lambda self, value: narrow(self.get_fp32(value), tl.bfloat16)
    InterpreterBuilder.create_dot = lambda self, a, b, total, *rest: TensorHandle(
        np.matmul(wide(a).data, wide(b).data, dtype=np.float32).astype(total.data.dtype) + total.data, total.dtype
    )
    tl.extra.cuda.libdevice.round = lambda x: tl.where(x < 0, -tl.floor(0.5 - x), tl.floor(x + 0.5))

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Triton 3.6's fails on numpy 2.4

    interpreter._patch_lang_tensor = patch_tensor
