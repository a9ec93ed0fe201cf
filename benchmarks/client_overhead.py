"""What the client adds to a measurement, against a local server of known timing. Run it on a quiet machine.

Targets: under 1 ms of TTFT at concurrency 1, and TPOT within 2% at 256 streams of 20 ms tokens.
"""

import asyncio
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from moebench.host.process import ManagedProcess, free_port
from moebench.results.serving import Percentiles, time_per_token
from moebench.serving.client import Batch, Client, Endpoint
from moebench.serving.stream import parse
from moebench.serving.workload import PATHS, Workload
from moebench.specs import ServingSpec

SERVER = Path(__file__).resolve().parents[1] / "tests" / "serving" / "paced_server.py"
STEP_MS = 20.0
USUAL = ServingSpec(server="", input_tokens=128, output_tokens=128, concurrency=1, requests=8, warmup=2)


async def send(client: Client, workload: Workload) -> Batch:
    for requests in (workload.warming("ids"), workload.timed("ids")):
        batch = await client.send_all(
            PATHS["ids"], [request.body for request in requests], workload.spec.concurrency or 1
        )
    return batch


async def measure(port: int) -> bool:
    async with Client(Endpoint(f"http://127.0.0.1:{port}")) as client:
        async with asyncio.timeout(30):
            while (await client.get("/health"))[0] != 200:
                await asyncio.sleep(0.05)
        single = await send(client, Workload("single", replace(USUAL, output_tokens=2, requests=200)))
        many = await send(
            client,
            Workload("many", replace(USUAL, output_tokens=128, requests=512, warmup=256, concurrency=256)),
        )
    # The server says how long it took from reading a request to writing its first token. All the rest counts as ours.
    closing = (b"".join(data for _, data in capture.chunks).split(b"data: ")[-2] for capture in single.captures)
    own = [json.loads(event)["took"]["ttft_ms"] for event in closing]
    added = Percentiles.of(parse(capture).reply.ttft_ms - ms for capture, ms in zip(single.captures, own, strict=True))
    replies = [parse(capture).reply for capture in many.captures]
    times = [time_per_token(reply.ttft_ms, reply.latency_ms, reply.output_tokens) for reply in replies]
    error, worst = statistics.median(times) / STEP_MS - 1, max(abs(time / STEP_MS - 1) for time in times)
    print(f"TTFT added at concurrency 1: median {added.median:.3f} ms, p90 {added.p90:.3f}, p99 {added.p99:.3f}")
    print(f"TPOT at 256 streams of {STEP_MS:g} ms: median off by {error:+.2%}, the worst request by {worst:.2%}")
    print(f"The client computed for {many.busy:.0%} of that time, and its timers were {many.lag_ms:.1f} ms late (p90)")
    return added.median < 1 and abs(error) < 0.02


def main() -> None:
    port = free_port()
    command = [sys.executable, str(SERVER), "--port", str(port), "--ttft", "20", "--step", str(STEP_MS)]
    server = ManagedProcess(command, SERVER.parent, {})
    try:
        sys.exit(0 if asyncio.run(measure(port)) else "A target was missed.")
    finally:
        server.stop()


if __name__ == "__main__":
    main()
