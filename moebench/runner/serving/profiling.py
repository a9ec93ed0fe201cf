"""Profiles a launch through its engine's own /start_profile and /stop_profile."""

import time
from contextlib import AbstractContextManager

from moebench.common import Span
from moebench.results.serving import Profile
from moebench.runner.serving.server import Server
from moebench.serving.measure import Measurement, Unanswered
from moebench.serving.profile import profile_of, take_trace

PROFILED_TOKENS = 33
_WRITING_SECONDS = 30.0  # some engines answer before their trace is whole


def profile_launch(server: Server, measurement: Measurement, gpu: AbstractContextManager[object]) -> Profile:
    """Launches do this in parallel, since writing a trace takes seconds. Only the requests wait for their turn."""
    server.phase = "profile"
    prompt, _ = _trace(server, measurement, gpu, 1)
    whole, steps = _trace(server, measurement, gpu, min(PROFILED_TOKENS, measurement.workload.spec.output_tokens))
    if not whole:
        raise Unanswered("its trace holds no GPU kernel")
    return profile_of(prompt, whole, max(steps, 1))


def _trace(
    server: Server, measurement: Measurement, gpu: AbstractContextManager[object], tokens: int
) -> tuple[list[Span], int]:
    """With the number of decoding steps."""
    assert server.profile_folder
    server.command("/start_profile", server.profile_options)
    with gpu:
        steps = server.run(measurement.steps_for(tokens))
    server.command("/stop_profile")
    deadline = time.monotonic() + _WRITING_SECONDS
    while (spans := take_trace(server.profile_folder)) is None:
        if time.monotonic() > deadline or server.exit_reason(0.1):
            raise Unanswered("it wrote no trace")
    return spans, steps
