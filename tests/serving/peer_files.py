"""Small result files in each tool's layout, with round numbers: a TTFT of 50 ms, and 11 tokens 5 ms apart."""

import json


def write(desk, name, *results):
    (desk.folder / name).write_text("".join(json.dumps(result) + "\n" for result in results))
    return name


def vllm(inputs=100, outputs=11, **changes):
    counts = {"num_prompts": 4, "completed": 4, "total_input_tokens": 4 * inputs, "total_output_tokens": 4 * outputs}
    return {"model_id": "m", "max_concurrency": 1, "median_ttft_ms": 50, "median_tpot_ms": 5} | counts | changes


def sglang(**changes):
    times = {"ttft": 50, "tpot": 5, "itl": 5, "e2e_latency": 100}
    result = {f"{statistic}_{name}_ms": time for name, time in times.items() for statistic in ("mean", "median")}
    counts = {"completed": 4, "total_input_tokens": 400, "total_output_tokens": 44}
    return result | counts | {"total_output_tokens_retokenized": 44, "max_concurrency": 1} | changes


def guidellm_request(**changes):
    times = {"time_to_first_token_ms": 50, "inter_token_latency_ms": 5, "request_latency": 0.1}
    return times | {"prompt_tokens": 100, "output_tokens": 11} | changes


def guidellm_benchmark(*requests, profile=None, **strategy):
    config = {"strategy": strategy or {"type_": "synchronous"}, "backend": {"model": "m"}, "profile": profile}
    listed = {"successful": list(requests) or [guidellm_request()]}
    return {"type_": "generative_benchmark", "config": config, "metrics": {}, "duration": 1, "requests": listed}


def guidellm(*benchmarks, **spec):
    listed = list(benchmarks) or [guidellm_benchmark()]
    return {"metadata": {"guidellm_version": "0.8.1"}, "config": {"spec": spec}, "benchmarks": listed}


def aiperf(config=None, **changes):
    times = {"time_to_first_token": 50, "inter_token_latency": 5}
    metrics = {name: {"unit": "ms", "avg": time, "p50": time} for name, time in times.items()}
    return {"aiperf_version": "0.13.0", "request_count": {"avg": 4}, "input_config": config} | metrics | changes


def aiperf_request(start=0, ttft=50, tokens=11, unit="ms"):
    times = {"time_to_first_token": ttft, "inter_token_latency": 5} if tokens else {}
    metrics = {name: {"value": time, "unit": unit} for name, time in times.items()}
    metrics["output_sequence_length"] = {"value": tokens, "unit": "tokens"}
    return {"metadata": {"request_start_ns": start * 10**8, "request_end_ns": (start + 1) * 10**8}, "metrics": metrics}


def llama_bench(ms=50, **changes):
    setup = {"model_filename": "m.gguf", "build_commit": "aaa", "gpu_info": "H200", "n_threads": 1, "n_depth": 0}
    return setup | {"n_prompt": 100, "n_gen": 0, "avg_ns": ms * 1e6} | changes
