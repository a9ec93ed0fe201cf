# The built-in kernels beside vLLM's: three shapes, three formats, 1 to 8,192 tokens. Needs a GPU.
backend: [triton, vllm]
format: [bf16, fp8-block, int4-g128]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: qwen3-30b-a3b}
  - {model: mixtral-8x7b, tp: 2}
  - {model: deepseek-v3, tp: 8}
