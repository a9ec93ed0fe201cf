import json

import pytest

import moebench


@pytest.mark.parametrize(
    ("file", "statistic", "ttft", "tpot"),
    [
        ("guidellm.json", "_mean", 479.72, 33.83),
        ("aiperf_summary.json", "_mean", 392.42, 26.57),
        ("aiperf_requests.jsonl", "_mean", 392.42, 26.57),
        ("sglang_bench.jsonl", "_mean", 185.20, 22.39),
        ("sglang_bench_early_eos.jsonl", "_mean", 215.64, 26.44),
        ("llama_bench.json", "_mean", 293.12, 28.51),
        ("vllm_bench_launch1.json", "", 76.17, 4.243),
        ("vllm_bench_eagle3.json", "", 33.11, 3.748),
    ],
)
def test_real_files_give_their_right_values_under_any_name(captures, tmp_path, file, statistic, ttft, tpot):
    (tmp_path / "result.txt").write_text((captures / file).read_text(), encoding="utf-16", newline="\r\n")
    (row,) = moebench.load(tmp_path / "result.txt").to_dict("records")
    assert (row["status"], row["failed_requests"]) == ("ok", 0)
    assert (row[f"ttft{statistic}_ms"], row[f"tpot{statistic}_ms"]) == pytest.approx((ttft, tpot), rel=4e-4)


def test_what_the_tools_miscount_is_mended(captures, desk):
    assert desk.moebench("report", captures / "aiperf_summary.json").rows[0]["input_tokens"] == 62
    early = desk.moebench("report", captures / "sglang_bench_early_eos.jsonl").rows[0]
    assert early["output_tokens"] == 79
    assert "assumes 200 tokens" in early["notes"][0]
    assert desk.moebench("report", captures / "vllm_bench_eagle3.json").rows[0]["acceptance_length"] == pytest.approx(
        1.87, abs=1e-3
    )


def test_two_launches_of_one_build_claim_no_change(captures, desk):
    done = desk.moebench("compare", captures / "vllm_bench_launch1.json", captures / "vllm_bench_launch2.json")
    assert done.status == 0
    assert [(row["verdict"], row["low"]) for row in done.rows] == [("unresolved", None)] * 2
    assert done.by("metric")["tpot_ms"]["delta"] == pytest.approx(4.272 / 4.243 - 1, abs=3e-4)


def edited(captures, file, **changes):
    file.write_text(json.dumps(json.loads((captures / "vllm_bench_launch1.json").read_text()) | changes))
    return file


def test_several_files_a_side_can_give_a_verdict_but_only_on_one_workload(captures, desk):
    for index, noise in enumerate([1, 1.003, 0.998, 1.001]):
        edited(captures, desk.folder / f"base{index}", median_tpot_ms=4 * noise)
        edited(captures, desk.folder / f"pr{index}", median_tpot_ms=4.4 * noise)
        edited(captures, desk.folder / f"busy{index}", median_tpot_ms=4.4 * noise, max_concurrency=8)
    done = desk.moebench("compare", "base*", "pr*")
    assert (done.status, done.rows[1]["verdict"], done.rows[1]["delta"]) == (3, "slower", pytest.approx(0.1))
    other = desk.moebench("compare", "base*", "busy*").rows[1]
    assert (other["verdict"], other["reason"]) == ("unresolved", "not the same workload: concurrency differed")
    assert "twice" in desk.moebench("compare", "base*", "base*").rows[1]["reason"]


def test_zeros_for_no_data_are_a_crash_and_failed_requests_break(captures, desk):
    dead = edited(captures, desk.folder / "dead", completed=0, failed=8, median_ttft_ms=0, errors=["Bad Request"])
    row = desk.moebench("report", dead).rows[0]
    assert (row["status"], row["ttft_ms"], row["reason"]) == ("crashed", None, "no request succeeded: Bad Request")
    for pr in (dead, edited(captures, desk.folder / "lame", completed=7, failed=1)):
        assert desk.moebench("compare", captures / "vllm_bench_launch1.json", pr).rows[0]["verdict"] == "broke"


def test_appended_results_get_names_of_their_own(captures, desk):
    (desk.folder / "two").write_text((captures / "sglang_bench.jsonl").read_text() * 2)
    assert list(desk.moebench("report", "two").by("case")) == [f"in=32 out=16 concurrency=1{n}" for n in ("", " #2")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "file.json is empty"),
        ('{"hello": 1}', "neither a stored run"),
        ('{"completed": 1,', "not valid JSON"),
        ('{"completed": "many", "total_output_tokens": 1}', "'many' stands where"),
        ('{"metadata": {"guidellm_version": "9"}}', "it has no 'benchmarks'"),
    ],
)
def test_other_files_are_refused_with_the_cause(desk, text, cause):
    (desk.folder / "file.json").write_text(text)
    done = desk.moebench("report", "file.json")
    assert done.status == 2
    assert cause in done.stderr


@pytest.mark.parametrize(("model", "said"), [("qwen", []), (None, []), ("mixtral", ["model (qwen → mixtral)."])])
def test_a_result_of_another_model_is_not_passed_off_under_the_name_of_the_base(captures, desk, model, said):
    base = edited(captures, desk.folder / "base", model_id="qwen")
    pr = edited(captures, desk.folder / "pr", model_id=model, median_tpot_ms=5)
    warnings = desk.moebench("compare", base, pr).json["warnings"]
    assert [text.partition("the sides differ in ")[2] for text in warnings if "differ in" in text] == said
