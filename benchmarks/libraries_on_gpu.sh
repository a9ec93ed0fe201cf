#!/usr/bin/env bash
# The kernel libraries on one Hopper GPU. Nothing is downloaded.
# Usage: libraries_on_gpu.sh OUT STEP...
#   deepgemm, humming  checks each format and layout of that library, and some variants and uneven routing
# Each NAME.tar.xz in the folder ARCHIVES is unpacked onto PYTHONPATH; without it, `python` must import the libraries.
# MORE is added to moebench's flags, as in MORE='--set tokens=32'. Calling a step again continues it.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
mkdir -p "${1:?name a folder for the results}"
out=$(realpath "$1")
shift
work=${WORK:-${TMPDIR:-/tmp}/moebench-libraries}
mkdir -p "$work"
export PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH}
unset PYTHONDONTWRITEBYTECODE
for archive in ${ARCHIVES:+"$ARCHIVES"/*.tar.xz}; do
  site=$work/$(basename "$archive" .tar.xz)
  [[ -d $site ]] || { mkdir "$site" && tar -C "$site" -xf "$archive"; }
  PYTHONPATH+=:$site
done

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

step() {
  case $1 in
  deepgemm)
    check deepgemm 'format: [bf16, fp8-block], tokens: [1, 32, 512, 8192]' \
      'format: fp8-block, tokens: 48, padding: 0.5, backend: [deepgemm-contiguous, deepgemm-psum, deepgemm-masked]' \
      'format: bf16, tokens: 32, variant: relu2, ep: 2'
    ;;
  humming)
    check humming 'format: [fp8-block, fp8-channel, int4-g128, mxfp4-a16, nvfp4-a16]' \
      'format: [int8, int8-a16, int4-g32-asym, int4-g128-fp8, mxfp6-e3m2-a16, mxfp8-a16, fp8-block-a16], tokens: 512' \
      'format: fp8-block, tokens: 7, top_k: 3, padding: 0.5, backend: [humming-indexed, humming-grouped]' \
      'format: mxfp4-a16, tokens: 512, model: gpt-oss-20b'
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
