"""Runs the real command line, with kernels and repositories made for the test."""

import json
import os
import subprocess
import sys
import time
from contextlib import chdir
from dataclasses import dataclass

import psutil
from click.testing import CliRunner

from moebench.cli import cli

# A right kernel, with places where a test plants a fault.
KERNEL = """\
import os
import time

import torch
{top}

def right(x, w1, w2, topk_weights, topk_ids):
    ids = topk_ids.long()
    gate, up = torch.einsum("mh,mknh->mkn", x.float(), w1.float()[ids]).chunk(2, -1)
    parts = torch.einsum("mki,mkhi->mkh", torch.nn.functional.silu(gate) * up, w2.float()[ids])
    return (parts * (topk_weights * (ids >= 0))[..., None]).sum(1).to(x.dtype)


def fused_moe(x, w1, w2, topk_weights, topk_ids):
    {before}
    out = right(x, w1, w2, topk_weights, topk_ids)
    {after}
    return out
"""
# So that a test means the same on a machine with a GPU.
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
SMALL = "hidden: 64\nintermediate: 32\nexperts: 4\ntop_k: 2\n"


def kernel(top="", before="pass", after="pass"):
    return KERNEL.format(top=top, before=before, after=after)


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    @property
    def rows(self):
        return self.json["rows"]

    def by(self, key):
        return {row[key]: row for row in self.rows}


def start(folder, *arguments, env=None):
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "moebench", *map(str, arguments)],
        cwd=folder,
        env=os.environ | ON_CPU | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def as_process(folder, *arguments, env=None):
    process = start(folder, *arguments, env=env)
    stdout, stderr = process.communicate(timeout=600)
    assert "Traceback" not in stderr, stderr
    return Done(process.returncode, stdout, stderr)


def moebench(folder, *arguments, env=None):
    """Saves the controller's imports, which take longer than most commands. Its workers are real all the same."""
    with chdir(folder):
        result = CliRunner().invoke(cli, list(map(str, arguments)), env=ON_CPU | (env or {}), catch_exceptions=False)
    return Done(result.exit_code, result.stdout, result.stderr)


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def commit(folder, files):
    if not (folder / ".git").exists():
        folder.mkdir(parents=True, exist_ok=True)
        git(folder, "init", "-q", "-b", "main")
    git(write(folder, files), "add", "-A")
    git(folder, "commit", "-qm", "change", "--allow-empty")
    return git(folder, "rev-parse", "HEAD")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
