# For ../kernel_aims.py. Never fit a rule or a tuned file to these shapes: they show whether the lead carries over.
backend: [triton, vllm]
format: [bf16, int8-a16, int4-g32]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: minimax-m2.5, tp: 2}
  - {model: glm-5, tp: 4}
  - {model: deepseek-v4-flash, tp: 4, variant: swiglu}  # vLLM 0.24.0's Marlin would leave out the model's clamp
