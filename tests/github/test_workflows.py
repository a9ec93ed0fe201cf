import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from moebench.cli import cli

GUIDE = Path(__file__).parents[2] / "docs/github.md"
WORKFLOWS = re.findall(r"```yaml\n(name: .*?)```", GUIDE.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_a_documented_workflow_is_valid_and_so_are_its_commands(tools, number):
    lint = [tools / "actionlint", "-shellcheck", tools / "shellcheck", "-"]
    done = subprocess.run(lint, input=WORKFLOWS[number], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")
    (job,) = yaml.safe_load(WORKFLOWS[number])["jobs"].values()
    scripts = "\n".join(step.get("run", "") for step in job["steps"]).replace("$PR", "7")
    commands = re.findall(r"(?:^|\{ )moebench ([^>|\n]*)", scripts, re.MULTILINE)
    assert len(commands) >= 2
    for name, *words in map(shlex.split, commands):
        cli.commands[name].make_context(name, words)
