# Three shapes from 1 to 8,192 tokens: the 21-row table for a PR.
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: qwen3-30b-a3b}
  - {model: mixtral-8x7b, tp: 2}
  - {model: deepseek-v3, tp: 8}
without_gpu:
  hidden: 256
  intermediate: 256
  tokens: [1, 8, 32, 128]
