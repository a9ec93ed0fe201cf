"""`moebench ab` on real git repositories."""

import getpass
import hashlib
import signal
import sys
from pathlib import Path

import pytest
from commands import SMALL, as_process, commit, git, is_gone, kernel, moebench, start, wait_for, write

SCENARIO = SMALL + "tokens: 8\nbackend: k.py:fused_moe\n"
CHECK_ONLY = ("--budget", "0.001", "--to", "json")  # one pair: enough for every verdict but those on time


@pytest.fixture
def repo(tmp_path):
    commit(tmp_path / "repo", {"k.py": kernel(), "s.yaml": SCENARIO})
    git(tmp_path / "repo", "checkout", "-qb", "feature")
    return tmp_path / "repo"


def state(repo):
    """Every file of the user's, those of git included."""
    files = (file for file in repo.rglob("*") if file.is_file() and "results" not in file.parts)
    return {file: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def test_a_slowdown_in_the_dirty_tree_is_found_and_the_checkout_is_untouched(repo):
    base = git(repo, "rev-parse", "HEAD")
    commit(repo, {"note.txt": "on the branch"})
    write(repo, {"staged.txt": "staged"})
    git(repo, "add", "staged.txt")
    write(repo, {"k.py": kernel(top="import untracked", before="time.sleep(0.02)"), "untracked.py": ""})
    before, status = state(repo), git(repo, "--no-optional-locks", "status", "--short")

    done = moebench(repo, "ab", "s.yaml", "--to", "json")

    (row,) = done.rows
    assert (done.status, row["verdict"], row["metric"]) == (3, "slower", "time_us")
    assert 3 <= row["pairs"] < 8
    assert (row["same_bits"], row["pr_error"]) == (True, row["base_error"])
    assert {detail["pairs"] for detail in done.json["details"] if detail["metric"] == "stage_us"} == {row["pairs"]}
    assert 0 < row["low"] < row["delta"] < row["high"]
    assert row["pr"] > 20_000
    assert row["pr"] / row["base"] - 1 == pytest.approx(row["delta"])
    assert done.json["geomean"]["delta"] == pytest.approx(row["delta"])
    assert [(side["commit"] == base, side["dirty"]) for side in done.json["sides"]] == [(True, False), (False, True)]
    assert "differ between the sides: k.py, untracked.py" in done.json["notes"][0]
    assert f"--base {base[:12]}" in done.json["command"]
    assert state(repo) == before
    assert git(repo, "status", "--short") == status
    (folder,) = (repo / "results").iterdir()
    assert "slower" in (folder / "report.md").read_text()
    assert {"change.png", "change.svg", "report.html"} <= {file.name for file in folder.iterdir()}


def test_statuses_decide_before_times(repo):
    only = "x.shape[0] == {}".format
    commit(repo, {"k.py": kernel(after=f"out = out * (2 if {only(2)} or {only(3)} else 1)")})
    git(repo, "branch", "-f", "main")
    merge = commit(repo, {"k.py": kernel(top="raise AttributeError('no such backend')")})
    unsupported = f"if {only(4)}: raise NotImplementedError('not four')"
    commit(repo, {"k.py": kernel(before=unsupported, after=f"out = out * (2 if {only(1)} or {only(3)} else 1)")})

    done = moebench(repo, "ab", "s.yaml", "--set", "tokens=[0,1,2,3,4,5]", "--also", merge, *CHECK_ONLY)

    rows = done.by("tokens")
    verdicts = {tokens: row["verdict"] for tokens, row in rows.items()}
    assert verdicts == {0: "skipped", 1: "broke", 2: "fixed", 3: "failed", 4: "broke", 5: "unresolved"}
    assert done.status == 3
    assert done.json["headline"].startswith("Broken")
    assert "2 times the right one" in rows[1]["reason"]
    assert "not four" in rows[4]["reason"]
    assert (rows[1]["pr"], rows[1]["delta"]) == (None, None)
    assert "1 of about 8 pairs" in rows[5]["reason"]
    assert rows[5]["also"] == {merge: {"status": "crashed", "reason": "AttributeError: no such backend"}}


def test_identical_code_is_stated_and_a_run_resumes_where_its_budget_ended(repo, tmp_path):
    commit(repo, {"README": "only words"})
    arguments = ("ab", "s.yaml", "--out", tmp_path / "run", "--looks", "2", "--margin", "0", "--to", "json")
    first = moebench(repo, *arguments, "--budget", "0.001", "--strict")
    assert (first.status, first.rows[0]["pairs"]) == (4, 1)
    assert first.json["warnings"][0].startswith("Both sides ran identical code")
    kept = (tmp_path / "run/records.jsonl").read_text()

    assert moebench(repo, *arguments, "--resume").rows[0]["pairs"] == 2
    assert (tmp_path / "run/records.jsonl").read_text().startswith(kept)

    refused = moebench(repo, *arguments, "--resume", "--base", "main", "--pr-env", "TILE=2")
    assert (refused.status, "TILE of the pr side" in refused.stderr) == (2, True)
    write(repo, {"k.py": kernel(top="# edited")})
    refused = moebench(repo, *arguments, "--resume")
    assert refused.status == 2
    assert "the code of the pr side changed" in refused.stderr


def test_per_side_options_need_no_git_and_leak_no_secret(tmp_path):
    leaky = "raise RuntimeError(os.environ['MY_TOKEN'] + os.environ['HF_TOKEN'] + ' ' + HOME)"
    faulty = kernel(top="HOME = os.path.expanduser('~/weights')", before=leaky)
    write(tmp_path, {"a.py": kernel(), "b.py": faulty, "s.yaml": SCENARIO})
    sides = ("--base-set", "backend=a.py:fused_moe", "--pr-set", "backend=b.py:fused_moe")
    user = {"HF_TOKEN": "inherited-secret", "HOME": str(tmp_path.with_name("carol77")), "LOGNAME": "carol77"}

    done = as_process(
        tmp_path, "ab", "s.yaml", *sides, "--pr-env", "MY_TOKEN=given-secret", "--out", "run", *CHECK_ONLY, env=user
    )

    (row,) = done.rows
    assert (row["verdict"], row["backend"]) == ("broke", None)
    assert "fused_moe" not in row["case"]
    assert "~/weights" in row["reason"]
    texts = [done.stdout, *(file.read_text(errors="replace") for file in (tmp_path / "run").iterdir())]
    for private in ("given-secret", "inherited-secret", "carol77", str(tmp_path), f"/{getpass.getuser()}/"):
        assert not any(private in text for text in texts), private
    assert not (tmp_path / "__pycache__").exists()


def test_each_side_imports_its_own_package_and_a_leak_is_an_error(repo):
    package = {"src/engine/__init__.py": "", "src/engine/moe.py": kernel(top="import scale", after="out *= scale.BY")}
    commit(repo, package | {"src/scale.py": "BY = 1"})
    git(repo, "branch", "-f", "main")
    editable = {"PYTHONPATH": str(repo / "src")}
    arguments = ("ab", "s.yaml", "--set", "backend=engine.moe:fused_moe", *CHECK_ONLY)

    write(repo, {"src/scale.py": "BY = 3"})
    (row,) = moebench(repo, *arguments, env=editable).rows
    assert (row["base_status"], row["pr_status"]) == ("ok", "wrong")

    git(repo, "rm", "-qf", "src/scale.py")
    git(repo, "commit", "-qm", "drop a module that is still imported")
    git(repo, "checkout", "-q", "main")
    leaked = moebench(repo, *arguments, "--pr", "feature", env=editable)
    assert leaked.status == 1
    assert "the pr side loaded" in leaked.stderr
    assert "scale.py" in leaked.stderr


@pytest.mark.parametrize(("changed", "backend"), [("moe.cu", "[torch, json:dumps]"), ("k.py", "OTHER/k.py:fused_moe")])
def test_a_pr_whose_code_was_never_loaded_is_not_passed(repo, tmp_path, changed, backend):
    backend = backend.replace("OTHER", str(write(tmp_path / "other", {"k.py": kernel()})))
    done = moebench(write(repo, {changed: "broken"}), "ab", "s.yaml", "--set", f"backend={backend}", *CHECK_ONLY)
    assert done.status == 1
    assert done.json["headline"].startswith("Nothing compared: the sides differ in git")
    assert "Name your kernel with the key backend" in done.json["warnings"][0]
    assert not any("loaded from the repository" in warning for warning in done.json["warnings"])


def test_measuring_only_moebenchs_own_kernels_is_pointed_out_before_the_run(repo):
    write(repo, {"k.py": kernel(top="# changed")})
    own, mine = (moebench(repo, "ab", "s.yaml", *more, *CHECK_ONLY) for more in (["--set", "backend=torch"], []))
    assert own.stderr.index("moebench's own kernels") < own.stderr.index("Recording to")
    assert (own.status, mine.status, "own kernels" in mine.stderr) == (1, 0, False)


def test_an_installed_copy_of_the_changed_package_is_named(repo, tmp_path):
    source = kernel(top="import engine.scale", after="out *= engine.scale.BY")
    package = {"engine/__init__.py": "", "engine/scale.py": "BY = 1"}
    commit(repo, {"k.py": source} | {f"lib/{path}": text for path, text in package.items()})
    write(repo, {"k.py": source + "# touched", "lib/engine/scale.py": "BY = 2"})
    installed = {"PYTHONPATH": str(write(tmp_path / "site-packages", package))}
    (warning,) = moebench(repo, "ab", "s.yaml", "--base", "HEAD", *CHECK_ONLY, env=installed).json["warnings"]
    assert warning.startswith("The PR changes lib/engine/scale.py, but ran a copy from outside the repository.")


def test_in_moebench_itself_only_the_kernels_come_from_each_side(repo):
    own = {"moebench/__init__.py": "raise SystemExit('the harness must not come from a side')"}
    commit(
        repo,
        own
        | {
            "moebench/kernels/__init__.py": "BY = 1",
            "k.py": kernel("from moebench.kernels import BY", after="out *= BY"),
        },
    )
    git(repo, "branch", "-f", "main")
    write(repo, {"moebench/kernels/__init__.py": "BY = 2"})
    done = moebench(repo, "ab", "s.yaml", *CHECK_ONLY)
    assert (done.rows[0]["base_status"], done.rows[0]["pr_status"]) == ("ok", "wrong")
    assert "moebench/kernels/__init__.py" in done.json["notes"][0]


def test_the_base_borrows_a_new_adapter_but_not_the_code_behind_it(repo):
    commit(repo, {"pkg/__init__.py": "", "pkg/moe.py": kernel(), "bench/scale.py": "BY = 1"})
    git(repo, "branch", "-f", "main")
    adapter = "import scale\nfrom pkg.moe import fused_moe\ndef f(*arguments): return fused_moe(*arguments) * scale.BY"
    write(repo, {"bench/adapter.py": adapter, "bench/scale.py": "BY = 2", "pkg/moe.py": kernel(after="out *= 3")})
    done = moebench(repo / "bench", "ab", "../s.yaml", "--set", "backend=adapter.py:f", *CHECK_ONLY)
    assert done.rows[0]["base_status"] == "ok"
    assert "6 times the right one" in done.rows[0]["reason"]
    assert done.json["command"].startswith("cd bench && moebench ab ../s.yaml")
    assert "The base has no bench/adapter.py of its own" in done.json["warnings"][0]


def test_a_side_needs_only_torch(repo, tmp_path):
    import torch

    site, bare = Path(torch.__file__).parents[1], tmp_path / "site-packages"
    bare.mkdir()
    needed = ("torch", "functorch", "typing_extensions", "sympy", "mpmath", "nvidia", "cuda")
    for entry in (entry for entry in site.iterdir() if entry.name.startswith(needed)):
        (bare / entry.name).symlink_to(entry)
    write(tmp_path, {"python": f'#!/bin/sh\nPYTHONPATH="{bare}" exec "{sys.executable}" -S "$@"\n'})
    (tmp_path / "python").chmod(0o755)

    done = moebench(repo, "ab", "s.yaml", "--set", "backend=torch", "--pr-python", tmp_path / "python", *CHECK_ONLY)

    assert (done.rows[0]["base_status"], done.rows[0]["pr_status"]) == ("ok", "ok")
    if sys.platform == "linux":
        assert any("Triton" in warning and "none" in warning for warning in done.json["warnings"])


def test_ctrl_c_leaves_the_checkout_alone_and_no_worker_behind(repo, tmp_path):
    marker = tmp_path / "pid"
    write(repo, {"k.py": kernel(before=f"open({str(marker)!r}, 'w').write(str(os.getpid())); time.sleep(600)")})
    before = state(repo)
    process = start(repo, "ab", "s.yaml")
    wait_for(lambda: marker.exists() and marker.read_text())
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert is_gone(int(marker.read_text()))
    assert state(repo) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--base", "mian"), "Did you mean 'main'"),
        (("--pr-env", "NOVALUE"), "NAME=VALUE"),
        (("--pr-python", "no-such-python"), "no such interpreter"),
        (("--pr-set", "tokens=[1,2]"), "set per side"),
        (("--looks", "8,4"), "rising numbers"),
        (("--margin", "nan"), "give a number"),
    ],
)
def test_bad_usage_is_named_before_anything_starts(repo, arguments, message):
    done = moebench(repo, "ab", "s.yaml", *arguments)
    assert (done.status, done.stdout) == (2, "")
    assert message in done.stderr
    assert not (repo / "results").exists()


def test_outside_git_the_remedy_is_named(tmp_path):
    done = moebench(tmp_path, "ab")
    assert done.status == 2
    assert "--repo" in done.stderr


def test_in_a_vllm_checkout_the_default_backend_is_vllm(repo):
    commit(repo, {"vllm/__init__.py": ""})
    assert {row["backend"] for row in moebench(repo, "ab", "--dry-run", "--to", "json").rows} == {"vllm"}
