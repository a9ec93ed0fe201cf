"""The backend and the tuner against SGLang's real source, on the stand-in for an H200."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from backends import sglang_probes as probes
from backends import sglang_standin
from commands import write
from tuning import forks
from tuning.command import tune
from tuning.surface import spec_of, survey_of

from moebench.auto.tuned import tuned_file
from moebench.backends import sglang as backend
from moebench.tuning.sglang_space import SglangSpace
from moebench.tuning.vllm_space import K, M, N, VllmSpace

pytestmark = pytest.mark.xdist_group("sglang")
SMALL, WIDE = (2, 64, 32), (4, 256, 256)  # experts, hidden, intermediate
A16, GATES = "activations stay in 16 bits", "up takes gate's global scale"
MERGED = "gate and up are requantized to the larger scale; all experts take the largest activation scale"


@pytest.fixture(scope="module")
def worker(need, tmp_path_factory):
    own, common = (Path(os.environ.get(f"MOEBENCH_TEST_{name}", "missing")) for name in ("SGLANG", "VLLM"))
    need((own / "installed").exists(), "SGLang's source (.ci/install-sglang, MOEBENCH_TEST_SGLANG)")
    need((common / "installed").exists(), "what SGLang imports (.ci/install-vllm, MOEBENCH_TEST_VLLM)")
    setup = [str(own), str(common / "common")], str(tmp_path_factory.mktemp("sglang"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), sglang_standin.install, setup) as pool:
        with mock.patch.dict(os.environ, sglang_standin.VARIABLES):
            assert pool.submit(probes.start).result() in backend.KNOWN_VERSIONS
        yield pool
        pool.submit(os._exit, 0)  # an orderly exit takes seconds


@pytest.fixture
def ask(worker):
    return lambda probe, *arguments, **keywords: worker.submit(probe, *arguments, **keywords).result()


def assert_right(facts):
    assert (facts["wrong"], facts["inputs_kept"], facts["phases"]) == (None, True, ["convert"])


@pytest.mark.parametrize(
    ("variant", "format", "sizes", "tp", "ep", "kernel", "declared"),
    [
        (None, "bf16", SMALL, 2, 2, "triton (UnquantizedFusedMoEMethod)", None),
        (None, "fp8-block", (2, 256, 128), 2, 1, "triton (Fp8MoEMethod)", None),
        (None, "fp8-channel", SMALL, 1, 2, "triton (CompressedTensorsW8A8Fp8MoE)", None),
        (None, "fp8-tensor", SMALL, 1, 1, "triton (CompressedTensorsW8A8Fp8MoE)", MERGED),
        (None, "int8", SMALL, 1, 1, "triton (W8A8Int8MoEMethod)", None),
        (None, "int8-a16", WIDE, 1, 1, "marlin (CompressedTensorsWNA16MoE)", None),
        (None, "int4-g32", WIDE, 2, 1, "marlin (CompressedTensorsWNA16MoE)", None),
        ("marlin", "int4-g128-asym", WIDE, 1, 2, "marlin (AWQMoEScheme)", None),
        ("triton", "int4-g32-asym", (2, 128, 64), 2, 1, "triton (MoeWNA16Method)", None),
        (None, "nvfp4", WIDE, 1, 1, "marlin (ModelOptNvFp4FusedMoEMethod)", f"{A16}; {GATES}"),
        ("marlin", "mxfp4", WIDE, 2, 1, "marlin (Mxfp4MoEMethod)", A16),
    ],
)
def test_a_shard_matches_the_reference(ask, variant, format, sizes, tp, ep, kernel, declared):
    facts = ask(probes.run, variant, format, 4, sizes, tp=tp, ep=ep)
    assert_right(facts)
    assert (facts["choice"].kernel, facts["parallel"], facts["declared"]) == (kernel, (tp, ep), declared)
    assert facts["choice"].tuned_file is None
    assert facts["wrong_if_undeclared"] or not declared


@pytest.mark.parametrize(
    "variant", ["geglu", "relu2", "swiglu-clamp", "swiglu-step", "swigluoai", "situ", "gpt-oss", "llama4"]
)
def test_an_activation_matches_the_reference(ask, variant):
    assert_right(ask(probes.run, "triton", "bf16", 2, SMALL, variant))


def test_gpt_oss_is_padded_for_marlin(ask):
    assert_right(ask(probes.run, "marlin", "mxfp4-a16", 2, (4, 320, 160), "gpt-oss"))


def test_a_block_has_plain_torch_calls_around_the_layer(ask):
    assert ask(probes.run_block, "qwen3-30b-a3b") == ("ok", None)


def test_a_fault_in_a_declared_step_is_still_wrong(ask):
    assert "relative error" in ask(probes.run_with_smallest_input_scale)["wrong"]


@pytest.mark.parametrize(
    ("variant", "format", "extra", "reason"),
    [
        ("marlin", "bf16", None, "ignored the request for the MoE runner marlin and chose triton"),
        ("marlin", "fp8-block", None, "Fp8MoEMethod has no kernel for the MoE runner marlin"),
        ("deep-gemm", "fp8-block", None, "needs sgl-deep-gemm"),
        ("tritn", "bf16", None, "no MoE runner tritn. It has auto, deep_gemm, triton"),
        (None, "mxfp6-e2m3", None, "SGLang refuses this: Unsupported"),
        (None, "fp8-block-a16", None, "no MoE scheme for fp8-block-a16"),
        (None, "int4-g32-fp8", None, "requires group_size=128, got 32"),
        ("marlin", "fp8-channel", None, "SGLang refuses this: compressed-tensors FP8 MoE supports"),
        (None, "int4-g128", "relu2", "SGLang refuses this: Only"),
        (None, "bf16", "relu", "lacks the activation relu"),
    ],
)
def test_what_it_does_not_serve_is_skipped(ask, variant, format, extra, reason):
    with pytest.raises(NotImplementedError, match=reason):
        ask(probes.run, variant, format, 2, WIDE, extra)


def test_padding_never_reaches_a_kernel_that_would_misread_it(ask):
    with pytest.raises(NotImplementedError, match="ids of -1 only with expert parallelism"):
        ask(probes.run_padded)


def test_a_changed_interface_is_a_crash_that_names_the_known_versions(ask):
    target, error = "sglang.srt.layers.quantization.fp8.Fp8MoEMethod.create_weights", TypeError("a new argument")
    with pytest.raises(RuntimeError, match=r"a new argument\. This is SGLang 9\.0, .* 0\.5\.17 and 1\.0\.1"):
        ask(probes.run_broken, target, error, "9.0")
    with pytest.raises(TypeError):
        ask(probes.run_broken, target, error, "1.0.1")


@pytest.mark.parametrize("format", ["bf16", "int4-g128"])
def test_closing_frees_the_weights(ask, format):
    count, live = ask(probes.live_after_close, format)
    assert (count >= 2, live) == (True, 0)


@pytest.mark.parametrize(
    ("format", "sizes"),
    [
        ("fp8-block", (3, 128, 128)),
        ("fp8-channel", SMALL),
        ("fp8-tensor", SMALL),
        ("int8", SMALL),
        ("int4-g128", (3, 128, 128)),
    ],
)
def test_sglang_launches_what_the_two_files_say_and_auto_reads_their_names(ask, tmp_path, format, sizes):
    has_tma = format == "fp8-block"
    space = SglangSpace(spec_of((128, 128, 2, 2)), survey_of(up_tma=False, down_tma=has_tma))
    entry = space.fitted({M: 16, N: 64, K: 64, f"down_{N}": 128, f"down_{K}": 32, "down_USE_TMA": True}, 2)
    survey, facts = ask(probes.run_with_table, str(tmp_path), {2: entry}, format, 2, sizes)
    assert_right(facts)
    choice, (up, down) = facts["choice"], sorted(tmp_path.rglob("*.json"))
    assert (choice.tuned_file, choice.notes) == (str(up), (f"also read {down.parent.name}/{down.name}",))
    assert choice.other_tuned_files == (str(down),)
    assert (choice.config[N], choice.config["down"][N], "USE_TMA" in choice.config["down"]) == (64, 128, has_tma)
    assert (survey.steps, survey.keys, survey.facts["down_tma"]) == ([(1, entry)], [2], has_tma)
    assert ("default runner for this format is marlin" in (survey.warning or "")) == (format == "int4-g128")
    keys = tuned_file(str(down.relative_to(tmp_path))).keys
    assert (keys["format"], keys["experts"], keys["intermediate"]) == (format, sizes[0], sizes[2])


def test_tune_writes_a_file_for_each_projection_and_sglang_loads_them(worker, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(VllmSpace, "axes", lambda *arguments: {N: (32, 64)})  # few trials
    monkeypatch.setattr(VllmSpace, "seeds", lambda *arguments: [])
    write(tmp_path, {"s.yaml": "experts: 2\ntop_k: 1\nhidden: 64\nintermediate: 32\nformat: fp8-tensor\ntokens: 1\n"})
    server, python = forks.listen(tmp_path_factory.mktemp("forks"))
    serving = worker.submit(forks.serve, server, probes.pretend)
    try:
        done = tune(
            "s.yaml", "--backend", "sglang-triton", "--python", python, "--looks", 2, "--out", "a", "--to", "json"
        )
    finally:
        forks.stop(server)
        serving.result()
    assert done.status == 0, done.stderr
    folder = Path("a/configs/configs", f"triton_{done.json['environment']['triton'].replace('.', '_')}")
    stem = "E=2,N=32,device_name=NVIDIA_H200,dtype=fp8_w8a8"
    up, down = (json.loads((folder / f"{stem}{end}.json").read_text()) for end in ("", "_down"))
    assert (up["1"][N], down["1"][N]) == (32, 64)
    assert {size: entry[M] for size, entry in up.items()} == {size: entry[M] for size, entry in down.items()}
    (row,) = done.rows  # the made-up clock counts what was launched
    assert (row["verdict"], round(row["base"]), round(row["pr"])) == ("faster", 40, 20)
    (differing,) = (note for note in done.json["notes"] if note.startswith("Loaded files that differ"))
    assert f"{stem}.json" in differing and f"{stem}_down.json" in differing


@pytest.mark.parametrize("has_tma", [False, True])
def test_a_search_tries_tma_only_where_the_kernel_has_it(has_tma):
    space = SglangSpace(spec_of((2048, 768, 128, 8)), survey_of(up_tma=False, down_tma=has_tma))
    start = space.fitted({M: 64, N: 128, K: 64, f"down_{N}": 128, f"down_{K}": 64}, 8)
    around = [space.fitted(config, 8) or {} for config in space.neighbours(start)]
    assert (start | {"down_USE_TMA": True} in around) == has_tma
    assert not any("USE_TMA" in config or f"down_{M}" in config for config in around)


def test_without_sglang_a_case_is_skipped_with_how_to_get_it():
    with pytest.raises(NotImplementedError, match="pip install sglang"):
        backend.load(None)
