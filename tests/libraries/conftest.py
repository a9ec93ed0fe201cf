import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from libraries import probes


@pytest.fixture(scope="package")
def ask(tmp_path_factory):
    """Triton reads its mode on import, so the interpreter gets a process of its own."""
    scratch = str(tmp_path_factory.mktemp("libraries"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), probes.start, [scratch]) as pool:
        yield lambda probe, *arguments, **keywords: pool.submit(probe, *arguments, **keywords).result()
