"""What the backends of vLLM and SGLang share. Nothing here imports either."""
