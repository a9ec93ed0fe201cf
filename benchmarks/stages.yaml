# For the branch `slow-sum` of vllm_branch.sh, which changes one small stage of vLLM's Marlin layer.
model: qwen3-30b-a3b
format: int4-g128
tokens: [1, 8, 32, 128, 512, 2048]
