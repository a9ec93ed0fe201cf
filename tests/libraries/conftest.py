import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from libraries import probes


@pytest.fixture(scope="package")
def ask():
    """Triton reads its mode on import, so the interpreter gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), probes.start) as pool:
        yield lambda probe, *arguments, **keywords: pool.submit(probe, *arguments, **keywords).result()
