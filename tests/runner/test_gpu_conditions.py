"""Cold weights, telemetry and pacing, against stand-ins for the vendors' libraries."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from moebench.host import pacing
from moebench.host.machine import Machine
from moebench.host.telemetry import Reading, open_monitor, summarize
from moebench.results.records import Environment
from moebench.runner.kernel import sizing
from moebench.specs import TrialSpec

QWEN = TrialSpec(hidden=2048, intermediate=768, experts=128, top_k=8, format="int4-g128", tokens=1)
COOL, HOT = Reading(1980, 3201, 40, ()), Reading(1500, 3201, 60, ("power cap",))


def machine(platform="CUDA 13.0", cache_mib=60, free=140e9):
    card = Environment(device="card", gpu=True, platform=platform, python="3", torch="2", cache_bytes=cache_mib * 2**20)
    return Machine({"run": card}, int(free), int(128e9), 16, "uuid", "0000:0b:00.0")


def test_a_larger_cache_gets_more_copies_and_a_tiny_layer_one_for_each_call():
    assert [sizing.weight_copies(QWEN, machine(cache_mib=size)) for size in (60, 256)] == [4, 14]
    assert sizing.weight_copies(replace(QWEN, hidden=128), machine()) == sizing.draws(QWEN, gpu=True)


def test_routing_that_repeats_its_experts_gets_enough_copies_to_flush_the_cache():
    last = replace(QWEN, routing="last")
    others = (sizing.weight_copies(last, machine()) - 1) * sizing.layer_bytes(last) * 8 / 128
    assert others > 2 * 60 * 2**20


def test_only_as_many_workers_load_at_once_as_there_is_room_for_a_further_copy():
    large = replace(QWEN, format="bf16", hidden=7168, intermediate=256, experts=256)  # 2.8 GB, and 6.5 GB a worker
    assert [sizing.loads_at_once(large, machine(), workers) for workers in (8, 16, 18)] == [8, 3, 1]


def test_memory_limits_the_workers_and_then_the_case():
    assert [sizing.most_workers([QWEN], machine(free=free)) for free in (140e9, 12e9, 2e9)] == [16, 3, 1]
    assert [sizing.second_layer_fits(QWEN, machine(free=free), 2) for free in (12e9, 6e9)] == [True, False]
    assert "10 copies of the weights take 3.1 GB" in sizing.too_big(QWEN, machine(free=2e9), sides=2)


def test_amd_telemetry(monkeypatch):
    metrics = {"current_gfxclk": 2100, "current_uclk": "N/A", "temperature_hotspot": 70, "throttle_status": True}
    library = SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: ["0000:0a:00.0", "0000:0b:00.0"],
        amdsmi_get_gpu_device_bdf=lambda card: card,
        amdsmi_get_gpu_metrics_info=lambda card: {"0000:0b:00.0": metrics}[card],
        amdsmi_get_gpu_process_list=lambda card: [{"pid": 7}],
    )
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    monitor = open_monitor(machine("ROCm 7.1"))
    assert (monitor.read(), monitor.process_ids()) == (Reading(2100, None, 70, ("power or heat",)), [7])
    assert monitor.driver() is None


def test_a_missing_library_costs_only_the_telemetry(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert open_monitor(machine()) is None


@pytest.mark.parametrize(
    ("users", "others"), [([1, 2], 0), ([1, 2, 9], 1), ([71, 72], 0), ([0, 0, 0], 1), (None, None)]
)
def test_other_users_are_counted_inside_containers_too(users, others):
    assert summarize([COOL], users, ours=[1, 2]).other_processes == others


class Card:
    """Throttled until a moment on a clock that only sleeping moves."""

    def __init__(self, monkeypatch):
        self.now, self.hot_until, self.sampled_at = 0.0, 0.0, []
        monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep))
        self.pacer = pacing.Pacer(True, self)

    def sleep(self, seconds):
        self.now += seconds

    def read(self):
        return HOT if self.now < self.hot_until else COOL

    def process_ids(self):
        return []

    def sample(self, seconds):
        self.pacer.take(lambda: (self.sampled_at.append(self.now), self.sleep(seconds)))


def test_a_sample_waits_for_the_clock_and_a_long_one_is_followed_by_as_long_a_rest(monkeypatch):
    card = Card(monkeypatch)
    card.hot_until = 0.295
    for seconds in (0.001, 0.02, 0.001):
        card.sample(seconds)
    assert card.sampled_at == pytest.approx([0.3, 0.301, 0.341])
    assert card.pacer.report([]).throttled == []


def test_a_card_that_stays_throttled_is_waited_for_once_and_reported(monkeypatch):
    card = Card(monkeypatch)
    card.hot_until = 1e9
    for _ in range(5):
        card.sample(0.001)
    assert card.now < 1.1
    assert card.pacer.report([]).throttled == ["power cap"]


@pytest.mark.parametrize(("tokens", "second"), [(1500, 0.008), (2048, 0.016)])
def test_a_large_batch_rests_after_shorter_samples(monkeypatch, tokens, second):
    card = Card(monkeypatch)
    card.pacer.next_case(tokens)
    card.sample(0.008), card.sample(0.008)
    assert card.sampled_at == pytest.approx([0, second])
