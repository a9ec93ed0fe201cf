#!/usr/bin/env bash
# The kernel libraries on one Hopper GPU. Nothing is downloaded.
# Usage: libraries_on_gpu.sh OUT STEP...
#   deepgemm, humming  each format and layout of that library, a variant and padding; fails unless every row is `ok`
#   flashinfer         as `deepgemm`. It needs FlashInfer's Hopper module prebuilt, as by build_flashinfer.py
#   branch             `ab` in a DeepGEMM repository whose branch delays the FP8 kernel; fails unless that is found
#   rank-libraries, rank-flashinfer, rank-vllm, rank-sglang  the scenario `backends`, for those and triton
#   ranking            joins those runs into one table and plot, in OUT/ranking
# A step takes its library from NAME.tar.xz in the folder ARCHIVES, or else `python` must import it.
# MORE is added to moebench's flags, as in MORE='--set tokens=32'. Calling a step again continues it.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
mkdir -p "${1:?name a folder for the results}"
out=$(realpath "$1")
shift
work=${WORK:-${TMPDIR:-/tmp}/moebench-libraries}
mkdir -p "$work"
export PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0 SGLANG_IS_FLASHINFER_AVAILABLE=false SGLANG_ENABLE_JIT_DEEPGEMM=0
unset PYTHONDONTWRITEBYTECODE
for archive in ${ARCHIVES:+"$ARCHIVES"/*.tar.xz}; do
  site=$work/$(basename "$archive" .tar.xz)
  [[ -d $site ]] || { mkdir "$site" && tar -C "$site" -xf "$archive"; }
done

using() { for library; do PYTHONPATH+=:$work/$library; done; }

measure() { # COMMAND NAME ARGUMENT...
  local resume=()
  [[ -f $out/$2/run.json ]] && resume=(--resume)
  (cd "$work" && python -P -m moebench "$1" --out "$out/$2" "${@:3}" "${resume[@]}" ${MORE:-})
}

check() { # NAME CASE...
  { printf '%s\n' "backend: $1" 'model: qwen3-30b-a3b' 'tokens: [1, 512]' 'cases:' && printf '  - {%s}\n' "${@:2}"; } \
    >"$work/$1.yaml"
  measure run "$1" "$1.yaml" --to json | python -c '
import json, sys
rows = json.load(sys.stdin)["rows"]
for row in rows:
    error = row["error"] and "%.1e" % row["error"]
    share = row.get("library_share") and "%.0f%% in the library" % (100 * row["library_share"])
    time = row["time_us"] and "%.1f us" % row["time_us"]
    print(*filter(None, [row["status"], row["case"], row["kernel"], time, share, error, (row["reason"] or "")[:300]]), sep=" | ")
sys.exit(any(row["status"] != "ok" for row in rows))'
}

folder_of() { python -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])"; }

deepgemm_repository() { # laid out as DeepGEMM's own, after its develop.sh
  mkdir -p "$1/third-party/cutlass/include" && cp -rL "$(folder_of deep_gemm)" "$1" && cd "$1" || return
  mv deep_gemm/include/{cute,cutlass} third-party/cutlass/include
  printf '%s\n' '*.so' __pycache__ >.gitignore
  local git=(git -c user.name=moebench -c user.email=moebench@example.com)
  git init -qb main && git add -A && "${git[@]}" commit -qm DeepGEMM && git checkout -qb delay
  sed -i 's/cudaGridDependencySynchronize();/&\n    for (auto end = clock64() + 20000; clock64() < end;);/' \
    deep_gemm/include/deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh
  "${git[@]}" commit -qam 'Delay the FP8 kernel'
}

rank() { measure run "$1" backends --set "backend=[triton, $2]"; }

step() {
  case $1 in
  deepgemm)
    using deepgemm
    check deepgemm 'format: [bf16, fp8-block], tokens: [1, 32, 512, 8192]' \
      'format: fp8-block, tokens: 48, padding: 0.5, backend: [deepgemm-contiguous, deepgemm-psum, deepgemm-masked]' \
      'format: bf16, tokens: 32, variant: relu2, ep: 2'
    ;;
  humming)
    using humming
    check humming 'format: [fp8-block, fp8-channel, int4-g128, mxfp4-a16, nvfp4-a16]' \
      'format: [int8, int8-a16, int4-g32-asym, int4-g128-fp8, mxfp6-e3m2-a16, mxfp8-a16, fp8-block-a16], tokens: 512' \
      'format: [int4-g32, int4-g64, int4-g128-asym, int8-a16-g32], tokens: 512' \
      'format: [fp8-tensor-a16, fp8-channel-a16, mxfp6-e2m3-a16], tokens: 512' \
      'format: fp8-block, tokens: 7, top_k: 3, padding: 0.5, backend: [humming-indexed, humming-grouped]' \
      'format: mxfp4-a16, tokens: 512, model: gpt-oss-20b'
    ;;
  flashinfer)
    using flashinfer
    check flashinfer 'format: [bf16, fp16, fp8-tensor, fp8-block, mxfp4-a16]' \
      'variant: [geglu, relu2, swiglu-clamp, gpt-oss], tokens: 32' 'tokens: 32, ep: 2, padding: 0.5'
    ;;
  branch)
    using deepgemm
    [[ -d $work/DeepGEMM ]] || (deepgemm_repository "$work/DeepGEMM")
    printf '%s\n' 'model: qwen3-30b-a3b' 'format: fp8-block' 'tokens: 512' >"$work/branch.yaml"
    measure ab branch branch.yaml --repo DeepGEMM
    [[ $? == 3 ]] && grep 'Loaded files that differ.*sm90.fp8.gemm.1d2d' <(tr -d '\\' <"$out/branch/report.md")
    ;;
  rank-libraries) using deepgemm humming && rank "$1" 'deepgemm, humming' ;;
  rank-flashinfer | rank-vllm | rank-sglang) using "${1#rank-}" && rank "$1" "${1#rank-}" ;;
  ranking) (cd "$out" && python -P -m moebench report rank-* --out ranking) ;;
  *) echo "unknown step $1" >&2 && exit 2 ;;
  esac
}

status=0
for name in "${@:?name a step}"; do
  began=$SECONDS
  (step "$name") || status=$?
  echo "$name took $((SECONDS - began)) s"
done
exit "$status"
