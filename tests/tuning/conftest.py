import os

import pytest
from tuning import forks, planted

from moebench.host.cache import digest
from moebench.host.gpu_lock import LOCKS


@pytest.fixture(scope="package")
def planted_python(tmp_path_factory):
    with forks.interpreter(tmp_path_factory.mktemp("forks"), planted.warm_up, planted.pretend_triton) as python:
        yield python


@pytest.fixture
def python(planted_python, tmp_path, monkeypatch):
    """An interpreter that sees made-up cards of this test's own. The test runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARD_PREFIX", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "MOEBENCH_TUNED_FOLDER"):
        monkeypatch.delenv(name, raising=False)
    if hasattr(os, "sched_getaffinity"):  # so that a large machine starts no more workers than a small one
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    yield planted_python
    for number in (0, 1):
        (LOCKS / f"moebench-card-{digest(f'{tmp_path}-{number}')}.lock").unlink(missing_ok=True)
