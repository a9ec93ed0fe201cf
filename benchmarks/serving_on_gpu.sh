#!/usr/bin/env bash
# Serving on one GPU with vLLM and dummy weights. Nothing is downloaded. `python` must import vllm.
# Usage: serving_on_gpu.sh OUT STEP...
#   agree   1 launch: our TPOT against `vllm bench serve` on it; fails beyond 1%
#   table   4 launches a pair: base against a branch with other tiles, plain and EAGLE3        (LAUNCHES 3, BUDGET 480)
#   vision  2 launches: the image and MTP cases                                       (FORMAT int4-g32, LM_HEAD int8)
# LAYERS (48 for `table`, 4 for `vision`) shortens the model. Calling `table` again continues it.
# vLLM runs without torch.compile, which halves a launch. MORE_ARGS are added to its flags.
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
quick_start="-cc.mode=0 --kv-cache-memory-bytes 1G"
whole_graphs="-cc.cudagraph_mode=FULL --cudagraph-capture-sizes 1 2 4 8 128" # the prompt's too

agree() {
  python "$here/agreement.py" "$out/agree" $quick_start $whole_graphs ${MORE_ARGS:-}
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
${LAYERS:+layers: $LAYERS}
requests: 6
server_args: --max-model-len 1024 --max-num-seqs 2 $quick_start $whole_graphs ${MORE_ARGS:-}
cases:
  - name: Qwen3-30B-A3B_128
  - name: Qwen3-30B-A3B_EAGLE3
    speculative: {method: eagle3, tokens: 3, acceptance: 1.87}
YAML
  (cd "$work" && python -P -m moebench ab table.yaml --repo vllm --base main --pr tune-hopper \
    --launches "${LAUNCHES:-3}" --budget "${BUDGET:-480}" --out "$out/serving-ab" "${resume[@]}")
}

vision() {
  cat >"$out/vision.yaml" <<YAML
kind: serving
server: vllm
model: qwen3.6-35b-a3b
weights: dummy
layers: ${LAYERS:-4}
format: ${FORMAT:-int4-g32}
lm_head: ${LM_HEAD:-int8}
image: 320x240
requests: 4
# The last two choose kernels that need neither FlashInfer nor FlashAttention 2.
server_args: --max-model-len 6144 --max-num-seqs 2 --skip-mm-profiling $quick_start
  -cc.cudagraph_mode=FULL_DECODE_ONLY ${MORE_ARGS:-}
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
