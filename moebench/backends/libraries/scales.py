"""For libraries that take one global scale for gate and up, and one input scale for all experts."""

from moebench.backends.engines import departures
from moebench.formats.weights import Experts


def with_shared_scales(experts: Experts) -> tuple[Experts, list[departures.Change]]:
    """As an engine would convert them for such a library, with the changes that a row must declare."""
    merge = departures.ONE_FP8_SCALE if experts.format.scaling == "tensor" else departures.GATES_SCALE
    changes = [merge] * departures.gate_and_up_differ(experts)
    changes += [departures.LARGEST_INPUT_SCALE] * departures.input_scales_differ(experts)
    for change in changes:
        experts = change.apply(experts)
    return experts, changes
