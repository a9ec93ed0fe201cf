"""Says what to do when a library's compiled kernels do not suit the GPU or its driver."""

import re

from moebench.results.records import Outcome

# In the words of the CUDA runtime, of the driver's error codes, of its PTX compiler, and of HIP.
_REMEDIES = {
    r"compiled with an unsupported toolchain|UNSUPPORTED_PTX_VERSION|Unsupported \.version": (
        "The library has this kernel only as PTX, which is too new for the driver. Install a driver at least as new as "
        "the CUDA toolkit that built the library, or build the library for this GPU."
    ),
    r"no kernel image is available|NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu": (
        "The library was built without this kernel for this GPU. Install or make a build for this GPU."
    ),
    r"driver version is insufficient for CUDA runtime|NVIDIA driver on your system is too old": (
        "Install a driver at least as new as the CUDA toolkit that built the library, or a build for an older CUDA."
    ),
}


def with_driver_remedy(outcome: Outcome) -> Outcome:
    """The log counts too, since a process that aborts has only its signal as the reason."""
    if outcome.status != "crashed" or not outcome.reason:
        return outcome
    errors = [line for line in (outcome.log or "").splitlines() if "warning" not in line.lower()]
    for sign, remedy in _REMEDIES.items():
        if remedy not in outcome.reason and any(re.search(sign, text) for text in (outcome.reason, *errors)):
            return outcome.model_copy(update={"reason": f"{outcome.reason.rstrip('.')}. {remedy}"})
    return outcome
