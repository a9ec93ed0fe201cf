# What a step costs with more drafts, on the built-in server. Acceptance is synthetic, so read the step times.
model: qwen3-30b-a3b
format: [bf16, int4-g128]
without_gpu:
  model: tiny
cases:
  - {kind: kernel, tokens: [1, 2, 4, 8]}  # one MoE layer of each step
  - &served
    name: plain
    kind: serving
    server: builtin
    weights: dummy
    without_gpu: {input_tokens: 16, output_tokens: 16, requests: 4}
  - {<<: *served, name: eagle3-1, speculative: {method: eagle3, tokens: 1, acceptance: 1.5}}
  - {<<: *served, name: eagle3-3, speculative: {method: eagle3, tokens: 3, acceptance: 1.87}}
  - {<<: *served, name: eagle3-7, speculative: {method: eagle3, tokens: 7, acceptance: 2.5}}
  - {<<: *served, name: mtp-3, format: bf16, speculative: {method: mtp, tokens: 3, acceptance: 2.5}}
