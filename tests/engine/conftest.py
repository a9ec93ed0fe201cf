import runpy
from pathlib import Path

import pytest
import torch
from engine.models import Zoo
from serving.conftest import desk

__all__ = ["desk"]
# By path, since transformers may bring a package called `kernels`.
_processes = runpy.run_path(str(Path(__file__).parents[1] / "kernels" / "conftest.py"))
compiling, interpreted = _processes["compiling"], _processes["interpreted"]


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def as_in_the_server():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)
