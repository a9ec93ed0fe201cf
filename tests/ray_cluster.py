"""A real Ray cluster on loopback, whose nodes share no cache and no scratch folder.

Run as a script, it is the process that owns the nodes: it adds one for each line of its input.
"""

import json
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# With the first, Ray binds to 127.0.0.1, and does not look for the address of an outward interface.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class Cluster:
    def __init__(self, folder):
        """The folder's path must be short: sockets lie below it."""
        self.folder, self._raylets = Path(folder), {}
        self.variables = LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Without this file, Ray asks the clouds' metadata addresses where it runs, even with its statistics off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": str(folder), "RAY_TMPDIR": str(folder), "PYTHONPATH": ""}
        own["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"  # it would report that they are off; this is no URL
        no_such_gpu = {"CUDA_VISIBLE_DEVICES": "99", "HIP_VISIBLE_DEVICES": "99"}  # Ray hands it out; torch finds none
        self._owner = subprocess.Popen(
            [sys.executable, __file__],
            cwd=folder,
            env=os.environ | self.variables | own | no_such_gpu,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add(self, name, gpus=0):
        """Its kernels find its name in NODE."""
        (scratch := self.folder / name / "tmp").mkdir(parents=True)
        variables = {"NODE": name, "TMPDIR": str(scratch), "MOEBENCH_CACHE": str(self.folder / name / "cache")}
        print(json.dumps({"num_gpus": gpus, "env_vars": variables}), file=self._owner.stdin, flush=True)
        self.address, self._raylets[name] = json.loads(self._owner.stdout.readline())

    def kill(self, name):
        _kill_family(self._raylets[name])

    def close(self):
        _kill_family(self._owner.pid)
        self._owner.communicate()


def _kill_family(pid):
    """Every process at once, as a power cut would."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                stop(process)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    head = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    for line in sys.stdin:
        node = cluster.add_node(dashboard_agent_listen_port=0, **json.loads(line), **head)
        print(json.dumps([cluster.address, node.all_processes["raylet"][0].process.pid]), file=answers, flush=True)
        head = {}
