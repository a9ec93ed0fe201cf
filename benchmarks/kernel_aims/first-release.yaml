# The first release's fast cases, to run with `moebench ab --base 3239ee7`. Needs a Hopper GPU.
backend: triton
format: [bf16, fp8-block, fp8-channel, int4-g128, mxfp4-a16, nvfp4-a16]
tokens: [1, 8, 32, 128, 512, 2048, 8192]
cases:
  - {model: qwen3-30b-a3b}
  - {model: mixtral-8x7b, tp: 2}
  - {model: deepseek-v3, tp: 8}
  - {model: [olmoe-1b-7b, qwen3.5-35b-a3b], format: [bf16, fp8-block, int4-g128], tokens: [1, 32, 2048]}
