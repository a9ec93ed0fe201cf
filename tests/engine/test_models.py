"""The decoder against transformers, and what it refuses."""

import json
import shutil

import pytest
import torch
from engine.models import CONFIGS, PROMPTS, QWEN, SIZES, VOCABULARY, answered, exact_decoder, parts_of
from safetensors.torch import load_file, save_file

from moebench.backends import torch_grouped
from moebench.engine.architecture import DENSE_FAMILIES, MOE_FAMILIES, architecture_of, eagle3_architecture
from moebench.engine.load import Options, load
from moebench.engine.model import Model
from moebench.engine.ops import Rows
from moebench.engine.record import record_routing
from moebench.engine.scheduler import Request, Scheduler
from moebench.engine.weights import Stored
from moebench.errors import InputError
from moebench.formats.detect import format_of, read_object
from moebench.scenario.models import PRESETS
from moebench.serving import weightless

TEXT = torch.randint(VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(0))


def logits_of(model, text=TEXT):
    """A prompt, a step and a verification, in slots that are not in order."""
    slots, runs = torch.tensor([1, 0]), []
    for positions in torch.arange(text.shape[1]).split([9, 1, 4]):
        states = model.stack(model.embed(text[:, positions]), Rows(slots, positions.expand(2, -1), slots))[0]
        runs.append(model.logits(states).unflatten(0, (2, -1)))
    return torch.cat(runs, 1).float()


def distance(actual, expected):
    """The median over tokens: in 16 bits, a near tie in a router may send one token elsewhere."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_those_of_transformers(zoo, name):
    folder, oracle = zoo[name]
    expected = oracle(TEXT).logits
    model = Model(parts_of(folder, families=[(*MOE_FAMILIES, *DENSE_FAMILIES)]))
    torch.testing.assert_close(logits_of(model), expected, atol=1e-4, rtol=1e-4)
    if oracle.config.model_type in MOE_FAMILIES:  # as it is served: in bfloat16, with a backend
        served = load(Options(folder, batch=2, context=16), torch_grouped.load(None))[0]
        assert distance(logits_of(served.model), expected) < 0.03


def test_greedy_text_is_that_of_transformers(zoo):
    folder, oracle = zoo["granitemoe"]
    for request in answered(exact_decoder(folder)):
        text = request.prompt + request.reply
        assert (
            oracle(torch.tensor([text[:-1]])).logits[0, len(request.prompt) - 1 :].argmax(1).tolist() == request.reply
        )


def test_the_int8_head_rounds_each_group_of_32(zoo):
    folder, oracle = zoo["qwen3_moe"]
    model = Model(parts_of(folder), int8_head=True)
    head, rounded = oracle.lm_head.weight, model.logits(torch.eye(32)).T
    steps = (rounded - head).abs() / (head.abs().amax(1, keepdim=True) / 127)
    assert 0.4 < steps.max() < 0.8  # half a step, and the rounding of the scale
    assert distance(logits_of(model), oracle(TEXT).logits) < 0.01


def test_quantized_checkpoints_are_served_in_their_own_format(shared_data):
    """One of each producer. Their experts are held to the libraries' answers elsewhere."""
    names = "awq_int4_g128 ct_fp8_block ct_int4_asym_g32 gptq_int4_sym_g128 modelopt_nvfp4_w4a16 quark_mxfp4_even"
    for folder in (shared_data / "checkpoints" / name for name in names.split()):
        decoder, notes = load(Options(folder, context=16), torch_grouped.load(None))
        format = format_of(read_object(folder / "config.json"), folder)
        assert (decoder.model.stack.sparse[0].layer.format, notes) == (format, ["the kernel is emulated"])
        assert answered(decoder, prompts=PROMPTS[1:2], tokens=2)[0].finish == "length"


def test_quantized_attention_is_decoded(shared_data, tmp_path):
    """An expert's projection stands in for one of attention, which these checkpoints leave in 16 bits."""
    folder = shutil.copytree(shared_data / "checkpoints" / "ct_int4_asym_g32", tmp_path / "model")
    tensors, expert = load_file(folder / "model.safetensors"), "mlp.experts.3.up_proj"
    copies = {name.replace(expert, "self_attn.x_proj"): t.clone() for name, t in tensors.items() if expert in name}
    save_file(tensors | copies, folder / "model.safetensors")
    weights = Stored(folder, format_of(read_object(folder / "config.json"), folder), torch.bfloat16, "cpu")
    expected = load_file(folder / "expected.safetensors")["experts.3.up_proj"]
    assert torch.equal(weights.linear("model.layers.0.self_attn.x_proj", 128, 128), expected)


@pytest.mark.parametrize(
    ("routing", "holds"),
    [
        ("last", lambda loads: loads[:4].sum() == 0),
        ("balanced", lambda loads: loads.max() - loads.min() <= 1),
        ("zipf-4", lambda loads: loads.topk(2).values.sum() > 0.8 * loads.sum()),
        ("uniform", lambda loads: 1 < loads.max() - loads.min() < 0.2 * loads.sum()),
    ],
)
def test_seeded_weights_route_as_stated(tmp_path, routing, holds):
    weightless.write_files({"config.json": SIZES | QWEN}, tmp_path)
    decoder = load(Options(tmp_path, routing=routing, context=64), torch_grouped.load(None))[0]
    ids = record_routing(Scheduler(decoder), [Request([4] * 56, 5)])  # equal tokens, which a router would send alike
    assert ids.shape == (60, 2, 2)
    assert all(holds(layer.flatten().bincount(minlength=6)) for layer in ids.unbind(1))


def test_seeded_experts_have_the_configs_activation(tmp_path):
    weightless.write_files(
        {"config.json": SIZES | QWEN | {"mlp_hidden_act": "relu2", "mlp_only_layers": [0]}}, tmp_path
    )
    decoder = load(Options(tmp_path, routing="uniform", batch=2, context=16), torch_grouped.load(None))[0]
    (sparse,) = decoder.model.stack.sparse
    assert (sparse.layer.activation.name, sparse.layer.w1.shape) == ("relu2", (6, 16, 32))
    assert logits_of(decoder.model).isfinite().all()


def test_presets_have_one_shape_for_kernels_and_serving():
    for name in weightless.SHAPES.keys() - {"qwen3.5-35b-a3b", "qwen3.6-35b-a3b"}:
        shape = architecture_of(weightless.SHAPES[name](None))
        assert (shape.hidden, shape.expert_width, shape.experts, shape.top_k) == PRESETS[name]
    config = weightless.SHAPES["qwen3-30b-a3b"](None)
    head = eagle3_architecture(weightless.eagle3_files(config)["config.json"], architecture_of(config))
    assert (head.taps, head.draft_vocabulary, head.layer.heads, head.layer.dense_width) == (
        (2, 24, 45),
        32000,
        32,
        12288,
    )


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"vision_config": {}}, NotImplementedError, "no vision: use a real server"),
        ({"layer_types": ["linear_attention"]}, NotImplementedError, "no linear attention"),
        ({"model_type": "deepseek_v3"}, NotImplementedError, "this model is deepseek_v3"),
        ({"rope_parameters": {"rope_type": "yarn"}}, NotImplementedError, "no yarn rope scaling"),
        ({"attention_bias": True}, NotImplementedError, "biases"),
        ({"hidden_act": "mish"}, NotImplementedError, "hidden_act: 'mish'"),
        ({"moe_latent_size": 16}, NotImplementedError, "no latent experts"),
        ({"vocab_size": 10**12}, NotImplementedError, "not enough memory"),
        ({"vocab_size": "many"}, InputError, "positive whole vocab_size"),
        ({"num_key_value_heads": 3}, InputError, "do not fit together"),
        ({"head_dim": 8}, InputError, r"q_proj.weight has shape \[64, 32\], but the config says \[32, 32\]"),
        ({"num_hidden_layers": 3}, InputError, "lacks the tensor model.layers.2"),
    ],
)
def test_what_it_cannot_serve_is_named(zoo, tmp_path, change, kind, cause):
    folder = shutil.copytree(zoo["qwen3_moe"][0], tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(read_object(folder / "config.json") | change))
    with pytest.raises(kind, match=cause):
        load(Options(folder, context=16), torch_grouped.load(None))
