"""The wheel and the manual."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import moebench

from moebench.cli import cli
from moebench.scenario.kernel import KernelKeys

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_wheel_runs_a_shipped_scenario_from_any_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    variables = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "from moebench.scenario.source import SHIPPED; print(SHIPPED)"]
    assert subprocess.check_output(where, cwd=empty, env=os.environ | variables, text=True).startswith(str(site))
    assert moebench(empty, "run", "--set=kind=kernel", "--set=tokens=1", "--set=format=bf16", env=variables).status == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_options_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for line in re.findall(r"^\s*moebench (.*)", text.replace("\\\n", " "), re.MULTILINE):
        name, *words = shlex.split(line, comments=True) if line.split()[0] in cli.commands else [None]
        known = {option for parameter in cli.commands[name].params for option in parameter.opts} if name else set()
        assert {word for word in words if re.fullmatch(r"--[a-z-]+", word)} <= known, line


def test_the_reference_has_every_key():
    text = (ROOT / "docs/scenarios.md").read_text()
    assert [key for key in KernelKeys.model_fields if f"`{key}`" not in text] == []


def test_the_documented_kernels_are_right(tmp_path):
    (tmp_path / "my_kernel.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-kernel.md").read_text(), re.DOTALL))
    )
    backends = "backend=[my_kernel.py:fused_moe, my_kernel.py:Kernel]"
    rows = moebench(
        tmp_path, "run", "--set=kind=kernel", "--set", backends, "--set=tokens=8", "--set=padding=0.3", "--to", "json"
    ).rows
    assert [row["status"] for row in rows] == ["ok", "ok", "skipped", "ok", "skipped", "ok"]
