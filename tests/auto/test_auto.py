"""`moebench ab auto` in real repositories."""

import json
import os
from pathlib import Path

import pytest
import yaml
from backends.vllm_matrix import NEW
from commands import commit, kernel, moebench, write

from moebench.auto.backends import backends_in
from moebench.auto.choice import Choice, Plan, merge_plans
from moebench.auto.serving import add_serving
from moebench.auto.tuned import add_tuned, tuned_file

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CONFIGS = "vllm/model_executor/layers/fused_moe/configs"
QWEN = "E=128,N=768,device_name=NVIDIA_H200.json"
# Each format has a path of its own.
BY_FORMAT = """\
import torch
from paths import wide, narrow

class Kernel:
    def __init__(self, experts):
        self.experts, self.path = experts, wide if experts.format.name == "bf16" else narrow

    def __call__(self, x, topk_weights, topk_ids):
        self.path(len(x))
        raise RuntimeError("only its path matters")
"""


def plan(folder, *words):
    done = moebench(folder, "ab", "auto", "--dry-run", "--to", "json", "--out", "results/plan", *words)
    assert done.status == 0, done.stderr
    return (folder / "results/plan/auto.yaml").read_text(), done


def entries(text, label):
    """Those below the comments that start with the label."""
    own = [part.partition("\n")[2] for part in text.split("  # ") if part.startswith(label)]
    return [entry for part in own for entry in yaml.safe_load(part)]


@pytest.fixture
def vllm(need, tmp_path):
    """A checkout with one of vLLM's own tuned files."""
    file = Path(os.environ.get("MOEBENCH_TEST_VLLM", "missing"), NEW, CONFIGS, QWEN)
    need(file.exists(), "vLLM's source (.ci/install-vllm, MOEBENCH_TEST_VLLM)")
    commit(tmp_path, {"vllm/__init__.py": "", f"{CONFIGS}/{QWEN}": file.read_text()})
    return json.loads(file.read_text())


def test_a_changed_entry_gives_the_documented_plan(tmp_path, vllm):
    vllm["1"]["num_stages"] += 1
    write(tmp_path, {f"{CONFIGS}/{QWEN}": json.dumps(vllm | {"triton_version": "3.6"}), "README.md": "Faster."})
    text, done = plan(tmp_path)
    assert f"```yaml\n{text[text.index('cases:') :]}```" in (ROOT / "docs/auto.md").read_text()
    assert [(row["experts"], row["intermediate"], row["tokens"]) for row in done.rows[:2]] == [
        (128, 768, 1),
        (128, 768, 2),
    ]
    assert "4 cases: roughly 1 minute" in done.stderr


def test_a_new_file_gives_all_its_sizes_and_an_edited_plan_is_kept(tmp_path, vllm):
    name = "E=256,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    write(tmp_path, {f"{CONFIGS}/{name}": json.dumps(vllm)})
    text, _ = plan(tmp_path, "--serving")
    layer = {"model": "deepseek-v3", "tp": 8, "format": "fp8-block", "backend": "vllm-triton"}
    assert entries(text, "Changed") == [layer | {"tokens": sorted(map(int, vllm))}]
    assert (len(entries(text, "Control")), "There is no serving case" in text) == (1, True)
    write(tmp_path, {"results/plan/auto.yaml": "mine"})
    assert plan(tmp_path, "--serving")[0] == "mine"
    assert (tmp_path / "results/plan/auto-2.yaml").read_text() == text


def test_a_removed_entry_changes_its_size_and_set_reaches_the_kinds_that_have_the_key(tmp_path, vllm):
    table = {size: entry for size, entry in vllm.items() if size != "512"}
    write(tmp_path, {f"{CONFIGS}/{QWEN}": json.dumps(table)})
    text, done = plan(tmp_path, "--serving", "--set", "padding=0.5", "--set", "temperature=1")
    assert [entry["tokens"] for entry in entries(text, "Changed")] == [[512]]
    (served,) = entries(text, "Served")
    assert (served["server"], served["input_tokens"], served["server_args"][-1]) == ("vllm", 512, "triton")
    assert {(row["kind"], row.get("padding"), row.get("temperature")) for row in done.rows} == {
        ("kernel", 0.5, None),
        ("serving", None, 1),
    }


def test_a_file_that_was_only_reformatted_leaves_nothing_to_measure(tmp_path, vllm):
    write(tmp_path, {f"{CONFIGS}/{QWEN}": json.dumps(vllm)})
    done = moebench(tmp_path, "ab", "auto")
    assert (done.status, "the same tiles as before" in done.stderr, (tmp_path / "results").exists()) == (1, True, False)


def test_a_file_of_the_emulation_is_measured_with_it(tmp_path, vllm):
    name = "E=128,N=384,device_name=AMD_Instinct_MI350X,dtype=nvfp4_emulation.json"
    text, done = plan(write(tmp_path, {f"{CONFIGS}/{name}": '{"8": {"fc1": {}, "fc2": {}}}'}))
    assert [(entry["format"], entry["backend"]) for entry in entries(text, "Changed")] == [("nvfp4", "vllm-emulation")]
    assert (done.rows[0]["experts"], done.rows[0]["intermediate"], done.rows[1]["backend"]) == (128, 384, "vllm-triton")


@pytest.mark.parametrize("path", [QWEN, f"tuned/configs/{QWEN}", f"vllm/{QWEN}", f"triton_3_6_0/{QWEN}"])
def test_a_file_that_a_tuner_left_elsewhere_is_no_change(tmp_path, vllm, path):
    done = moebench(write(tmp_path, {path: json.dumps(vllm)}), "ab", "auto", "--dry-run")
    assert (done.status, f"{path} is not in the folder where vllm-triton looks" in done.stderr) == (1, True)


def test_a_control_is_reached_by_no_other_change():
    def choice(format, *tokens):
        return Choice("", {"format": format}, list(tokens))

    changed = [choice("bf16", 1), choice("bf16", 2), choice("int8", 1)]
    of_tuned = Plan(changed, [choice("bf16", 2, 8), choice("bf16", 1), choice("int8", 8)])
    of_code = Plan([choice("int8", 32)], [choice("bf16", 32), choice("nvfp4", 32)])
    assert merge_plans(of_tuned, of_code).controls == [choice("bf16", 8), choice("nvfp4", 32)]


def test_the_names_of_tuned_files_give_their_layers(need):
    folder = Path(os.environ.get("MOEBENCH_TEST_VLLM", "missing"), NEW, CONFIGS)
    need(folder.exists(), "vLLM's source (.ci/install-vllm, MOEBENCH_TEST_VLLM)")
    files = {file.name: tuned_file(file.name) for file in folder.glob("*.json")}
    assert len(files) > 300
    assert {name.split(",", 3)[-1].removesuffix(".json") for name, file in files.items() if not file.keys} == {
        *("dtype=bf16", "dtype=float8", "block_shape=[128,128]", "dtype=int8_w8a8,block_shape=[128,128]"),
        *("dtype=fp8_w8a8,block_shape=[32,32]", "dtype=fp8_w8a8,block_shape=[64,64]"),
        "dtype=int4_w4a16,backend=flydsl",
    }
    assert files[QWEN].is_read_on("NVIDIA H200 NVL", folder)
    assert not files[QWEN].is_read_on("NVIDIA H100 80GB HBM3", folder)
    name = "hopper,H=4096,I=7168,E=8,top_k=2,format=fp8-block,device_name=NVIDIA_H200.json"
    own = tuned_file(f"moebench/kernels/tuned/{name}")
    assert own.keys == {"model": "mixtral-8x7b", "tp": 2, "format": "fp8-block"}
    assert [own.is_read_on(device, ROOT) for device in ("NVIDIA H100 PCIe", "NVIDIA B200")] == [True, False]


def test_the_probe_finds_the_format_and_the_size_that_reach_a_changed_line(tmp_path):
    paths = "def wide(tokens):\n    pass\n\ndef narrow(tokens):\n    if tokens > 8:\n        tokens = 1\n"
    commit(tmp_path, {"k.py": BY_FORMAT, "paths.py": paths, "unused.py": "def f(): return 1"})
    write(tmp_path, {"paths.py": paths.replace("= 1", "= 2"), "unused.py": "def f(): return 2"})
    text, done = plan(tmp_path, "--set", "backend=k.py:Kernel")
    formats = [entry["format"] for entry in entries(text, "Changed: at tokens=64, it runs what changed in paths.py")]
    assert [(entry["format"], entry["tokens"]) for entry in entries(text, "Changed: it fails")] == [("bf16", [1])]
    assert (len(formats), "bf16" in formats) == (7, False)
    assert "No probe reached what changed in unused.py" in text
    assert {row["backend"] for row in done.rows} == {"k.py:Kernel", "torch"}


def test_a_changed_constant_is_measured_and_resumed_without_a_scenario(tmp_path):
    commit(
        tmp_path,
        {"k.py": kernel("from limits import MOST", after="out *= 1 + (len(x) > MOST)"), "limits.py": "MOST = 99"},
    )
    write(tmp_path, {"limits.py": "MOST = 32"})
    words = ("ab", "auto", "--set", "tokens=[8, 64]", "--budget", "0.001", "--out", "kept", "--to", "json")
    done = moebench(tmp_path, *words)
    assert (done.status, [row["tokens"] for row in done.rows if row["verdict"] == "broke"]) == (3, [64])
    assert {row["backend"] for row in done.rows} == {"k.py:fused_moe", "torch"}
    assert "it loads limits.py" in done.json["scenarios"]["kept/auto.yaml"]
    again = moebench(tmp_path, *words, "--resume")
    assert (again.status, "Probing" in again.stderr, list(again.by("case"))) == (3, False, list(done.by("case")))


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (["z/k.py"], ["z/k.py", "a.py", "b.py", "c.py"]),
        (["z/helper.py"], ["z/k.py", "a.py", "b.py", "c.py"]),
        (["a.py", "b.py", "d.py", "e.py", "z/k.py"], ["a.py", "b.py", "d.py", "e.py", "z/k.py"]),
    ],
)
def test_among_many_kernels_those_nearest_to_the_change_are_probed(tmp_path, changed, expected):
    files = dict.fromkeys(["a.py", "b.py", "c.py", "d.py", "e.py", "z/k.py"], kernel())
    found = backends_in(write(tmp_path, files), files, changed)
    assert (found[0], sorted(found)) == ("z/k.py:fused_moe", sorted(f"{path}:fused_moe" for path in expected))


@pytest.mark.parametrize(
    ("path", "text", "is_kernel"),
    [
        ("pk/__init__.py", "from .impl import (\n    run as fused_moe,\n)\n", True),
        ("k.py", "fused_moe: Callable = compile(run)\n", True),
        ("k.py", "class fused_moe:\n    pass\n", True),
        ("pk/__init__.py", "from .impl import fused_moe  # known as fused_moe\n", False),  # impl.py is found
        ("bench.py", "from pk import run as fused_moe\n", False),
        ("k.py", "def fused_moe_kernel():\n    fused_moe = 1\n", False),
    ],
)
def test_a_kernel_is_found_however_it_gets_its_name(tmp_path, path, text, is_kernel):
    assert backends_in(write(tmp_path, {path: text}), [path], []) == [f"{path}:fused_moe"] * is_kernel


def test_the_base_runs_a_renamed_kernel_under_its_former_name(tmp_path):
    commit(tmp_path, {"old.py": kernel()})
    (tmp_path / "old.py").unlink()
    write(tmp_path, {"new name.py": kernel(after="out *= 2")})
    done = moebench(tmp_path, "ab", "auto", "--set", "tokens=1", "--budget", "0.001", "--to", "json")
    row = done.by("backend")["new name.py:fused_moe"]
    assert (row["base_status"], row["pr_status"], done.status, "old.py" in done.stderr) == ("ok", "wrong", 3, False)


@pytest.mark.parametrize(
    ("files", "words", "status", "cause"),
    [
        ({"k.py": kernel()}, ["auto"], 1, "k.py is new, so both sides would run the PR's copy"),
        ({}, ["auto"], 1, "the same files"),
        ({"a.py": "# why"}, ["auto"], 1, "No code differs in a.py"),
        ({"a.py": "print(1)"}, ["auto"], 2, "--set backend="),
        ({}, ["quick", "--serving"], 2, "the scenario `auto`"),
        ({}, ["auto", "--ray", "auto"], 2, "--dry-run"),
    ],
)
def test_what_cannot_be_planned_is_explained(tmp_path, files, words, status, cause):
    commit(tmp_path, {"a.py": ""})
    done = moebench(write(tmp_path, files), "ab", *words)
    assert (done.status, cause in done.stderr) == (status, True)


SGLANG_CONFIGS = "python/sglang/srt/layers/moe/moe_runner/triton_utils/configs"
FUSED = "E=257,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128]"
TILES = {str(size): {"BLOCK_SIZE_M": 16, "num_stages": 3} for size in (1, 8, 64)}


def sglang_file(folder, end="", **changes):
    table = TILES | {size[1:]: TILES[size[1:]] | entry for size, entry in changes.items()}
    return {f"{SGLANG_CONFIGS}/{folder}/{FUSED}{end}.json": json.dumps(table)}


def test_sglangs_two_files_give_one_case_for_the_sizes_that_they_change(tmp_path):
    commit(tmp_path, {"python/sglang/__init__.py": ""} | sglang_file("triton_3_2_0"))
    write(tmp_path, sglang_file("triton_3_6_0", _1={"num_stages": 2}))
    write(tmp_path, sglang_file("triton_3_6_0", "_down", _64={"USE_TMA": True}))
    text, done = plan(tmp_path)
    layer = {"model": "deepseek-v3", "tp": 8, "experts": 257, "top_k": 9, "format": "fp8-block"}
    assert entries(text, "Changed") == [layer | {"backend": "sglang-triton", "tokens": [1, 64]}]
    assert [entry["tokens"] for entry in entries(text, "Control")] == [[8]]
    assert (done.rows[0]["hidden"], done.rows[0]["intermediate"], done.rows[0]["experts"]) == (7168, 256, 257)


@pytest.mark.parametrize(("triton", "is_read"), [("3.9.0", True), ("3.10.0", False), ("3.1.0", False)])
def test_sglang_reads_the_file_of_its_own_triton_or_else_the_newest(tmp_path, triton, is_read):
    for side, changes in (("base", {}), ("pr", {"_8": {"num_stages": 2}})):
        write(tmp_path / side, sglang_file("triton_3_9_0", **changes) | sglang_file("triton_3_10_0"))
    (path,), found = sglang_file("triton_3_9_0"), Plan()
    add_tuned(found, tuned_file(path), "sglang-triton", tmp_path / "base", tmp_path / "pr", triton)
    assert [choice.tokens for choice in found.changed] == [[8]] * is_read
    assert ["SGLang takes the one in triton_3_10_0" in note for note in found.notes] == [True] * (not is_read)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("\ufeff" + json.dumps(TILES), [1, 8, 64]),
        (json.dumps(TILES | {"triton_version": "3.6.0"}), [1, 8, 64]),
        (json.dumps(TILES)[:-1] + ', "8": {"BLOCK_SIZE_M": 32}}', [8]),
    ],
)
def test_a_tuned_file_is_read_as_its_engine_reads_it(tmp_path, text, tokens):
    (path,), found = sglang_file("triton_3_6_0"), Plan()
    sides = write(tmp_path / "base", sglang_file("triton_3_6_0")), write(tmp_path / "pr", {path: text})
    add_tuned(found, tuned_file(path), "sglang-triton", *sides)
    assert [choice.tokens for choice in found.changed] == [tokens]


@pytest.mark.parametrize(
    ("folder", "shape", "right"), [("triton_3_6_0", "128,128", "128, 128"), ("configs", "128, 128", "128,128")]
)
def test_a_file_named_as_the_other_engine_names_it_is_left_out(tmp_path, folder, shape, right):
    path, found = f"{folder}/{FUSED.replace('128, 128', shape)}.json", Plan()
    add_tuned(found, tuned_file(path), "any", tmp_path / "base", write(tmp_path / "pr", {path: json.dumps(TILES)}))
    assert (found.changed, found.notes[0].endswith(f"looks for {FUSED.replace('128, 128', right)}.json.")) == ([], True)


def test_a_serving_case_gets_sglangs_own_flags():
    keys = {"model": "qwen3-30b-a3b", "format": "bf16", "backend": "sglang-triton"}
    found = Plan([Choice("changed", keys, [8], 8)])
    add_serving(found, gpu=True)
    assert found.changed[-1].keys["server_args"] == ["--context-length", 8192, "--moe-runner-backend", "triton"]
