import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tools(need):
    folder = Path(os.environ.get("MOEBENCH_TEST_GH", "")) / "bin"
    need((folder / "gh").exists(), "gh and actionlint (.ci/install-gh, MOEBENCH_TEST_GH)")
    return folder
