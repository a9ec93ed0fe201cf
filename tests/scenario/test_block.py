"""The key `scope`: a model's block is read right, or refused with its field and the keys to set."""

import json

import pytest
from commands import kernel, moebench, write
from hypothesis import given
from hypothesis import strategies as st
from scenario.test_models import PLAIN, PUBLIC, read, spec_of

from moebench.errors import InputError
from moebench.formats import block_config as reader
from moebench.formats.model_layer import layer_of
from moebench.scenario.plan import plan_cases
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario
from moebench.specs import BlockConfig, block_config

DEEPSEEK = PLAIN | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2, "norm_topk_prob": True}
DEEPSEEK |= {"routed_scaling_factor": 2.5, "n_shared_experts": 2}
DESCRIBED = {"scoring": "sigmoid", "router_bias": "none", "expert_groups": 1, "renormalize": False}
DESCRIBED |= {"routed_scale": 2, "shared_intermediate": 64}


def case_of(folder, **keys):
    scenario = Scenario("s", "", parse(json.dumps({"scope": "block"} | keys), "s.yaml", folder))
    return plan_cases([scenario], {}, {}, {"run": {}}, False)[0]


@pytest.mark.parametrize("name", [name for name in PUBLIC if "gemma" not in name])
def test_a_public_config_has_the_block_of_its_preset(shared_data, tmp_path, name):
    models = (str(shared_data / "configs" / name), PUBLIC[name][0])
    cases = [case_of(tmp_path, model=model).sides["run"] for model in models]
    assert block_config(vars(cases[0].spec)) == block_config(vars(cases[1].spec))
    assert [case.skip for case in cases] == [None, None]


def test_gemmas_router_and_a_layer_that_routes_by_token_id_are_refused(shared_data, tmp_path):
    for model in ("gemma-4-26b-a4b", str(shared_data / "configs/gemma-4-26B-A4B")):
        with pytest.raises(InputError, match="a learned scale for each expert"):
            spec_of(tmp_path, model=model, scope="block")
    hashing = {"model": str(shared_data / "configs/DeepSeek-V4-Flash"), "scope": "block"}
    with pytest.raises(InputError, match="num_hash_layers"):
        spec_of(tmp_path, **hashing, layer=2)
    assert "3 layers route by token id" in spec_of(tmp_path, **hashing, layer=3).layer_note


@pytest.mark.parametrize(
    ("fields", "cause", "keys"),
    [
        ({"model_type": "new_moe"}, "model_type: 'new_moe'", DESCRIBED),
        ({"router_temperature": 2.0}, "router_temperature: 2.0", DESCRIBED),
        ({"mlp_bias": True}, "mlp_bias", DESCRIBED),
        ({"scoring_func": "tanh"}, "scoring_func: 'tanh'", {"scoring": "sigmoid"}),
        ({"scoring_func": "softmax"}, "scoring_func: 'softmax', which not every", {"scoring": "sigmoid"}),
        ({"topk_method": "sinkhorn"}, "topk_method: 'sinkhorn'", {"router_bias": "none"}),
        ({"routed_scaling_factor": None}, "no routed_scaling_factor", {"routed_scale": 3}),
        ({"norm_topk_prob": "false"}, "norm_topk_prob: 'false'", {"renormalize": False}),
        ({"num_expert_group": 2}, "num_expert_group: 2, which disagrees with n_group: 4", {"expert_groups": 2}),
        ({"shared_intermediate_size": 64}, "n_shared_experts: 2 beside", {"shared_intermediate": 64}),
    ],
)
def test_what_is_not_understood_is_refused_until_its_keys_are_set(tmp_path, fields, cause, keys):
    with pytest.raises(InputError, match=f"{cause}.*set {', '.join(keys)}\\.$"):
        read(tmp_path, DEEPSEEK | fields, scope="block")
    assert keys.items() <= vars(read(tmp_path, DEEPSEEK | fields, scope="block", **keys)).items()
    assert block_config(vars(read(tmp_path, DEEPSEEK | fields))) == BlockConfig()


VALUES = st.sampled_from(
    [None, True, False, 0, -1, 2, 2.5, 1e300, float("nan"), float("inf"), "x", [1], [[]], {"a": 1}]
)


@given(st.dictionaries(st.sampled_from([*sorted(reader._READ), "num_hash_layers", "mlp_layer_types"]), VALUES))
def test_any_value_of_a_field_is_read_or_doubted(fields):
    found = reader.block_of(layer_of(DEEPSEEK | fields, 0))
    assert {key: type(value) for key, value in vars(found.config).items()} == {
        key: type(value) for key, value in vars(BlockConfig()).items()
    }


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"padding": 0.5}, "no padding"),
        ({"experts": 12}, "12 experts make no 8 equal groups"),
        ({"experts": 16, "top_groups": 2}, "leaves 4 experts, fewer than top_k 8"),
        ({"expert_groups": 2}, "top_groups 4 exceeds"),
        ({"hidden": 256}, "at least twice its 256 experts"),
        ({"shared_intermediate": 3, "tp": 2}, "tp 2 does not divide shared_intermediate 3"),
    ],
)
def test_a_block_that_cannot_exist_is_skipped(tmp_path, keys, reason):
    assert reason in case_of(tmp_path, model="deepseek-v3", **keys).sides["run"].skip


def test_a_key_needs_what_it_describes(tmp_path):
    with pytest.raises(InputError, match=r"scoring describes the block.*Set scope: block"):
        spec_of(tmp_path, model="tiny", scoring="sigmoid")
    with pytest.raises(InputError, match="shared_gate needs shared_intermediate"):
        case_of(tmp_path, model="tiny", shared_gate=True)
    case = case_of(tmp_path, model="deepseek-v3", expert_groups=1, tp=4)
    assert case.name == "deepseek-v3 tp=4 bf16 torch tokens=1 scope=block expert_groups=1"
    assert (case.sides["run"].spec.top_groups, case.sides["run"].spec.shared_intermediate) == (1, 512)


def test_the_layer_line_has_the_whole_block(tmp_path):
    done = moebench(
        tmp_path,
        "run",
        *(f"--set={key}" for key in ("model=deepseek-v3", "scope=block", "tp=8", "format=bf16")),
        "--dry-run",
    )
    assert (
        "intermediate 2048, swiglu, bf16; the whole block, with a sigmoid router, a bias on its scores, "
        "top 4 of 8 groups, renormalized, scaled by 2.5, a 16-bit shared expert of 2048"
    ) in " ".join((done.stdout + done.stderr).split())


def test_tune_refuses_a_block(tmp_path):
    done = moebench(tmp_path, "tune", "--set", "model=tiny", "--set", "scope=block", "--backend", "triton")
    assert (done.status, "--set scope=experts" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_sweep_over_the_scope_runs_a_users_function(tmp_path):
    write(tmp_path, {"k.py": kernel(), "s.yaml": "model: tiny\nbackend: k.py:fused_moe\nscope: [experts, block]"})
    experts, block = moebench(tmp_path, "run", "s.yaml", "--to", "json").rows
    assert [(row["status"], row.get("scope")) for row in (experts, block)] == [("ok", None), ("ok", "block")]
    assert "all but the routed experts is plain torch calls" in block["notes"]
