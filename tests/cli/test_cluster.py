"""`--ray` on a real cluster, and `--gpus` with real processes."""

import json
import re
import shutil
import signal
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from commands import SMALL, commit, is_gone, kernel, moebench, start, wait_for, write
from ray_cluster import Cluster

from moebench.cluster import placement
from moebench.results import store

pytestmark = pytest.mark.xdist_group("cluster")
SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
NOTE = "open({!r}, 'a').write(json.dumps([{}, w1.shape[0], __file__, os.getpid()]) + '\\n')"


@pytest.fixture(scope="module")
def cluster(need):
    need(find_spec("ray"), "Ray")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(folder)
        try:
            cluster.add("one")
            yield cluster
        finally:
            cluster.close()


def notes(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def test_a_lost_nodes_cases_run_again_elsewhere_once(cluster, tmp_path):
    cluster.add("two")
    journal, hung, repo = tmp_path / "journal", tmp_path / "hung", tmp_path / "repo"
    hang = f"""{NOTE.format(str(journal), "os.environ['NODE']")}
    SEEN.add(w1.shape[0])
    if os.environ["NODE"] == "two" and len(SEEN) == 2: open({str(hung)!r}, "w"); time.sleep(600)"""
    # With six, either node's first share has two cases or more.
    scenario = SMALL.replace("experts: 4", "experts: [2, 3, 4, 5, 6, 7]") + "tokens: 2\nbackend: k.py:fused_moe"
    source = kernel("import json, scale\nSEEN = set()", hang, "out *= scale.BY if w1.shape[0] == 7 else 1")
    commit(repo, {"k.py": source, "scale.py": "BY = 1", "s.yaml": scenario})
    write(repo, {"scale.py": "BY = 2"})

    arguments = ("ab", "s.yaml", "--ray", cluster.address, "--budget", "0.001", "--out", tmp_path / "run")
    command = start(repo, *arguments, "--to", "json", env=cluster.variables)
    wait_for(lambda: hung.exists() or command.poll() is not None)
    cluster.kill("two")
    stdout, stderr = command.communicate(timeout=300)

    assert (command.returncode, stderr.count("Lost cpu-"), "Traceback" in stderr) == (3, 1, False), stderr
    assert re.search(r"Lost cpu-\w+ during '[^']*experts=\d", stderr), stderr
    verdicts = {row["experts"]: row["verdict"] for row in json.loads(stdout)["rows"]}
    assert verdicts == dict.fromkeys(range(2, 7), "unresolved") | {7: "broke"}
    records = store.read_run(tmp_path / "run").records.values()
    assert [[record.replicate for record in own] for own in records] == [[0]] * 6
    cards = [own[0].card for own in records]
    assert sorted(map(cards.count, set(cards))) == [1, 5]
    calls = notes(journal)
    assert {experts for node, experts, *_ in calls if node == "one"} & {e for node, e, *_ in calls if node == "two"}
    assert all(Path(file).is_relative_to(cluster.folder / node / "cache") for node, _, file, _ in calls)
    assert len({file for node, _, file, _ in calls if node == "one"}) == 2  # a checkout for each side
    wait_for(lambda: all(is_gone(pid) for *_, pid in calls) and not any((cluster.folder / "one/tmp").iterdir()), 30)
    assert str(cluster.folder) not in stdout + (tmp_path / "run/records.jsonl").read_text()


def test_two_commands_take_turns_on_a_clusters_gpu_and_a_server_is_sent_there(cluster, tmp_path):
    cluster.add("three", gpus=1)
    shutil.copy(Path(__file__).parents[1] / "serving/paced_server.py", tmp_path)
    gate = f"""\
import os, runpy, time
open({str(tmp_path / "started")!r}, "a").write(os.environ["NODE"] + " " + os.getcwd() + "\\n")
open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
assert "OMP_NUM_THREADS" not in os.environ
while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.05)
runpy.run_path("paced_server.py", run_name="__main__")
"""
    scenario = "kind: serving\nserver: '{python} -S gate.py --port {port}'\nprompts: p.jsonl\noutput_tokens: 4\n"
    write(tmp_path, {"gate.py": gate, "s.yaml": scenario + "requests: 1", "p.jsonl": '{"prompt": "Hello"}\n'})

    def begin(out):
        return start(tmp_path, "run", "s.yaml", "--ray", cluster.address, "--out", out, env=cluster.variables)

    first = begin("first")
    wait_for(lambda: (tmp_path / "started").exists() or first.poll() is not None)
    second = begin("second")
    assert any(line.startswith("Waiting for a GPU") for line in second.stderr)
    server = int((tmp_path / "pid").read_text())
    first.send_signal(signal.SIGINT)
    wait_for(lambda: is_gone(server), 30)
    (tmp_path / "go").touch()

    assert [(command.communicate(timeout=300), command.returncode)[1] for command in (first, second)] == [130, 0]
    places = [line.split(maxsplit=1) for line in (tmp_path / "started").read_text().splitlines()]
    assert [(node, folder.startswith(str(cluster.folder / node))) for node, folder in places] == [("three", True)] * 2


def test_each_local_card_has_workers_of_its_own(tmp_path, monkeypatch):
    note = NOTE.format(str(tmp_path / "journal"), "os.environ['CUDA_VISIBLE_DEVICES']")
    scenario = SMALL.replace("experts: 4", "experts: [4, 5]") + "tokens: [1, 2]\nbackend: k.py:fused_moe"
    write(tmp_path, {"k.py": kernel("import json", note), "s.yaml": scenario})
    job = {"CUDA_VISIBLE_DEVICES": "97,98,99", "HIP_VISIBLE_DEVICES": None}  # torch finds none of them
    monkeypatch.setattr(placement, "_require_gpu", lambda number, kind: None)

    done = moebench(tmp_path, "run", "s.yaml", "--gpus", "0,2", "--to", "json", env=job)

    assert [row["status"] for row in done.rows] == ["ok"] * 4
    calls = notes(tmp_path / "journal")
    assert {(card, experts) for card, experts, *_ in calls} == {("97", 4), ("99", 5)}
    assert all(is_gone(pid) for *_, pid in calls)


def test_a_card_that_torch_does_not_see_is_refused(tmp_path):
    done = moebench(tmp_path, "run", "--gpus", "0", env=dict.fromkeys(SELECTORS, "99"))
    assert (done.status, "--gpus 0: torch sees no such GPU" in done.stderr) == (2, True)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--gpus", "0,0"), "different GPUs"),
        (("--gpus", "all"), "such as 0,1"),
        (("--gpus", "0,5"), "shows 2 GPUs"),
        (("--gpus", "0", "--ray", "auto"), "either --gpus"),
        (("--ray-gpu", "H200"), "Add --ray"),
        (("--ray", "local"), "give HOST:PORT"),
    ],
)
def test_bad_placement_is_named(tmp_path, need, arguments, message):
    need(find_spec("ray"), "Ray")
    done = moebench(tmp_path, "run", *arguments, env=dict.fromkeys(SELECTORS, "98,99"))
    assert (done.status, message in done.stderr) == (2, True), done.stderr
