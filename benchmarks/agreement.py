"""Our TPOT against that of `vllm bench serve`, on one launch of vLLM with Qwen3-30B-A3B's shape and dummy weights.

Usage: agreement.py OUT [flags for the server...]

A server's own TPOT can drift by several percent within seconds. So the two clients take many short turns, and the
figure is the mean of their ratios. The status is 1 beyond 1%.
"""

import argparse
import contextlib
import io
import math
import os
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from scipy import stats
from vllm.benchmarks import serve

import moebench
from moebench.cli import cli
from moebench.runner.builtin_server import written
from moebench.serving import weightless
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import Place, ServerSpec
from moebench.serving.process import ServerProcess, free_port

MODEL, ROUNDS, REQUESTS, MOST_GAP, START_SECONDS = "qwen3-30b-a3b", 12, 3, 0.01, 400


def wait_until_ready(server: ServerProcess, url: str) -> None:
    began = time.monotonic()
    while not server.ending(0.5) and time.monotonic() - began < START_SECONDS:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            print(f"Ready after {time.monotonic() - began:.0f} s", flush=True)
            return
    sys.exit(f"The server did not start:\n{server.last_words()[1]}")


def our_client(url: str, out: Path) -> Callable[[int], float]:
    scenario = out / "agree.yaml"
    scenario.write_text(f"kind: serving\nserver: {url}\nweights: dummy\nrequests: {REQUESTS}\nwarmup: 1\n")

    def tpot_ms(turn: int) -> float:
        with contextlib.suppress(SystemExit):
            cli(["run", str(scenario), "--out", str(out / str(turn))])
        return float(moebench.load(out / str(turn)).tpot_ms[0])

    return tpot_ms


def their_client(url: str, tokenizer: str) -> Callable[[int], float]:
    serve.add_cli_args(parser := argparse.ArgumentParser())
    flags = (
        f"--base-url {url} --model {MODEL} --dataset-name random --random-input-len 128 --random-output-len 128 "
        f"--num-prompts {REQUESTS} --max-concurrency 1 --num-warmups 1 --temperature 0 --ignore-eos --disable-tqdm"
    )

    def tpot_ms(turn: int) -> float:
        result = serve.main(parser.parse_args([*flags.split(), "--tokenizer", tokenizer, "--seed", str(turn)]))
        if result["completed"] != REQUESTS:
            sys.exit(f"`vllm bench serve` completed only {result['completed']} requests.")
        return float(result["median_tpot_ms"])

    return tpot_ms


def gap(ours: Callable[[int], float], theirs: Callable[[int], float]) -> float:
    ratios = []
    for turn in range(ROUNDS):
        with contextlib.redirect_stdout(io.StringIO()):
            times = {client: client(turn) for client in ((theirs, ours) if turn % 2 else (ours, theirs))}
        print(f"TPOT: moebench {times[ours]:.4f} ms, vllm bench serve {times[theirs]:.4f} ms", flush=True)
        ratios.append(math.log(times[ours] / times[theirs]))
    mean = statistics.mean(ratios)
    low, high = map(math.expm1, stats.t.interval(0.95, ROUNDS - 1, mean, stats.sem(ratios)))
    print(f"Ours against theirs: {math.expm1(mean):+.2%}, with a 95% interval of {low:+.2%} to {high:+.2%}")
    return math.expm1(mean)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    out, port = Path(sys.argv[1]).absolute(), free_port()
    out.mkdir(parents=True)
    with contextlib.ExitStack() as held:
        url, model = f"http://127.0.0.1:{port}", written(weightless.model_files(MODEL, None, None, None), held)
        flags = ("--max-model-len", "2048", "--max-num-seqs", "2", "--served-model-name", MODEL, *sys.argv[2:])
        place = Place(sys.executable, out, dict(os.environ), port)
        launch = plan_launch(ServerSpec("vllm", model, True, arguments=flags), place)
        server = ServerProcess(launch.command, out, launch.variables | dict(os.environ))
        held.callback(server.stop)
        wait_until_ready(server, url)
        sys.exit(int(abs(gap(our_client(url, out), their_client(url, model))) > MOST_GAP))


if __name__ == "__main__":
    main()
