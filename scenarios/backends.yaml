# Ranks the backends by format and batch size. Those that are not installed are skipped. Needs a GPU.
# Run it once in each environment, with --python; `moebench report RUN...` then ranks them all by their speed over triton.
model: qwen3-30b-a3b
backend: [triton, vllm, sglang, flashinfer, deepgemm, humming, aiter]
format: [bf16, fp8-block, fp8-channel, int4-g128, mxfp4-a16, nvfp4-a16]
tokens: [1, 32, 512, 8192]
