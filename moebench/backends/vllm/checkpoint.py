"""A layer's weights as vLLM would find them in a checkpoint. This module needs no vLLM."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from torch import Tensor

from moebench.formats.checkpoints.producers import producer_misfit, producers_of
from moebench.formats.checkpoints.write import write_experts
from moebench.formats.weights import Experts

# Formats by name, or all of an element type. Before adding one, see what `selection.declaration` must say of it.
FORMATS = ("bf16", "fp16", "fp8-block", "int4")
RUN_BYTES = 2**28  # a whole unsharded layer can take tens of GB, in each of several workers on one GPU


def producer_for(experts: Experts, wanted: str | None) -> str:
    """Raises NotImplementedError for weights that this backend does not hand to vLLM."""
    format = experts.format
    if format.name not in FORMATS and format.element not in FORMATS:
        raise NotImplementedError(f"the vllm backend takes {', '.join(FORMATS)}, and not {format.name}")
    if experts.extras:
        raise NotImplementedError(f"the vllm backend takes no experts with {' or '.join(experts.extras)}")
    if wanted == "gpt-oss":
        raise NotImplementedError("vLLM loads gpt-oss's layout in its model file, not in the MoE layer")
    if wanted and (reason := producer_misfit(format, wanted)):
        raise NotImplementedError(reason)
    return wanted or producers_of(format)[0]


def named_tensors(experts: Experts, producer: str, scale_shape: str | None, tp: int) -> Iterator[tuple[str, Tensor]]:
    """Unsharded tensors, named like `0.gate_proj.weight`, written a run of experts at a time."""
    count = experts.w1.shape[0]
    step = max(1, RUN_BYTES * count // (tp * (experts.w1.data.nbytes + experts.w2.data.nbytes)))
    for first in range(0, count, step):
        run = experts.map(itemgetter(slice(first, first + step)))
        w1, w2 = (replace(matrix, shape=(len(matrix.data), *matrix.shape[1:])) for matrix in (run.w1, run.w2))
        for name, tensor in write_experts(replace(run, w1=w1, w2=w2), producer, scale_shape, tp).tensors:
            expert, _, rest = name.partition(".")
            yield f"{first + int(expert)}.{rest}", tensor
