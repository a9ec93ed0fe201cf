"""`moebench run` with real worker processes."""

import json
import signal
import subprocess
import sys
import venv

import pytest
from commands import SMALL, as_process, is_gone, kernel, moebench, start, wait_for, write

import moebench as package

CONTRACT_KEYS = {
    *("case", "backend", "format", "tokens", "hidden", "intermediate", "experts", "top_k"),
    *("status", "phase", "reason", "time_us", "error"),
}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick")
    return folder, as_process(folder, "run", "--set", "kind=kernel", "--to", "json")


def test_quick_is_checked_timed_stored_and_shown_again(quick):
    folder, done = quick
    assert (done.status, len(done.by("case"))) == (0, 9)
    for row in done.rows:
        assert row.keys() >= CONTRACT_KEYS
        assert (row["status"], row["backend"], row["timing"]) == ("ok", "torch", "eager")
        assert 0 < row["error"] < 0.03
        assert row["tflop_per_s"] == pytest.approx(6 * 256 * 128 * 2 * row["tokens"] / row["time_us"] / 1e6)
        assert sum(launch["count"] for launch in row["launches"]) > 3
    one = done.by("case")["tiny bf16 torch tokens=1"]  # two of eight experts, and the token in and out
    assert one["tb_per_s"] == pytest.approx((2 * 3 * 256 * 128 * 2 + 2 * 256 * 2) / one["time_us"] / 1e6)

    (run,) = (folder / "results").iterdir()
    assert (run / ".gitignore").read_text() == "*\n"
    assert (run / "latency.png").exists()
    assert moebench(folder, "report", run, "--to", "json").json == done.json
    assert list(package.load(run)["time_us"]) == [row["time_us"] for row in done.rows]
    assert {row["verdict"] for row in moebench(folder, "compare", run, run, "--to", "json").rows} == {"unresolved"}
    assert run.name in moebench(folder, "list").stdout
    assert moebench(folder, "run", "--out", run).status == 2


def test_every_kind_of_failure_is_a_row_and_the_sweep_goes_on(tmp_path):
    faults = """\
if len(x) == 7: import ctypes; print("last words", flush=True); ctypes.string_at(0)
    if len(x) == 6: time.sleep(600)
    if len(x) == 5: torch.empty(2**50)
    if len(x) == 4: os.write(1, b'{"reply": {}}\\n' * 50_000); raise SystemExit(0)
    if len(x) == 3: w1.zero_()
    if len(x) == 2: raise NotImplementedError("needs an odd count")"""
    files = {"k.py": kernel(before=faults), "broken.py": "import torch\ntorch.no_such_thing\n"}
    scenario = f"""{SMALL}timeout: 2
cases:
  - {{backend: "k.py:fused_moe", tokens: [1, 2, 3, 4, 5, 6, 7]}}
  - {{name: broken, backend: "broken.py:f"}}
  - {{name: absent, backend: "no_such_module:f"}}
  - {{name: function, backend: "k.py:fused_moe", format: int4-g32}}
  - {{name: misfit, format: fp8-block}}
  - {{name: huge, experts: 1000000, hidden: 1000000}}
"""
    write(tmp_path / "bench", files | {"s.yaml": scenario})

    done = moebench(tmp_path, "run", "bench/s.yaml", "--to", "json")

    assert done.status == 3
    expected = [
        ("ok", None, ""),
        ("skipped", "eager", "needs an odd count"),
        ("wrong", "eager", "changed its weights w1"),
        ("crashed", "eager", "SystemExit"),
        ("crashed", "eager", "allocate"),
        ("timeout", "eager", "10 s"),
        ("crashed", "eager", "SIGSEGV"),
        ("crashed", "import", "AttributeError: module 'torch' has no attribute 'no_such_thing'"),
        ("skipped", "import", "not installed"),
        ("skipped", "load", "write a class"),
        ("skipped", None, "multiple of 128"),
        ("skipped", None, "not enough memory"),
    ]
    for row, (status, phase, cause) in zip(done.rows, expected, strict=True):
        assert (row["status"], row["phase"], row["time_us"] is not None) == (status, phase, status == "ok"), row
        assert cause in (row["reason"] or "")
    assert done.rows[6]["log"].startswith("last words")
    assert "fused_moe" in done.rows[5]["log"]  # where it hung
    assert "\0" not in done.rows[3]["log"] + done.rows[4]["log"]


def test_a_killed_run_keeps_its_records_leaves_no_process_and_resumes(tmp_path):
    hang = """\
open("calls", "a").write(f"{len(x)}\\n")
    if len(x) == 3 and os.path.exists("hang"):
        child = subprocess.Popen(["sleep", "600"])
        open("pids", "w").write(f"{os.getpid()} {child.pid}"); child.wait()"""
    scenario = SMALL + "backend: k.py:fused_moe\ntokens: [1, 2, 3, 4]"
    write(
        tmp_path,
        {"k.py": kernel("import subprocess, part", hang), "part.py": "", "s.yaml": scenario, "hang": "", "pids": ""},
    )
    process = start(tmp_path, "run", "s.yaml", "--set", "seed=1", "--out", "run")
    wait_for((tmp_path / "pids").read_text)
    second = moebench(tmp_path, "run", "--out", "run", "--resume")
    assert (second.status, "another moebench is writing to run" in second.stderr) == (2, True)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    if sys.platform == "linux":
        wait_for(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()), 10)
    records = tmp_path / "run/records.jsonl"
    kept = records.read_text()
    assert [json.loads(line)["case"][-8:] for line in kept.splitlines()] == ["tokens=1", "tokens=2"]
    assert [row["status"] for row in moebench(tmp_path, "report", "run", "--to", "json").rows] == [
        "ok",
        "ok",
        None,
        None,
    ]

    records.write_text(kept + '{"case": "torn')
    (tmp_path / "hang").unlink()
    edited = moebench(write(tmp_path, {"part.py": "# edited"}), "run", "--out", "run", "--resume")
    assert (edited.status, "part.py has changed" in edited.stderr) == (2, True)
    write(tmp_path, {"part.py": "", "calls": ""})
    done = moebench(tmp_path, "run", "--out", "run", "--resume", "--set", "timeout=300", "--to", "json")

    assert (done.status, [row["status"] for row in done.rows]) == (0, ["ok"] * 4)
    assert set((tmp_path / "calls").read_text().split()) == {"3", "4"}
    assert records.read_text().startswith(kept)
    refused = moebench(tmp_path, "run", "--set", "tokens=[1,2,3]", "--out", "run", "--resume")
    assert (refused.status, "tokens=4' is gone" in refused.stderr) == (2, True)


def test_a_class_gets_packed_weights_in_any_format_and_shard(tmp_path):
    source = """
class Kernel:
    quantizes_activations = False

    def __init__(self, experts):
        assert experts.w1.dequantize().shape == (2, 256, 128)
        self.weights = experts.w1.dequantize(), experts.w2.dequantize()

    def __call__(self, x, topk_weights, topk_ids):
        assert topk_ids.dtype == torch.int32 and topk_weights.dtype == torch.float32
        return right(x, *self.weights, topk_weights, topk_ids)
"""
    sizes = "hidden: 128\nintermediate: 256\nexperts: 4\ntop_k: 3\ntp: 2\nep: 2\ntokens: 5\n"
    write(
        tmp_path, {"k.py": kernel() + source, "s.yaml": sizes + "backend: k:Kernel\nformat: [fp16, int4_w4a16, nvfp4]"}
    )
    rows = moebench(tmp_path, "run", "s.yaml", "--to", "json").by("format")
    assert {name: (row["status"], row["declared"]) for name, row in rows.items()} == {
        "fp16": ("ok", None),
        "int4-g128": ("ok", None),
        "nvfp4": ("ok", "activations stay in 16 bits"),
    }


def test_checkpoints_run_in_their_own_format(tmp_path, shared_data):
    names = {"awq_int4_g128": "int4-g128-asym", "ct_nvfp4_w4a4": "nvfp4", "gptoss_mxfp4": "mxfp4-a16"}
    models = ", ".join(str(shared_data / "checkpoints" / name) for name in names)
    write(tmp_path, {"s.yaml": f"model: [{models}]\ntokens: 4\nlayer: 0"})
    rows = moebench(tmp_path, "run", "s.yaml", "--to", "json").rows
    assert {row["model"]: (row["format"], row["status"], row["weights"]) for row in rows} == {
        name: (format, "ok", "checkpoint") for name, format in names.items()
    }


def test_when_no_case_runs_the_status_is_1(tmp_path):
    done = moebench(tmp_path, "run", "--set", "backend=triton", "--set", "kind=kernel", "--to", "json")
    assert (done.status, {row["status"] for row in done.rows}) == (1, {"skipped"})
    assert "doctor" in done.stderr


def test_a_dry_run_and_a_typo_start_nothing(tmp_path):
    done = moebench(tmp_path, "run", "versus-vllm", "--dry-run", "--to", "json")
    assert (done.status, len(done.by("case"))) == (0, 126)
    assert {(row["time_us"], row["status"]) for row in done.rows} == {(None, None)}
    typo = moebench(write(tmp_path, {"s.yaml": "model: tiny\ntokesn: 1"}), "run", "s.yaml")
    assert (typo.status, typo.stderr) == (2, "Error: s.yaml:2: unknown key 'tokesn'. Did you mean 'tokens'?\n")
    assert not (tmp_path / "results").exists()


def test_an_interpreter_without_torch_is_named_without_a_traceback(tmp_path):
    venv.create(tmp_path / "bare")
    done = moebench(tmp_path, "run", "--set", "kind=kernel", "--python", "bare")
    assert (done.status, "bare/bin/python, has no torch" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_doctor_gives_each_backend_its_real_cause(tmp_path):
    write(
        tmp_path,
        {"site/vllm/__init__.py": "raise AttributeError('built for another torch')", "site/transformers.py": ""},
    )
    lines = moebench(tmp_path, "doctor", env={"PYTHONPATH": str(tmp_path / "site")}).stdout.partition("Backends\n")[2]
    verdicts = dict(line.split(maxsplit=1) for line in lines.splitlines())
    assert verdicts["torch"] == "ok"
    assert verdicts["triton"].startswith("skipped")
    assert verdicts["vllm"] == "crashed (import): AttributeError: built for another torch"


def test_help_imports_nothing_heavy():
    code = "import sys, moebench.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "pydantic", "matplotlib", "scipy", "rich", "yaml"}.intersection(modules)


def test_an_interpreter_that_cannot_start_is_named(tmp_path):
    write(tmp_path, {"python": "#!/no/such/file\n", "s.yaml": SMALL})
    (tmp_path / "python").chmod(0o755)
    done = moebench(tmp_path, "run", "s.yaml", "--python", "./python")
    assert (done.status, "cannot start" in done.stderr, "Check the interpreter" in done.stderr) == (1, True, True)


def test_a_resumed_run_keeps_a_longer_timeout_in_its_command(tmp_path):
    write(tmp_path, {"s.yaml": f"{SMALL}backend: torch\ntokens: 1\n"})
    moebench(tmp_path, "run", "s.yaml", "--out", "run", "--set", "timeout=200")
    for words in (["--set", "timeout=300"], ["--set", "timeout=100"]):
        done = moebench(tmp_path, "run", "--out", "run", "--resume", *words, "--to", "json")
        assert done.json["command"] == "moebench run s.yaml --set timeout=300"
        assert done.json == moebench(tmp_path, "report", "run", "--to", "json").json
    assert '"timeout": 300' in (tmp_path / "run/run.json").read_text()
