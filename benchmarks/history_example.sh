#!/usr/bin/env bash
# Measures results/cpu-history anew: twelve commits of a small kernel, on a CPU. The eighth gathers the weights of each
# token where the others loop over the experts. Usage: benchmarks/history_example.sh NEW_FOLDER
set -euo pipefail
out=$(realpath -m "${1:?name a new folder for the runs}")
repo=$(mktemp -d)
trap 'rm -rf "$repo"' EXIT
cd "$repo"
git init --quiet
cat >nightly.yaml <<'YAML'
{name: moe, backend: "kernel.py:fused_moe", hidden: 128, intermediate: 64, experts: 8, top_k: 2, tokens: [1, 16, 128]}
YAML
cat >kernel.py <<'PYTHON'
import torch
from torch.nn.functional import silu


def by_expert(x, w1, w2, topk_weights, topk_ids):
    out = torch.zeros(x.shape)
    for expert in topk_ids.unique().tolist():
        token, slot = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = (x[token].float() @ w1[expert].float().T).chunk(2, -1)
        out.index_add_(0, token, (silu(gate) * up) @ w2[expert].float().T * topk_weights[token, slot, None])
    return out.to(x.dtype)


def by_token(x, w1, w2, topk_weights, topk_ids):
    gate, up = torch.einsum("mh,mknh->mkn", x.float(), w1[topk_ids].float()).chunk(2, -1)
    parts = torch.einsum("mki,mkhi->mkh", silu(gate) * up, w2[topk_ids].float())
    return (parts * topk_weights[..., None]).sum(1).to(x.dtype)


fused_moe = by_expert
PYTHON
for number in $(seq -w 12); do
  [[ $number == 08 ]] && echo "fused_moe = by_token" >>kernel.py
  git add kernel.py nightly.yaml
  git -c user.name=moebench -c user.email=moebench@example.invalid commit --quiet --allow-empty -m "Commit $number"
  PYTHONDONTWRITEBYTECODE=1 CUDA_VISIBLE_DEVICES='' moebench run nightly.yaml --out "$out/$number" >/dev/null
  find "$out/$number" -type f ! -name run.json ! -name records.jsonl -delete
done
