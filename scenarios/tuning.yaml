# One shape at the 18 batch sizes of vLLM's tuned files: the default of `moebench tune`.
model: qwen3-30b-a3b
tokens: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]
without_gpu:
  model: tiny
  tokens: [1, 8]
