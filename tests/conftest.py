import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from tuning import forks

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("quick")

gc.set_threshold(50_000)
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
SLOW = (
    *("cli/*", "backends/*", "engine/*", "kernels/test_compiled.py", "kernels/test_interpreted.py"),
    *("serving/test_real_servers.py", "serving/test_measuring.py", "serving/test_lifetime.py"),
    *("serving/test_launchers.py", "tuning/test_command.py", "tuning/test_candidates.py", "formats/test_limits.py"),
    *("serving/test_sharing.py", "report/test_plots.py", "test_notebooks.py", "test_package.py"),
)
# Their subject is what a worker reports, and not how it starts or ends.
FORKED = ("cli/test_ab.py", "auto/*", "github/*", "backends/test_user_variants.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.path.match(f"tests/{pattern}") for pattern in SLOW):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Else the collector walks the million objects of torch and the other imports again and again."""
    gc.freeze()


def _need(present, what):
    if not present:
        if os.environ.get("MOEBENCH_REQUIRE_ALL"):
            pytest.fail(f"{what} is missing, and MOEBENCH_REQUIRE_ALL is set")
        pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def need():
    """`need(present, what)` skips on a user's machine and fails in CI."""
    return _need


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("MOEBENCH_TEST_DATA", ROOT.parent / "shared" / "data"))
    _need(folder.is_dir(), "the test data folder (MOEBENCH_TEST_DATA)")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MOEBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def forking_python(tmp_path_factory):
    start_variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.environ.get("PYTHONPATH")}
    with forks.interpreter(
        tmp_path_factory.mktemp("python"), forks.import_torch, forks.start_as_usual, start_variables
    ) as path:
        yield path


@pytest.fixture(autouse=True)
def forked_workers(request, monkeypatch):
    """Saves each worker the import of torch. Those of a moebench that runs as a process still start anew."""
    if any(request.path.match(f"tests/{pattern}") for pattern in FORKED):
        monkeypatch.setattr(sys, "executable", request.getfixturevalue("forking_python"))
