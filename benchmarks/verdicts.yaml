# The table on which benchmarks/verdicts.py tries the verdict rule: 207 rows, 189 of them up to 512 tokens.
backend: triton
format: [bf16, fp8-block, int4-g128]
tokens: [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 2048, 8192]
cases:
  - {model: qwen3-30b-a3b}
  - {model: mixtral-8x7b, tp: 2}
  - {model: deepseek-v3, tp: 8}
