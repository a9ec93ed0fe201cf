# TTFT and TPOT of two 4-bit models on vLLM: plain, with EAGLE3, with an image, and with MTP.
#
# Before you use it, copy it and replace two things:
# 1. In the last two cases, the flag --dynamic-lm-head-quantization is not in vLLM's releases. Remove it with its
#    value, unless both of your sides have it.
# 2. The EAGLE3 head must have been trained for the model. Name your own if you change the model.
kind: serving
server: vllm
cases:
  - name: Qwen3-30B-A3B-AWQ-4bit_128
    model: cyankiwi/Qwen3-30B-A3B-Instruct-2507-AWQ-4bit
    input_tokens: 128
    output_tokens: 128
    server_args: [--max-model-len, 8192]
  - name: Qwen3-30B-A3B-AWQ-4bit_EAGLE3_AIME
    model: cyankiwi/Qwen3-30B-A3B-Instruct-2507-AWQ-4bit
    speculative: {method: eagle3, model: RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.eagle3, tokens: 3}
    prompts: hf://datasets/Maxwell-Jia/AIME_2024/aime_2024_problems.parquet
    output_tokens: 1k  # enough to time; a right answer needs about 16k, and ignore_eos: false
    server_args: [--max-model-len, 8192]
  - name: Qwen3.6-35B-A3B-W4A16_image
    model: cyankiwi/Qwen3.6-35B-A3B-AWQ-4bit
    system_tokens: 4k
    input_tokens: 1k
    image: 320x240
    output_tokens: 100
    server_args: &int8_head [--max-model-len, 8192, --dynamic-lm-head-quantization, "int8:g32"]
  - name: Qwen3.6-35B-A3B-W4A16_MTP_MMStar
    model: cyankiwi/Qwen3.6-35B-A3B-AWQ-4bit
    speculative: {method: mtp, tokens: 3}
    prompts: hf://datasets/Lin-Chen/MMStar/mmstar.parquet
    temperature: 1.0
    output_tokens: 1k
    ignore_eos: false
    requests: 16
    server_args: *int8_head
