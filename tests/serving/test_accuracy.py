"""The interval on accuracy, and lm-eval's own result files."""

import json
import math
import re
from functools import cache

import numpy as np
import pytest
from commands import write

from moebench.compare.proportions import Answers, differ, ratio_bounds, share_bounds

DATE = "2026-01-02T03-04-05.678901"
BASE, PR = "1" * 80 + "0" * 20, "0" * 12 + "1" * 69 + "0" * 19  # 12 turn wrong, and 1 turns right


@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize(
    ("questions", "both", "lost", "gained"),
    [(1319, 0.86, 0.02, 0.02), (1319, 0.85, 0.04, 0.02), (250, 0.9, 0.01, 0.0), (30, 0.3, 0.2, 0.1), (50, 0.1, 0.8, 0)],
)
def test_the_interval_covers_the_true_ratio(questions, both, lost, gained, is_paired):
    @cache
    def covers(both_right, turned_wrong, turned_right):
        answers = Answers(questions, both_right, turned_wrong, turned_right)
        if not is_paired:
            old, new = ((both_right + own) / questions for own in (turned_wrong, turned_right))
            answers = Answers(
                questions, *(questions * share for share in (old * new, old * (1 - new), (1 - old) * new))
            )
        low, high = ratio_bounds(answers, 0.05)
        assert differ(answers, 0.05) == (not low <= 1 <= high)
        return low <= (both + gained) / (both + lost) <= high

    draws = np.random.default_rng(0).multinomial(questions, [both, lost, gained, 1 - both - lost - gained], 1000)
    assert np.mean([covers(*counts[:3]) for counts in draws.tolist()]) >= 0.94


def test_a_large_sample_gives_the_textbook_widths():
    low, high = ratio_bounds(Answers(100_000, 80_000, 3000, 2000), 0.05)
    error = math.sqrt(5000 / (83_000 * 82_000))  # of the logarithm, by the delta method
    assert math.log(high / low) / 2 == pytest.approx(1.96 * error, rel=0.02)
    assert share_bounds(81, 263, 0.05) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize(("lost", "gained", "differs"), [(0, 0, False), (5, 0, False), (6, 0, True), (30, 20, False)])
def test_a_verdict_needs_as_many_changed_answers_as_the_sign_test(lost, gained, differs):
    assert differ(Answers(1000, 800, lost, gained), 0.05) == differs


def lm_eval_files(folder, tasks, samples=True, groups=None, prompt="", **config):
    """`tasks` gives each one's marks. As in lm-eval 0.4.13, with a second filter by which every answer is right."""
    content = {"group_subtasks": groups or {}, "model_name": "org/model", "results": {}, "configs": {}, "n-samples": {}}
    content |= {"versions": {}, "config": {"model": "vllm", "model_args": "pretrained=org/model,api_key=a-long-secret"}}
    for task, marks in tasks.items():
        share, count = marks.count("1") / len(marks), len(marks)
        error = math.sqrt(share * (1 - share) / (count - 1))
        content["results"][task] = {"match,any": 1.0, "match,strict": share, "match_stderr,strict": error}
        content["configs"][task] = {"filter_list": [{"name": "strict"}, {"name": "any"}], **config}
        content["n-samples"][task] = {"effective": count}
        lines = [
            {"doc_id": n, "filtered_resps": [], "prompt_hash": f"{prompt}{n}", "filter": name, "match": float(mark)}
            for name, own in (("strict", marks), ("any", "1" * count))
            for n, mark in enumerate(own)
        ]
        if samples:  # several processes leave them in any order
            order = lines if folder.name == "base" else reversed(lines)
            write(folder, {f"samples_{task}_{DATE}.jsonl": "".join(f"{json.dumps(line)}\n" for line in order)})
    return write(folder, {f"results_{DATE}.json": json.dumps(content)}) / f"results_{DATE}.json"


def compared(desk, base, pr, *flags, to="json", **options):
    old, new = lm_eval_files(desk.folder / "base", base), lm_eval_files(desk.folder / "pr", pr, **options)
    return desk.moebench("compare", old, new, *flags, to=to)


def test_samples_are_paired_and_only_the_gate_changes_the_status(desk):
    done = compared(desk, {"t": BASE}, {"t": PR})
    (detail,) = done.json["details"]
    assert (done.status, done.json["headline"], done.json["warnings"]) == (0, "Accuracy is worse on t", [])
    assert [detail[key] for key in ("metric", "name", "base", "pr", "lost", "gained")] == [
        "accuracy",
        "t",
        0.8,
        0.69,
        12,
        1,
    ]
    assert detail["notes"] == ["by match,any: base 100.00%, PR 100.00%"]
    gated = compared(desk, {"t": BASE}, {"t": PR}, "--gate", "accuracy", to="markdown")
    assert gated.status == 3
    assert "| 80.00% | 69.00% | -13.75% |" in gated.stdout and "TTFT" not in gated.stdout


@pytest.mark.parametrize(
    ("base", "pr", "verdict", "delta"),
    [
        (PR, BASE, "better", 80 / 69 - 1),
        (BASE, BASE, "unresolved", 0),
        (BASE, "0" * 100, "worse", -1),
        ("0" * 100, BASE, "better", None),
        ("0" * 100, "0" * 100, "unresolved", None),
    ],
)
def test_verdicts_under_a_strict_gate(desk, base, pr, verdict, delta):
    done = compared(desk, {"t": base}, {"t": pr}, "--gate", "accuracy", "--strict")
    (detail,) = done.json["details"]
    assert (detail["verdict"], detail["delta"], done.status) == (
        verdict,
        pytest.approx(delta),
        3 * (verdict == "worse"),
    )


def test_samples_of_an_old_version_name_no_filter(desk):
    old, new = lm_eval_files(desk.folder / "base", {"t": BASE}), lm_eval_files(desk.folder / "pr", {"t": PR})
    samples = desk.folder / f"base/samples_t_{DATE}.jsonl"
    samples.write_text(re.sub(r'"filter": "\w+", ', "", samples.read_text()))
    (detail,) = desk.moebench("compare", old, new).json["details"]
    assert (detail["lost"], detail["gained"]) == (12, 1)


def test_a_measure_that_is_no_number_is_not_passed_over_for_the_next(desk):
    file = lm_eval_files(desk.folder, {"t": BASE}, samples=False)
    file.write_text(file.read_text().replace('"match,strict": 0.8', '"match,strict": NaN'))
    assert "in match,strict of t, 'nan' stands where a number should" in desk.moebench("report", file).stderr


def test_without_samples_the_interval_is_wider_and_says_why(desk):
    (detail,) = compared(desk, {"t": BASE}, {"t": PR}, samples=False).json["details"]
    assert (detail["verdict"], detail["pr"], detail["lost"], detail["pairs"]) == ("unresolved", 0.69, None, 0)
    assert "--log_samples" in detail["notes"][0]


@pytest.mark.parametrize(
    ("pr", "options", "reason"),
    [
        ({"t": PR}, {"prompt": "other"}, "not the same task: prompts differed"),
        ({"t": PR}, {"num_fewshot": 8, "samples": False}, "not the same task: num_fewshot differed"),
        ({"t": PR[:50]}, {"samples": False}, "not the same task: limit differed"),
        ({"u": PR}, {}, "the PR lacks it"),
    ],
)
def test_unlike_tasks_get_no_verdict_and_cannot_pass_the_gate(desk, pr, options, reason):
    done = compared(desk, {"t": BASE}, pr, "--gate", "accuracy", **options)
    detail = done.json["details"][0]
    assert (done.status, detail["verdict"], detail["low"], detail["reason"]) == (1, "unresolved", None, reason)
    assert reason in done.stderr


def test_report_counts_each_question_of_a_group_once(desk):
    file = lm_eval_files(desk.folder, {"a": BASE, "b": "10", "c": PR}, groups={"all": ["a", "inner"], "inner": ["b"]})
    done = desk.moebench("report", file)
    assert {score["task"]: score["accuracy"] for score in done.rows[0]["scores"]} == {"all": 81 / 102, "c": 0.69}
    assert "a-long-secret" not in done.stdout


def test_repeats_of_a_side_are_averaged_and_never_counted_as_more_questions(desk):
    once = compared(desk, {"t": BASE}, {"t": PR}).json["details"][0]
    lm_eval_files(desk.folder / "pr-again", {"t": PR})
    (twice,) = desk.moebench("compare", "base/results*", "pr*/results*").json["details"]
    assert [twice[key] for key in ("pr", "low", "high")] == pytest.approx([once[key] for key in ("pr", "low", "high")])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.partition("\n")[2], "give 99 questions, and not 100"),
        (lambda text: text.replace('"match": 0.0', '"match": 1.0'), "another match,strict than 0.8"),
        (lambda text: text[:-9], "not valid JSON"),
        (lambda text: text.replace('"match": 1.0', '"match": 0.5'), "marks each answer right or wrong"),
    ],
)
def test_samples_that_contradict_their_results_or_hold_no_marks_are_refused(desk, damage, cause):
    file, samples = lm_eval_files(desk.folder / "base", {"t": BASE}), desk.folder / f"base/samples_t_{DATE}.jsonl"
    assert "Give the results_*.json" in desk.moebench("report", samples).stderr
    samples.write_text(damage(samples.read_text()))
    done = desk.moebench("report", file)
    assert done.status == 2
    assert cause in done.stderr
