# What breaks kernels: odd sizes, lopsided routing, padding, huge offsets. Read the statuses, not the times.
hidden: 512
intermediate: 256
experts: 8
top_k: 2
tokens: 33
cases:
  - {name: few-tokens, tokens: [0, 1, 2]}
  - {name: tile-edges, tokens: [15, 17, 65, 129]}
  - {name: square, hidden: 256}
  - {name: wider-than-hidden, hidden: 128, intermediate: 384}
  - {name: non-dividing, hidden: 352, intermediate: 160}
  - {name: one-expert, routing: last, top_k: 1}
  - {name: highest-experts, routing: last, experts: 67}
  - {name: empty-experts, experts: 64, tokens: 3}
  - {name: skewed, routing: zipf-2, tokens: 257}
  - {name: odd-top-k, top_k: 3}
  - {name: every-expert, top_k: 8}
  - {name: padding, padding: [0.5, 1]}
  - {name: other-ranks, ep: 4}
  - {name: scale-shape, format: [fp8-tensor, nvfp4], scale_shape: [scalar, vector]}
  - name: weights-past-2^31
    hidden: 4096
    intermediate: 2048
    experts: 136
    routing: last
    without_gpu: {name: weights-past-2^31-shrunk, hidden: 128, intermediate: 128}
  - name: activations-past-2^31
    hidden: 8192
    intermediate: 128
    top_k: 8
    tokens: 33000
    without_gpu: {name: activations-past-2^31-shrunk, hidden: 128, tokens: 330}
