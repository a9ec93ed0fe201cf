#!/usr/bin/env bash
# The sglang backend on one Hopper GPU. Nothing is downloaded. `python` must import sglang, which needs nvcc and ninja.
# Usage: sglang_on_gpu.sh OUT STEP...
#   formats   each format that Triton or CUTLASS runs; fails unless every row is `ok`
#   marlin    the same for Marlin's formats. nvcc builds Marlin meanwhile, so name it after `formats` and `variants`
#             It leaves out int4-g32-asym, in which SGLang's Marlin is wrong: see docs/sglang.md
#   variants  the same for other activations, gpt-oss, shards and a whole block
#   ab        `ab auto` on a branch that gives Qwen3-30B-A3B in fp8-block a tuned file for its down projection, with TMA
#   tune      three batch sizes of a layer that has no tuned file; fails unless SGLang reads both new files
# MORE is added to moebench's flags.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
mkdir -p "${1:?name a folder for the results}"
out=$(realpath "$1")
shift
work=${WORK:-${TMPDIR:-/tmp}/moebench-sglang}
mkdir -p "$work"
export PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export SGLANG_IS_FLASHINFER_AVAILABLE=false SGLANG_ENABLE_JIT_DEEPGEMM=0 # neither need be installed
unset PYTHONDONTWRITEBYTECODE                                            # each worker would compile SGLang's source again
package=$(python -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("sglang").origin).parent)')

moebench() { python -P -m moebench "$@" ${MORE:-}; }

all_ok() { # FOLDER
  python - "$@" <<'PYTHON'
import json, subprocess, sys

command = [sys.executable, "-P", "-m", "moebench", "report", sys.argv[1], "--to", "json"]
rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["rows"]
for row in rows:
    print(row["case"], *(row.get(key) or "" for key in ("status", "kernel", "tuned_file", "reason")), sep=" | ")
sys.exit(not rows or any(row["status"] != "ok" for row in rows))
PYTHON
}

run() { # NAME CASE...
  { printf '%s\n' 'backend: sglang' 'model: qwen3-30b-a3b' 'tokens: [1, 512]' 'cases:' && printf '  - {%s}\n' "${@:2}"; } >"$work/$1.yaml"
  (cd "$work" && moebench run "$1.yaml" --out "$out/$1") || true
  all_ok "$out/$1"
}

precompile() { # FORMAT...: a worker would build their CUDA modules one after another
  for format; do
    python -P - "$format" >"$work/$format.log" 2>&1 <<'PYTHON' &
import sys

from moebench.backends import sglang
from moebench.backends.base import Setting
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts

experts = seeded_experts(format_named(sys.argv[1]), 4, 512, 512, 0, "cuda")
sglang.load(None)(experts, Setting(top_k=2, max_tokens=1)).trial(1)
PYTHON
  done
}

write_tiles() { # the end of the files' names: nothing for gate and up, or _down
  python - "$1" <<'PYTHON'
import glob, json, sys
from importlib.metadata import version
from pathlib import Path

configs = Path("python/sglang/srt/layers/moe/moe_runner/triton_utils/configs")
own = configs / f"triton_{version('triton').partition('+')[0].replace('.', '_')}"
own.mkdir(exist_ok=True)
stem = "E=128,N=768,device_name=NVIDIA_{},dtype=fp8_w8a8,block_shape=[128, 128]"
table = json.loads(max(configs.glob(f"*/{glob.escape(stem.format('H200'))}.json")).read_text())
down = {size: entry | ({"USE_TMA": True} if int(size) >= 2048 else {}) for size, entry in table.items()}
for card in ("H200", "H100_80GB_HBM3"):
    (own / f"{stem.format(card)}{sys.argv[1]}.json").write_text(json.dumps(down if sys.argv[1] else table, indent=4))
PYTHON
}

make_branch() (
  mkdir -p "$1/python"
  cd "$1"
  tar -C "$package/.." --exclude=__pycache__ -c sglang | tar -C python -x
  printf '%s\n' '*.so' '__pycache__/' '/python/sglang/_version.py' >.gitignore
  commit() { git add -A && git -c user.name=moebench -c user.email=moebench@example.invalid commit -qm "$1"; }
  git init -q -b main
  write_tiles ""
  commit "SGLang as released, with the H200's tiles for the H100 too"
  git checkout -qb down-tma
  write_tiles _down
  commit "Use TMA in the down projection of large batches"
)

step() {
  case $1 in
  formats) run formats 'format: [bf16, fp16, fp8-block, fp8-channel, fp8-tensor, int8, int4-g128-fp8]' \
    'format: [mxfp4, mxfp4-mxfp8]' 'format: [int4-g128, int4-g32-asym], backend: sglang-triton' ;;
  marlin) run marlin 'format: [int4-g32, int4-g64, int4-g128, int4-g128-asym, int8-a16, nvfp4]' \
    'format: mxfp4-a16, backend: sglang-marlin' ;;
  variants)
    run variants 'variant: [geglu, relu2, swiglu-clamp, swiglu-step, swigluoai, situ], tokens: 64' \
      'model: deepseek-v3, format: fp8-block, tp: 8, backend: [sglang, sglang-cutlass]' 'ep: 4' 'scope: block' \
      'model: gpt-oss-20b, format: mxfp4-a16' 'format: mxfp4-a16'
    ;;
  ab)
    wait # for precompile, which would disturb the timing
    [[ -d $work/sglang-checkout ]] || make_branch "$work/sglang-checkout"
    (cd "$work/sglang-checkout" && moebench ab auto --out "$out/ab") || [[ $? == 3 ]] # a slower row is a result too
    grep -q '_down.json' "$out/ab/records.jsonl"
    ;;
  tune)
    wait
    printf '%s\n' 'model: qwen3-30b-a3b' 'format: fp8-block' 'experts: 96' 'tokens: [1, 64, 1024]' >"$work/tune.yaml"
    (cd "$work" && moebench tune tune.yaml --backend sglang-triton --budget 90 --out "$out/tune") &&
      ls "$out"/tune/configs/configs/*/ && grep -q 'also read .*_down.json' "$out/tune/records.jsonl"
    ;;
  *) echo "unknown step $1" >&2 && exit 2 ;;
  esac
}

[[ " $* " != *" formats "* ]] || precompile bf16 fp16 fp8-block fp8-channel fp8-tensor int4-g128-fp8
[[ " $* " != *" marlin "* ]] || precompile int4-g128 int4-g128-asym
status=0
for name in "${@:?name a step}"; do
  began=$SECONDS
  step "$name" || status=$?
  echo "$name took $((SECONDS - began)) s"
done
wait
exit "$status"
