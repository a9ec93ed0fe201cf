import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from kernel_loading import load_for_good


def _process(interpret):
    """Triton reads its mode on import, so each mode gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", interpret)
            patch.setenv("OMP_NUM_THREADS", "1")
            patch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # as from Triton 3.10 on
            patch.delenv("MOEBENCH_PORTABLE", raising=False)
            pool.submit(load_for_good).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="module")
def interpreted():
    yield from _process("1")


@pytest.fixture(scope="module")
def compiling():
    yield from _process("0")
