# A first look: one real shape in three formats. Without a GPU, a tiny layer.
model: qwen3-30b-a3b
format: [bf16, fp8-block, int4-g128]
tokens: [1, 32, 512, 2048]
without_gpu:
  model: tiny
  tokens: [1, 8, 64]
