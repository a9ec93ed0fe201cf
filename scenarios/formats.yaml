# One shape across quantization formats.
model: qwen3-30b-a3b
format: [bf16, fp16, fp8-block, int4-g32, int4-g128, int4-g128-asym]
tokens: [1, 32, 512, 4096]
without_gpu:
  model: tiny
  tokens: [1, 64]
