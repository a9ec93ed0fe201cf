"""vLLM reports speculation as lifetime counters on /metrics. Their difference belongs to one batch of requests."""

import re
from collections import Counter

from moebench.results.serving import Drafts

_SAMPLE = re.compile(r"^vllm:(\w+)_total(?:\{.*\})? +(\d[\d.]*(?:[eE]\+?\d{1,2})?)(?: \d+)?\s*$", re.MULTILINE)
_STEPS, _ACCEPTED = "spec_decode_num_drafts", "spec_decode_num_accepted_tokens"
GENERATED, PREEMPTED = "generation_tokens", "num_preemptions"


def read_counters(metrics: str) -> Counter[str]:
    """Each summed over engines."""
    totals: Counter[str] = Counter()
    for name, value in _SAMPLE.findall(metrics):
        totals[name] += round(float(value))
    return totals


def counted_between(before: Counter[str], after: Counter[str]) -> Counter[str]:
    """Without the counters that started again meanwhile."""
    return Counter({name: after[name] - count for name, count in before.items() if after.get(name, -1) >= count})


def drafts_in(counted: Counter[str]) -> Drafts | None:
    return Drafts(accepted=counted[_ACCEPTED], steps=counted[_STEPS]) if _STEPS in counted else None
