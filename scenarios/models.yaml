# Layers that are not plain SwiGLU, each in a format that its model ships in.
tokens: [1, 32, 512, 4096]
without_gpu: {hidden: 256, intermediate: 128, experts: 32, tp: 1, ep: 1, tokens: [1, 64]}
cases:
  - {model: gemma-4-26b-a4b}
  - {model: nemotron-3-super, format: [bf16, nvfp4]}
  - {model: deepseek-v4-flash, format: mxfp4-mxfp8}
  - {model: minimax-m3, tp: 4}
  - {model: kimi-k3, format: mxfp4-a16, ep: 8}
