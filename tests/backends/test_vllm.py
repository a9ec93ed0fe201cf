"""The backend against the real source of each supported vLLM, on the stand-in for an H200."""

import os
import re

import pytest
from backends import vllm_probes as probes
from backends.vllm_matrix import CT, NEW, OLD, Case, cases

from moebench.formats.facts import NAMES
from moebench.serving.launchers.base import Limits, Place, ServerSpec
from moebench.serving.launchers.vllm import flags
from moebench.specs import Speculation

MOE = "vllm.model_executor.layers.fused_moe"
UNQUANTIZED = f"{MOE}.unquantized_fused_moe_method.UnquantizedFusedMoEMethod"
WIDE = (4, 384, 256)  # Marlin's conversion mistakes gate and up for per-channel when intermediate is one group
TINY = (2, 128, 64)  # experts, hidden, intermediate: the interpreter takes seconds over the int4 kernel

A16, GATES = "activations stay in 16 bits", "up takes gate's global scale"
LARGEST = "all experts take the largest activation scale"
MERGED = f"gate and up are requantized to the larger scale; {LARGEST}"
PRODUCTS = "group scales, and their products with the weights, are rounded to FP8"
MARLIN, CUTLASS, TRITON = "MarlinExperts", "CutlassExpertsFp8", "TritonExperts"
MX_EMULATION = "OCP_MXQuantizationEmulationTritonExperts"

pytestmark = pytest.mark.xdist_group("vllm")


def assert_right(facts):
    assert facts["wrong"] is None
    assert facts["inputs_kept"]
    assert facts["phases"] == ["convert"]


def test_the_version_under_test_is_the_one_loaded(ask, version):
    assert ask(probes.start) == version


@pytest.mark.parametrize(
    ("variant", "format", "tp", "ep", "kernel"),
    [
        (None, "bf16", 2, 1, "TritonExperts"),
        ("triton", "fp16", 1, 2, "TritonExperts"),
        (None, "fp8-block", 2, 1, "TritonExperts"),
        (None, "int4-g128", 2, 1, "MarlinExperts"),
        ("marlin", "int4-g32-asym", 4, 1, "MarlinExperts"),
        (None, "int4-g64", 1, 4, "MarlinExperts"),
    ],
)
def test_a_shard_matches_the_reference(ask, variant, format, tp, ep, kernel):
    sizes = WIDE if kernel == MARLIN else () if format == "fp8-block" else (4, 128, 32)
    facts = ask(probes.run, variant, format, 16, sizes, tp=tp, ep=ep)
    assert_right(facts)
    assert (facts["choice"].kernel, facts["parallel"], facts["declared"]) == (kernel, (tp, ep), None)
    assert facts["choice"].tuned_file is None


@pytest.mark.parametrize(
    ("case", "kernel", "declared"),
    [
        (Case(None, "fp8-tensor", tp=2), CUTLASS, MERGED),
        (Case(None, "fp8-tensor", CT, "scalar", ep=2), CUTLASS, MERGED),
        (Case(None, "fp8-tensor", "modelopt", "vector"), TRITON, MERGED),
        (Case("marlin", "fp8-tensor", "transformers"), MARLIN, f"{A16}; {MERGED.partition(';')[0]}"),
        (Case(None, "fp8-channel", ep=2), CUTLASS, None),
        (Case(None, "int8-a16", tp=2), MARLIN, None),
        (Case(None, "nvfp4", "modelopt", "vector", ep=2), MARLIN, f"{A16}; {GATES}"),
        (Case(None, "nvfp4", CT, "scalar", tp=2), MARLIN, f"{A16}; {GATES}"),
        (Case(None, "nvfp4-a16"), MARLIN, GATES),
        (Case("emulation", "nvfp4"), "Nvfp4QuantizationEmulationTritonExperts", f"{GATES}; {LARGEST}"),
        (Case(None, "mxfp4", tp=2), MARLIN, A16),
        (Case("emulation", "mxfp4", extra="llama4"), MX_EMULATION, None),
        (Case(None, "mxfp4-a16", ep=2), MARLIN, None),
        (Case("marlin", "mxfp4-a16", extra="gpt-oss", tp=2), MARLIN, None),
        (Case("marlin", "mxfp4-a16", "quark", extra="gpt-oss", ep=2), MARLIN, None),
        (Case(None, "bf16", extra="gpt-oss"), TRITON, None),
        (Case(None, "mxfp8"), MARLIN, A16),
        (Case(None, "mxfp4-mxfp8"), MARLIN, A16),
        (Case(None, "int4-g128-fp8"), "CutlassExpertsW4A8Fp8", PRODUCTS),
        (Case(None, "nvfp4", extra="relu2", tp=2), MARLIN, A16),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else "",
)
def test_vllm_computes_what_is_declared(ask, case, kernel, declared):
    outcome, facts = ask(probes.outcome, case)
    assert outcome == "ok"
    assert_right(facts)
    assert (facts["choice"].kernel, facts["declared"]) == (kernel, declared)
    assert facts["wrong_if_undeclared"] == bool(declared)
    assert facts["choice"].notes == (("emulated",) if "Emulation" in kernel else ())


@pytest.mark.parametrize("name", ["geglu", "geglu-tanh", "relu2", "swiglu-clamp", "swiglu-step", "swigluoai", "situ"])
def test_each_activation_is_the_one_that_vllm_computes(workers, name):
    assert_right(workers[NEW].submit(probes.run, None, "bf16", 2, (2, 64, 32), name).result())


@pytest.mark.parametrize(("version", "name"), [(NEW, "relu"), (OLD, "situ")])
def test_an_activation_that_vllm_lacks_is_skipped(ask, name):
    with pytest.raises(NotImplementedError, match=f"lacks the activation {name}"):
        ask(probes.run, None, "bf16", 2, (2, 64, 32), name)


def test_a_fault_in_a_declared_step_is_wrong(workers):
    facts = workers[NEW].submit(probes.run_with_smallest_input_scales).result()
    assert LARGEST in facts["declared"]
    assert facts["wrong"]


@pytest.mark.parametrize(
    "case",
    [
        Case(None, "mxfp6-e2m3"),
        Case(None, "int8-a16", CT),
        Case("emulation", "mxfp4-a16", "quark"),
        Case(None, "mxfp4", ep=2),
        Case(None, "mxfp8", "modelopt"),
        Case(None, "fp8-channel", "modelopt"),
        Case(None, "nvfp4", extra="llama4"),
        Case(None, "mxfp4-mxfp8", extra="swiglu-clamp"),
        Case(None, "mxfp4-a16", extra="relu2"),
    ],
    ids=str,
)
def test_vllms_own_faults_show(ask, version, case):
    assert re.match(case.fault(version) or "ok", ask(probes.outcome, case)[0])


def test_a_skipped_int8_quantizer_is_noted_and_not_declared(ask, version):
    _, facts = ask(probes.outcome, Case(None, "int8"))
    assert_right(facts)
    assert facts["declared"] is None
    assert facts["choice"].notes == (("vLLM leaves the activations unquantized",) if version == OLD else ())


@pytest.mark.parametrize("producer", [CT, "gptq"])
def test_act_order_runs_where_vllm_has_it(ask, version, producer):
    outcome, _ = ask(probes.outcome, Case(None, "int4-g32", producer, extra="act-order"))
    assert re.match("ok" if version == OLD else "skipped: vLLM refuses this", outcome)


def test_mxfp6_from_compressed_tensors_is_skipped(ask):
    assert ask(probes.outcome, Case(None, "mxfp6-e2m3", CT))[0].startswith("skipped: ")


def test_sizes_that_the_kernel_pads(ask):
    assert_right(ask(probes.run, "marlin", "mxfp4-a16", 5, (2, 320, 160), "gpt-oss"))
    assert_right(ask(probes.run, "marlin", "mxfp4-a16", 5, (2, 320, 160), tp=2))


def test_gpt_oss_is_converted_for_triton_kernels(ask):
    assert ask(probes.built_for_gpt_oss) == ("OAITritonMxfp4ExpertsMonolithic", None)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6-e3m2"])
def test_mx_emulation_without_quark_is_skipped(ask, format):
    with pytest.raises(NotImplementedError, match="amd-quark"):
        ask(probes.run_without_quark, "emulation", format)


@pytest.mark.skipif(not os.environ.get("MOEBENCH_TEST_VLLM_MATRIX"), reason="takes minutes")
def test_the_whole_matrix(workers):
    pending = {
        (version, case): workers[version].submit(probes.outcome, case) for case in cases() for version in workers
    }
    outcomes = {key: future.result()[0] for key, future in pending.items()}
    lines = {(version, case): f"{version} {case}: {outcome}" for (version, case), outcome in outcomes.items()}
    print(*lines.values(), sep="\n")
    surprises = [
        lines[version, case]
        for (version, case), outcome in outcomes.items()
        if not re.match(case.fault(version) or "ok|skipped: .", outcome)
    ]
    assert not surprises
    right = {(version, case.format) for (version, case), outcome in outcomes.items() if outcome == "ok"}
    never_right = {(version, name) for version in workers for name in NAMES} - right
    assert never_right == {(OLD, "mxfp6-e2m3"), (OLD, "mxfp6-e3m2")}


def test_tp_with_ep_is_ep_over_narrower_experts(ask):
    facts = ask(probes.run, None, "int4-g64", 16, tp=2, ep=2)
    assert_right(facts)
    assert facts["parallel"] == (1, 2)


@pytest.mark.parametrize(
    ("format", "tokens", "old_kernel"),
    [("int4-g32", 1, "MoeWNA16Method (CUDA moe_wna16_gemm)"), ("int4-g32-asym", 7, "MoeWNA16Method")],
)
def test_int4_reaches_triton(ask, version, format, tokens, old_kernel):
    facts = ask(probes.run, "triton", format, tokens, TINY, tp=2)
    assert_right(facts)
    assert facts["choice"].kernel == (old_kernel if version == OLD else "TritonWNA16Experts")
    assert {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"} <= facts["choice"].config.keys()


@pytest.mark.parametrize(("producer", "format"), [("gptq", "int4-g32"), ("awq", "int4-g32"), ("awq", "int4-g32-asym")])
def test_other_producers_load_too(ask, producer, format):
    facts = ask(probes.run, "marlin", format, tp=2, options={"producer": producer})
    assert_right(facts)
    assert producer in facts["method"].lower()


def test_fp8_on_marlin_is_declared_weight_only(ask):
    facts = ask(probes.run, "marlin", "fp8-block")
    assert_right(facts)
    assert (facts["declared"], facts["rule"]) == ("activations stay in 16 bits", None)


def test_deep_gemms_power_of_two_scales_are_declared(ask):
    facts = ask(probes.run_with_deep_gemm_scales)
    assert (facts["declared"], facts["rule"]) == ("activation scales are powers of two", "fp8-group128-e8m0")
    assert_right(facts)
    assert ask(probes.requantized_as_vllm_does)


@pytest.mark.parametrize(
    ("variant", "format", "old_reason", "new_reason"),
    [
        ("marlin", "bf16", "'marlin' is not supported for unquantized", "ignored the request .* and chose triton"),
        ("deep-gemm", "int4-g128", "deep_gemm and chose marlin", "'deep_gemm' is not supported"),
        ("deep-gemm", "fp8-block", "DEEPGEMM does not support", "DEEPGEMM' does not support"),
        ("nonesuch", "int4-g128", "nonesuch and chose marlin", "Unknown moe_backend='nonesuch'"),
        ("emulation", "nvfp4-a16", "'EMULATION' does not support", "'EMULATION' does not support"),
        ("marlin", "mxfp6-e3m2", "marlin and chose emulation", "marlin and chose emulation"),
        ("marlin", "int4-g16", "marlin and chose triton", "Marlin not supported"),
    ],
)
def test_a_request_that_does_not_take_is_skipped(ask, version, variant, format, old_reason, new_reason):
    with pytest.raises(NotImplementedError, match=old_reason if version == OLD else new_reason):
        ask(probes.run, variant, format)
    assert ask(probes.default_dtype) == "torch.float32"


@pytest.mark.parametrize(
    ("target", "error", "raised"),
    [
        (f"{UNQUANTIZED}.create_weights", ValueError("bad shape"), ValueError),
        (f"{UNQUANTIZED}.create_weights", NotImplementedError(), RuntimeError),
        (f"{MOE}.routed_experts.RoutedExperts._load_w2", ValueError("(1,) scales are not supported"), ValueError),
        (f"{UNQUANTIZED}.process_weights_after_loading", AttributeError("no such layout"), AttributeError),
    ],
)
def test_a_fault_in_vllm_is_no_skip(ask, target, error, raised):
    with pytest.raises(raised) as caught:
        ask(probes.run_broken, target, error, None, "bf16")
    assert caught.type is raised


def test_every_layer_names_its_tuned_file_and_the_nearest_entry(ask, tmp_path):
    tiles = {"BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2}
    configs = {1: {"BLOCK_SIZE_M": 16, **tiles}, 8: {"BLOCK_SIZE_M": 32, **tiles}}
    many, few = ask(probes.run_with_tuned_folder, str(tmp_path), configs)
    assert many.tuned_file == few.tuned_file == str(next(tmp_path.iterdir()))
    assert many.config.items() >= configs[8].items()
    assert few.config.items() >= configs[1].items()


def test_a_kernel_that_routes_gets_logits(ask):
    wrong, notes = ask(probes.run_monolithic, padded=False)
    assert wrong is None
    assert notes == ("includes routing",)
    with pytest.raises(NotImplementedError, match="its own routing"):
        ask(probes.run_monolithic, padded=True)


@pytest.mark.parametrize("format", ["fp8-block", "int4-g128", "nvfp4"])
def test_closing_frees_weights_and_workspace(ask, format):
    before, after = ask(probes.live_after_close, None, format)
    assert before >= 9
    assert after == 0


@pytest.mark.parametrize(
    ("preset", "keys"),
    [
        ("deepseek-v3", {"top_k": 3, "ep": 2, "experts": 6}),
        ("qwen3.5-35b-a3b", {"tp": 2}),
        ("nemotron-3-super", {}),
        ("qwen3-30b-a3b", {"router_bias": "scores"}),
    ],
)
def test_a_block_runs_through_vllms_runner(ask, preset, keys):
    assert ask(probes.run_block, preset, **keys) == ("ok", None)


@pytest.mark.parametrize("version", [NEW])
@pytest.mark.parametrize("preset", ["gpt-oss-20b", "deepseek-v4-flash", "kimi-k3"])
def test_other_routers_and_shared_experts(ask, preset):
    assert ask(probes.run_block, preset) == ("ok", None)


@pytest.mark.parametrize("version", [NEW])
def test_a_fault_in_vllms_router_makes_the_block_wrong(ask):
    assert ask(probes.run_block_with_a_broken_router, "tiny")[0] == "wrong"


def test_aiter_declares_its_range_only_where_fp8_is_fnuz(ask):
    assert [ask(probes.declared_for_aiter, is_fnuz) for is_fnuz in (True, False)] == ["fp8-token-fnuz240", None]


@pytest.mark.parametrize("version", [NEW])
def test_vllm_serve_takes_the_launchers_flags(ask, tmp_path):
    speculation = Speculation(method="ngram", tokens=3, acceptance=2.5)
    spec = ServerSpec("vllm", "m/n", dummy=True, speculation=speculation, tp=2)
    place = Place("python", tmp_path, {}, 1234, Limits(512, 4, 2048, 2**30), tmp_path, sleeps=True)
    assert ask(probes.parsed_by_vllm_serve, flags(spec, place)) == {
        "deprecated": [],
        "prefix_cache": False,
        "kv_bytes": 2**29,
        "traces": str(tmp_path),
        "accepted_drafts": 1.5,
    }
