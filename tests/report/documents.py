"""Documents made by hand. The numbers are of a realistic size, and are no measurements."""

from moebench.compare.document import Document
from moebench.report.render import Report
from moebench.results.records import Environment, Roofline, SideRecord

H200 = Environment(
    device="NVIDIA H200", gpu=True, platform="CUDA 13.0", driver="580.65", python="3.11.7", torch="2.13.0",
    triton="3.7.1",
)  # fmt: skip
SHAPES = {"qwen3-30b-a3b": (2048, 768, 128, 8), "mixtral-8x7b": (4096, 7168, 8, 2), "deepseek-v3": (7168, 256, 256, 8)}
TIMES = {1: 21.3, 8: 117.2, 32: 245.8, 128: 284.6, 512: 313.8, 2048: 411.6, 8192: 1107.6}


def keys(model="qwen3-30b-a3b", format="bf16", backend="triton", tokens=1):
    sizes = dict(zip(("hidden", "intermediate", "experts", "top_k"), SHAPES.get(model, (64, 32, 4, 2)), strict=True))
    return {
        "case": f"{model} {format} {backend} tokens={tokens}", "kind": "kernel", "model": model, "backend": backend,
        "format": format, "tokens": tokens, **sizes, "tp": 1, "ep": 1, "routing": "uniform", "padding": 0.0, "seed": 0,
        "timing": "graph",
    }  # fmt: skip


def launches(time_us):
    return [
        {"name": "fused_moe_kernel", "count": 2.0, "time_us": 0.9 * time_us},
        {"name": "moe_align_block_size_kernel<int>", "count": 1.0, "time_us": 0.1 * time_us},
    ]


def measured(time_us=21.3, floor_us=None, **case):
    floor_us = floor_us or 0.8 * time_us
    return keys(**case) | {
        "status": "ok", "phase": None, "reason": None, "log": None, "time_us": time_us, "error": 0.0029,
        "tb_per_s": 4.3 * floor_us / time_us, "tflop_per_s": 75.5 * case.get("tokens", 1) / time_us,
        "floor_us": floor_us, "roofline_share": floor_us / time_us, "peak_memory_bytes": 1_210_000_000,
        "launches": launches(time_us), "kernel": "grouped", "tuned_file": None, "declared": None, "notes": [],
    }  # fmt: skip


def unmeasured(status, reason=None, **case):
    return dict.fromkeys(measured()) | keys(**case) | {"status": status, "reason": reason}


def compared(delta=0.0, base=21.3, half_width=0.004, floor_us=None, **case):
    low, high = delta - half_width, delta + half_width
    verdict = "same" if low > -0.01 and high < 0.01 else "unresolved"
    if abs(delta) > max(0.01, half_width):
        verdict = "slower" if delta > 0 else "faster"
    return keys(**case) | {
        "metric": "time_us", "base": base, "pr": base * (1 + delta), "delta": delta, "low": low, "high": high,
        "verdict": verdict, "reason": "about 40 s more would settle it" if verdict == "unresolved" else None,
        "pairs": 8, "base_status": "ok", "pr_status": "ok", "also": {}, "log": None,
        "floor_us": floor_us or 0.8 * base, "base_launches": launches(base),
        "pr_launches": launches(base * (1 + delta)), "differences": [], "notes": [],
        "speedup": 1 / (1 + delta), "base_error": 0.0029, "pr_error": 0.0029, "same_bits": True,
    }  # fmt: skip


def broken(reason="illegal memory access", **case):
    nothing = dict.fromkeys(("pr", "delta", "low", "high", "pr_launches", "speedup", "pr_error", "same_bits"))
    log = "Traceback (most recent call last):\nRuntimeError: CUDA error"
    return compared(**case) | nothing | {"verdict": "broke", "pr_status": "crashed", "reason": reason, "log": log}


def run_of(rows, **fields):
    defaults = {
        "headline": f"{len(rows)} cases", "sides": [SideRecord(name="run")], "environment": H200,
        "roofline": Roofline(bytes_per_second=4.3e12, flops={"16-bit": 7.94e14}), "command": "moebench run quick",
    }  # fmt: skip
    return Document(is_comparison=False, rows=rows, **defaults | fields)


def comparison_of(rows, **fields):
    sides = [
        SideRecord(name="base", ref="main", commit="1a2b3c4d5e6f" + "0" * 28),
        SideRecord(name="pr", commit="9f8e7d6c5b4a" + "0" * 28, dirty=True),
    ]
    defaults = {
        "headline": f"{len(rows)} cases compared", "sides": sides, "environment": H200, "margin": 0.01,
        "command": "moebench ab quick --base 1a2b3c4d5e6f",
    }  # fmt: skip
    return Document(is_comparison=True, rows=rows, **defaults | fields)


def typical_run():
    rows = []
    for tokens in (1, 32, 8192):
        rows.append(measured(TIMES[tokens], tokens=tokens) | {"kernel": "decode" if tokens == 1 else "grouped"})
        peer = measured(1.25 * TIMES[tokens], 0.8 * TIMES[tokens], tokens=tokens, backend="vllm")
        rows.append(peer | {"kernel": "TritonExperts", "tuned_file": "E=128,N=768.json", "notes": ["power capped"]})
    crash = {"phase": "capture", "log": "Fatal Python error: Segmentation fault"}
    rows += [
        measured(12.9, format="int4-g128"),
        unmeasured("crashed", "killed by SIGSEGV", format="int4-g128", tokens=32) | crash,
        unmeasured("skipped", "needs 90 GiB", format="int4-g128", tokens=512),
        unmeasured(None, format="int4-g128", tokens=8192),
    ]
    return run_of(rows, headline="10 cases: 7 ok, 1 crashed, 1 skipped, 1 not run")


def typical_comparison():
    deltas = {1: 0.001, 8: -0.0812, 32: 0.0234, 128: -0.002}
    rows = [compared(delta, TIMES[tokens], tokens=tokens) for tokens, delta in deltas.items()]
    rows += [compared(0.006, TIMES[512], 0.012, tokens=512), broken(base=TIMES[2048], tokens=2048)]
    rows[1]["differences"] = ["BLOCK_SIZE_N went from 64 to 128."]
    rows[1]["pr_launches"] = rows[1]["pr_launches"][:1]
    rows[3]["differences"] = ["The tuned file differs."]
    for row in rows:
        row["also"] = {"v0.24.0": {"status": "ok", "reason": None}}
    rows[2]["also"] = {"v0.24.0": {"status": "wrong", "reason": "error 0.41"}}
    return comparison_of(
        rows,
        headline="1 broke, 1 slower, 1 faster, 2 same, 1 unresolved",
        warnings=["Another process used the GPU."],
        notes=["Intervals hold at 95% for the whole table."],
        geomean={"delta": -0.01123, "low": -0.01441, "high": -0.00809, "rows": 5},
    )


def render(document, to):
    return Report(document).text(to)
