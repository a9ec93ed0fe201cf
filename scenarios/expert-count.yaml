# Qwen3-30B-A3B's experts, from 8 to 512 of them.
model: qwen3-30b-a3b
experts: [8, 16, 32, 64, 128, 256, 512]
tokens: [1, 32, 512, 4096]
without_gpu:
  model: tiny
  experts: [8, 32, 128]
  tokens: [1, 8, 64]
