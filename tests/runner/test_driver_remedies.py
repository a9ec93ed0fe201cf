"""A library that does not suit the driver or the GPU gets a remedy in its row."""

import json

import pytest
from commands import SMALL, kernel, moebench, write

from moebench.results.records import Outcome
from moebench.runner.session import CaseFailed

# As vLLM 0.36.0's Marlin raised it on an H200 with driver 580.
TOO_NEW = """\
CUDA error: the provided PTX was compiled with an unsupported toolchain.
Search for `cudaErrorUnsupportedPtxVersion' in the CUDA documentation for more information.
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""
REMEDY = (
    "The library has this kernel only as PTX, which is too new for the driver. Install a driver at least as new as "
    "the CUDA toolkit that built the library, or build the library for this GPU."
)
RAISES = f"raise RuntimeError({TOO_NEW!r})"
ENGINE_DIES = f"""\
import sys
print("(EngineCore pid=7) ERROR 10:01 [core.py:9] torch.AcceleratorError:", {TOO_NEW!r}, flush=True)
sys.exit("(APIServer pid=3) RuntimeError: Engine core initialization failed. See root cause above.")
"""
SERVER = f"kind: serving\nserver: {json.dumps('{python} -S server.py {port}')}\n"


def reason_of(**facts):
    return CaseFailed(Outcome(**{"status": "crashed"} | facts)).outcome.reason


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [f"{SMALL}tokens: 1\nbackend: k.py:fused_moe\n", SERVER], ids=["kernel", "server"])
def test_a_row_names_ptx_that_is_too_new(tmp_path, scenario):
    write(tmp_path, {"s.yaml": scenario, "k.py": kernel(before=RAISES), "server.py": ENGINE_DIES})
    (row,) = moebench(tmp_path, "run", "s.yaml", "--to", "json").rows
    assert row["status"] == "crashed"
    assert row["reason"].endswith(f"the provided PTX was compiled with an unsupported toolchain. {REMEDY}")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", REMEDY),
        ("ptxas fatal : Unsupported .version 9.2; current version is '9.0'", REMEDY),
        ("CUDA error: no kernel image is available for execution on the device", "a build for this GPU."),
        ("hipErrorNoBinaryForGpu: Unable to find code object for all current devices!", "a build for this GPU."),
        ("CUDA driver version is insufficient for CUDA runtime version", "a build for an older CUDA."),
    ],
)
def test_the_error_may_be_in_the_reason_or_only_in_the_log(error, remedy):
    assert reason_of(reason=error).endswith(remedy)
    assert reason_of(reason="the worker was killed by SIGABRT", log=f"{error}\nAborted").endswith(remedy)


def test_a_failure_that_is_raised_again_has_its_remedy_once():
    once = reason_of(reason=TOO_NEW)
    assert reason_of(reason=once) == once


@pytest.mark.parametrize(
    "facts",
    [
        {"log": "CUDA error: an illegal memory access was encountered"},
        {"log": f"WARNING going on without FlashAttention: {TOO_NEW}"},
        {"log": TOO_NEW, "status": "timeout"},
    ],
)
def test_other_failures_keep_their_reason(facts):
    assert reason_of(reason="something else", **facts) == "something else"
