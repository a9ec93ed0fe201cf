"""Commands that are killed, disks that fill, and kernels that misbehave."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from commands import SMALL, commit, git, is_gone, kernel, moebench, start, wait_for, write

from moebench.results import store


def stop_at_random(repo, arguments, number, chance):
    """In the first seconds, or soon after one of the next records."""
    records, scratch = repo / "run/records.jsonl", repo.with_name("scratch")
    scratch.mkdir(exist_ok=True)
    kept = records.read_bytes().rpartition(b"\n")[0] if records.exists() else b""
    command = start(repo, *arguments, env={"TMPDIR": str(scratch)})
    if wanted := chance.choice([0, 3, 6]):
        wait_for(lambda: records.exists() and records.read_bytes()[len(kept) :].count(b"\n") >= wanted)
    else:
        wait_for(lambda: any(scratch.iterdir()))
    time.sleep(chance.uniform(0, 0.05 if wanted else 1.5))
    family = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
    command.send_signal(number)
    _, stderr = command.communicate(timeout=60)
    assert (command.returncode, "Traceback" in stderr) == (130 if number == signal.SIGINT else -number, False), stderr
    wait_for(lambda: all(map(is_gone, family)) and not any(scratch.glob("moebench-*")), 30)
    assert not kept or records.read_bytes().startswith(kept)


def test_a_run_that_is_stopped_at_random_moments_ends_with_every_pair_once(tmp_path):
    repo, chance = tmp_path / "repo", random.Random(2)
    commit(repo, {"k.py": kernel(), "s.yaml": f"{SMALL}tokens: {list(range(1, 25))}\nbackend: k.py:fused_moe"})
    write(repo, {"k.py": kernel(top="# edited")})
    arguments = ("ab", "s.yaml", "--budget", "0.001", "--out", "run", "--resume", "--to", "json")
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGINT):
        stop_at_random(repo, arguments, number, chance)

    done = moebench(repo, *arguments)

    assert [(row["pairs"], row["pr_status"]) for row in done.rows] == [(1, "ok")] * 24
    assert (repo / "run/records.jsonl").read_text().count("\n") == 24
    assert (git(repo, "worktree", "list").count("\n"), git(repo, "stash", "list")) == (0, "")


def test_an_error_in_cleaning_up_after_ctrl_c_is_still_an_interruption(tmp_path, monkeypatch):
    def interrupted(*arguments):
        try:
            raise KeyboardInterrupt
        finally:
            os.close(-1)

    monkeypatch.setattr("moebench.cli.measuring.measure", interrupted)
    done = moebench(tmp_path, "run")
    assert (done.status, done.stderr.strip()) == (130, "Interrupted. Finished records are safe; add --resume to go on.")


def test_a_full_disk_costs_no_record(tmp_path):
    (tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=256k tmpfs disk"
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path, check=False).returncode:
        pytest.skip("needs the right to mount a small disk")
    fill = "if len(x) == 9 and os.path.ismount('disk'): os.system('cat /dev/zero >disk/filler')"
    scenario = f"{SMALL}tokens: {list(range(1, 11))}\nbackend: k.py:fused_moe"
    write(tmp_path, {"k.py": kernel(before=fill), "s.yaml": scenario})
    script = f'{mount}; CUDA_VISIBLE_DEVICES= "$0" -P -m moebench run s.yaml --out disk/run; echo $?; cp -r disk/run .'

    full = subprocess.run([*private, script, sys.executable], cwd=tmp_path, capture_output=True, text=True, check=True)

    assert (full.stdout, "Traceback" in full.stderr) == ("1\n", False)
    assert "No space left on device. Earlier records are safe" in full.stderr
    kept = store.read_run(tmp_path / "run").records
    assert 0 < len(kept) < 10
    done = moebench(tmp_path, "run", "--out", "run", "--resume", "--to", "json")
    assert [row["status"] for row in done.rows] == ["ok"] * 10
    assert kept.items() <= store.read_run(tmp_path / "run").records.items()


@pytest.mark.skipif(sys.platform != "linux", reason="finds processes by their environment")
def test_a_kernel_that_floods_forks_and_leaks_harms_no_case_and_leaves_nothing(tmp_path):
    top = """\
import mmap, resource
LEAKED = {}
size = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (size + 5 * 2**30, size + 5 * 2**30))
if not os.fork():
    os.setsid()
    if not os.fork():
        open("pids", "a").write(f"{os.getpid()} "); time.sleep(600)
    os._exit(0)
"""
    misbehave = """if len(x) not in LEAKED:
        LEAKED[len(x)] = mmap.mmap(-1, 2 * 2**30, prot=mmap.PROT_READ)
        for _ in range(80): os.write(1, b"x" * 2**20)
        time.sleep(0.6)
        open("log sizes", "a").write(f"{os.fstat(1).st_size} ")"""
    write(tmp_path, {"k.py": kernel(top, misbehave), "s.yaml": f"{SMALL}tokens: [1, 2, 3]\nbackend: k.py:fused_moe"})

    done = moebench(tmp_path, "run", "s.yaml", "--to", "json")

    assert [row["status"] for row in done.rows] == ["ok"] * 3
    daemons = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(daemons) == 2  # the third case found no memory, and got a fresh worker
    wait_for(lambda: all(map(is_gone, daemons)), 10)
    assert min(map(int, (tmp_path / "log sizes").read_text().split())) < 2**26
