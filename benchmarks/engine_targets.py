"""The built-in server's targets, on Qwen3-30B-A3B's shape with dummy weights, one request at a time.

Usage: engine_targets.py OUT STEP...
  versus   bf16 beside vLLM in one run: TPOT at most 0.8 of vLLM's, TTFT no higher, and ready within 15 s
  peers    vLLM with int4-g128 and EAGLE3; it has no MTP for this model. It quantizes attention too, and we do not
  planted  a kernel that does its work twice: the predicted change of TPOT is within a fifth of the measured one

`planted` also runs without a GPU, on the tiny model. The others need one of 80 GB; `versus` and `peers` need vLLM.
Calling a step again continues it. The status is 1 if a target is missed or a case fails.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from moebench.backends import builtin, torch_grouped
from moebench.backends.base import Setting

SERVED = {"kind": "serving", "weights": "dummy", "server": "builtin"}
VLLM_FLAGS = "--max-model-len 2048 --max-num-seqs 2 --kv-cache-memory-bytes 1G"
# One graph for the whole prompt, as ours has. Otherwise much of vLLM's TTFT would be the host's.
VLLM_FLAGS += " --cudagraph-capture-sizes 1 2 4 8 128 -cc.cudagraph_mode=FULL"
VLLM = {"kind": "serving", "weights": "dummy", "server": "vllm", "server_args": VLLM_FLAGS}
EAGLE3 = {"speculative": {"method": "eagle3", "tokens": 3, "acceptance": 1.87}}
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
OFFLINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
OFFLINE |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}  # neither need be installed


class Repeated:
    """The default backend, called PLANTED_CALLS times."""

    def __init__(self, experts):
        backend, top_k = (builtin, 8) if experts.device.type == "cuda" else (torch_grouped, 2)
        self._layer = backend.load(None)(experts, Setting(top_k, max_tokens=2048))
        self._calls = int(os.environ.get("PLANTED_CALLS", 1))

    def __call__(self, x, topk_weights, topk_ids):
        return [self._layer(x, topk_weights, topk_ids) for _ in range(self._calls)][-1]


def measured(folder, cases, *command):
    """Prints the report, and returns its rows."""
    scenario = folder.with_suffix(".yaml")
    scenario.write_text(json.dumps({"model": "qwen3-30b-a3b", "without_gpu": {"model": "tiny"}, "cases": cases}))
    moebench, resume = [sys.executable, "-m", "moebench"], ["--resume"] if (folder / "run.json").exists() else []
    subprocess.run([*moebench, *command, scenario, "--out", folder, *resume], env=OFFLINE | os.environ, check=False)
    return json.loads(subprocess.check_output([*moebench, "report", folder, "--to", "json"]))["rows"]


def is_met(what, value, limit):
    print(f"{what}: {value:.3g}, against at most {limit:g}: {'met' if value <= limit else 'MISSED'}")
    return value <= limit


def all_ok(rows):
    return all(row["status"] == "ok" for row in rows)


def versus(out):
    compiling = SERVED | {"name": "compiling", "layers": 4, "requests": 1}  # so that the next launch finds its kernels
    cases = [{"tokens": 1}, compiling, SERVED | {"name": "builtin"}, VLLM | {"name": "vllm"}]
    if not all_ok(rows := measured(out / "versus", cases, "run")):
        return False
    ours, theirs = rows[-2:]
    ratios = [
        is_met(f"{key}, ours over vLLM's", ours[key] / theirs[key], most)
        for key, most in (("tpot_ms", 0.8), ("ttft_ms", 1))
    ]
    return is_met(f"Seconds until ready (vLLM: {theirs['ready_seconds']:g})", ours["ready_seconds"], 15) and all(ratios)


def peers(out):
    cases = [VLLM | {"name": "int4-g128", "format": "int4-g128"}, VLLM | EAGLE3 | {"name": "eagle3"}]
    return all_ok(measured(out / "peers", cases, "run"))


def planted(out):
    backend = {"backend": f"{Path(__file__).absolute()}:Repeated"}
    served = (
        SERVED | backend | {"name": "served", "without_gpu": {"input_tokens": 16, "output_tokens": 32, "requests": 5}}
    )
    options = ("--pr-env", "PLANTED_CALLS=2", "--looks", "4", "--launches", "3" if torch.cuda.is_available() else "5")
    tpot = measured(out / "planted", [backend | {"name": "kernel"}, served], "ab", *options)[-1]
    if tpot["predicted_delta"] is None:
        return False
    return is_met("The prediction's relative miss", abs(tpot["predicted_delta"] / tpot["delta"] - 1), 0.2)


def main():
    steps = {step.__name__: step for step in (versus, peers, planted)}
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= steps.keys():
        sys.exit(__doc__)
    if set(sys.argv[2:]) != {"planted"} and not torch.cuda.is_available():
        sys.exit("Only the step `planted` runs without a GPU.")
    out = Path(sys.argv[1]).absolute()
    out.mkdir(parents=True, exist_ok=True)
    passed = [steps[name](out) for name in sys.argv[2:]]
    sys.exit(int(not all(passed)))


if __name__ == "__main__":
    main()
