# The four cases of `serving` with nothing to download: dummy weights, synthetic prompts and acceptance.
kind: serving
server: vllm
weights: dummy
format: int4-g32
server_args: [--max-model-len, 8192, --max-num-seqs, 16]
cases:
  - name: Qwen3-30B-A3B-W4A16_128
    model: qwen3-30b-a3b
  - name: Qwen3-30B-A3B-W4A16_EAGLE3
    model: qwen3-30b-a3b
    speculative: {method: eagle3, tokens: 3, acceptance: 1.87}
    output_tokens: 512
  - name: Qwen3.6-35B-A3B-W4A16_image
    model: qwen3.6-35b-a3b
    lm_head: int8
    system_tokens: 4k
    input_tokens: 1k
    image: 320x240
    output_tokens: 100
  - name: Qwen3.6-35B-A3B-W4A16_MTP
    model: qwen3.6-35b-a3b
    lm_head: int8
    speculative: {method: mtp, tokens: 3, acceptance: 2.5}
    image: 320x240
    temperature: 1.0
    output_tokens: 512
