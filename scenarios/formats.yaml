# One shape across quantization formats.
model: qwen3-30b-a3b
format: [bf16, fp16, fp8-tensor, fp8-channel, fp8-block, int8, int8-a16, int4-g32, int4-g128, int4-g128-asym,
         int4-g128-fp8, nvfp4, nvfp4-a16, mxfp4, mxfp4-a16, mxfp4-mxfp8, mxfp6-e2m3, mxfp6-e3m2, mxfp8]
tokens: [1, 32, 512, 4096]
without_gpu:
  model: tiny
  tokens: [1, 64]
