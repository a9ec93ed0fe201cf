# The table on which benchmarks/verdicts.py times a whole `ab`: 100 rows, up to 1,500 tokens.
backend: triton
tokens: [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 1500]
cases:
  - {model: qwen3-30b-a3b, format: [bf16, fp8-block, int4-g128]}
  - {model: mixtral-8x7b, tp: 2, format: fp8-block}
  - {model: deepseek-v3, tp: 8, format: int4-g128}
