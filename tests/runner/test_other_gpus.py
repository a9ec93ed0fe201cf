"""GPUs that were never at hand, as stand-ins that answer the way their drivers' sources do."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from commands import write

from moebench.compare.roofline import peak_flops
from moebench.host.machine import Machine
from moebench.host.telemetry import open_monitor
from moebench.results.records import Environment, Roofline
from moebench.runner.kernel.checkup import untested
from moebench.runner.kernel.probe import with_free_memory
from moebench.sides.side import own_caches
from moebench.worker import device, kfd, timing
from moebench.worker.launches import Profiler
from moebench.worker.main import Worker
from moebench.worker.replay import GraphReplay

MIB, GIB = 2**20, 2**30


def environment(name="AMD Instinct MI300X", platform="ROCm 7.1"):
    return Environment(device=name, gpu=True, platform=platform, python="3", torch="2")


def machine(host_bytes=0):
    return Machine({"run": environment()}, host_bytes, host_bytes, 16, "uuid", "0000:0b:00.0")


def pretend(monkeypatch, hip=None, **properties):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(**properties))


def test_an_mi300_throttles_while_a_residency_counter_grows(monkeypatch):
    metrics = {"throttle_status": "N/A", "accumulation_counter": 9, "ppt_residency_acc": 7, "hbm_thm_residency_acc": 0}
    library = SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: ["0000:0b:00.0"],
        amdsmi_get_gpu_device_bdf=lambda card: card,
        amdsmi_get_gpu_metrics_info=lambda card: metrics,
    )
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    monitor = open_monitor(machine())
    for update, throttled in (
        ({}, ()),  # what it counted before the first reading is not ours
        ({"accumulation_counter": 10, "ppt_residency_acc": 8}, ("power cap",)),
        ({}, ("power cap",)),  # the firmware has not looked again
        ({"accumulation_counter": 11}, ()),
        ({"accumulation_counter": 12, "hbm_thm_residency_acc": 1}, ("heat",)),
    ):
        metrics |= update
        assert monitor.read().throttled == throttled


@pytest.mark.parametrize(("hip", "rate", "first"), [(None, 0, 2**20), ("7.1", 2.1e9, 2**20), ("7.1", 1e8, 2**16)])
def test_the_lead_in_is_half_a_millisecond_whatever_the_spin_counts(monkeypatch, hip, rate, first):
    now = [0.0]

    def spin(cycles):
        now[0] += cycles / rate + (2e-5 if now[0] else 0.5)  # the first launch loads the kernel

    pretend(monkeypatch, hip)
    monkeypatch.setattr(torch.cuda, "_sleep", spin)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(device, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert timing.lead_in_cycles() == [first * 2**doublings for doublings in range(8)]
    assert not hip or device.measure_spin_rate(0.05) == pytest.approx(rate, rel=0.001)


@pytest.mark.parametrize(
    ("hip", "bus", "mib"), [("7.1", 0xC3, 32), ("7.1", 0x0B, 256), ("7.1", 1, 256), (None, 0xC3, 2)]
)
def test_amds_cache_is_the_drivers_level_3_or_else_the_largest(monkeypatch, tmp_path, hip, bus, mib):
    files = {
        "0/properties": f"simd_count 0\nlocation_id {0xC3 << 8}\ndomain 0\n",
        "0/caches/0/properties": "level 3\nsize 65536\n",  # the CPU's
        "1/properties": f"simd_count 80\nlocation_id {0xC3 << 8}\ndomain 0\n",
        "1/caches/0/properties": "level 2\nsize 2048\nsibling_map 1,1,0\n",
        "1/caches/1/properties": "level 3\nsize 32768\nsibling_map 1,1,0\n",
        "2/properties": f"simd_count 440\nlocation_id {0x0B << 8}\ndomain 0\n",
        "2/caches/0/properties": "level 2\nsize 8192\n",
        "3/name": "a node that this container may not read",
    }
    monkeypatch.setattr(kfd, "NODES", write(tmp_path, files))
    pretend(monkeypatch, hip, L2_cache_size=2 * MIB, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)
    assert device.cache_bytes() == mib * MIB


@pytest.mark.parametrize(
    ("hip", "major", "units", "peaks"),
    [
        (None, 8, {torch.int8}, ["int8"]),
        (None, 9, {torch.int8, torch.float8_e4m3fn}, ["fp8"]),
        (None, 10, {torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2}, ["fp8", "fp4"]),
        ("7.1", 9, {torch.int8, torch.float8_e4m3fnuz}, ["fp8"]),
        ("7.1", 9, {torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2}, ["fp8", "fp4"]),
    ],
    ids=["A100", "H200", "B200", "gfx942", "gfx950"],
)
def test_the_roofline_has_a_peak_for_each_kind_of_unit(monkeypatch, hip, major, units, peaks):
    def seconds(work, gpu):
        assert work().shape == (256, 256)  # torch checks the operands and scales of tensors without data too
        if work.args[0].dtype not in units:
            raise RuntimeError("not supported")
        return 1.0

    pretend(monkeypatch, hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    monkeypatch.setattr(device, "_best_seconds", seconds)
    assert list(device._quantized_seconds(torch.empty(256, 256, dtype=torch.bfloat16, device="meta"))) == peaks


@pytest.mark.parametrize(
    ("flops", "peaks"),
    [({"int8": 2}, [2, 1, 1, 1, 1]), ({"fp8": 2}, [2] * 5), ({"fp8": 2, "fp4": 4}, [2, 2, 4, 2, 2])],
    ids=["A100", "H200", "B200"],
)
def test_a_format_is_held_to_the_peak_of_its_activations(flops, peaks):
    roofline = Roofline(bytes_per_second=1, flops={"16-bit": 1} | flops)
    assert [peak_flops(roofline, name) for name in ("int8", "fp8-block", "nvfp4", "mxfp4-mxfp8", "fp3")] == peaks


@pytest.mark.parametrize(("hip", "counts"), [(None, [0.5]), ("7.1", [1])])
def test_rocm_is_profiled_without_the_graph_whose_records_it_drops(monkeypatch, hip, counts):
    x, replay = torch.ones(4), object.__new__(GraphReplay)
    replay._calls, replay._graph, replay.outputs = lambda: [x.neg(), x.neg()], SimpleNamespace(replay=x.neg), [x]
    pretend(monkeypatch, hip)
    profiler = Profiler(gpu=False)
    profiler.run(replay)
    assert [launch["count"] for launch in profiler.stop(calls=2)["launches"]] == counts
    assert replay.outputs[0] is x


@pytest.mark.parametrize(
    ("unified", "free", "total", "available", "expected"),
    [(0, 8, 80, 96, (8, 96)), (1, 8, 120, 96, (84, 12)), (1, 8, 64, 96, (56, 8)), (1, 96, 96, 8, (88, 8))],
    ids=["its own memory", "a full page cache", "a limit on the GPU's part", "a part that the host never sees"],
)
def test_unified_memory_is_counted_in_full_and_once(monkeypatch, tmp_path, unified, free, total, available, expected):
    pretend(monkeypatch, is_integrated=unified)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIB, total * GIB))
    write(tmp_path, {"meminfo": f"MemFree:  1 kB\nMemAvailable:   {available * MIB} kB\n"})
    monkeypatch.setattr(device, "MEMORY_INFO", tmp_path / "meminfo")
    found = with_free_memory(machine(available * GIB), SimpleNamespace(ask=lambda *_: Worker(None).free_memory()))
    assert (found.free_bytes / GIB, found.host_bytes / GIB) == expected


def caches_in(folder, side="base"):
    with ExitStack() as exit_stack:
        return own_caches(side, folder, sys.executable, folder / side, exit_stack)


@pytest.mark.parametrize("root", ["", "third_party/aiter/"])
def test_aiter_keeps_its_prebuilt_modules_unless_the_repository_holds_it(monkeypatch, tmp_path, root):
    monkeypatch.delenv("AITER_JIT_DIR", raising=False)
    assert "AITER_JIT_DIR" not in caches_in(tmp_path)
    write(tmp_path, {f"{root}aiter/jit/core.py": ""})
    assert caches_in(tmp_path)["AITER_JIT_DIR"] != caches_in(tmp_path, "pr")["AITER_JIT_DIR"]


@pytest.mark.parametrize("name", ["AITER_JIT_DIR", "SGLANG_DG_CACHE_DIR"])
def test_sides_never_share_a_cache_that_the_shell_names(monkeypatch, tmp_path, name):
    monkeypatch.setenv(name, "/shared")
    assert caches_in(tmp_path)[name].startswith(str(tmp_path / "base"))


def test_doctor_says_where_nothing_has_run():
    assert "nothing in moebench has run on an AMD GPU" in untested(environment())
    assert "this kind of GPU" in untested(environment("NVIDIA GH200 480GB", "CUDA 13.0"))
    assert untested(environment("NVIDIA H100 80GB HBM3", "CUDA 13.0")) is None
