"""The wheel and the manual."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
from commands import as_process, commit, git, moebench, write

from moebench.cli import cli
from moebench.report.render import Report
from moebench.report.sources import read_joined
from moebench.scenario.kernel import KernelKeys
from moebench.scenario.serving import ServingKeys

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMITTED_RUN = "results/h100-vllm-auto"
FROZEN_RUN = ROOT / "tests/results/frozen/1-run"


def section(page, heading):
    """Up to the next heading of the second level."""
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def code_blocks(language, text):
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert blocks
    return blocks


def test_the_wheel_runs_a_shipped_scenario_from_any_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    assert list(site.glob("moebench/kernels/tuned/*.json"))
    assert (site / "moebench/history/page.js").exists()
    variables = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "from moebench.scenario.source import SHIPPED; print(SHIPPED)"]
    assert subprocess.check_output(where, cwd=empty, env=os.environ | variables, text=True).startswith(str(site))
    done = as_process(empty, "run", "--set=kind=kernel", "--set=tokens=1", "--set=format=bf16", env=variables)
    assert done.status == 0
    # This is the first run of getting-started, cut to one case. Its times differ, so only the words are compared.
    (quoted,) = code_blocks("text", section("getting-started.md", "A first run"))
    worded = [line.split() for line in quoted.splitlines() if re.search("[a-z]{3}", line)]
    printed = [line.split() for line in done.stdout.splitlines()]
    assert worded
    assert [line for line in worded if line not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, anchor


def documented_commands():
    fenced = (found for page in PAGES for found in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL))
    blocks = (block for language, block in fenced if language != "text")  # text is quoted output
    lines = (line for block in blocks for line in re.findall(r"^\s*moebench (.*)", block.replace("\\\n", " "), re.M))
    return sorted({shlex.join(shlex.split(line.replace('"$@"', ""), comments=True)) for line in lines})


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What the manual's commands take for granted."""
    repo = tmp_path_factory.mktemp("manual")
    git(repo, "tag", "v1.2", commit(repo, {"my_kernel.py": "", ".gitignore": ".venv"}))
    git(repo, "tag", "3239ee7")  # the first release, which the manual names as a base
    commit(repo, {})
    (repo / "benchmarks").symlink_to(ROOT / "benchmarks")
    (repo / ".venv/bin").mkdir(parents=True)
    (repo / ".venv/bin/python").symlink_to(sys.executable)
    # A copy without the report, which `report` then has to write.
    shutil.copytree(ROOT / COMMITTED_RUN, repo / COMMITTED_RUN, ignore=shutil.ignore_patterns("report.*"))
    shutil.copytree(ROOT / "results/cpu-history", repo / "results/cpu-history")
    for name in ("before", "before-1", "before-2", "after", "after-1", "after-2"):
        shutil.copytree(FROZEN_RUN, repo / "results" / name)
    for name in ("base-1", "base-2", "pr-1", "pr-2"):
        result = {"completed": 8, "total_output_tokens": 1024, "median_ttft_ms": 30.0, "median_tpot_ms": 5.0}
        write(repo, {f"{name}.json": json.dumps(result)})
    return repo


@pytest.fixture(scope="module")
def run_once(checkout):
    """Drawing a report's plots takes seconds, and three tests read the same report."""
    return cache(partial(moebench, checkout, env={"COLUMNS": "160"}))


@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("line", documented_commands())
def test_a_documented_command_works(run_once, line):
    """Those that measure are planned in full, and those that read results are run. The rest are parsed."""
    name, *words = shlex.split(line)
    if name in ("run", "ab", "tune") and "auto" not in words:  # that needs a diff, and has tests of its own
        planned = [word for word in words if word != "--resume"]  # there is no run to continue
        done = run_once(name, *planned, "--dry-run", "--to", "json")
        assert (done.status, bool(done.rows)) == (0, True), done.stderr
    elif name in ("report", "compare", "history", "list"):
        done = run_once(name, *words)
        assert (done.status, bool(done.stdout)) == (0, True), done.stderr
    else:
        cli.commands[name].make_context(name, words)


@pytest.mark.xdist_group("manual")
def test_the_readme_shows_the_committed_run(checkout, run_once):
    run_once("report", COMMITTED_RUN)
    report = (checkout / COMMITTED_RUN / "report.md").read_text()
    headline = report.splitlines()[0].removeprefix("### ")
    table = re.search(r"Both sides are correct .*?\|\n\n", report, re.DOTALL)[0]  # with the line on correctness
    assert f"**{headline}**\n\n{table}" in PAGES[0].read_text()
    assert table.count("**slower**") == 3


@pytest.mark.xdist_group("manual")
def test_getting_started_quotes_the_lines_that_report_prints(run_once):
    printed = "\n" + run_once("report", COMMITTED_RUN).stdout
    quoted = code_blocks("text", section("getting-started.md", "A comparison, line by line"))
    assert [block for block in quoted if f"\n{block}" not in printed] == []


def test_the_history_guide_quotes_what_is_printed(run_once):
    (quoted,) = code_blocks("text", (ROOT / "docs/history.md").read_text())
    assert quoted in run_once("history", "results/cpu-history").stdout


def test_the_serving_guide_quotes_the_committed_table():
    table = re.search(r"\| Case .*?\n(?=\n)", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[0]
    folder = ROOT / "results/h200-vllm-serving"
    joined = Report(read_joined([str(folder / name) for name in ("plain", "eagle3", "image", "mtp")]))
    assert table in (folder / "report.md").read_text()
    assert table in (markdown := joined.text("markdown"))
    assert joined.document.headline.endswith("5 unresolved. GPU time is slower in 2 cases that wait for the host")
    assert re.findall(r"(\w+): TTFT is that of requests for one token", markdown) == ["W4A16_EAGLE3", "W4A16_MTP"]


@pytest.mark.parametrize("name", cli.commands)
def test_the_reference_has_a_command_with_every_flag(name):
    text = section("cli.md", f"`moebench {name}`")
    if name in ("run", "ab", "tune"):
        text += section("cli.md", "Flags of every measuring command")
    flags = {word for parameter in cli.commands[name].params for word in parameter.opts if word.startswith("-")}
    assert flags - set(re.findall(r"`(--[\w-]+)", text)) == set()


@pytest.mark.parametrize(("page", "keys"), [("scenarios.md", KernelKeys), ("serving.md", ServingKeys)])
def test_the_reference_has_every_key(page, keys):
    first_cells = "".join(re.findall(r"^\|[^|]*", (ROOT / "docs" / page).read_text(), re.MULTILINE))
    assert [key for key in keys.model_fields if f"`{key}`" not in first_cells] == []


def test_the_documented_kernels_are_right(tmp_path):
    (tmp_path / "my_kernel.py").write_text("\n".join(code_blocks("python", (ROOT / "docs/your-kernel.md").read_text())))
    backends = "backend=[my_kernel.py:fused_moe, my_kernel.py:Kernel]"
    rows = moebench(
        tmp_path, "run", "--set=kind=kernel", "--set", backends, "--set=tokens=8", "--set=padding=0.3", "--to", "json"
    ).rows
    assert [row["status"] for row in rows] == ["ok", "ok", "skipped", "ok", "skipped", "ok"]
