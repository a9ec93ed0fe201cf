"""Compiles the kernels around a library's GEMMs for a GPU that is not there."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from moebench.backends.libraries.rows import Order, RowKernels
from moebench.formats.facts import RULES
from moebench.kernels import Activation


def launches(rule, tokens, architecture=90, activation="swiglu", in_place=False, experts=128, top_k=8, width=768):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    kernels, launch = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, warmup, **options: kernels.append(launch(*args, warmup=True, **options))
    try:
        with torch.device("meta"):
            own = RowKernels(experts, Activation(activation), RULES.get(rule), architecture >= 90)
            ids, x = torch.empty(tokens, top_k, dtype=torch.int32), torch.empty(tokens, width, dtype=torch.bfloat16)
            order = own.sort(ids, *Order._fields[2:], tile=24)
            rows, size = (None, 0) if in_place else (order.rows, order.size)
            own.inputs(x, rows, size, major=size)
            own.inner(x.new_empty(order.size, own.activation.projections * width), rows, major=size)
            own.total(x.new_empty(order.size, width), ids.float(), ids, rows)
    finally:
        triton.JITFunction.run = launch
    return [kernel.name for kernel in kernels]
