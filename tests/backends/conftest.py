import multiprocessing.forkserver
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from backends import vllm_probes as probes
from backends import vllm_standin
from backends.vllm_matrix import NEW, OLD


@pytest.fixture(scope="package")
def workers(need, tmp_path_factory):
    """One process for each version. Both start at once, since importing vLLM is most of the time."""
    folder = Path(os.environ.get("MOEBENCH_TEST_VLLM", "missing"))
    need((folder / "installed").exists(), "vLLM's source (.ci/install-vllm, MOEBENCH_TEST_VLLM)")
    context, pools = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["backends.vllm_libraries"])
    path = os.pathsep.join([str(folder / "common"), str(Path(__file__).parents[1])])
    with mock.patch.dict(os.environ, vllm_standin.VARIABLES, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()
    for version in (NEW, OLD):
        setup = ([str(folder / version), str(folder / "common")], str(tmp_path_factory.mktemp("vllm")))
        pools[version] = ProcessPoolExecutor(1, context, vllm_standin.install, setup)
        pools[version].submit(probes.start)
    yield pools
    for pool in pools.values():
        pool.submit(os._exit, 0)  # an orderly exit takes seconds
        pool.shutdown()


@pytest.fixture(params=[NEW, OLD])
def version(request):
    return request.param


@pytest.fixture
def ask(workers, version):
    return lambda probe, *arguments, **keywords: workers[version].submit(probe, *arguments, **keywords).result()
