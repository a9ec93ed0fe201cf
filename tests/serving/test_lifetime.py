import signal
import sys

import psutil
import pytest
from commands import is_gone, start, wait_for

from moebench.serving.process import ServerProcess


def processes(desk):
    return [launch[key] for launch in desk.journal("helper") for key in ("pid", "helper")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_moebench_and_the_run_resumes(desk, number):
    scenario = desk.scenario("requests: 1\nwarmup: 1\n", "--helper --ttft 150")
    arguments = ["ab", scenario, "--pr-env", "A=1", "--launches", 3, "--out", "out"]
    command = start(desk.folder, *arguments)
    wait_for(lambda: len(desk.journal("body")) > 4)  # into the second pair
    family = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
    command.send_signal(number)
    _, errors = command.communicate(timeout=120)
    assert (command.returncode, "Traceback" in errors) == (130 if number == signal.SIGINT else -number, False)
    wait_for(lambda: all(map(is_gone, family + processes(desk))))
    kept = (desk.folder / "out/records.jsonl").read_text()
    assert 1 <= kept.count("\n") < 3
    assert desk.moebench(*arguments, "--resume").rows[0]["pairs"] == 3
    assert (desk.folder / "out/records.jsonl").read_text().startswith(kept)
    assert all(map(is_gone, processes(desk)))


def test_a_dead_servers_orphans_are_ended(desk):
    assert desk.moebench("run", desk.scenario(flags="--helper --fault start")).status == 3
    assert [is_gone(pid) for pid in processes(desk)] == [True, True]


def test_a_server_that_ignores_sigterm_is_killed(tmp_path):
    code = "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(os.getpid()); time.sleep(600)"
    server = ServerProcess([sys.executable, "-uS", "-c", code], tmp_path, {})
    wait_for(lambda: server.last_words()[1])
    pid = int(server.last_words()[1])
    server.stop()
    assert is_gone(pid)
