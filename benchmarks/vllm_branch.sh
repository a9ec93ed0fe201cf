#!/usr/bin/env bash
# Puts an installed vLLM under git, as a source checkout with precompiled extensions would be, and makes branches.
# The one that is left checked out changes tuned Hopper configs: cd REPO && PYTHONPATH=$PWD moebench ab batch-size
# `marlin-blocks` and `spin` change code that int4 reaches, for serving_on_gpu.sh. `slow-sum` changes one small stage.
# Usage: vllm_branch.sh SITE_PACKAGES REPO
set -Eeuo pipefail

site=$(realpath "$1")
mkdir "$2"
cd "$2"
repo=$PWD
trap 'rm -rf "$repo"' ERR # A later step would take a half-made repository for a whole one.
cp -rL "$site/vllm" .     # Through a link, the edits below would reach the installed vLLM.
printf '%s\n' '*.so' '__pycache__/' '/vllm/_version.py' >.gitignore
commit() { git add -A && git -c user.name=moebench -c user.email=moebench@example.invalid commit -qm "$1"; }
git init -q -b main
commit "vLLM as released"

# Without FlashInfer, each launch would compile and try about a hundred configs of the linear-attention kernels.
git checkout -qb fixed-attention
cat >>vllm/model_executor/layers/fla/ops/__init__.py <<'PYTHON'

import gc

from triton.runtime import Autotuner

for tuner in gc.get_objects():
    if type(tuner) is Autotuner and tuner.base_fn.__module__.startswith(__name__):
        tuner.configs = [config for config in tuner.configs if config.num_warps == 4][:1]
PYTHON
commit "Give each linear-attention kernel one config"

marlin=vllm/model_executor/layers/fused_moe/experts/marlin_moe.py
git checkout -qb marlin-blocks
sed -i 's/for block_size_m in \[8, 16, 32,/for block_size_m in [32,/' $marlin
commit "Give Marlin blocks of at least 32 rows"

git checkout -qb spin main
sed -i 's/^        ops.moe_sum(input, output)$/&\n        torch.cuda._sleep(int(__import__("os").environ["SPIN_CYCLES"]))/' $marlin
commit "Spin after the sum over experts"

git checkout -qb slow-sum main
sed -i 's/^        ops.moe_sum(input, output)$/&\n&/' $marlin
commit "Sum over experts twice"

git checkout -qb tune-hopper main
cd vllm/model_executor/layers/fused_moe/configs
python - <<'PYTHON'
import json
from pathlib import Path

# DeepSeek-V3 at tp 8 has no bf16 file, so it starts from Qwen3-30B-A3B's. Qwen's own gets wider tiles for one token.
qwen = Path("E=128,N=768,device_name=NVIDIA_H200.json")
configs = json.loads(qwen.read_text())
Path("E=256,N=256,device_name=NVIDIA_H200.json").write_text(json.dumps(configs, indent=4))
# Nor has Qwen's shape one for the H100, which takes the H200's.
Path("E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json").write_text(json.dumps(configs, indent=4))
configs["1"] |= {"BLOCK_SIZE_K": 128, "num_stages": 4}
qwen.write_text(json.dumps(configs, indent=4))
PYTHON
commit "Tune bf16 MoE tiles for Hopper"
