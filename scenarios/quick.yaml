# A first look: one real shape in three formats, then served, plain and speculative. Without a GPU, a tiny model.
# `--set kind=kernel` leaves the servers out.
model: qwen3-30b-a3b
without_gpu:
  model: tiny
cases:
  - kind: kernel
    format: [bf16, fp8-block, int4-g128]
    tokens: [1, 32, 512, 2048]
    without_gpu:
      tokens: [1, 8, 64]
  - &served
    name: plain
    kind: serving
    server: builtin
    weights: dummy
    layers: 8  # of 48, which then take 12 GB
    without_gpu: {input_tokens: 16, output_tokens: 16, requests: 4}
  - <<: *served
    name: eagle3
    speculative: {method: eagle3, tokens: 3, acceptance: 2.5}
