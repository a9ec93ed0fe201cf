"""Holds stored runs of the built-in kernels and their peers against the aims.

    python benchmarks/kernel_aims.py results/h200-versus-vllm
    moebench run benchmarks/kernel_aims/served.yaml --out OUT && python benchmarks/kernel_aims.py OUT

Each point is held against the fastest correct peer, and times are only compared within a run. A peer's time counts
without any idle time that its worker had between launches. The script fails if an aim is missed or not measured.
"""

import json
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

import moebench

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
POINT = ["model", "format", "tokens"]
QWEN = ("qwen3-30b-a3b",)
TUNED = (*QWEN, "mixtral-8x7b", "deepseek-v3")
UNTUNED = ("olmoe-1b-7b", "qwen3.5-35b-a3b")
HELD_OUT = ("minimax-m2.5", "glm-5", "deepseek-v4-flash")
VLLM = ("vllm",)
# Each peer of an aim needs a time in one of its formats. Any other backend in a run also counts.
FOUR_BIT_PEERS = (*VLLM, "sglang", "humming")
PEERS = (*FOUR_BIT_PEERS, "deepgemm")


@dataclass(frozen=True)
class Aim:
    name: str
    formats: tuple[str, ...]
    models: tuple[str, ...]
    mean: float
    least: float = 1.0
    peers: tuple[str, ...] = VLLM
    path: str = "hopper"
    peer_variant: str | None = None  # None: the same as ours

    @property
    def tokens(self) -> tuple[int, ...]:
        """At one token, the launches that moebench adds to a library's GEMMs would flatter us."""
        return TOKENS if self.peers == VLLM else TOKENS[1:]

    def held_out(self) -> "Aim":
        """The same within a tenth, on shapes that nothing was tuned on."""
        name = f"{self.name}, held-out shapes"
        return replace(self, name=name, models=HELD_OUT, mean=0.9 * self.mean, least=0.9 * self.least)


_FORMATS = {"bf16": 1.25, "fp8-block": 1.4, "fp8-channel": 1.4, "int4-g128": 1.9, "mxfp4-a16": 1.9, "nvfp4-a16": 1.9}
_HELD_OUT = {"bf16": (1.2, 1.0), "int8-a16": (1.3, 1.0), "int4-g32": (1.7, 1.1)}  # the mean, and the least
_WITH_PEERS = (*QWEN, "deepseek-v3")
_AGAINST_ALL = (
    Aim("bf16 and FP8, all peers", ("bf16", "fp8-block", "fp8-channel"), _WITH_PEERS, 1.15, 1.0, PEERS),
    Aim("4 bits, all peers", ("int4-g128", "mxfp4-a16", "nvfp4-a16"), _WITH_PEERS, 1.35, 1.1, FOUR_BIT_PEERS),
)
_PORTABLE = Aim("portable path", ("bf16", "fp8-block", "int4-g32"), QWEN, 1.15, 0.95, path="portable")
AIMS = [
    *(Aim(name, (name,), TUNED, mean) for name, mean in _FORMATS.items()),
    Aim("mxfp4-a16, gpt-oss's kernel", ("mxfp4-a16",), TUNED, 1, 0, peer_variant="gpt-oss"),
    *(Aim(f"{name}, untuned shapes", (name,), UNTUNED, 1, 0) for name in _FORMATS),
    Aim("int4-g32 and int4-g128-asym", ("int4-g32", "int4-g128-asym"), QWEN, 1.7, 1.1),
    Aim("gpt-oss", ("mxfp4-a16",), ("gpt-oss-20b", "gpt-oss-120b"), 1.4, 1.1),
    Aim("fp8-tensor, int8 and int8-a16", ("fp8-tensor", "int8", "int8-a16"), QWEN, 1.3),
    Aim("GLM, Gemma and Nemotron", ("bf16",), ("glm-4.5-air", "gemma-4-26b-a4b", "nemotron-3-nano"), 1.2),
    *_AGAINST_ALL,
    _PORTABLE,
    *(Aim(name, (name,), HELD_OUT, *aims).held_out() for name, aims in _HELD_OUT.items()),
    *(aim.held_out() for aim in (*_AGAINST_ALL, _PORTABLE)),
]


def idle_per_launch(rows: pd.DataFrame) -> pd.Series:
    """By backend, in microseconds. A call of one token usually takes as long as its launches do in the profile."""
    one = rows[(rows.status == "ok") & (rows.tokens == 1)]
    return ((one.time_us - _summed(one, "time_us")) / _summed(one, "count")).groupby(one.backend).median()


def without_idling(rows: pd.DataFrame) -> pd.DataFrame:
    """Only the peers' times are lowered."""
    idle = rows.backend.map(idle_per_launch(rows)).clip(lower=0).where(rows.backend != "triton").fillna(0)
    time_us = rows.time_us - idle * _summed(rows, "count")
    return rows.assign(time_us=time_us, roofline_share=rows.floor_us / time_us)


def _summed(rows: pd.DataFrame, key: str) -> pd.Series:
    return rows.launches.map(lambda launches: sum(launch[key] for launch in launches), na_action="ignore")


def points(rows: pd.DataFrame, aim: Aim) -> pd.DataFrame:
    """One run's rows of ours, each beside a peer's row at the same point."""
    covered = rows.format.isin(aim.formats) & rows.model.isin(aim.models) & rows.tokens.isin(aim.tokens)
    timed = rows[(rows.status == "ok") & covered]
    timed = timed.assign(peer=[backend.partition("-")[0] for backend in timed.backend])
    ours = timed[(timed.peer == "triton") & timed.kernel.astype(str).str.startswith(aim.path)]
    theirs = timed[timed.peer == "vllm" if aim.peers == VLLM else timed.peer != "triton"]
    both = ours.merge(theirs, on=POINT, suffixes=("_ours", ""))
    return both[both.variant == (aim.peer_variant or both.variant_ours)]


def comparison(runs: list[pd.DataFrame], aim: Aim) -> dict[str, float]:
    """Empty unless every point has a peer, and every peer a point."""
    both = pd.concat(points(rows, aim) for rows in runs)
    best = both.assign(speed_up=both.time_us / both.time_us_ours).sort_values("speed_up").drop_duplicates(POINT)
    if len(best) < len(aim.models) * len(aim.formats) * len(aim.tokens) or set(aim.peers) - set(both.peer):
        return {}
    return {
        "speed-up": statistics.geometric_mean(best.speed_up),
        "least": best.speed_up.min(),
        "most": best.speed_up.max(),
        "roofline share": statistics.geometric_mean(best.roofline_share_ours),
        "the peer's": statistics.geometric_mean(best.roofline_share),
    }


def against_aims(runs: list[pd.DataFrame]) -> pd.DataFrame:
    lines = [comparison(runs, aim) | {"aim": aim.mean, "aim for least": aim.least} for aim in AIMS]
    columns = ["speed-up", "aim", "least", "aim for least", "most", "roofline share", "the peer's"]
    table = pd.DataFrame(lines, index=[aim.name for aim in AIMS], columns=columns, dtype=float)
    return table.assign(met=(table["speed-up"] >= table["aim"]) & (table["least"] >= table["aim for least"]))


def describe(run: Path, rows: pd.DataFrame) -> None:
    print(f"{run}: {(rows.status == 'ok').sum()} of {len(rows)} cases are correct")
    kernels = rows.groupby(["format", "variant", "backend", "kernel"]).error.agg(cases="size", largest_error="max")
    print(kernels.round(4).to_string(), end="\n\n")
    print("Idle microseconds per launch:", idle_per_launch(rows).round(2).to_dict(), end="\n\n")
    records = pd.DataFrame(map(json.loads, (run / "records.jsonl").read_text().splitlines()))
    records = records.merge(rows, on="case")
    # A worker's first case also starts the profiler and hashes the backend's files.
    later = records[records.duplicated("backend")]
    print("Wall seconds per case after each worker's first, the backend's own loading and calls included:")
    print(later.groupby("backend").seconds.agg(["mean", "median", "max"]).round(3))
    print(f"All backends: mean {later.seconds.mean():.3f}", end="\n\n")


def main(folders: list[Path]) -> None:
    runs = [moebench.load(folder) for folder in folders]
    for folder, rows in zip(folders, runs, strict=True):
        describe(folder, rows)
    table = against_aims([without_idling(rows) for rows in runs])
    table.insert(0, "as timed", against_aims(runs)["speed-up"])
    print(table.round(3).to_string(na_rep="-"))
    correct = all((rows.status[rows.backend == "triton"] == "ok").all() for rows in runs)
    sys.exit(0 if table.met.all() and correct else "An aim is missed or not measured.")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
