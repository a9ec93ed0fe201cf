# Cases that unmodified vLLM 0.24.0 fails on an H200. docs/backends.md gives each cause. The MX emulation needs amd-quark.
backend: vllm
model: qwen3-30b-a3b
tokens: 8
cases:
  - {name: mxfp6-activations, format: [mxfp6-e2m3, mxfp6-e3m2], tokens: 32}
  - {name: weight-on-input, variant: llama4, top_k: 1, format: [nvfp4, fp8-channel, int8-a16]}
  - {name: gpt-oss-emulation, backend: vllm-emulation, variant: gpt-oss, format: mxfp4-a16}
  - {name: weight-only-emulation, backend: vllm-emulation, format: mxfp4-a16}
  - {name: null-group-size, format: int8-a16, producer: compressed-tensors}
  - {name: mxfp4-shard, format: mxfp4, ep: 2}
  - {name: modelopt, format: [mxfp8, fp8-channel], producer: modelopt}
  - {name: no-tokens, format: fp8-channel, hidden: 512, intermediate: 256, experts: 8, top_k: 2, tokens: 0}
  - {name: padding, padding: 0.5, hidden: 512, intermediate: 256, experts: 8, top_k: 2, tokens: 33}
