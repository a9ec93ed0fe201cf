"""vLLM reports speculation as lifetime counters on /metrics. Their difference belongs to one batch of requests."""

import re
from collections import Counter

from moebench.results.serving import Drafts

_SAMPLE = re.compile(r"^vllm:(\w+)_total(?:\{.*\})? +(\d[\d.]*(?:[eE]\+?\d{1,2})?)(?: \d+)?\s*$", re.MULTILINE)
_STEPS, _ACCEPTED, _GENERATED = "spec_decode_num_drafts", "spec_decode_num_accepted_tokens", "generation_tokens"


def read_counters(metrics: str) -> Counter[str]:
    """Each summed over engines."""
    totals: Counter[str] = Counter()
    for name, value in _SAMPLE.findall(metrics):
        totals[name] += round(float(value))
    return totals


def drafts_between(before: Counter[str], after: Counter[str]) -> Drafts | None:
    if _STEPS not in before or _STEPS not in after or after[_STEPS] < before[_STEPS]:
        return None
    return Drafts(accepted=after[_ACCEPTED] - before[_ACCEPTED], steps=after[_STEPS] - before[_STEPS])


def generated_between(before: Counter[str], after: Counter[str]) -> int:
    return after[_GENERATED] - before[_GENERATED] if _GENERATED in before else 0
