"""The one supervisor of workers, servers and builds."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from commands import is_gone, wait_for

from moebench.host.process import ManagedProcess

# It leaves its session, its parent and its environment behind, and says its id.
DAEMON = "(setsid env -i sh -c 'echo $$; exec sleep 600' &)"


def shell(script, folder, **options):
    return ManagedProcess(["sh", "-c", script], folder, os.environ, **options)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("exit 3", "exited with status 3"),
        ("kill -SEGV $$", "died of SIGSEGV (Segmentation fault)"),
        ("kill -KILL $$", "died of SIGKILL (Killed), as when the machine is out of memory"),
    ],
)
def test_an_exit_is_described(tmp_path, script, reason):
    process = shell(f"echo last words; {script}", tmp_path)
    assert (process.exit_reason(30), process.log_tail()) == (reason, "last words\n")
    process.stop()


def test_a_command_that_cannot_start_says_why(tmp_path):
    process = ManagedProcess([str(tmp_path / "absent")], tmp_path, {})
    assert (process.exit_status(30), "absent: No such file" in process.log_tail()) == (1, True)
    process.stop()


def test_a_forgotten_process_closes_its_files(tmp_path, recwarn):
    process = shell("true", tmp_path)
    process.stop()
    del process
    assert [str(each.message) for each in recwarn] == []


def test_stopping_gives_grace_and_ends_a_daemon(tmp_path):
    process = shell(f"trap 'touch cleaned; exit' TERM; {DAEMON}; sleep 600 & wait", tmp_path, grace_seconds=30)
    wait_for(process.log_tail)
    process.stop()
    assert (is_gone(int(process.log_tail())), (tmp_path / "cleaned").exists()) == (True, True)


def test_nothing_is_left_when_the_controller_is_killed_with_its_children(tmp_path):
    """As Ray ends an actor."""
    code = f"""
import os, pathlib, time
from moebench.host.process import ManagedProcess
from moebench.host.scratch import scratch_folder
folder, process = scratch_folder(), ManagedProcess(["sh", "-c", {DAEMON + "; sleep 600"!r}], pathlib.Path(), os.environ)
while not process.log_tail(): time.sleep(0.01)
print(folder, process.pid, process.log_tail(), flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as controller:
        folder, *pids = controller.stdout.readline().split()
        for child in psutil.Process(controller.pid).children():
            child.kill()
        controller.send_signal(signal.SIGKILL)
    wait_for(lambda: all(is_gone(int(pid)) for pid in pids) and not os.path.exists(folder), 30)  # noqa: PTH110
    assert len(pids) == 2


def test_a_banner_at_start_up_and_high_descriptors_do_no_harm(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('a banner')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2048)), hard))
    with ExitStack() as exit_stack:
        for _ in range(1030):
            exit_stack.enter_context(Path(os.devnull).open())
        process = shell("exit 4", tmp_path)
        assert process.exit_status(30) == 4
        process.stop()


def test_an_orphan_that_ends_is_reaped_while_the_command_runs(tmp_path):
    process = shell("pid=$(sleep 0.1 >/dev/null & echo $!); while kill -0 $pid; do sleep 0.05; done", tmp_path)
    assert process.exit_status(30) == 0
    process.stop()
