# The built-in kernels beside every peer that is installed, for ../kernel_aims.py. Run it once in each environment.
backend: [triton, vllm, sglang, flashinfer, deepgemm, humming]
format: [bf16, fp8-block, fp8-channel, int4-g128, mxfp4-a16, nvfp4-a16]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: qwen3-30b-a3b}
  - {model: deepseek-v3, tp: 8}
  # vLLM chooses CUTLASS here, but its Triton kernel may be the faster one.
  - {backend: vllm-triton, format: fp8-channel, model: qwen3-30b-a3b}
  - {backend: vllm-triton, format: fp8-channel, model: deepseek-v3, tp: 8}
