"""`ab` in a library's own repository, with the layout that its editable install leaves."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from commands import commit, git, write
from libraries import probes

from moebench.backends import BACKENDS, locate
from moebench.backends.libraries.package import Package
from moebench.compare.library_share import library_share
from moebench.errors import InputError
from moebench.results.records import Launch, Outcome
from moebench.sides.versions import SideRequest, check_out, default_settings, resolve_versions

pytestmark = pytest.mark.slow
HEADERS = "deep_gemm/include/deep_gemm"


def repository(root, backend, files):
    package = BACKENDS[backend].packages[0]
    shutil.copytree(probes.STANDINS / package, root / package, ignore=shutil.ignore_patterns("__pycache__"))
    commit(root, files)
    git(root, "checkout", "-qb", "feature")
    return root


def sides(root):
    with ExitStack() as exit_stack:
        versions, working = resolve_versions(root, dict.fromkeys(("base", "pr"), SideRequest(sys.executable)), False)
        return check_out(versions, working, root, None, exit_stack, print), default_settings(working)["backend"].plain


def differing(one, other):
    return [path for path in one | other if one.get(path) != other.get(path)]


def test_a_change_to_deepgemms_kernel_needs_no_build_and_is_seen_to_load(ask, tmp_path):
    files = {
        ".gitignore": "*.so\ndeep_gemm/include/cutlass\n",
        f"{HEADERS}/impls/sm90_bf16_gemm.cuh": "#include <cutlass/half.h>\n#include <deep_gemm/mma/sm90.cuh>",
        f"{HEADERS}/impls/sm100_bf16_gemm.cuh": "",
        f"{HEADERS}/mma/sm90.cuh": "",
        "third-party/cutlass/include/cutlass/half.h": "half",
        "csrc/heuristics.hpp": "",
    }
    root = repository(tmp_path, "deepgemm", files)
    (root / "deep_gemm/include/cutlass").symlink_to(root / "third-party/cutlass/include/cutlass")
    write(
        root, dict.fromkeys(("deep_gemm/_C.so", f"{HEADERS}/mma/sm90.cuh", f"{HEADERS}/impls/sm100_bf16_gemm.cuh"), "2")
    )
    (base, pr), backend = sides(root)
    assert backend == "deepgemm" and base.variables["DG_JIT_CACHE_DIR"] != pr.variables["DG_JIT_CACHE_DIR"]
    assert (base.root / "deep_gemm/_C.so").exists()
    assert (base.root / "deep_gemm/include/cutlass/half.h").resolve(strict=True).is_relative_to(base.root)
    read = [ask(probes.in_checkout, "deepgemm-psum", side.root, {}, tokens=1)[1] for side in (base, pr)]
    assert differing(*read) == [f"{HEADERS}/mma/sm90.cuh"]

    write(root, {"csrc/heuristics.hpp": "2"})
    with pytest.raises(InputError, match=r"heuristics\.hpp.*--build"):
        sides(root)


def test_flashinfer_builds_once_for_each_version_of_its_sources(ask, tmp_path):
    files = {
        ".gitignore": "flashinfer/data/",
        "csrc/moe.cu": "#include <flashinfer/a.cuh>",
        "include/flashinfer/a.cuh": "",
    }
    root = repository(tmp_path, "flashinfer", files)
    # What a wheel's build leaves behind would hide either side's own sources.
    write(root, {"flashinfer/data/csrc/moe.cu": "stale", "flashinfer/data/aot/fused_moe_90/fused_moe_90.so": "stale"})

    def builds_and_differences(edit):
        write(root, edit)
        both, backend = sides(root)
        workspaces = [Path(side.variables["FLASHINFER_WORKSPACE_BASE"]) for side in both]
        for workspace in workspaces:
            shutil.rmtree(workspace, ignore_errors=True)
        (old, before), (new, after) = (ask(probes.in_checkout, backend, side.root, side.variables) for side in both)
        assert (old["status"], new["status"], new["notes"]) == ("ok", "ok", [])
        return [workspace.exists() for workspace in workspaces], differing(before, after)

    assert builds_and_differences({"flashinfer/other.py": ""}) == ([True, False], [])
    assert builds_and_differences({"include/flashinfer/a.cuh": "2"}) == ([False, True], ["include/flashinfer/a.cuh"])
    assert builds_and_differences({"flashinfer/other.py": "2"}) == ([False, False], ["include/flashinfer/a.cuh"])

    prebuilt, read = ask(probes.in_checkout, "flashinfer", root, {})
    assert (prebuilt["notes"], read) == (["ran a prebuilt module"], {})
    shutil.rmtree(root / "flashinfer/data")
    unbuilt, _ = ask(probes.in_checkout, "flashinfer", root, BACKENDS["flashinfer"].library.doctor_variables)
    assert unbuilt["status"] == "skipped" and "download-kernels" in unbuilt["reason"]


def test_aiters_modules_are_shared_until_what_they_are_made_from_changes(tmp_path, monkeypatch):
    root = repository(tmp_path, "aiter", {".gitignore": "*.so\nbuild\n", "csrc/moe.cu": ""})
    write(root, {"aiter/jit/module_moe.so": "", "aiter/jit/build/a.o": "", "aiter/configs/tuned_fmoe.csv": "2"})

    def folders(name="AITER_JIT_DIR"):
        both, backend = sides(root)
        assert backend == "aiter" and [file.name for file in (both[0].root / "aiter/jit").iterdir()] == ["core.py"]
        return [side.variables[name] for side in both]

    base, pr = folders()
    assert base == pr and len(set(folders("FLYDSL_RUNTIME_CACHE_DIR"))) == 2
    write(root, {"csrc/moe.cu": "2"})
    assert [folder == base for folder in folders()] == [True, False]
    monkeypatch.setenv("GPU_ARCHS", "gfx950")
    assert base not in folders()


@pytest.mark.parametrize("backend", [name for name, info in BACKENDS.items() if info.library])
def test_a_missing_library_is_skipped_with_how_to_get_it(backend, tmp_path, monkeypatch):
    """Also where an unrelated project has the name, as one has AITER's."""
    monkeypatch.setattr(sys, "path", [str(write(tmp_path, {"aiter/__init__.py": ""}))])
    with pytest.raises(NotImplementedError, match=r"is not installed\. (Clone|Run `pip)"):
        Package(backend)


def test_a_layout_that_the_library_lacks_is_refused_before_anything_runs():
    with pytest.raises(InputError, match="Did you mean 'deepgemm-masked'"):
        locate("deepgemm-mask")


def test_the_librarys_share_counts_only_its_own_launches():
    times = {"_sort_pairs": 2, "void deep_gemm::sm90_bf16_gemm_impl<1u>(int*)": 15, "_sum_rows": 3}
    outcome = Outcome(status="ok", launches=[Launch(name=name, count=1, time_us=own) for name, own in times.items()])
    assert library_share("deepgemm-psum", outcome) == {"library_share": 0.75}
    assert library_share("humming", outcome) == {"library_share": None}
    assert library_share("triton", outcome) == library_share("deepgemm-x.py:f", outcome) == {}
