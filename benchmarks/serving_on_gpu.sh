#!/usr/bin/env bash
# Serving on one GPU with vLLM, torch.compile and dummy weights. Nothing is downloaded. `python` must import vllm.
# Usage: serving_on_gpu.sh OUT STEP...
#   plain, eagle3, image, mtp  a case of `serving-dummy`: base against a branch that changes Marlin's block size
#   table      joins those of the four that OUT holds into one report
#   identical  20 rows of a commit against itself
#   planted    a kernel that spins for 0.8 µs longer in each layer, which is about 1% of TPOT
#   sharing    one launch's TPOT beside five others, against its TPOT alone; fails beyond 1%
#   sglang     SGLang against itself. `python` must import sglang instead
#   builtin    the built-in server against itself, timed after a first run has compiled its kernels. It cannot be continued
#   agree      our TPOT against `vllm bench serve` on one launch; fails beyond 1%
# MORE is added to moebench's flags, as in MORE='--set layers=12 --set experts=16'. Calling a step again continues it.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
mkdir -p "${1:?name a folder for the results}"
out=$(realpath "$1")
shift
work=${WORK:-${TMPDIR:-/tmp}/moebench-serving}
mkdir -p "$work"
export PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0 # neither need be installed
export OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1  # each launch has one core to start on
unset PYTHONDONTWRITEBYTECODE                             # each launch would compile vLLM's source again
graphs="--cudagraph-capture-sizes 1 2 4 8 128 256"        # the prompts' too
# The last two choose kernels that need neither FlashInfer nor FlashAttention 2.
vision="--skip-mm-profiling --gdn-prefill-backend triton --mm-encoder-attn-backend TORCH_SDPA"
qwen3="model: qwen3-30b-a3b, server_args: $graphs"
qwen3_6="model: qwen3.6-35b-a3b, lm_head: int8, image: 320x240, server_args: $graphs $vision"
# Sixteen servers of this size fit on an H200. Their replies are long, so a launch needs few.
speculating="layers: 12, experts: 16, launches: 8, output_tokens: 512, requests: 2, warmup: 1"
marlin=(--base fixed-attention --pr marlin-blocks)

measure() { # NAME FLAG...
  local resume=()
  [[ -f $out/$1/run.json ]] && resume=(--resume)
  (cd "$work" && python -P -m moebench ab "$1.yaml" --out "$out/$1" "${resume[@]}" "${@:2}")
}

ab() { # NAME CASE FLAG...
  local site
  site=$(python -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("vllm").origin).parents[1])')
  [[ -d $work/vllm ]] || "$here/vllm_branch.sh" "$site" "$work/vllm" || return
  printf '%s\n' 'kind: serving' 'server: vllm' 'weights: dummy' 'format: int4-g32' 'cases:' "  - {$2}" >"$work/$1.yaml"
  measure "$1" --repo vllm "${@:3}" ${MORE:-}
}

against_itself() { # NAME CASE FLAG...
  printf '%s\n' 'kind: serving' 'weights: dummy' 'model: qwen3-30b-a3b' 'cases:' "  - {$2}" >"$work/$1.yaml"
  measure "$1" --pr-env UNUSED=1 ${MORE:-} "${@:3}"
}

step() {
  local began keys
  case $1 in
  plain) ab plain "name: Qwen3-30B-A3B-W4A16_128, $qwen3, requests: 4" "${marlin[@]}" ;;
  eagle3)
    keys="$speculating, speculative: {method: eagle3, acceptance: 1.87}"
    ab eagle3 "name: Qwen3-30B-A3B-W4A16_EAGLE3, $qwen3, $keys" "${marlin[@]}"
    ;;
  image)
    keys="experts: 16, system_tokens: 4k, input_tokens: 1k, output_tokens: 100, requests: 4"
    ab image "name: Qwen3.6-35B-A3B-W4A16_image, $qwen3_6, $keys" "${marlin[@]}"
    ;;
  mtp)
    keys="$speculating, temperature: 1.0, speculative: {method: mtp, acceptance: 2.5}"
    ab mtp "name: Qwen3.6-35B-A3B-W4A16_MTP, $qwen3_6, $keys" "${marlin[@]}"
    ;;
  table) (cd "$out" && python -P -m moebench report $(ls -d plain eagle3 image mtp 2>/dev/null) --out table) ;;
  identical)
    keys="layers: 12, experts: 16, launches: 6, requests: 2, input_tokens: [8, 32, 64, 128, 256], output_tokens: [16, 32]"
    ab identical "$qwen3, $keys" --base main --pr main
    ;;
  planted)
    ab planted "name: planted, $qwen3, experts: 8, launches: 6, requests: 4" --base spin --pr spin --margin 0.5 \
      --base-env SPIN_CYCLES=1000 --pr-env SPIN_CYCLES=2600
    ;;
  sharing) python "$here/sharing.py" "$out/sharing" $graphs ;;
  sglang)
    local flags="--attention-backend triton --sampling-backend pytorch --moe-runner-backend triton"
    flags+=" --cuda-graph-bs-decode 1 2 --disable-prefill-cuda-graph"
    flags+=" --disable-flashinfer-autotune --enforce-disable-flashinfer-allreduce-fusion"
    # A short prompt would wait for the host. At random moments, each layer takes 8 µs less. A long context makes
    # that a smaller share of a step, and long replies average it out.
    keys="layers: 24, experts: 8, input_tokens: 16k, output_tokens: 320, requests: 3, warmup: 1"
    SGLANG_IS_FLASHINFER_AVAILABLE=false SGLANG_ENABLE_JIT_DEEPGEMM=0 \
      against_itself sglang "server: sglang, $keys, server_args: $flags"
    ;;
  builtin)
    [[ ! -d $out/builtin ]] || { echo "remove $out/builtin first: only a whole run can be timed" >&2 && return 2; }
    against_itself compiling "server: builtin, format: int4-g128" --launches 1
    began=$SECONDS
    against_itself builtin "server: builtin, format: int4-g128"
    echo "builtin took $((SECONDS - began)) s with its kernels compiled"
    ;;
  agree)
    python "$here/agreement.py" "$out/agree" -cc.mode=0 --kv-cache-memory-bytes 1G -cc.cudagraph_mode=FULL $graphs
    ;;
  *) echo "unknown step $1" >&2 && exit 2 ;;
  esac
}

status=0
for name in "${@:?name a step}"; do
  began=$SECONDS
  step "$name" || status=$?
  echo "$name took $((SECONDS - began)) s"
done
exit "$status"
