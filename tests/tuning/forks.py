"""An interpreter for `--python` whose workers are forks of a process that has already imported the engine.

They are processes of their own and run the real worker; only the seconds of importing are saved.
"""

import gc
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

# It stands in the worker's place, and ends as the worker does.
SHIM = """\
#!{python} -IS
import json, os, socket, sys
is_worker = len(sys.argv) == 3 and sys.argv[1].endswith("boot.py") and '"requests"' in sys.argv[2]
if not is_worker or any(os.environ.get(name) != value for name, value in {start_variables!r}.items()):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
setup = json.loads(sys.argv[2])
pipes = [setup[name] for name in ("requests", "replies")]
server = socket.socket(socket.AF_UNIX)
server.connect({address!r})
asked = dict(boot=sys.argv[1], setup=setup, folder=os.getcwd(), env=dict(os.environ, SUPERVISOR=str(os.getppid())))
socket.send_fds(server, [b"."], [1, *pipes])
server.sendall(json.dumps(asked).encode() + b"\\n")
for pipe in pipes:
    os.close(pipe)
status = int(server.recv(16))
os.kill(os.getpid(), -status) if status < 0 else sys.exit(status)
"""


def listen(folder, start_variables=None):
    """The server's socket, and the path of the interpreter.

    `start_variables` count only as a process starts. A worker with other values for them starts in the usual way.
    """
    server, address, shim = socket.socket(socket.AF_UNIX), str(folder / "s"), folder / "python"
    server.bind(address)
    server.listen(32)
    shim.write_text(SHIM.format(python=sys.executable, address=address, start_variables=start_variables or {}))
    shim.chmod(0o755)
    return server, shim


def stop(server):
    with server, socket.socket(socket.AF_UNIX) as last:
        last.connect(server.getsockname())


def serve(server, prepare):
    """Until `stop`. `prepare` runs in each worker before its first request."""
    parents = []
    while True:
        with server.accept()[0] as shim:
            descriptors = socket.recv_fds(shim, 1, 4)[1]
            if not descriptors:
                break
            asked = json.loads(shim.makefile("rb").readline())
            parents.append(os.fork() or _wait_for_worker(shim, asked, descriptors, prepare))
            for descriptor in descriptors:
                os.close(descriptor)
    for parent in parents:
        os.waitpid(parent, 0)


def _wait_for_worker(shim, asked, descriptors, prepare):
    try:
        worker = os.fork() or _work(asked, descriptors, prepare)
        for descriptor in descriptors:
            os.close(descriptor)
        # The worker is no descendant of its supervisor, which ends only the stand-in.
        threading.Thread(target=lambda: (shim.recv(1), os.kill(worker, signal.SIGKILL)), daemon=True).start()
        shim.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    finally:
        os._exit(0)


def _work(asked, descriptors, prepare):
    try:
        os.setsid()
        log, *pipes = descriptors
        for output in (1, 2):
            os.dup2(log, output)
        os.chdir(asked["folder"])
        os.environ.update(asked["env"])
        setup = asked["setup"] | dict(zip(("requests", "replies"), pipes, strict=True))
        sys.argv[:], sys.path[:0] = [asked["boot"], json.dumps(setup)], [os.path.dirname(asked["boot"])]  # noqa: PTH120
        prepare()
        runpy.run_path(asked["boot"], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@contextmanager
def interpreter(folder, warm_up, plant, start_variables=None):
    """Gives the path of a `python` whose workers are forks of one process that ran `warm_up`."""
    server, python = listen(folder, start_variables)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warm_up) as pool:
        serving = pool.submit(serve, server, plant)
        yield str(python)
        stop(server)
        serving.result()


def import_torch():
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch  # noqa: F401

    gc.freeze()


def start_as_usual():
    sys.pycache_prefix = os.environ.get("PYTHONPYCACHEPREFIX")
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
