"""Which results of other tools are compared with each other, and what is said of their settings."""

from pathlib import Path

import pytest

from tests.serving.peer_files import (
    aiperf,
    aiperf_request,
    guidellm,
    guidellm_benchmark,
    llama_bench,
    sglang,
    vllm,
    write,
)


def compared(desk, base, pr, metric="tpot_ms"):
    """A side is a list of files, and a file is a list of results."""
    for side, files in (("base", base), ("pr", pr)):
        for index, results in enumerate(files):
            write(desk, f"{side}{index}", *results)
    return [row for row in desk.moebench("compare", "base*", "pr*").rows if row["metric"] == metric]


def times(rows):
    return [(row["base"], row["pr"]) for row in rows]


def launches(make, tpot, **changes):
    return [[make(median_tpot_ms=tpot * noise, **changes)] for noise in (1, 1.001, 0.999)]


def under_64(requests):
    return vllm(
        max_concurrency=64, num_prompts=requests, completed=requests, inputs=25 * requests, outputs=3 * requests
    )


@pytest.mark.parametrize(
    ("base", "pr", "cause"),
    [
        ([vllm(run_number=0, max_num_seqs=n) for n in (32, 32, 64)], [vllm(run_number=0)] * 3, "max_num_seqs"),
        ([vllm(**{"ignore-eos": True})] * 3, [vllm(**{"ignore-eos": False})] * 3, "ignore-eos"),
        ([under_64(4)] * 3, [under_64(640)] * 3, "num_prompts"),
        (
            [sglang(completed=8, total_input_tokens=800, total_output_tokens=88, total_output_tokens_retokenized=88)]
            * 3,
            [sglang(errors=["", "boom"] * 4)] * 3,
            "completed",
        ),
    ],
)
def test_files_that_did_other_work_get_no_verdict(desk, base, pr, cause):
    files = [[own | {"median_tpot_ms": 5 + index // 3 + index / 1000}] for index, own in enumerate(base + pr)]
    (row,) = compared(desk, files[:3], files[3:])
    assert (row["verdict"], cause in row["reason"]) == ("unresolved", True)


def test_a_result_in_a_summary_and_in_its_own_file_is_not_two_launches(desk):
    rows = compared(desk, [[vllm(), vllm(max_concurrency=2)], [vllm()]], launches(vllm, 6))
    assert (rows[0]["verdict"], rows[0]["reason"]) == ("unresolved", "a result appears twice")


def test_sweeps_match_by_load_whatever_their_order_and_measured_lengths(desk):
    def sweep(rates, outputs, factor):
        return [vllm(outputs=outputs, request_rate=rate, median_tpot_ms=rate * factor) for rate in rates]

    base = [sweep((2, 8, 16), 200 + n, 1 + n / 1000) for n in (-1, 0, 1)]
    pr = [sweep((8, 2), 203 + n, 1.1 + n / 1000) for n in (-1, 0, 1)]
    rows = compared(desk, base, pr)
    assert [(row["request_rate"], row["verdict"]) for row in rows] == [(2, "slower"), (8, "slower"), (16, "unmatched")]
    assert [row["delta"] for row in rows[:2]] == pytest.approx([0.1, 0.1], abs=1e-4)


@pytest.mark.parametrize(
    ("one", "other", "name"),
    [
        ({"max_concurrency": 1}, {"max_concurrency": 8}, "m in=100 out=11 concurrency=8"),
        ({"inputs": 100}, {"inputs": 1000}, "m in=1000 out=11 concurrency=1"),
        ({"model_id": "m"}, {"model_id": "n"}, "n in=100 out=11 concurrency=1"),
        ({"burstiness": 1}, {"burstiness": 0.5}, "m in=100 out=11 concurrency=1 burstiness=0.5"),
    ],
)
def test_a_sweep_may_have_a_file_for_each_result(desk, one, other, name):
    base = [[vllm(**one, median_tpot_ms=5)], [vllm(**other, median_tpot_ms=20)]]
    pr = [[vllm(**other, median_tpot_ms=21)], [vllm(**one, median_tpot_ms=6)]]
    rows = compared(desk, base, pr)
    assert (times(rows), rows[1]["case"]) == ([(5, 6), (20, 21)], name)


def test_a_crash_in_a_sweep_of_lengths_breaks_its_own_case(desk):
    dead = vllm(inputs=0, outputs=0, completed=0)
    rows = compared(desk, [[vllm(), vllm(inputs=1000)]], [[vllm(median_tpot_ms=6), dead]])
    assert [(row["base_input_tokens"], row["verdict"]) for row in rows] == [(100, "unresolved"), (1000, "broke")]


def test_the_steps_of_guidellm_sweeps_match_though_it_chose_other_rates(desk):
    def sweep(*rates):
        profile = {"kind": "sweep", "sweep_size": len(rates)}
        return guidellm(*(guidellm_benchmark(profile=profile, type_="constant", rate=rate) for rate in rates))

    rows = compared(desk, [[sweep(2, 4)]], [[sweep(4, 8)]])
    assert [row["warnings"] for row in rows] == [[f"the sides differ in request_rate ({n} → {2 * n})"] for n in (2, 4)]
    assert {row["reason"] for row in rows} == {"not the same workload: request_rate differed"}


def test_llama_bench_rows_match_by_a_setting_that_only_one_file_varies(desk):
    base = [llama_bench(50, n_threads=1), llama_bench(30, n_threads=2)]
    rows = compared(desk, [base], [[llama_bench(33, n_threads=2)]], "ttft_ms")
    assert times(rows) == [(50, None), (30, 33)]


def test_different_tools_match_by_load_but_give_no_verdict(desk):
    rows = compared(desk, [[vllm(), vllm(max_concurrency=8)]], [[sglang(max_concurrency=8, median_tpot_ms=7)]])
    assert (times(rows), rows[1]["reason"]) == ([(5, None), (5, 7)], "the results come from different tools")


@pytest.mark.parametrize(
    ("base", "pr", "named"),
    [
        (vllm(burstiness=1.0), vllm(burstiness=0.1), "burstiness (1 → 0.1)"),
        (vllm(), vllm(ramp_up_strategy="linear"), "ramp_up_strategy (none → linear)"),
        (vllm(), vllm(outputs=12), "output_tokens (11 → 12)"),
        (
            vllm(max_concurrency=None),
            vllm(50, 5.5, max_concurrency=None, num_prompts=8, completed=8),
            "num_prompts (4 → 8)",
        ),
        (sglang(dataset_name="random"), sglang(dataset_name="sharegpt"), "dataset_name (random → sharegpt)"),
        (sglang(request_rate=float("inf")), sglang(request_rate="trace"), "request_rate (none → trace)"),
        (sglang(), sglang(total_output_tokens_retokenized=8), "text_tokens (11 → 2)"),
        (sglang(), sglang(completed=2, total_input_tokens=200, total_output_tokens=22), "completed (4 → 2)"),
        (guidellm(data=[{"turns": 1}]), guidellm(data=[{"turns": 3}]), "data.turns (1 → 3)"),
        (aiperf(), aiperf({"endpoint": {"extra": {"ignore_eos": True}}}), "endpoint.extra.ignore_eos (none → true)"),
        (llama_bench(), llama_bench(n_depth=4096), "n_depth (0 → 4096)"),
    ],
)
def test_another_workload_is_named_and_gets_no_verdict(desk, base, pr, named):
    (row,) = compared(desk, [[base]], [[pr]], "ttft_ms")
    assert row["reason"].startswith("not the same workload") and named.split()[0] in row["reason"]
    assert named in row["warnings"][-1]


def test_a_server_setting_is_named_and_judged_but_what_every_launch_changes_is_not(desk):
    base, pr = launches(sglang, 5), launches(sglang, 4)
    for n, (result,) in enumerate(base + pr):
        own = {"port": 30000 + n, "host": f"node{n}", "random_seed": n, "api_key": f"key{n}"}
        result["server_info"] = own | {"tp_size": 1 + n // 3, "internal_states": [{"last_gen_throughput": n}]}
    (row,) = compared(desk, base, pr)
    assert (row["verdict"], row["warnings"]) == ("faster", ["the sides differ in server_info.tp_size (1 → 2)"])


@pytest.mark.parametrize(
    ("key", "reason"), [("label", None), ("backend", "the results of one side differ in their settings: backend")]
)
def test_one_side_may_vary_its_labels_but_not_its_setup(desk, key, reason):
    (row,) = compared(
        desk,
        [*launches(vllm, 5, **{key: "a"}), [vllm(median_tpot_ms=5.002, **{key: "b"})]],
        launches(vllm, 4, **{key: "a"}),
    )
    assert (row["reason"], row["warnings"]) == (reason, [f"the sides differ in {key} (a, b → a)"])


def test_another_build_is_named_and_another_device_gets_no_verdict(desk):
    (row,) = compared(desk, [[llama_bench()]], [[llama_bench(40, build_commit="bbb", gpu_info="B200")]], "ttft_ms")
    assert row["reason"] == "the runs come from different devices"
    assert row["warnings"] == ["the sides differ in build_commit (aaa → bbb); gpu_info (H200 → B200)"]


def test_files_of_requests_show_their_load_only_by_overlap(desk):
    (row,) = compared(desk, [list(map(aiperf_request, range(3)))], [[aiperf_request()] * 3])
    assert row["warnings"] == ["the sides differ in peak concurrency (1 → 3)"]
    assert "does not say what load" in row["notes"][0]


def test_a_file_is_not_paired_by_chance_with_one_of_several_stored_cases(desk):
    run = Path(__file__).parents[1] / "results/frozen/1-serving-run"
    rows = desk.moebench("compare", run, write(desk, "pr", vllm())).rows
    assert [row["verdict"] for row in rows] == ["unmatched"] * 6


def test_a_cell_that_is_too_noisy_keeps_its_reason(desk):
    row = compared(desk, *([[vllm(median_tpot_ms=ms)] for ms in side] for side in ((5, 7), (6, 8))))[0]
    table = desk.moebench("compare", "base*", "pr*", to="table").stdout
    assert ("too noisy" in table, row["reason"] in table) == (True, True)
