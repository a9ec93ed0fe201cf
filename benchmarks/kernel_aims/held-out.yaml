# For ../kernel_aims.py. Never fit a rule or a tuned file to these shapes: they show whether the lead carries over.
backend: [triton, vllm]
format: [bf16, fp8-block, fp8-channel, int8-a16, int4-g32, int4-g128, mxfp4-a16, nvfp4-a16]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: minimax-m2.5, tp: 2}
  - {model: glm-5, tp: 4}
  - {model: deepseek-v4-flash, tp: 4, variant: swiglu}  # vLLM 0.24.0's Marlin would leave out the model's clamp
  # vLLM chooses CUTLASS here, but its Triton kernel may be the faster one.
  - {backend: vllm-triton, format: fp8-channel, model: minimax-m2.5, tp: 2}
  - {backend: vllm-triton, format: fp8-channel, model: glm-5, tp: 4}
  - {backend: vllm-triton, format: fp8-channel, model: deepseek-v4-flash, tp: 4, variant: swiglu}
