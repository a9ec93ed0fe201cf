# Written by `moebench ab auto`.
# E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128, 128]_down.json is not read on this NVIDIA H200.
cases:
  # Changed: E=128,N=768,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128]_down.json has other tiles for these batch sizes.
  - {model: qwen3-30b-a3b, format: fp8-block, backend: sglang-triton, tokens: [2048, 3072, 4096]}
  # Control: these batch sizes keep their tiles.
  - {model: qwen3-30b-a3b, format: fp8-block, backend: sglang-triton, tokens: [1, 48, 1536]}
