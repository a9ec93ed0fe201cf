"""Our TPOT against that of `vllm bench serve`, on one launch of vLLM with Qwen3-30B-A3B's shape and dummy weights.

Usage: agreement.py OUT [flags for the server...]

A server's own TPOT can drift by several percent within seconds. So the two clients take many short turns, and the
figure is the mean of their ratios. The status is 1 beyond 1%.
"""

import argparse
import contextlib
import io
import itertools
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from scipy import stats
from servers import our_client, start_server, wait_until_ready
from vllm.benchmarks import serve

from moebench.runner.serving.builtin import written
from moebench.serving import weightless
from moebench.serving.launchers.base import ServerSpec

MODEL, ROUNDS, REQUESTS, MOST_GAP = "qwen3-30b-a3b", 12, 3, 0.01


def their_client(url: str, tokenizer: str) -> Callable[[], float]:
    serve.add_cli_args(parser := argparse.ArgumentParser())
    flags = (
        f"--base-url {url} --model {MODEL} --dataset-name random --random-input-len 128 --random-output-len 128 "
        f"--num-prompts {REQUESTS} --max-concurrency 1 --num-warmups 1 --temperature 0 --ignore-eos --disable-tqdm"
    )

    seeds = itertools.count()

    def tpot_ms() -> float:
        result = serve.main(parser.parse_args([*flags.split(), "--tokenizer", tokenizer, "--seed", str(next(seeds))]))
        if result["completed"] != REQUESTS:
            sys.exit(f"`vllm bench serve` completed only {result['completed']} requests.")
        return float(result["median_tpot_ms"])

    return tpot_ms


def gap(ours: Callable[[], float], theirs: Callable[[], float]) -> float:
    ratios = []
    for turn in range(ROUNDS):
        with contextlib.redirect_stdout(io.StringIO()):
            times = {client: client() for client in ((theirs, ours) if turn % 2 else (ours, theirs))}
        print(f"TPOT: moebench {times[ours]:.4f} ms, vllm bench serve {times[theirs]:.4f} ms", flush=True)
        ratios.append(math.log(times[ours] / times[theirs]))
    mean = statistics.mean(ratios)
    low, high = map(math.expm1, stats.t.interval(0.95, ROUNDS - 1, mean, stats.sem(ratios)))
    print(f"Ours against theirs: {math.expm1(mean):+.2%}, with a 95% interval of {low:+.2%} to {high:+.2%}")
    return math.expm1(mean)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    out = Path(sys.argv[1]).absolute()
    out.mkdir(parents=True)
    with contextlib.ExitStack() as exit_stack:
        model = written(weightless.model_files(MODEL, None, None, None), exit_stack)
        flags = ("--max-model-len", "2048", "--max-num-seqs", "2", "--served-model-name", MODEL, *sys.argv[2:])
        wait_until_ready(server := start_server(ServerSpec("vllm", model, True, arguments=flags), out, exit_stack))
        sys.exit(int(abs(gap(our_client(server.url, out, REQUESTS), their_client(server.url, model))) > MOST_GAP))


if __name__ == "__main__":
    main()
