"""The manual's recipe, run as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

from commands import ON_CPU, SMALL, commit, git, kernel, write

PAGE = Path(__file__).parents[2] / "docs/compare-a-pr.md"


def test_bisect_finds_the_commit_that_broke_the_kernel(tmp_path):
    section = PAGE.read_text().split("## Finding a regression")[1].split("\n## ")[0]
    step, _, recipe = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    write(tmp_path, {"step.sh": step, "regression.yaml": SMALL + "tokens: 2\nbackend: k.py:fused_moe"})
    repo, wrong = tmp_path / "repo", kernel(after="out *= 2")
    git(repo, "tag", "v1.2", commit(repo, {"k.py": kernel()}))
    commit(repo, {"k.py": kernel(top="# harmless")})
    culprit = commit(repo, {"k.py": wrong})
    commit(repo, {"k.py": wrong + "# later"})
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    said = subprocess.check_output(["sh", "-ec", recipe], cwd=repo, env=os.environ | ON_CPU | path, text=True)

    assert re.search(r"(\w+) is the first '?bad'? commit", said)[1] == culprit
