# Every format of the Hopper path beside vLLM's kernels, for ../kernel_aims.py. Needs a GPU.
backend: [triton, vllm]
format: [bf16, fp8-block, fp8-channel, int4-g128, mxfp4-a16, nvfp4-a16]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: [qwen3-30b-a3b, olmoe-1b-7b, qwen3.5-35b-a3b]}  # the rules were not tuned on the last two
  - {model: mixtral-8x7b, tp: 2}
  - {model: deepseek-v3, tp: 8}
  # vLLM chooses CUTLASS here, but its Triton kernel may be the faster one.
  - {backend: vllm-triton, format: fp8-channel, model: [qwen3-30b-a3b, olmoe-1b-7b, qwen3.5-35b-a3b]}
  - {backend: vllm-triton, format: fp8-channel, model: mixtral-8x7b, tp: 2}
  - {backend: vllm-triton, format: fp8-channel, model: deepseek-v3, tp: 8}
  # Only gpt-oss's layer reaches `triton_kernels`, so these also pay for biases, a clamp and the choice of experts.
  - {backend: vllm, format: mxfp4-a16, variant: gpt-oss, model: qwen3-30b-a3b}
  - {backend: vllm, format: mxfp4-a16, variant: gpt-oss, model: mixtral-8x7b, tp: 2}
  - {backend: vllm, format: mxfp4-a16, variant: gpt-oss, model: deepseek-v3, tp: 8}
