import json
import re
import signal
import subprocess
import sys

import psutil
import pytest
from commands import is_gone, wait_for

from moebench.host.process import ManagedProcess

WITH_EIGHT_CORES = """import runpy
from moebench.runner.serving import capacity
capacity.usable_cores = lambda: 8
runpy.run_module("moebench", run_name="__main__")
"""


def processes(desk):
    return [launch[key] for launch in desk.journal("helper") for key in ("pid", "helper")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_moebench_and_no_finished_case_is_lost(desk, number):
    cases = "cases: [{name: quick}, {name: long, output_tokens: 12}]\n"
    # Several slow replies, because a busy machine may hand the client one in a single piece, which gives no TPOT.
    scenario = desk.scenario(f"warmup: 1\n{cases}", "--helper --ttft 1")
    arguments = ["ab", scenario, "--pr-env", "A=1", "--launches", 4, "--out", "out"]
    command = subprocess.Popen(
        [sys.executable, "-c", WITH_EIGHT_CORES, *map(str, arguments)], stderr=subprocess.PIPE, text=True
    )
    wait_for(lambda: any(entry["body"]["max_tokens"] == 12 for entry in desk.journal("body")))
    assert [is_gone(pid) for pid in processes(desk)] == [False] * 16
    family = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
    command.send_signal(number)
    _, errors = command.communicate(timeout=120)
    assert command.returncode == (-number if number == signal.SIGKILL else 130)
    assert not re.search("Traceback|Error|exception", errors), errors
    wait_for(lambda: all(map(is_gone, family + processes(desk))))
    kept = (desk.folder / "out/records.jsonl").read_text()
    assert [json.loads(line)["case"] for line in kept.splitlines()] == ["quick"] * 4
    assert [row["pairs"] for row in desk.moebench(*arguments, "--resume").rows] == [4] * 4
    assert (desk.folder / "out/records.jsonl").read_text().startswith(kept)
    assert all(map(is_gone, processes(desk)))


def test_a_dead_servers_orphans_are_ended(desk):
    assert desk.moebench("run", desk.scenario(flags="--helper --fault start")).status == 3
    assert [is_gone(pid) for pid in processes(desk)] == [True, True]


def test_a_server_that_ignores_sigterm_is_killed(tmp_path):
    code = "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(os.getpid()); time.sleep(600)"
    server = ManagedProcess([sys.executable, "-uS", "-c", code], tmp_path, {}, grace_seconds=0.5)
    wait_for(lambda: server.log_tail())
    pid = int(server.log_tail())
    server.stop()
    assert is_gone(pid)
