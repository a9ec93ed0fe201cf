# The layers that real checkpoints have, beside vLLM's kernels, for ../kernel_aims.py. Needs a GPU.
backend: [triton, vllm]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: qwen3-30b-a3b, format: [int4-g32, int4-g128-asym, int4-g128-fp8, fp8-tensor, int8, int8-a16]}
  - {model: [gpt-oss-20b, gpt-oss-120b], format: mxfp4-a16}
  - {model: glm-4.5-air, tp: 4}
  - {model: [gemma-4-26b-a4b, nemotron-3-nano]}
  # vLLM chooses another kernel here, but its Triton kernel or Marlin may be the faster one.
  - {backend: vllm-triton, model: qwen3-30b-a3b, format: [fp8-tensor, int8-a16]}
  - {backend: vllm-marlin, model: [gpt-oss-20b, gpt-oss-120b], format: mxfp4-a16}
