"""GPU time per decoding step and for the prompt, from the traces that torch's profiler writes."""

import gzip
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from moebench.common import LONGEST_LAUNCH_NAME, Span, own_times
from moebench.results.serving import Profile

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def take_trace(folder: Path) -> list[Span] | None:
    """What the first rank's GPU ran, in microseconds. None until a whole trace is there. It empties the folder."""
    files = sorted(file for file in folder.rglob("*.json*") if file.is_file())
    if not files:
        return None
    try:
        with (gzip.open if files[0].suffix == ".gz" else open)(files[0], "rb") as stream:
            events = json.load(stream)["traceEvents"]
    except (OSError, EOFError, ValueError):  # it is still being written
        return None
    for file in files:
        file.unlink()
    ran = (event for event in events if event.get("cat") in _ON_THE_GPU)
    return [(event["ts"], event["ts"] + event["dur"], event["name"][:LONGEST_LAUNCH_NAME]) for event in ran]


def profile_of(prompt: Sequence[Span], whole: Sequence[Span], steps: int) -> Profile:
    """From a request for one token, and the same prompt with more tokens, which took about `steps` decoding steps.

    The first request only tells how often the prompt launches each kernel. All later launches belong to the steps.
    """
    left = Counter(name for _, _, name in prompt)
    prompt_us, times, counts = 0.0, dict[str, float](), Counter[str]()
    for name, time in own_times(whole):
        if left[name] > 0:
            left[name] -= 1
            prompt_us += time
        else:
            times[name] = times.get(name, 0.0) + time
            counts[name] += 1
    # An engine that runs ahead may make a step more than its reply needs. Most kernels run equally often in each.
    steps = max((steps, steps + 1, steps + 2), key=lambda number: sum(n % number == 0 for n in counts.values()))
    return Profile(prompt_us=round(prompt_us, 3), kernels_us={name: round(us / steps, 4) for name, us in times.items()})
