"""The cases of the self-test, and what each side's kernel does in them."""

import json
from dataclasses import asdict, dataclass, field, replace

from moebench.host.cache import cache_folder
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario
from moebench.worker.self_test import BEHAVIOURS, Behaviour

DELAY, PLANTED, WRONG, IDENTICAL = "delay", "planted", "wrong on purpose", "identical"
CACHES, BYTES, ARITHMETIC = "caches", "bytes", "arithmetic"
GPU_DELAY_US, CPU_DELAY_US = 1000, 2000
PLANTED_CHANGE = 0.03
_BACKEND = "moebench.worker.self_test.kernel:Kernel"


@dataclass(frozen=True)
class KnownCase:
    name: str
    hidden: int  # by which the kernel finds its behaviour
    base: Behaviour = field(default_factory=Behaviour)
    pr: Behaviour = field(default_factory=Behaviour)
    intermediate: int = 32
    experts: int = 2
    tokens: int = 8


def known_cases(spin_rate: float | None) -> list[KnownCase]:
    """`spin_rate` is a GPU's, in cycles a second."""
    spin = Behaviour(1, (GPU_DELAY_US * spin_rate if spin_rate else CPU_DELAY_US) / 1e6)
    cases = [
        KnownCase(DELAY, 32, spin, replace(spin, spins=2)),
        KnownCase(PLANTED, 64, spin, replace(spin, spin_length=spin.spin_length * (1 + PLANTED_CHANGE))),
        KnownCase(WRONG, 96, pr=Behaviour(drops_an_expert=True)),
    ]
    if not spin_rate:
        return [*cases, KnownCase(IDENTICAL, 128, spin, spin)]
    return [
        *cases,
        KnownCase(CACHES, 256, Behaviour(walks="own"), Behaviour(walks="shared"), intermediate=128, experts=8),
        # Two of Mixtral's experts at tp 2: 352 MB, which is more than any cache holds.
        KnownCase(BYTES, 4096, intermediate=7168),
        KnownCase(ARITHMETIC, 4096, intermediate=7168, tokens=1024),
    ]


def scenario_of(cases: list[KnownCase]) -> Scenario:
    keys = ("name", "hidden", "intermediate", "experts", "tokens")
    entries = [{key: getattr(case, key) for key in keys} | {"top_k": case.experts} for case in cases]
    text = json.dumps({"backend": _BACKEND, "format": "bf16", "cases": entries})
    return Scenario("self-test", text, parse(text, "self-test", cache_folder()))


def variables_of(side: str, cases: list[KnownCase]) -> dict[str, str]:
    return {BEHAVIOURS: json.dumps({case.hidden: asdict(getattr(case, side)) for case in cases})}
