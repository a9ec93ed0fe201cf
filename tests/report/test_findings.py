"""What may be said about two sides."""

import pytest

from moebench.compare.comparison import NOT_MEASURED
from moebench.compare.differences import CodeSeen
from moebench.compare.findings import code_findings, comparison_headline
from moebench.compare.serving_findings import host_bound_changes
from moebench.errors import InputError
from moebench.results.records import Header, Loaded, Outcome, SideRecord
from moebench.runner.resume import check_resumable


def says_identical(status="ok", files=None, **pr_facts):
    base = Outcome(status=status, loaded=Loaded(files={"checkout:k.py": "1"}))
    pr = Outcome(status=status, loaded=Loaded(files=files or {"checkout:k.py": "1"}))
    seen = (CodeSeen(outcome.loaded, {outcome.status}) for outcome in (base, pr))
    warnings, _ = code_findings(SideRecord(name="base"), SideRecord(name="pr", **pr_facts), *seen)
    return any("identical code" in warning for warning in warnings)


def test_identical_code_is_claimed_only_on_whole_evidence():
    assert says_identical()
    assert not says_identical(files={"checkout:k.py": "2"})
    assert not says_identical(files={"checkout:k.py": "1", "checkout:tiles.json": "1"})
    assert not says_identical(native="another header")
    assert not says_identical(interpreter="another environment")
    assert not says_identical(settings={"format": "fp16"})
    assert not says_identical("crashed")
    assert not says_identical("skipped")


def test_a_failing_case_is_never_headed_no_change():
    rows = [{"case": "a", "verdict": "same"}, {"case": "b", "verdict": "failed"}]
    assert comparison_headline(rows, 0.01).startswith("Failing")


@pytest.mark.parametrize(("key", "words"), [("interpreter", "another interpreter"), ("setup", "built files")])
def test_a_run_resumes_only_on_the_same_footing(tmp_path, key, words):
    def header(value):
        sides = [SideRecord(name="pr", **{key: value})]
        return Header(moebench="0", created="", command=[], scenarios={}, sides=sides, cases=[])

    check_resumable(tmp_path, header("one"), header("one"))
    with pytest.raises(InputError, match=words):
        check_resumable(tmp_path, header("one"), header("other"))


def test_a_comparison_that_measured_nothing_has_no_verdict_for_a_headline():
    rows = [{"case": case, "verdict": "unresolved", "reason": NOT_MEASURED} for case in "aab"]
    assert comparison_headline(rows, 0.01) == "2 cases: 2 not run"
    assert comparison_headline([*rows, {"case": "c", "verdict": "same"}], 0.01).startswith("Unresolved")


@pytest.mark.parametrize(
    ("metric", "on_gpu", "waits", "cell", "gpu", "said"),
    [
        ("tpot_ms", "step", "step", "same", "slower", "slower"),
        ("tpot_ms", "step", "step", "slower", "faster", "faster"),
        ("ttft_ms", "prompt", "prompt", "unresolved", "faster", "faster"),
        ("tpot_ms", "step", "step", "slower", "slower", None),
        ("tpot_ms", "step", "step", "unresolved", "same", None),
        ("tpot_ms", "step", "prompt", "same", "slower", None),
        ("tpot_ms", "prompt", "step", "same", "slower", None),
    ],
)
def test_the_headline_names_a_change_that_the_host_hides(metric, on_gpu, waits, cell, gpu, said):
    row = {"case": "a", "metric": metric, "verdict": cell}
    row |= {f"{part}_waits_for_host": part == waits for part in ("step", "prompt")}
    found = host_bound_changes([row], [{"case": "a", "metric": f"gpu_{on_gpu}_ms", "verdict": gpu}])
    assert list(found) == ([f"GPU time is {said} in 1 case that waits for the host"] if said else [])
