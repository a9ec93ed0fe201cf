import json
import os
import sys

import pytest
from commands import commit, write

from moebench.serving import weightless
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import Place, ServerSpec, Unavailable
from moebench.serving.log import find_cause
from moebench.specs import Speculation

ENGINE_DEATH = """\
\x1b[0;36m(EngineCore pid=7)\x1b[0m WARNING 10:00 ImportError: no deep_gemm, going on without
(EngineCore pid=7) ERROR 10:01 [core.py:9] Traceback (most recent call last):
(EngineCore pid=7) ERROR 10:01 [core.py:9]     raise ValueError(message)
(EngineCore pid=7) ERROR 10:01 [core.py:9] torch.OutOfMemoryError: CUDA out of memory.
(APIServer pid=3) Traceback (most recent call last):
(APIServer pid=3) RuntimeError: Engine core initialization failed. See root cause above.
"""
# Starts the paced server in place of vLLM, with the checkout's own step time.
STAND_IN = "import os, sys\nport = sys.argv[sys.argv.index('--port') + 1]\n"
STAND_IN += "os.execv(sys.executable, [sys.executable, '-S', {!r}, '--port', port, '--step', '{}'])\n"


@pytest.fixture
def place(tmp_path):
    write(tmp_path, {"vllm/__init__.py": "", "sglang/__init__.py": "", "build/bin/llama-server": ""})
    (tmp_path / "build/bin/llama-server").chmod(0o755)
    return Place(sys.executable, tmp_path, dict(os.environ), 1234)


def test_vllm_flags(place):
    spec = ServerSpec(
        "vllm",
        "m/n",
        dummy=True,
        speculation=Speculation(method="draft", tokens=3, model="/d", acceptance=1.87),
        arguments=("--x",),
    )
    command = plan_launch(spec, place).command
    assert {"--no-enable-prefix-caching", "dummy", "1234", "127.0.0.1"} < set(command)
    assert command[-1] == "--x"
    assert json.loads(command[command.index("--speculative-config") + 1]) == {
        "method": "draft_model", "model": "/d", "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1.87,
    }  # fmt: skip
    assert "--enable-prefix-caching" in plan_launch(ServerSpec("vllm", "m/n", prefix_cache=True), place).command


@pytest.mark.parametrize(
    ("server", "flag"),
    [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size"), ("{python} s.py {port} --ranks {tp}", "--ranks")],
)
def test_tensor_parallelism_reaches_the_server(place, server, flag):
    command = plan_launch(ServerSpec(server, "m/n", tp=4), place).command
    assert command[command.index(flag) + 1] == "4"


def test_sglang_counts_one_more_draft_token(place):
    launch = plan_launch(
        ServerSpec("sglang", "m/n", speculation=Speculation(method="mtp", tokens=3, acceptance=2.0)), place
    )
    line = " ".join(launch.command)
    assert "--disable-radix-cache --speculative-algorithm NEXTN --speculative-num-draft-tokens 4" in line
    assert "--speculative-num-steps 3 --speculative-eagle-topk 1" in line
    assert (launch.variables, launch.fields) == (
        {"SGLANG_SIMULATE_ACC_LEN": "2.0"},
        {"return_spec_tokens_details": True},
    )


def test_llama_cpp_prefers_the_sides_build_and_has_no_dummy_weights(place):
    assert plan_launch(ServerSpec("llama.cpp", "/m.gguf"), place).program == f"{place.root}/build/bin/llama-server"
    with pytest.raises(Unavailable, match="dummy"):
        plan_launch(ServerSpec("llama.cpp", "/m.gguf", dummy=True), place)


def test_sglang_drafts_a_chain_of_ngrams_and_ignores_the_checkpoints_sampling(place):
    spec = ServerSpec("sglang", "m/n", speculation=Speculation(method="ngram", tokens=3))
    line = " ".join(plan_launch(spec, place).command)
    assert "--speculative-num-draft-tokens 4 --speculative-ngram-max-bfs-breadth 1" in line
    assert "--sampling-defaults openai" in line


def test_llama_cpp_has_synthetic_acceptance_if_its_build_does(place):
    spec = ServerSpec("llama.cpp", "/m.gguf", speculation=Speculation(method="mtp", tokens=3, acceptance=2.5))
    write(place.root, {"build/bin/llama-server": "#!/bin/sh\necho '--spec-synth-len L'"})
    assert plan_launch(spec, place).command[-4:] == ["--spec-draft-n-max", "3", "--spec-synth-len", "2.5"]
    write(place.root, {"build/bin/llama-server": "#!/bin/sh\necho '--spec-draft-n-max N'"})
    with pytest.raises(Unavailable, match="no --spec-synth-len: update it"):
        plan_launch(spec, place)


def test_the_cause_is_the_engines_error_and_not_its_echo():
    cause, log = find_cause(ENGINE_DEATH)
    assert cause == "torch.OutOfMemoryError: CUDA out of memory."
    assert log.endswith(cause)
    assert find_cause("usage: x\nx: error: unrecognized arguments: --y\n")[0] == "x: error: unrecognized arguments: --y"


def test_a_commands_packages_are_those_that_it_runs_or_imports(place):
    write(place.root, {"s.py": "import os\nfrom sglang.srt import x\n", "s.sh": "exec python3 -m vllm.cli $1"})
    commands = ("{python} s.py {port}", "sh s.sh {port}", "{python} -u -m vllm.cli {port}", "true -m /a.gguf {port}")
    found = [plan_launch(ServerSpec(command), place).packages for command in commands]
    assert found == [("sglang",), ("vllm",), ("vllm",), ()]


def test_a_resumed_run_refuses_another_installation_of_its_server(desk):
    main = STAND_IN.format(str(desk.folder / "paced_server.py"), 1)
    write(desk.folder, {"vllm/__init__.py": "", "vllm/entrypoints/cli/main.py": main})
    arguments = ("run", desk.scenario("model: a/b\ninput_tokens: [4, 5]", server="vllm"), "--out", "out")
    assert desk.moebench(*arguments).status == 0
    records = desk.folder / "out/records.jsonl"
    records.write_text(first := records.read_text().splitlines(keepends=True)[0])
    write(desk.folder, {"vllm/configs/tuned.json": "{}"})
    done = desk.moebench(*arguments, "--resume")
    assert (done.status, "the server vllm has changed" in done.stderr, records.read_text()) == (2, True, first)


def test_each_side_starts_the_package_of_its_own_checkout(desk):
    def engine(step):
        main = STAND_IN.format(str(desk.folder / "paced_server.py"), step)
        return {"vllm/__init__.py": "", "vllm/entrypoints/cli/main.py": main}

    commit(desk.folder / "repo", engine(15))
    write(desk.folder / "repo", engine(100))
    scenario = desk.scenario("model: qwen3-30b-a3b\nweights: dummy\nlayers: 4\n", server="vllm")
    done = desk.moebench("ab", scenario, "--repo", "repo", "--launches", 1)
    row = done.by("metric")["tpot_ms"]
    assert row["pr"] > 2 * row["base"]
    assert row["labels"] == ["dummy weights", "4 layers"]
    assert "Each side's server was started from checkout:vllm/__init__.py." in done.json["notes"]


@pytest.mark.parametrize(
    ("preset", "folder"), [("qwen3-30b-a3b", "Qwen3-30B-A3B"), ("qwen3.6-35b-a3b", "Qwen3.6-35B-A3B-NVFP4")]
)
def test_weightless_models_have_the_published_shapes(shared_data, preset, folder):
    def differences(ours, theirs):
        for key in ours.keys() & theirs.keys():
            if isinstance(ours[key], dict):
                yield from differences(ours[key], theirs[key])
            elif ours[key] != theirs[key] and not key.endswith(("token_id", "_version")):
                yield key

    ours = weightless.model_files(preset, None, None, None)["config.json"]
    theirs = json.loads((shared_data / "configs" / folder / "config.json").read_text())
    assert list(differences(ours, theirs)) == []
    assert ours.keys() - theirs.keys() <= {"torch_dtype", "transformers_version"}


def test_the_weightless_tokenizer_counts_a_word_as_a_token():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(weightless.model_files("qwen3-30b-a3b", 4, None, None)["tokenizer.json"]))
    assert tokenizer.get_vocab_size() == 151936
    assert len(set(tokenizer.encode("the world<|image_pad|>t9000").ids)) == 4


@pytest.mark.parametrize("name", ["serving", "serving-dummy"])
def test_shipped_scenarios_plan_four_cases_without_a_download(desk, name):
    rows = desk.moebench("run", name, "--dry-run").rows
    assert [row["speculative"] and row["speculative"]["method"] for row in rows] == [None, "eagle3", None, "mtp"]


@pytest.mark.parametrize(
    ("server", "text", "cause"),
    [
        ("builtin", "", "s.yaml:2: 'model' is missing"),
        ("vlm", "", "Did you mean 'vllm'"),
        ("python serve.py", "", "{port}"),
        ("vllm", "", "'model' is missing"),
        ("vllm", "model: qwen3-30b-a3b", "weights: dummy"),
        ("vllm", "model: a/b\nlayers: 8", "'layers' needs"),
        ("vllm", "model: a/b\nexperts: 8", "'experts' needs"),
        ("vllm", "model: qwen3-30b-a3b\nweights: dummy\nexperts: 4", "takes 8 experts"),
        ("vllm", "model: a/b\ninput_tokens: 400-100", "the shorter first"),
        ("vllm", "model: a/b\nlaunches: 0", "launches"),
        ("vllm", "model: a/b\nspeculative: eagle3", "needs a draft model"),
        ("vllm", "model: a/b\nspeculative: {method: eagle}", "Did you mean 'eagle3'"),
        ("vllm", "model: a/b\nspeculative: {method: mtp, token: 2}", "Did you mean 'tokens'"),
        ("vllm", "model: a/b\nspeculative: {method: mtp, acceptance: 9}", "needs more than 3"),
        ("vllm", "model: a/b\nserver_args: [--port, 1]", "free loopback port"),
        ("vllm", "model: a/b\nserver_args: --api-key hunter22", "in the environment"),
        ("vllm", "model: a/b\nprompts: gone.jsonl", "does not exist"),
        ("vllm", "model: a/b\nimage: 0x5", "pixels"),
        ("vllm", "model: a/b\nconcurrency: 0", "concurrency"),
        ("http://me:secret@127.0.0.1:1", "", "MOEBENCH_API_KEY"),
        ("http://127.0.0.1:port", "", "ort"),
        ("http://127.0.0.1:1", "server_args: [--x]", "already running"),
    ],
)
def test_mistakes_in_a_scenario_are_named(desk, server, text, cause):
    done = desk.moebench("run", desk.scenario(text, server=server), "--dry-run")
    assert done.status == 2
    assert cause in done.stderr


def test_a_remote_hosts_name_is_not_shown(desk):
    done = desk.moebench("run", desk.scenario(server="http://gpu7.example.invalid:8000/v1/"), "--dry-run")
    assert done.rows[0]["server"] == "http://<host>:8000"
    assert "gpu7" not in done.stdout
