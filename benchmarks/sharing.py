"""Whether other servers on the GPU move a server's TPOT: sharing.py OUT [--servers N] [flags for vLLM...]

One launch is measured alone, then taking turns with the others, then alone again. Its own offset therefore cancels,
and the two times alone show how much the machine drifted. The status is 1 beyond 1%.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from servers import our_client, start_server, wait_until_ready

from moebench.runner.serving.builtin import written
from moebench.serving import weightless
from moebench.serving.launchers.base import ServerSpec

MODEL, FORMAT, ROUNDS, MOST_GAP = "qwen3-30b-a3b", "int4-g32", 6, 0.01
SMALL_CACHE = ("--max-model-len", "1024", "--max-num-seqs", "2", "--kv-cache-memory-bytes", "256M")


def first_tpot(clients: Sequence[Callable[[], float]]) -> float:
    """The others answer between its turns, as in a comparison."""
    rounds = [[client() for client in clients] for _ in range(ROUNDS)]
    return statistics.median(times[0] for times in rounds)


def gap(spec: ServerSpec, servers: int, out: Path) -> float:
    with ExitStack() as own:
        wait_until_ready(server := start_server(spec, out, own))
        client = our_client(server.url, out / "0", requests=2)
        before = first_tpot([client])
        with ExitStack() as beside:
            others = [start_server(spec, out, beside) for _ in range(servers - 1)]
            for other in others:
                wait_until_ready(other)
            clients = [our_client(other.url, out / str(number), requests=1) for number, other in enumerate(others, 1)]
            shared = first_tpot([client, *clients])
        after = first_tpot([client])
    change = shared / statistics.fmean([before, after]) - 1
    print(f"TPOT alone: {before:.4f} and {after:.4f} ms. As one of {servers}: {shared:.4f} ms, or {change:+.2%}")
    return change


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--servers", type=int, default=6)
    options, flags = parser.parse_known_args()
    options.out.mkdir(parents=True)
    with ExitStack() as exit_stack:
        model = written(weightless.model_files(MODEL, None, FORMAT, None), exit_stack)
        spec = ServerSpec("vllm", model, True, arguments=(*SMALL_CACHE, *flags))
        sys.exit(int(abs(gap(spec, options.servers, options.out.absolute())) > MOST_GAP))


if __name__ == "__main__":
    main()
