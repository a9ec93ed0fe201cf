"""Sides from real git repositories."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from commands import commit, git, write

from moebench.errors import InputError, JobError
from moebench.host import cache
from moebench.scenario.case import SideCase
from moebench.sides.origins import name_loaded, origin
from moebench.sides.versions import SideRequest, check_out, default_settings, resolve_versions
from moebench.specs import TrialSpec

ENGINE = {
    ".gitignore": "*.so\n_version.py\n/.venv/\n__pycache__/\n",
    "engine/__init__.py": "",
    "engine/moe.py": "tile = 16",
    "csrc/ops.c": "int answer(void) { return 1; }",
}


@pytest.fixture
def repo(tmp_path):
    commit(tmp_path / "a répo", ENGINE)
    git(tmp_path / "a répo", "checkout", "-qb", "feature")
    return tmp_path / "a répo"


def sides(repo, build=None, base=None, pr=None):
    requests = {"base": SideRequest(sys.executable, base), "pr": SideRequest(sys.executable, pr)}
    with ExitStack() as exit_stack:
        versions, working = resolve_versions(repo, requests, False)
        return check_out(versions, working, repo, build, exit_stack, lambda text: None)


def backend_of(side, written, folder):
    spec = TrialSpec(hidden=8, intermediate=8, experts=2, top_k=1, format="bf16", tokens=1, backend=written)
    return side.backend_of(SideCase(spec, folders={"backend": folder}))


def test_the_base_is_the_merge_base_with_the_freshest_main(repo):
    upstream = commit(repo, {"a": "landed upstream"})
    commit(repo, {"b": "the change"})
    git(repo, "checkout", "-q", "--detach", upstream)
    git(repo, "update-ref", "refs/remotes/origin/main", commit(repo, {"c": "landed later"}))
    git(repo, "checkout", "-q", "feature")
    base, pr = sides(repo / "engine")
    assert base.record.commit == upstream
    assert [[(side.root / name).exists() for name in "abc"] for side in (base, pr)] == [[1, 0, 0], [1, 1, 0]]


def test_the_working_tree_is_copied_at_the_start_and_each_side_has_its_own_caches(repo):
    write(repo, {"engine/moe.py": "tile = 32", "new file.py": "", "env/pyvenv.cfg": "", "env/lib/big.py": ""})
    (repo / "csrc/ops.c").unlink()
    base, pr = sides(repo)
    write(repo, {"engine/moe.py": "tile = 64"})
    assert [(side.root / "engine/moe.py").read_text() for side in (base, pr)] == ["tile = 16", "tile = 32"]
    assert [(pr.root / name).exists() for name in ("new file.py", "csrc/ops.c", "env")] == [True, False, False]
    assert not pr.root.is_relative_to(repo)
    caches = [name for name in base.variables if name.endswith(("_DIR", "_ROOT", "_BASE"))]
    assert "TRITON_CACHE_DIR" in caches
    assert all(base.variables[name] != pr.variables[name] for name in caches)
    assert sides(repo)[0].root == base.root


def test_precompiled_files_are_reused_until_a_native_source_differs(repo):
    write(
        repo, {"engine/_C.abi3.so": "binary", "engine/_version.py": "1", ".venv/lib/x.so": "", "engine/moe.py": "new"}
    )
    base, _ = sides(repo)
    write(repo, {"engine/_C.abi3.so": "rebuilt"})
    assert [(base.root / name).read_text() for name in ("engine/_C.abi3.so", "engine/_version.py")] == ["binary", "1"]
    assert not (base.root / ".venv").exists()
    assert (sides(repo)[0].root / "engine/_C.abi3.so").read_text() == "rebuilt"

    write(repo, {"csrc/ops.c": "int answer(void) { return 2; }"})
    with pytest.raises(InputError, match=r"csrc/ops\.c.*--build"):
        sides(repo)


def test_builds_are_cached_by_native_sources(repo, tmp_path, need):
    need(shutil.which("cc"), "a C compiler")
    count = tmp_path / "builds"
    build = f"cc -shared -fPIC csrc/ops.c -o engine/_C.so && echo built >> '{count}'"

    def answers():
        return [ctypes.CDLL(str(side.root / "engine/_C.so")).answer() for side in sides(repo, build)]

    write(repo, {"engine/moe.py": "tile = 32"})
    assert (answers(), count.read_text().count("built")) == ([1, 1], 1)
    assert (sides(repo, build)[1].root / "engine/moe.py").read_text() == "tile = 32"
    write(repo, {"csrc/ops.c": "int answer(void) { return 2; }"})
    assert (answers(), count.read_text().count("built")) == ([1, 2], 2)
    write(repo, {"csrc/ops.c": "not C"})
    with pytest.raises(JobError, match=r"(?s)failed on the pr side.*ops\.c"):
        answers()


def test_submodules_come_along_with_their_edits(repo, tmp_path):
    commit(tmp_path / "inner", {"inner.py": "old"})
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(tmp_path / "inner"), "third")
    added = commit(repo, {})
    write(repo, {"third/inner.py": "new"})
    base, pr = sides(repo, base=added)
    assert [(side.root / "third/inner.py").read_text() for side in (base, pr)] == ["old", "new"]
    assert pr.record.dirty


def add_submodule(repo, source, path):
    commit(source, {"inner.py": "inner"})
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(source), path)
    return commit(repo, {})


@pytest.mark.parametrize("change", [("mv", "third/old", "new"), ("rm", "third/old"), ("submodule", "deinit", "--all")])
def test_a_submodule_that_is_no_longer_checked_out_there_comes_along(repo, tmp_path, change):
    added = add_submodule(repo, tmp_path / "inner", "third/old")
    git(repo, *change)
    base, pr = sides(repo, base=added)
    assert (base.root / "third/old/inner.py").read_text() == "inner"
    assert (pr.root / "third/old/inner.py").exists() == (change[0] == "submodule")
    assert pr.record.notes == []


def test_a_submodule_that_was_never_fetched_is_named_only_if_the_sides_differ_in_it(repo, tmp_path):
    added = add_submodule(repo, tmp_path / "inner", "third")
    git(tmp_path, "clone", "-q", str(repo), "clone")
    assert sides(tmp_path / "clone", base=added)[1].record.notes == []
    git(tmp_path / "clone", "rm", "-q", "third")
    (note,) = sides(tmp_path / "clone", base=added)[1].record.notes
    assert note.startswith("The base ran without its submodule third")


def test_edits_under_skip_worktree_count_and_a_sparse_checkout_deletes_nothing(repo):
    git(repo, "sparse-checkout", "set", "engine")
    git(repo, "update-index", "--skip-worktree", "engine/moe.py")
    write(repo, {"engine/moe.py": "tile = 32"})
    assert not (repo / "csrc").exists()
    assert sides(repo)[1].record.changed_files == ["engine/moe.py"]


@pytest.mark.parametrize("make", [("worktree", "add", "-q", "--detach"), ("clone", "-q", ".")])
def test_code_from_another_checkout_is_refused_unless_it_is_the_sides_own(repo, tmp_path, make):
    git(repo, *make, str(tmp_path / "other"))
    write(repo, {"engine/moe.py": "tile = 32"})
    base, pr = sides(repo)
    report = {"code": {str(tmp_path / "other/engine/moe.py"): "0"}, "data": {}, "packages": {}}
    assert name_loaded(base, report, "torch").files
    with pytest.raises(JobError, match=r"the pr side loaded .*other/engine/moe.py, which is not its own copy"):
        name_loaded(pr, report, "torch")


@pytest.mark.parametrize(("build", "warns"), [("echo fetched > engine/ops.so", True), ("cp csrc/ops.c ops.so", False)])
def test_a_build_that_ignores_the_changed_sources_is_named(repo, build, warns):
    write(repo, {"csrc/ops.c": "int answer(void) { return 2; }"})
    assert ["the same binaries" in note for note in sides(repo, build)[1].record.notes] == [True] * warns


def test_vllm_may_download_its_binaries_only_while_the_native_sources_agree(repo, monkeypatch):
    commit(repo, {"vllm/__init__.py": ""})
    monkeypatch.setenv("VLLM_USE_PRECOMPILED", "1")
    assert sides(repo, "true", base="HEAD")
    write(repo, {"csrc/ops.c": "int answer(void) { return 2; }"})
    with pytest.raises(InputError, match="VLLM_USE_PRECOMPILED is set, so --build would download"):
        sides(repo, "true", base="HEAD")
    assert sides(repo, "VLLM_USE_PRECOMPILED=0 true", base="HEAD")


def test_a_linked_worktree_works(repo, tmp_path):
    git(repo, "worktree", "add", "-q", "-b", "other", str(tmp_path / "linked"))
    write(tmp_path / "linked", {"engine/moe.py": "linked"})
    assert (sides(tmp_path / "linked")[1].root / "engine/moe.py").read_text() == "linked"


def test_a_kernel_file_is_taken_from_the_side_then_from_beside_the_scenario(repo, tmp_path):
    commit(repo, {"bench/k.py": ""})
    write(tmp_path, {"elsewhere/adapter.py": ""})
    _, pr = sides(repo)
    for written, folder in (("bench/k.py", tmp_path), ("k.py", repo / "bench"), (repo / "bench/k.py", tmp_path)):
        assert backend_of(pr, f"{written}:f", folder) == f"{pr.root}/bench/k.py:f"
    assert backend_of(pr, "adapter.py:f", tmp_path / "elsewhere") == f"{tmp_path}/elsewhere/adapter.py:f"


def test_the_current_folder_comes_first_and_a_pr_cannot_borrow_the_kernel_that_it_removed(repo, monkeypatch):
    base_commit = commit(repo, {"k.py": "", "sub/k.py": ""})
    monkeypatch.chdir(repo / "sub")
    base, _ = sides(repo, base=base_commit)
    assert backend_of(base, "k.py:f", repo / "sub") == f"{base.root}/sub/k.py:f"

    git(repo, "mv", "k.py", "k2.py")
    renamed = commit(repo, {})
    git(repo, "checkout", "-q", base_commit)
    monkeypatch.chdir(repo)
    _, pr = sides(repo, base=base_commit, pr=renamed)
    assert backend_of(pr, "k.py:f", repo) == f"{pr.root}/k.py:f"


@pytest.mark.parametrize("absolute", [False, True])
def test_each_side_follows_its_own_link_to_a_kernel(repo, absolute):
    write(repo, {"old/k.py": "", "new/k.py": ""})
    commits = []
    for target in ("old", "new"):
        (repo / "current").unlink(missing_ok=True)
        (repo / "current").symlink_to(repo / target if absolute else target)
        commits.append(commit(repo, {}))
    base, pr = sides(repo, base=commits[0])
    assert backend_of(base, f"{repo}/current/k.py:f", repo) == f"{base.root}/old/k.py:f"
    assert backend_of(pr, f"{repo}/current/k.py:f", repo) == f"{pr.root}/new/k.py:f"


def test_a_versioned_library_is_a_binary(repo):
    write(repo, {".git/info/exclude": "*.so.1", "engine/libops.so.1": "", "csrc/ops.c": "changed"})
    with pytest.raises(InputError, match=r"libops\.so\.1"):
        sides(repo)


def test_a_build_follows_its_templates_gets_a_version_and_may_not_edit_tracked_files(repo):
    git(repo, "tag", "v1.2.3")
    base = commit(repo, {"engine/k.tmpl": "old"})
    write(repo, {"engine/k.tmpl": "new"})
    build = "(cat engine/k.tmpl; echo $SETUPTOOLS_SCM_PRETEND_VERSION) > engine/_version.py"
    assert [(side.root / "engine/_version.py").read_text() for side in sides(repo, build, base)] == [
        "old1.2.3\n",
        "new1.2.3\n",
    ]
    with pytest.raises(InputError, match=r"changed files that git tracks \(engine/moe\.py"):
        sides(repo, "echo >> engine/moe.py")


def test_a_clone_of_one_branch_is_not_its_own_base(repo, tmp_path):
    base = git(repo, "rev-parse", "main")
    commit(repo, {"a": "the change"})
    for name, options in (("whole", ()), ("shallow", ("--depth", "1"))):
        git(tmp_path, "clone", "-q", *options, repo.as_uri(), name)
    assert sides(tmp_path / "whole")[0].record.commit == base
    with pytest.raises(InputError, match="--base"):
        sides(tmp_path / "shallow")


def test_the_snapshot_has_hidden_edits_and_the_code_beside_a_run_but_not_the_run(repo):
    git(repo, "update-index", "--assume-unchanged", "engine/moe.py")
    write(repo, {"engine/moe.py": "edited", "bench/k.py": "", "bench/records.jsonl": "", "bench/change.png": ""})
    _, pr = sides(repo)
    assert (pr.root / "engine/moe.py").read_text() == "edited"
    assert [file.name for file in (pr.root / "bench").iterdir()] == ["k.py"]


def test_saved_output_is_no_change_to_the_code(repo):
    git(repo, "commit", "--allow-empty", "-qam", "clean")
    write(repo, {"pr.md": "an earlier report", "ab.log": "", "rows.json": ""})
    assert sides(repo)[1].record.dirty  # JSON may be a tuned config
    with ExitStack() as redirected, (repo / "rows.json").open("w") as output:
        terminal = os.dup(1)
        redirected.callback(os.close, terminal)
        redirected.callback(os.dup2, terminal, 1)
        os.dup2(output.fileno(), 1)
        assert not sides(repo)[1].record.dirty


def test_a_binary_of_the_working_tree_is_refused_on_a_side_with_other_native_sources(repo):
    write(repo, {"build/libops.so": "", "csrc/ops.c": "changed", ".git/info/exclude": "/build/"})
    base, pr = sides(repo)
    report = {"code": {str(repo / "build/libops.so"): "hash"}, "data": {}, "packages": {}}
    assert name_loaded(pr, report, "torch").files == {"working-tree:build/libops.so": "hash"}
    with pytest.raises(JobError, match="--build"):
        name_loaded(base, report, "torch")


def test_old_entries_are_pruned_unless_in_use(monkeypatch):
    monkeypatch.setattr(cache, "KEPT_ENTRIES", 1)
    with ExitStack() as exit_stack:
        used = cache.cached("pruned", "used", lambda folder: None, exit_stack)
        for age, key in enumerate(("old", "new")):
            for marker in used.parent.glob("*.whole"):
                os.utime(marker, (age, age))
            with ExitStack() as briefly:
                cache.cached("pruned", key, lambda folder: None, briefly)
        assert {entry.name for entry in used.parent.iterdir() if entry.is_dir()} == {"used", "new"}
        assert {file.stem for file in used.parent.iterdir()} == {"used", "new"}  # nor do their locks pile up


def test_triton_caches_are_pruned_unless_a_command_uses_them(tmp_path, monkeypatch):
    def triton_cache(name, exit_stack):
        versions, _ = resolve_versions(
            tmp_path, dict.fromkeys((name, "pr"), SideRequest(sys.executable)), same_code=True
        )
        side, _ = check_out(versions, None, tmp_path, None, exit_stack, lambda text: None)
        return write(Path(side.variables["TRITON_CACHE_DIR"]), {"kernel.cubin": ""})

    monkeypatch.setattr(cache, "KEPT_ENTRIES", 0)
    with ExitStack() as running:
        used = triton_cache("running", running)
        with ExitStack() as ended:
            old = triton_cache("ended", ended)
        triton_cache("next", running)
        assert ((used / "kernel.cubin").exists(), old.exists()) == (True, False)


def test_provenance_covers_binaries_and_data_but_not_generated_code(tmp_path, need):
    need(shutil.which("cc") and sys.platform == "linux", "a C compiler and Linux")
    side = write(tmp_path / "side", {"k.py": "", "tiles.json": "{}", "unread.json": "", "ops.c": "int x;"})
    write(tmp_path, {"triton-cache/launcher.py": "", "side/by_path.py": "", "side/activation.py": ""})
    subprocess.run(["cc", "-shared", "ops.c", "-o", "ops.so"], cwd=side, check=True)
    code = """
import ctypes, os, runpy, sys
from moebench.worker.provenance import Provenance
watch = Provenance(set()); watch.report()
sys.path.append(os.environ["TRITON_CACHE_DIR"])
import k, launcher, json, yaml
open("tiles.json").read(); first = watch.report()
ctypes.CDLL("./ops.so"); second = watch.report()
watch.reference_files.add("activation.py")
runpy.run_path("by_path.py"); runpy.run_path("activation.py"); third = watch.report()
print(*first["code"], *first["data"], *second["code"], *third["code"], *first["packages"].keys() & {"yaml"})
"""
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton-cache")}
    done = subprocess.run([sys.executable, "-c", code], cwd=side, env=variables, capture_output=True, text=True)
    names = [Path(word).name for word in done.stdout.split()]
    assert names == ["k.py", "tiles.json", "ops.so", "by_path.py", "yaml"], done.stderr


def test_a_table_that_a_variable_names_is_not_called_borrowed(repo):
    _, pr = sides(repo)
    pr = replace(pr, variables={"TUNED": str(repo / "results/configs")})
    names = [origin(pr, str(repo / name)) for name in ("results/configs/a.json", "results/configs/a.py", "b.json")]
    assert [name.partition(":")[0] for name in names] == ["given", "working-tree", "working-tree"]


KERNELS = "python/sglang/kernels"
SGLANG = {
    ".gitignore": "*.so\n",
    "python/sglang/__init__.py": "",
    f"{KERNELS}/ops/activation.py": "load_jit('activation', extra_cuda_cflags=[])",
    f"{KERNELS}/jit/csrc/activation.cuh": "// 1",
    f"{KERNELS}/aot/csrc/align.cu": "// 1",
}


@pytest.fixture
def sglang(tmp_path):
    commit(tmp_path, SGLANG)
    git(tmp_path, "checkout", "-qb", "feature")
    return tmp_path


def jit_caches(repo):
    return [[side.variables[name] for name in ("SGLANG_JIT_CACHE_DIR", "TVM_FFI_CACHE_DIR")] for side in sides(repo)]


def test_sglangs_sides_keep_their_own_jit_caches_across_edits_and_need_no_build(sglang):
    write(sglang, {"python/sglang/_core.so": "built", f"{KERNELS}/jit/csrc/activation.cuh": "// 2"})
    base, pr = jit_caches(sglang)
    assert len({*base, *pr}) == 4
    write(sglang, {f"{KERNELS}/jit/csrc/activation.cuh": "// 3", "python/sglang/layer.py": "new"})
    assert jit_caches(sglang) == [base, pr]
    assert [side.record.notes for side in sides(sglang)] == [[], []]
    assert default_settings(resolve_versions(sglang, {}, True)[1])["backend"].plain == "sglang"
    write(sglang, {f"{KERNELS}/ops/activation.py": "load_jit('activation', extra_cuda_cflags=['--use_fast_math'])"})
    same_base, (newer, older) = jit_caches(sglang)
    assert (same_base, newer == pr[0], older == pr[1]) == (base, True, False)  # only the older key lacks the flags


def test_sglangs_build_is_shared_until_a_source_changes_that_it_compiles(sglang):
    def builds():
        return {(side.root / "pid.so").read_text() for side in sides(sglang, "echo $$ >pid.so")}

    write(sglang, {f"{KERNELS}/jit/csrc/activation.cuh": "// 2"})
    assert len(builds()) == 1
    write(sglang, {f"{KERNELS}/aot/csrc/align.cu": "// 2"})
    assert len(builds()) == 2
    (note,) = sides(sglang)[1].record.notes
    assert f"changes {KERNELS}/aot/csrc/align.cu, which only a build compiles, so that change did not run" in note
