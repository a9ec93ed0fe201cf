# Written by `moebench ab auto`.
# E=128,N=768,device_name=NVIDIA_H200.json is not read on this NVIDIA H100 80GB HBM3.
# E=256,N=256,device_name=NVIDIA_H200.json is not read on this NVIDIA H100 80GB HBM3.
cases:
  # Changed: E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json is new.
  - {model: qwen3-30b-a3b, format: bf16, backend: vllm-triton, tokens: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]}
  # Control: no changed file is for this layer.
  - {model: olmoe-1b-7b, backend: vllm-triton, format: bf16, tokens: [1, 32]}
