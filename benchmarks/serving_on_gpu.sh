#!/usr/bin/env bash
# Serving on one GPU with vLLM and dummy weights. Nothing is downloaded. `python` must import vllm.
# Usage: serving_on_gpu.sh OUT STEP...
#   agree   1 launch: our TPOT against `vllm bench serve` on it; fails beyond 1%      (AGREE_LAYERS, default 48)
#   table   4 launches a pair: base against a branch with other H200 tiles, plain and EAGLE3   (LAUNCHES 3, BUDGET 480)
#   vision  2 launches: the image and MTP cases                                       (FORMAT int4-g32, LM_HEAD int8)
# LAYERS (default 8) shortens the models of `table` and `vision`. Calling `table` again continues it.
# MORE_ARGS are added to the server's flags.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
mkdir -p "${1:?name a folder for the results}"
out=$(realpath "$1")
shift
work=${WORK:-${TMPDIR:-/tmp}/moebench-serving}
mkdir -p "$work"
export PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0 # neither need be installed
unset PYTHONDONTWRITEBYTECODE                             # each launch would compile vLLM's source again

agree() {
  python - "$out" "${AGREE_LAYERS:-48}" --max-model-len 2048 --max-num-seqs 2 ${MORE_ARGS:-} <<'PYTHON'
import json, os, statistics, subprocess, sys, time, urllib.request
from contextlib import ExitStack
from pathlib import Path

import moebench
from moebench.runner.builtin_server import written
from moebench.serving import weightless
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import Place, ServerSpec
from moebench.serving.process import ServerProcess, free_port

out, layers, port = Path(sys.argv[1]), int(sys.argv[2]), free_port()
url, held = f"http://127.0.0.1:{port}", ExitStack()
model = written(weightless.model_files("qwen3-30b-a3b", layers, None, None), held)
arguments = (*sys.argv[3:], "--served-model-name", "qwen3-30b-a3b")
launch = plan_launch(ServerSpec("vllm", model, True, arguments=arguments), Place(sys.executable, out, dict(os.environ), port))
(out / "agree.yaml").write_text(f"kind: serving\nname: Qwen3-30B-A3B, {layers} layers\nserver: {url}\nweights: dummy\n")


def ours(name):
    subprocess.run([sys.executable, "-m", "moebench", "run", "agree.yaml", "--out", name], cwd=out, check=True)
    return moebench.load(out / name).tpot_ms[0]


server, began = ServerProcess(launch.command, out, dict(os.environ)), time.monotonic()
try:
    while True:
        if server.ending(0.5) or time.monotonic() - began > 400:
            sys.exit(f"The server did not start:\n{server.last_words()[1]}")
        try:
            urllib.request.urlopen(f"{url}/health", timeout=5)
            break
        except OSError:
            pass
    print(f"Ready after {time.monotonic() - began:.0f} s", flush=True)
    before = ours("agree-before")
    subprocess.run(
        f"{sys.executable} -m vllm.entrypoints.cli.main bench serve --base-url {url} --model qwen3-30b-a3b "
        f"--tokenizer {model} --dataset-name random --random-input-len 128 --random-output-len 128 --num-prompts 8 "
        "--max-concurrency 1 --num-warmups 2 --temperature 0 --ignore-eos --disable-tqdm --save-result "
        "--result-filename agree-vllm.json".split(),
        cwd=out, check=True, stdout=subprocess.DEVNULL,
    )
    after = ours("agree-after")
finally:
    server.stop()
theirs = json.loads((out / "agree-vllm.json").read_text())["median_tpot_ms"]
gap = statistics.mean([before, after]) / theirs - 1
print(f"TPOT: moebench {before:.4f} and {after:.4f} ms, vllm bench serve {theirs:.4f} ms between them: {gap:+.2%}")
sys.exit(int(abs(gap) > 0.01))
PYTHON
}

table() {
  local site resume=()
  site=$(python -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("vllm").origin).parents[1])')
  [[ -d $work/vllm ]] || "$here/vllm_branch.sh" "$site" "$work/vllm"
  [[ -f $out/serving-ab/run.json ]] && resume=(--resume)
  cat >"$work/table.yaml" <<YAML
kind: serving
server: vllm
model: qwen3-30b-a3b
weights: dummy
layers: ${LAYERS:-8}
requests: 16
server_args: --max-model-len 1024 --max-num-seqs 2 ${MORE_ARGS:-}
cases:
  - name: Qwen3-30B-A3B_128
  - name: Qwen3-30B-A3B_EAGLE3
    speculative: {method: eagle3, tokens: 3, acceptance: 1.87}
YAML
  (cd "$work" && python -P -m moebench ab table.yaml --repo vllm --base main --pr tune-h200 \
    --launches "${LAUNCHES:-3}" --budget "${BUDGET:-480}" --out "$out/serving-ab" "${resume[@]}")
}

vision() {
  cat >"$out/vision.yaml" <<YAML
kind: serving
server: vllm
model: qwen3.6-35b-a3b
weights: dummy
layers: ${LAYERS:-8}
format: ${FORMAT:-int4-g32}
lm_head: ${LM_HEAD:-int8}
image: 320x240
requests: 4
timeout: 270
# The last two choose kernels that need neither FlashInfer nor FlashAttention 2.
server_args: --max-model-len 6144 --max-num-seqs 2 --skip-mm-profiling ${MORE_ARGS:-}
  --gdn-prefill-backend triton --mm-encoder-attn-backend TORCH_SDPA
cases:
  - {name: Qwen3.6-35B-A3B_image, system_tokens: 4k, input_tokens: 1k, output_tokens: 100}
  - {name: Qwen3.6-35B-A3B_MTP, speculative: {method: mtp, tokens: 3, acceptance: 2.5}, temperature: 1.0}
YAML
  (cd "$out" && python -P -m moebench run vision.yaml --out "serving-vision-$(date +%H%M%S)")
}

status=0
for step in "${@:?name a step: agree, table or vision}"; do
  [[ $step =~ ^(agree|table|vision)$ ]] || { echo "unknown step $step" >&2 && exit 2; }
  "$step" || status=$?
  echo "[$SECONDS s] $step is over"
done
exit "$status"
