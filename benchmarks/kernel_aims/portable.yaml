# The portable path beside vLLM's kernels, for ../kernel_aims.py. Run it with MOEBENCH_PORTABLE=1.
backend: [triton, vllm]
model: qwen3-30b-a3b
format: [bf16, fp8-block, int4-g32]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
