"""The wheel and the manual."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import as_process, commit, git, moebench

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
    assert list(site.glob("moebench/kernels/tuned/*.json"))
    variables = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "from moebench.scenario.source import SHIPPED; print(SHIPPED)"]
    assert subprocess.check_output(where, cwd=empty, env=os.environ | variables, text=True).startswith(str(site))
    assert (
        as_process(empty, "run", "--set=kind=kernel", "--set=tokens=1", "--set=format=bf16", env=variables).status == 0
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, anchor


def test_the_readme_shows_the_committed_run():
    report = moebench(ROOT, "report", "results/h200-vllm-branch", "--to", "markdown").stdout
    headline, table = report.splitlines()[0].removeprefix("### "), re.search(r"\| Case .*?\n\n", report, re.DOTALL)[0]
    assert f"**{headline}**\n\n{table}" in PAGES[0].read_text()
    assert table.count("**slower**") == 3


def documented_commands():
    blocks = (block for page in PAGES for block in re.findall(r"```\w+\n(.*?)```", page.read_text(), re.DOTALL))
    lines = (line for block in blocks for line in re.findall(r"^\s*moebench (.*)", block.replace("\\\n", " "), re.M))
    return sorted({shlex.join(shlex.split(line.replace('"$@"', ""), comments=True)) for line in lines})


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What the manual's commands take for granted."""
    repo = tmp_path_factory.mktemp("manual")
    git(repo, "tag", "v1.2", commit(repo, {"my_kernel.py": "", ".gitignore": ".venv"}))
    commit(repo, {})
    (repo / "benchmarks").symlink_to(ROOT / "benchmarks")
    (repo / ".venv/bin").mkdir(parents=True)
    (repo / ".venv/bin/python").symlink_to(sys.executable)
    return repo


@pytest.mark.parametrize("line", documented_commands())
def test_a_documented_command_is_accepted(checkout, line):
    """Those that measure are planned in full, and start nothing. The others are parsed."""
    name, *words = shlex.split(line)
    if name in ("run", "ab"):
        done = moebench(checkout, name, *words, "--dry-run", "--to", "json")
        assert (done.status, bool(done.rows)) == (0, True)
    else:
        cli.commands[name].make_context(name, words)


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
