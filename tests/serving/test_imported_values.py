"""What is read from other tools' files when their replies, counts or layouts are unusual."""

import pytest

from tests.serving.peer_files import (
    aiperf,
    aiperf_request,
    guidellm,
    guidellm_benchmark,
    guidellm_request,
    llama_bench,
    sglang,
    vllm,
    write,
)

SILENT = guidellm_request(time_to_first_token_ms=None, inter_token_latency_ms=None, request_latency=0.001, output="")
ONE_SILENT = {"ttfts": [0, 0.04, 0.05, 0.09], "itls": [[], *[[0.005] * 10] * 3], "output_lens": [11] * 4}


def row_of(desk, *results):
    (row,) = desk.moebench("report", write(desk, "file", *results)).rows
    return row


@pytest.mark.parametrize(
    "result",
    [
        vllm(outputs=0),
        sglang(total_output_tokens_retokenized=0, median_ttft_ms=0, mean_ttft_ms=0),
        guidellm(guidellm_benchmark(SILENT)),
        aiperf(output_sequence_length={"avg": 0}),
        aiperf(time_to_first_token=None),
        aiperf_request(tokens=0),
    ],
)
def test_replies_without_text_give_no_time(desk, result):
    row = row_of(desk, result)
    assert (row["status"], row["ttft_ms"], row["tpot_ms"]) == ("crashed", None, None)
    assert row["reason"] == "no request succeeded: the reply held no text"


@pytest.mark.parametrize(
    "results",
    [
        [
            sglang(
                **ONE_SILENT, errors=[""] * 4, median_ttft_ms=45, median_tpot_ms=4, total_output_tokens_retokenized=33
            )
        ],
        [guidellm(guidellm_benchmark(SILENT, *[guidellm_request()] * 3))],
        [aiperf_request(tokens=0), *map(aiperf_request, (1, 2, 3))],
    ],
)
def test_a_listed_reply_without_text_fails_and_is_left_out(desk, results):
    row = row_of(desk, *results)
    assert (row["ttft_ms"], row["tpot_ms"], row["output_tokens"]) == pytest.approx((50, 5, 11))
    assert row["warnings"] == ["1 of 4 requests failed (the reply held no text)"]


@pytest.mark.parametrize(
    ("result", "ttft", "warning"),
    [
        (sglang(median_ttft_ms=0, total_output_tokens_retokenized=11), None, "most replies held no text"),
        (sglang(total_output_tokens_retokenized=22), 50, "if some ended early or held no text"),
        (sglang(median_ttft_ms=100, mean_ttft_ms=100, median_tpot_ms=0), None, "came in one piece"),
        (sglang(dataset_name="random", random_output_len=8), 50, "than the 8 that were asked for"),
        (sglang(mean_ttft_ms=200), 50, "longer than its whole replies"),
        (vllm(median_tpot_ms=0.001), None, "came in one piece"),
        (vllm(ttfts=[0.05] * 4, generated_texts=["", "a", "b", "c"]), 50, "1 of 4 replies held no text"),
        (vllm(ttfts=[0.05] * 4, generated_texts=["a"]), 50, "differ in length"),
        (vllm(total_output_tokens=2), 50, "fewer tokens than replies"),
        (vllm(num_prompts=3), 50, "3 requests were asked for, but the file counts 4"),
        (vllm(failed=0, errors=["", "", "", "Bad Request"]), 50, "lists errors for 1"),
        (vllm(spec_decode_acceptance_length=0.5), 50, "below 1"),
        (vllm(p99_ttft_ms=10), 50, "above its 99th percentile"),
        (guidellm(guidellm_benchmark(guidellm_request(cached_tokens=500))), 50, "more cached tokens"),
        (guidellm(guidellm_benchmark(SILENT | {"output": "whole"})), None, "holds no TTFT"),
        (
            guidellm(guidellm_benchmark(guidellm_request(), guidellm_request(time_to_first_token_ms=-1e12))),
            50,
            "1 of 2 requests have a negative time",
        ),
        (aiperf(output_sequence_length={"avg": 8, "min": 0}), 50, "some replies held no text"),
        (aiperf(was_cancelled=True), 50, "stopped before the end"),
        (aiperf({"phases": [{"concurrency": 1}, {"concurrency": 8}]}), 50, "mix 2 phases"),
    ],
)
def test_doubtful_numbers_come_with_a_warning(desk, result, ttft, warning):
    row = row_of(desk, result)
    assert row["ttft_ms"] == ttft
    assert warning in " ".join(row["warnings"])


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (vllm(completed=-4), "in completed, '-4' stands where a count should"),
        (vllm(completed=3.5), "in completed, '3.5'"),
        (vllm(completed=None), "in completed, 'None'"),
        (vllm(failed=float("nan")), "in failed, 'nan'"),
        (vllm(total_output_tokens=float("inf")), "in total_output_tokens, 'inf'"),
        (vllm(max_concurrency=0.5), "in max_concurrency"),
        (vllm(ttfts=[0.05], itls=[[-0.01]]), "in itls"),
        (sglang(total_output_tokens_retokenized=-1), "in total_output_tokens_retokenized"),
        (sglang(errors=["", "", "", "refused"]), "in completed, '4'"),
        (sglang(request_rate="fast"), "in request_rate, 'fast'"),
        (guidellm(guidellm_benchmark() | {"metrics": {"request_totals": {"successful": 0}}}), "in request_totals"),
        (aiperf(request_count={"avg": 0.4}), "in request_count"),
        (aiperf_request(tokens=-3), "in output_sequence_length"),
        (aiperf_request(unit="min"), "'min' stands where a unit of time should"),
        (llama_bench(n_prompt=0), "in n_prompt and n_gen"),
        (llama_bench(samples_ns=[5e7, 0]), "in samples_ns"),
    ],
)
def test_impossible_values_are_refused_by_name(desk, result, cause):
    done = desk.moebench("report", write(desk, "file", result))
    assert done.status == 2
    assert cause in done.stderr
    assert "run that benchmark again" in done.stderr


@pytest.mark.parametrize(
    ("config", "case"),
    [
        ({"phases": [{"name": "warmup", "concurrency": 1}, {"name": "main", "concurrency": 8}]}, "concurrency=8"),
        ({"phases": [{"exclude_from_results": True, "rate": 1}, {"rate": 2.5}]}, "rate=2.5"),
        ({"phases": [{"kind": "warmup", "rate": 1}, {"kind": "profiling", "name": "warmup", "rate": 3}]}, "rate=3"),
        ({"phases": [{"concurrency": 1}, {"concurrency": 8}]}, "result"),
        (
            {"endpoint": {"model_names": ["m"]}, "loadgen": {"concurrency": 8, "request_rate": 2}},
            "m concurrency=8 rate=2",
        ),
    ],
)
def test_the_load_of_aiperf_is_that_of_its_timed_phase(desk, config, case):
    assert row_of(desk, aiperf(config))["case"] == case


def test_a_replayed_trace_has_no_rate(desk):
    row = row_of(desk, sglang(request_rate="trace"))
    assert (row["case"], row["request_rate"], row["tpot_ms"]) == ("in=100 out=11 concurrency=1 rate=trace", None, 5)


def test_older_guidellm_reports_are_read(desk):
    newer = guidellm_benchmark(type_="concurrent", streams=4)
    older = {key: value for key, value in newer.items() if key != "config"}
    older |= {"args": {"strategy": newer["config"]["strategy"]}, "worker": {"backend_model": "m"}}
    for benchmark, failed in ((newer, 0), (older | {"request_totals": {"successful": 1, "errored": 2}}, 2)):
        row = row_of(desk, {"benchmarks": [benchmark]})
        assert (row["case"], row["tpot_ms"], row["failed_requests"]) == ("m in=100 out=11 concurrency=4", 5, failed)


def test_a_table_is_refused_for_its_form_and_not_for_its_path(desk):
    (desk.folder / "results.csv").write_text("n_prompt,n_gen,avg_ns\n100,0,50\n")
    assert "it is not JSON. Give the JSON or JSONL results" in desk.moebench("report", "results.csv").stderr
