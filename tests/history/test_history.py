"""`moebench history` on stored runs: copies of a real one, with other commits and times."""

import json
import math
import random
import re
import shutil
from html import unescape
from pathlib import Path

import pytest
from commands import commit, git, moebench

from moebench.history.levels import find_levels

ROOT = Path(__file__).parents[2]
EXAMPLE, FROZEN = ROOT / "results/cpu-history", ROOT / "tests/results/frozen"
CASES = ["moe tokens=1", "moe tokens=16", "moe tokens=128"]


def sha(day):
    return f"{day:02}" * 20


def store(parent, day, time=100.0, status="ok", name=None, side=(), edit=lambda text: text):
    """The first case takes that time. The others never change."""
    header = json.loads((EXAMPLE / "01/run.json").read_text())
    header["created"] = f"2026-03-{29 - day:02}T00:00:00+00:00"  # measured backwards, as when a past is filled in
    header["sides"][0] |= {"commit": sha(day), "commit_date": f"2026-01-{day:02}T12:00:00+02:00"} | dict(side)
    (folder := parent / "results" / (name or f"run-{day * 7 % 29:02}")).mkdir(parents=True)
    noise = random.Random(folder.name)
    outcomes = [{"status": "ok", "samples_us": [own * noise.gauss(1, 0.002)]} for own in (time, 200, 300)]
    outcomes[0] = outcomes[0] if status == "ok" else {"status": status, "reason": "<b>no</b>"}
    records = [{"case": case, "replicate": 0, "sides": {"run": own}} for case, own in zip(CASES, outcomes, strict=True)]
    (folder / "run.json").write_text(edit(json.dumps(header)))
    (folder / "records.jsonl").write_text(edit("".join(f"{json.dumps(record)}\n" for record in records)))
    return folder


def history_of(folder, times, *words):
    for day, time in enumerate(times, 1):
        store(folder, day, **{"status" if isinstance(time, str) else "time": time})
    return moebench(folder, "history", "results/*", "--to", "json", *words)


def found(done, key="changes"):
    return [(int(each["previous_commit"][:2]), int(each["commit"][:2]), each["verdict"]) for each in done.json[key]]


@pytest.mark.parametrize(
    ("times", "status", "changes"),
    [
        ([100], 0, []),
        ([100, 1200], 0, []),  # one run cannot show its own noise
        ([100, 110, 1200], 3, [(2, 3, "slower")]),
        ([100, 110, 125], 0, []),
        ([100] * 12, 0, []),
        ([100] * 11 + [103], 3, [(11, 12, "slower")]),
        ([100] * 11 + [97], 0, [(11, 12, "faster")]),
        ([100] * 6 + [103] * 6, 0, [(6, 7, "slower")]),
        ([100] * 12 + [100.7] * 12, 0, []),  # real, but within the margin
        ([100] * 5 + [110] * 3 + [100] * 5, 0, [(5, 6, "slower"), (8, 9, "faster")]),
        ([100] * 5 + [110] + [120] * 5, 0, [(5, 6, "slower"), (6, 7, "slower")]),
        ([100] * 5 + [50] * 5 + [60], 3, [(5, 6, "faster"), (10, 11, "slower")]),
        ([100, "wrong"], 3, [(1, 2, "broke")]),
        ([100, "crashed", "crashed"], 0, [(1, 2, "broke")]),
        ([100, "timeout", 100], 0, [(1, 2, "broke"), (2, 3, "fixed")]),
        ([100] * 5 + ["wrong", 150], 3, [(5, 6, "broke"), (6, 7, "fixed"), (5, 7, "slower")]),
    ],
)
def test_changes_are_found_at_their_commit(tmp_path, times, status, changes):
    done = history_of(tmp_path, times)
    assert (done.status, found(done)) == (status, changes)
    assert [row["commit"] for row in done.rows if row["case"] == CASES[0]] == [sha(n + 1) for n in range(len(times))]


def test_a_case_that_fails_from_its_first_run_is_called_failed(tmp_path):
    done = history_of(tmp_path, ["wrong"])
    assert (done.status, [each["verdict"] for each in done.json["newest"]]) == (0, ["failed", "unmatched", "unmatched"])


def test_a_change_has_its_size_and_the_command_that_confirms_it(tmp_path):
    done = history_of(tmp_path, [100] * 6 + [103] * 6)
    (change,) = done.json["changes"]
    assert (change["case"], change["metric"], change["date"]) == (CASES[0], "time_us", "2026-01-07T10:00:00+00:00")
    assert 0.01 < change["low"] < 0.03 < change["high"] < 0.05
    assert change["command"] == f"moebench ab nightly.yaml --base {sha(6)[:12]} --pr {sha(7)[:12]}"
    assert done.rows[0]["value"] == pytest.approx(100, rel=0.01)
    for form in ("table", "markdown", "html"):
        assert change["command"] in moebench(tmp_path, "history", "--to", form).stdout
    assert len(moebench(tmp_path, "history", "--to", "csv").stdout.splitlines()) == 1 + 36
    assert moebench(tmp_path, "history", "--margin", "5", "--to", "json").json["changes"] == []


def test_one_bad_night_is_a_spike_and_hides_no_later_step(tmp_path):
    done = history_of(tmp_path, [100] * 5 + [300] + [100] * 5 + [103])
    assert (done.status, found(done), found(done, "spikes")) == (3, [(11, 12, "slower")], [(5, 6, "slower")])


def test_repeats_of_a_commit_show_its_noise_and_copies_do_not(tmp_path):
    for day, time in ((1, 100), (2, 110)):
        for repeat in "abc":
            folder = store(tmp_path, day, time, name=f"{day}{repeat}")
    shutil.copytree(folder, tmp_path / "results/copy")
    done = moebench(tmp_path, "history", "results", "results/1a", "--to", "json")
    assert (done.status, found(done), {row["runs"] for row in done.rows}) == (3, [(1, 2, "slower")], {3})
    assert done.json["left_out"] == [{"run": "results/copy", "reason": "It is a copy of results/2c."}]


@pytest.mark.parametrize(("old", "new"), [('"device": "CPU"', '"device": "H200"'), ('"hidden": 128', '"hidden": 512')])
def test_another_device_or_other_keys_are_no_change(tmp_path, old, new):
    for day in range(1, 9):
        store(tmp_path, day, 100 if day < 8 else 400, edit=lambda text, late=day == 8: text.replace(old, new, late * 9))
    done = moebench(tmp_path, "history", "--to", "json")
    assert (done.status, done.json["changes"], len(done.rows)) == (0, [], 24)
    assert bool(done.json["warnings"]) == ("hidden" in old)


@pytest.mark.parametrize("name", ["torch", "moebench"])
def test_an_upgrade_is_named_beside_the_change(tmp_path, name):
    store(tmp_path, 6, 150, edit=lambda text: re.sub(f'"{name}": "[^"]*"', f'"{name}": "9.0"', text))
    assert history_of(tmp_path, [100] * 5).json["changes"][0]["differences"][0].endswith("→ 9.0")


def test_uncommitted_changes_do_not_count_as_their_commit(tmp_path):
    store(tmp_path, 5, 150, name="edited", side={"dirty": True})
    done = history_of(tmp_path, [100] * 5)
    (change,) = done.json["changes"]
    assert (done.status, change["dirty"]) == (3, True)
    assert change["command"] == f"moebench ab nightly.yaml --base {sha(5)[:12]}"


@pytest.mark.parametrize(
    ("later", "status", "changes"),
    [
        ([(8, 150, True), (9, 150, False)], 3, [(8, 9, "slower")]),  # measured, committed and measured again
        ([(8, "wrong", True), (9, "wrong", False)], 3, [(8, 9, "broke")]),
        ([(4, 50, True), (4, 50, True)], 0, []),  # an experiment that was dropped
        ([(9, 150, False), (9, 150, True)], 3, [(8, 9, "slower")]),
        ([(9, 150, True), (9, 150, True)], 3, [(8, 9, "slower")]),
        ([(8, 150, True), (8, 150, True)], 3, [(8, 8, "slower")]),
        ([(8, "wrong", True), (8, "wrong", True)], 3, [(8, 8, "broke")]),
        ([(8, "wrong", True), (8, 100, True)], 0, [(8, 8, "broke"), (8, 8, "fixed")]),
        ([(8, 150, True), (8, 100, True)], 0, []),
    ],
)
def test_edits_neither_hide_a_commits_change_nor_bring_one(tmp_path, later, status, changes):
    for number, (day, time, dirty) in enumerate(later):
        outcome = {"status" if isinstance(time, str) else "time": time}
        store(tmp_path, day, name=f"x{number}", side={"dirty": dirty}, **outcome)
    done = history_of(tmp_path, [100] * 8)
    assert (done.status, found(done), len(done.rows)) == (status, changes, 30)
    assert done.json["headline"].endswith("Before it: 0 regressions.")


def test_the_command_starts_where_the_run_did_and_measures_the_edits(tmp_path):
    store(
        tmp_path,
        6,
        150,
        side={"dirty": True},
        edit=lambda text: text.replace('"folder": null', '"folder": "a b"'),
    )
    (change,) = history_of(tmp_path, [100] * 5).json["changes"]
    assert change["command"] == f"cd 'a b' && moebench ab nightly.yaml --base {sha(5)[:12]}"


def test_a_change_between_two_branches_is_flagged(tmp_path, monkeypatch):
    commits = []
    for day, time in enumerate([100] * 5 + [50] * 3 + [100] * 3 + [50], 1):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2026-01-{day:02}T00:00:00Z")
        if day == 9:  # it lacks the gain until it is merged
            git(tmp_path / "code", "checkout", "-qb", "side", commits[4])
        if day == 12:
            git(tmp_path / "code", "merge", "--no-commit", "main")
        commits.append(commit(tmp_path / "code", {}))
        store(tmp_path, day, time, side={"commit": commits[-1]})
    done = moebench(tmp_path, "history", "--repo", "code", "--to", "json")
    assert [commits.index(change["commit"]) for change in done.json["changes"]] == [5, 8, 11]
    (warning,) = done.json["warnings"]
    assert f"{commits[7][:10]} among the ancestors of {commits[8][:10]}" in warning


def test_cases_that_the_newest_commit_lacks_are_counted(tmp_path):
    store(tmp_path, 1, edit=lambda text: text.replace('"device": "CPU"', '"device": "H200"'))
    store(tmp_path, 2)
    assert "without a verdict there: 3 cases on H200." in moebench(tmp_path, "history", "--to", "markdown").stdout


def test_a_dead_link_among_the_runs_is_left_out(tmp_path):
    (store(tmp_path, 9).parent / "latest").symlink_to("gone")
    assert [each["run"] for each in history_of(tmp_path, [100]).json["left_out"]] == ["results/latest"]


def test_runs_of_the_first_release_are_placed_by_date(tmp_path):
    for day in range(1, 7):
        store(tmp_path, day, 100 if day > 1 else 200, side={"commit": None, "commit_date": None})
    done = moebench(tmp_path, "history", "--to", "json")
    (change,) = done.json["changes"]
    assert (done.status, change["commit"], change["date"][:10], change["command"]) == (3, None, "2026-03-28", None)


@pytest.mark.parametrize(("day", "status", "place"), [(1, 3, 5), (9, 0, 0)])
def test_the_newest_commit_follows_the_runs_that_were_made_before_its_own(tmp_path, day, status, place):
    for old in range(2, 7):  # in March, long after that commit's date
        store(tmp_path, old, side={"commit": None, "commit_date": None})
    store(tmp_path, day, 200)
    done = moebench(tmp_path, "history", "--to", "json")
    assert (done.status, [row["commit"] for row in done.rows[::3]].index(sha(day))) == (status, place)


def test_released_runs_give_the_numbers_of_their_reports(tmp_path):
    done = moebench(tmp_path, "history", FROZEN, "--to", "json")
    assert {Path(each["run"]).name for each in done.json["left_out"]} == {"1-ab", "1-serving-ab", "1-tune"}
    reported = {
        (row["case"], metric): row[metric]
        for name in ("1-run", "1-serving-run")
        for row in moebench(tmp_path, "report", FROZEN / name, "--to", "json").rows
        for metric in ("time_us", "ttft_ms", "tpot_ms")
        if metric in row
    }
    assert {(row["case"], row["metric"]): row["value"] for row in done.rows} == reported


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: (run / "run.json").write_text("{"),
        lambda run: (run / "run.json").unlink(),
        lambda run: (run / "records.jsonl").unlink(),
        lambda run: (run / "records.jsonl").write_text("[]\n" + (run / "records.jsonl").read_text()),
        lambda run: (run / "run.json").write_text((run / "run.json").read_text().replace("2026-01-", "January ")),
    ],
)
def test_a_damaged_run_is_named_and_left_out(tmp_path, damage):
    damage(store(tmp_path, 9, 900, name="bad"))
    assert history_of(tmp_path, [100] * 3).status == 0
    done = moebench(tmp_path, "history", "--to", "json")
    assert ([each["run"] for each in done.json["left_out"]], len(done.rows)) == (["results/bad"], 9)
    assert "results/bad is left out" in done.stderr
    assert "results/bad is left out" in moebench(tmp_path, "history").stdout
    assert moebench(tmp_path, "history", "results/bad").status == 2


@pytest.mark.parametrize(("day", "is_latest"), [(9, True), (3, False), (2, False)])
def test_the_headline_says_when_the_latest_commit_has_no_run_that_can_be_read(tmp_path, day, is_latest):
    (store(tmp_path, day, 900, name="died") / "records.jsonl").write_text("")
    headline = history_of(tmp_path, [100] * 3).json["headline"]
    unread = f"No run of {sha(9)[:10]} can be read, so the latest code has no verdict. The newest commit before it"
    assert headline.startswith(f"{unread if is_latest else 'The newest commit'}, {sha(3)[:10]}: ")


def test_git_orders_commits_of_one_second_and_gives_their_links(tmp_path):
    commits = [commit(tmp_path, {}) for _ in range(5)]
    git(tmp_path, "remote", "add", "origin", "https://me:secret@example.invalid/team/kernels.git")
    for day, name in enumerate(commits, 1):
        store(tmp_path, day, side={"commit": name, "commit_date": "2026-01-01T00:00:00Z"})
    store(tmp_path, 9)  # which the repository lacks
    assert [row["commit"] for row in moebench(tmp_path, "history", "--to", "json").rows[::3]] == [*commits, sha(9)]
    page = moebench(tmp_path, "history", "--to", "html").stdout
    assert f"https://example.invalid/team/kernels/commit/{commits[0]}" in page
    assert "secret" not in page


def test_the_page_needs_nothing_else_and_keeps_names_as_text(tmp_path):
    name = "</script><img src=x onerror=alert(1)>"
    for day, status in enumerate(("ok", "ok", "wrong"), 1):
        store(tmp_path, day, status=status, edit=lambda text: text.replace(CASES[2], name))
    page = moebench(tmp_path, "history", "--to", "html", "--repo-url", "https://example.invalid/r/").stdout
    assert [unescape(text) for text in re.findall("<figcaption>(.*?)</figcaption>", page)] == [*CASES[:2], name]
    assert not re.search("<(img|b|link)[ >]|<script src", page)
    assert page.index("Regressions") < page.index(f'href="https://example.invalid/r/commit/{sha(3)}"')


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nothing-*"], "does not exist"),
        (["--repo-url", "javascript:1"], "https://"),
        (["--repo", "."], "not in a git"),
    ],
)
def test_bad_input_is_refused(tmp_path, words, cause):
    store(tmp_path, 1)
    done = moebench(tmp_path, "history", *words)
    assert (done.status, cause in done.stderr) == (2, True)


@pytest.mark.parametrize("commits", [3, 5, 10, 60])
def test_steady_noise_seldom_shows_a_step(commits):
    noise = random.Random(commits)
    histories = ([[noise.gauss(0, 0.03)] for _ in range(commits)] for _ in range(400))
    assert sum(bool(find_levels(times, rows=1, margin=0.01).steps) for times in histories) <= 0.05 * 400


def test_equal_times_have_a_finite_interval():
    (step,) = find_levels([[0.0]] * 4 + [[0.1]] * 4, rows=1, margin=0.01).steps
    assert (step.after.start, math.isclose(step.change.log_ratio, 0.1), step.change.half_width > 0) == (4, True, True)
