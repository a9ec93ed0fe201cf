"""Sharing out, losing and choosing cards, with agents on threads and workers that give fixed times."""

import pickle
import queue
import re
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from commands import write
from hypothesis import given, settings
from hypothesis import strategies as st

from moebench.cluster import placement
from moebench.cluster.agent import GpuAgent, GpuLost
from moebench.cluster.executor import MultiGpuExecutor
from moebench.cluster.file_sync import SharedDisk
from moebench.cluster.local_gpus import selecting
from moebench.cluster.needs import Needs
from moebench.cluster.placement import choose_setup
from moebench.cluster.pool import AgentPool
from moebench.compare.stopping import Sequential
from moebench.errors import InputError, JobError
from moebench.host import gpu_lock
from moebench.host.machine import Machine
from moebench.results.records import Environment, Header, Loaded, Outcome, Record, Rule, SideRecord
from moebench.results.store import Run
from moebench.runner.executor import Placement, Task
from moebench.runner.local import LocalExecutor
from moebench.runner.state import RunState
from moebench.scenario.plan import plan_cases
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario
from moebench.sides.side import Side

CPU = Environment(device="CPU", gpu=False, python="3", torch="2")
SIDES = [Side(SideRecord(name=name), "python", Path("/nowhere")) for name in ("base", "pr")]
QUIET = SimpleNamespace(**dict.fromkeys(("say", "plan", "working_on", "recorded"), lambda _: None))
SCENARIO = "model: tiny\nseed: [1, 2, 3, 4, 5]\ntokens: [1, 2]"


class Worker:
    """Its time is its card's number, so a record shows where each side ran."""

    def __init__(self, side):
        self.side, self.pid, self.stopped, self.resident_bytes = side, 0, False, 1

    def ask(self, request, seconds, late):
        return {"time_us": float(self.side.mirror.name)} if request["do"] == "sample" else {}

    def forget_output(self):
        pass

    def stop(self, *_):
        self.stopped = True

    ask_to_exit = stop


class ThreadAgent:
    """After its loss it goes on measuring unheard, as a node behind a broken link does."""

    def __init__(self, number, records_until_lost):
        self.host, self._left, self._events = str(number), records_until_lost, queue.Queue()
        self._agent = GpuAgent(lambda event: self._events.put(pickle.dumps(event)))
        self.executor = self._agent.executor = LocalExecutor(
            [replace(side, mirror=Path(self.host)) for side in SIDES], ExitStack()
        )
        self.executor.machine = Machine({"base": CPU, "pr": CPU}, 2**40, 2**40, cores=2)

    def start(self, job):
        self.thread = threading.Thread(target=self._agent.do, args=(pickle.loads(pickle.dumps(job)),))
        self.thread.start()

    def receive(self):
        event = pickle.loads(self._events.get())
        self._left -= event[0] == "emit"
        if self._left < 0 or event[0] == "killed":
            raise GpuLost("cut off")
        return event

    def close(self):
        pass


def measure(lifetimes, run, free=None, deadly=lambda settings: False):
    """`deadly` says whether the PR's kernel takes its card down."""
    cases = plan_cases([Scenario("s", "", parse(SCENARIO, "s", Path()))], {}, {}, {"base": {}, "pr": {}}, gpu=False)
    cards = [ThreadAgent(number, lifetime) for number, lifetime in enumerate(lifetimes, 1)]
    for card, size in zip(cards, free or (), strict=False):
        card.executor.machine = Machine(
            dict.fromkeys(("base", "pr"), CPU.model_copy(update={"gpu": True})), size, 2**40, 2
        )
    pool = AgentPool(cards, QUIET.say)
    pool.names = {card: card.executor.gpu_id for card in cards}
    executor = MultiGpuExecutor(SIDES, pool, SharedDisk(SIDES), {}, ExitStack(), None)

    class Killer(Worker):
        def ask(self, request, seconds, late):
            if (request["do"], self.side.name) == ("first_call", "pr") and deadly(request["spec"]):
                cards[int(self.side.mirror.name) - 1]._agent.send(("killed", None))
            return super().ask(request, seconds, late)

    for card in cards:
        card.executor._start_worker = Killer
    rules = {case.name: Sequential(run.header.rule) for case in cases}
    try:
        executor.lock_gpus(QUIET.say)
        executor.measure(cases, RunState(run, run.add, rules, QUIET))
    finally:
        for card in cards:
            card.thread.join()
    return {card.executor.gpu_id: number for number, card in enumerate(cards, 1)}


def empty_run():
    rule = Rule(margin=0.01, looks=(3,), rows=10)
    return Run(Header(moebench="0", created="", command=[], scenarios={}, sides=[], rule=rule, cases=[]))


@settings(max_examples=8)
@given(st.lists(st.integers(0, 14), max_size=3))
def test_whenever_cards_are_lost_every_pair_is_kept_once_and_ran_on_the_card_that_it_names(lifetimes):
    run, numbers = empty_run(), {ThreadAgent(number, 0).executor.gpu_id: number for number in range(1, 5)}
    try:
        measure([*lifetimes, 10**6], run)
    except JobError as error:  # two losses fell on one case
        refusal = str(error)
        measure([10**6], run)
    else:
        refusal = None
    assert refusal is None or (len(lifetimes) > 1 and refusal.count("(cpu-") == 1)
    assert [sorted(record.replicate for record in own) for own in run.records.values()] == [[0, 1, 2]] * 10
    for record in (record for own in run.records.values() for record in own):
        assert {time for side in record.sides.values() for time in side.samples_us} == {numbers[record.card]}


def test_all_cards_get_work_and_cases_that_share_weights_share_a_card():
    measure([10**6] * 3, run := empty_run())
    places = {(name.partition("seed=")[2][0], record.card) for name, own in run.records.items() for record in own}
    assert (len(places), len({card for _, card in places})) == (5, 3)


def test_losing_the_last_card_keeps_what_arrived():
    with pytest.raises(JobError, match=r"the last GPU: cut off.*--resume"):
        measure([2, 5], run := empty_run())
    assert sum(map(len, run.records.values())) == 7


@pytest.mark.parametrize("cards", [2, 4])
def test_a_case_that_takes_cards_down_costs_two_and_no_other_case(cards):
    def deadly(settings):
        return (settings["seed"], settings["tokens"]) == (1, 2)

    with pytest.raises(JobError) as raised:
        measure([10**6] * cards, run := empty_run(), deadly=deadly)
    ((name, lost),) = re.findall(r"'([^']+)' \((cpu-\w+(?:, cpu-\w+)*)\)", str(raised.value))
    assert ("seed=1" in name, "tokens=2" in name, name in run.records, lost.count("cpu-")) == (True, True, False, 2)
    assert [[r.sides["pr"].status for r in own] for own in run.records.values()] == [["ok"] * 3] * 9


def search(name, executor, cases, seconds, emit, progress):
    if name == "deadly":
        progress.send(("killed", None))
    emit(name)


def test_a_search_that_takes_cards_down_costs_two_and_no_other_target():
    cards, searched = [ThreadAgent(number, 10**6) for number in range(1, 5)], []
    pool = AgentPool(cards, QUIET.say)
    pool.names = {card: card.executor.gpu_id for card in cards}
    tasks = [Task(name, [], partial(partial, search, name)) for name in ("deadly", *"abcde")]
    with pytest.raises(JobError, match=r"'deadly' \(cpu-\w+, cpu-\w+\)"):
        MultiGpuExecutor(SIDES, pool, SharedDisk(SIDES), {}, ExitStack(), None).run(tasks, 9, searched.append, QUIET)
    assert (len(pool.gpus), sorted(searched)) == (2, [*"abcde"])


def test_a_card_that_other_work_has_filled_skips_no_case():
    numbers = measure([10**6] * 2, run := empty_run(), free=[10**5, 2**40])
    assert {(numbers[r.card], r.sides["pr"].status) for own in run.records.values() for r in own} == {(2, "ok")}


def only_on(host, agent):
    if agent.executor.sides[0].mirror.name != host:
        raise InputError("it lacks the interpreter")
    return "ready"


def test_a_card_that_fails_in_set_up_is_named_and_left_out_unless_all_fail():
    said, cards = [], [ThreadAgent(number, 0) for number in (1, 2)]
    pool = AgentPool(cards, said.append)
    with pytest.raises(InputError, match="lacks the interpreter"):
        pool.each(dict.fromkeys(cards, partial(only_on, "3")), drop_failing=True)
    assert pool.each(dict.fromkeys(cards, partial(only_on, "2")), drop_failing=True) == {cards[1]: "ready"}
    assert (pool.gpus, said) == (cards[1:], ["Leaving out a GPU: it lacks the interpreter"])


def test_one_gpu_given_twice_is_refused(monkeypatch):
    def survey(pool, *_, **__):
        pool.names = dict.fromkeys(pool.gpus, "gpu-abc123")

    monkeypatch.setattr(placement, "LocalAgentClient", lambda variables: ThreadAgent(1, 0))
    monkeypatch.setattr(placement, "_survey", survey)
    monkeypatch.setattr(placement, "selecting", lambda gpus: {})
    with pytest.raises(InputError, match="3 is the same GPU as another"):
        placement.open_executor(Placement(gpus=(0, 3)), SIDES, [], ExitStack(), QUIET.say)


def test_without_ray_the_remedy_does_not_install_the_users_own_repository(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"pip install '/path/to/moebench\[ray\]'"):
        placement.open_executor(Placement(ray="auto"), SIDES, [], ExitStack(), QUIET.say)


def test_another_version_of_a_package_is_not_pooled():
    def record(case, version):
        outcome = Outcome(status="ok", loaded=Loaded(packages={"flashinfer": version}))
        return Record(case=case, replicate=0, sides={"pr": outcome})

    state = RunState(run := empty_run(), run.add, {}, QUIET)
    state.keep(record("a", "0.5"))
    with pytest.raises(InputError, match=r"flashinfer was 0\.5 .* is 0\.6"):
        state.keep(record("b", "0.6"))
    assert list(run.records) == ["a"]


def install(folder, server="fast", dependency="1.0"):
    """As pip leaves a server that requires another package."""
    files = {"vllm/__init__.py": "", "vllm/moe.py": server}
    files["vllm-1.dist-info/METADATA"] = "Name: vllm\nVersion: 1\nRequires-Dist: Some_Kernels>=1\n"
    files["some_kernels-1.dist-info/METADATA"] = f"Name: some-kernels\nVersion: {dependency}\n"
    return write(folder / "site-packages", files)


def test_nodes_whose_servers_are_installed_differently_are_left_out(tmp_path):
    nodes = [tmp_path, install(tmp_path / "1", dependency="2.0"), install(tmp_path / "2", server="patched")]
    nodes += [install(tmp_path / "3"), install(tmp_path / "4")]
    scenario = Scenario("s", "", parse("{kind: serving, server: vllm, model: a/b}", "s", tmp_path))
    said, cards = [], [ThreadAgent(number, 0) for number in range(len(nodes))]
    for card, folder in zip(cards, nodes, strict=True):
        card.executor.sides = [Side(SideRecord(name="run"), sys.executable, tmp_path, {"PYTHONPATH": str(folder)})]
    pool = AgentPool(cards, said.append)
    cases = plan_cases([scenario], {}, {}, {"run": {}}, gpu=False)
    MultiGpuExecutor([], pool, SharedDisk([]), {}, ExitStack(), None).prepare(cases, said.append)
    assert pool.gpus == cards[3:]
    for line, cause in zip(said, ("its node lacks", "(some-kernels 2.0 against 1.0)", "(its files "), strict=True):
        assert cause in line


def test_what_a_kernel_may_read_is_sent_but_no_secret_run_or_program(tmp_path):
    sent = ["k.py", "configs/E=4.json", "csrc/moe.cu", "tiles.csv", "tuned/a.json", "t.jinja"]
    kept = ["credentials.json", "results/1/run.json", "results/1/records.jsonl", "notes.pdf", "draft/model.bin"]
    write(tmp_path, dict.fromkeys([*sent, *kept, *(f"data/{number}.txt" for number in range(1001))], ""))
    compiler = Path(sys.executable).resolve()
    side = Side(SideRecord(name="run"), "python", tmp_path, {"CC": str(compiler), "TUNED": str(tmp_path / "tuned")})
    served = "kind: serving, server: vllm, model: a/b, speculative: {method: eagle3, model: ./draft, tokens: 1}"
    text = f"cases: [{{model: tiny, backend: 'k.py:f'}}, {{{served}, server_args: [--chat-template, t.jinja]}}]"
    needs = Needs()
    needs.add_side(side)
    for case in plan_cases([Scenario("s", "", parse(text, "s", tmp_path))], {}, {}, {"run": {}}, gpu=False):
        needs.add_case(case.sides["run"], side)
    assert {path for path in needs.sent if path.is_file()} == {tmp_path / name for name in sent}
    assert (needs.expected, needs.left_out) == ({compiler, tmp_path / "draft"}, {tmp_path / "data"})


def kind(device, driver="580"):
    return {"run": Environment(device=device, gpu=device != "CPU", driver=driver, python="3", torch="2")}


def test_one_kind_of_card_is_chosen():
    h100, h200, older = kind("NVIDIA H100"), kind("NVIDIA H200"), kind("NVIDIA H200", "570")
    kinds = [kind("CPU")] * 3 + [older, h100, h200, h200]
    assert choose_setup(kinds, Placement()) == h200
    assert choose_setup(kinds, Placement(ray_gpu="h100")) == h100
    assert choose_setup(kinds, Placement(like=older)) == older
    with pytest.raises(InputError, match="There are: CPU, NVIDIA H100, NVIDIA H200"):
        choose_setup(kinds, Placement(ray_gpu="B200"))


@pytest.mark.parametrize(
    ("visible", "selected"),
    [
        ({}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1"}),
        ({"CUDA_VISIBLE_DEVICES": "4,GPU-f00"}, {"CUDA_VISIBLE_DEVICES": "GPU-f00"}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"}),
    ],
)
def test_gpus_are_counted_among_those_of_the_job(visible, selected):
    with (
        mock.patch.dict("os.environ", visible, clear=True),
        mock.patch.object(Path, "exists", return_value=True),
    ):  # ROCm
        assert selecting((1,)) == selected


def test_a_second_command_says_that_it_waits_and_touches_the_card_only_after_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock, "LOCKS", tmp_path)
    events = queue.Queue()

    def command(name, uuid):
        executor = LocalExecutor(SIDES, exit_stack := ExitStack())
        executor.machine = Machine({"base": CPU}, 0, 0, 1, uuid)
        executor._workers = {"base": SimpleNamespace(ask=lambda *_: events.put(f"{name} has it") or {"bytes": 1})}
        executor.lock_gpus(lambda text: events.put(f"{name}: {text[:28]}"))
        return exit_stack

    with command("first", "A"), command("neighbour", "B"):
        (second := threading.Thread(target=lambda: command("second", "A").close())).start()
        assert [events.get(timeout=10) for _ in range(3)][-1] == "second: Waiting for another moebench"
        second.join(0.1)
        assert events.empty()
    assert events.get(timeout=10) == "second has it"
