"""Checkpoints that we write: round trips, the other layouts, shards, and damage."""

import json
import shutil
from functools import cache

import huggingface_hub
import pytest
import torch
from formats.draws import VARIANTS
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

from moebench.errors import InputError
from moebench.formats.checkpoints.load import load_experts
from moebench.formats.checkpoints.locate import INDEX, fetch_checkpoint, has_weights, open_checkpoint
from moebench.formats.checkpoints.producers import SCALE_SHAPES, producers_of
from moebench.formats.checkpoints.write import write_experts
from moebench.formats.facts import NAMES, format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import Variant

PREFIX = "model.layers.0.mlp.experts."


@cache
def seeded(name, seed=0, **variant):
    return seeded_experts(format_named(name), 2, 256, 128, seed, "cpu", **variant)


def save(folder, tensors, **config):
    sizes = {"num_experts": 2, "hidden_size": 256, "moe_intermediate_size": 128}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def save_experts(folder, experts, producer=None, scale_shape=None, tp=1):
    written = write_experts(experts, producer, scale_shape, tp)
    return save(
        folder,
        {PREFIX + name: tensor for name, tensor in written.tensors},
        quantization_config=written.quantization_config,
        dtype=experts.format.dtype,
        moe_intermediate_size=128 * tp,
        model_type="gpt_oss" if experts.swiglu_limit or producer == "gpt-oss" else "qwen3_moe",
    )


def assert_same_layer(loaded, experts):
    last_bit = 2**-22 if experts.format.scaling == "nvfp4" else 0  # compressed-tensors stores reciprocals

    def values(layer):
        return [
            layer.w1.dequantize(),
            layer.w2.dequantize(),
            layer.a1_scales,
            layer.a2_scales,
            layer.w1_bias,
            layer.w2_bias,
        ]

    for actual, expected in zip(values(loaded), values(experts), strict=True):
        if actual is None or expected is None or actual.dtype != expected.dtype or not torch.equal(actual, expected):
            torch.testing.assert_close(actual, expected, rtol=last_bit, atol=0)  # slow
    assert (loaded.extras, loaded.format.activations) == (experts.extras, experts.format.activations)


@pytest.mark.parametrize(
    ("name", "producer"),
    [
        (name, producer)
        for name in (*NAMES, "fp8-tensor-dynamic", "fp8-channel-a16", "int8-a16-g32", "mxfp4-floor")
        for producer in producers_of(format_named(name))
    ],
)
def test_round_trip_whole_and_as_a_shard(tmp_path, name, producer):
    experts = seeded(name, **VARIANTS["gpt-oss" if producer == "gpt-oss" else "plain"])
    for tp in (1, 2):
        assert_same_layer(load_experts(save_experts(tmp_path, experts, producer, tp=tp), tp=tp), experts)
    assert open_checkpoint(tmp_path).producer == producer


@pytest.mark.parametrize("name", ["bf16", "fp8-tensor", "nvfp4", "int4-g32"])
def test_nemotrons_experts_have_no_gate_and_a_latent_width(tmp_path, name):
    experts, block = seeded(name, **VARIANTS["relu2"]), "backbone.layers.1.mixer.experts."
    written = write_experts(experts, tp=2)
    tensors = {block + name: tensor for name, tensor in written.tensors}
    assert not any("gate" in name for name in tensors)
    config = {"model_type": "nemotron_h", "hidden_size": 1024, "moe_latent_size": 256, "moe_intermediate_size": 256}
    save(tmp_path, tensors, quantization_config=written.quantization_config, **config)
    assert_same_layer(load_experts(tmp_path, tp=2), experts)


@pytest.mark.parametrize(
    ("variant", "model_type", "first"),
    [("geglu-tanh", "gemma4_text", "experts.gate_up_proj"), ("relu2", "nemotron_h", "mixer.experts.up_proj")],
)
def test_stacked_experts_of_other_activations(tmp_path, variant, model_type, first):
    experts, block = seeded("bf16", **VARIANTS[variant]), f"model.layers.0.{first.rpartition('.')[0]}"
    tensors = {f"model.layers.0.{first}": experts.w1.data, f"{block}.down_proj": experts.w2.data}
    assert_same_layer(load_experts(save(tmp_path, tensors, model_type=model_type)), experts)


def test_deepseek_v4_keeps_mxfp4_under_the_fp8_method(tmp_path):
    experts, tensors = seeded("mxfp4-mxfp8", **VARIANTS["swiglu-clamp"]), {}
    for name, matrix in zip(("w1", "w3", "w2"), (*experts.w1.halves(), experts.w2), strict=True):
        for expert in range(2):
            module = f"layers.0.ffn.experts.{expert}.{name}"
            tensors[f"{module}.weight"] = matrix.data[expert].view(torch.int8)
            tensors[f"{module}.scale"] = matrix.scales[expert].view(torch.float8_e8m0fnu)
    others = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save(tmp_path, tensors, model_type="deepseek_v4", expert_dtype="fp4", quantization_config=others)
    assert_same_layer(load_experts(tmp_path), experts)


def test_biases_per_expert(tmp_path):
    experts = seeded("int4-g32", variant=Variant(biases=True))
    assert_same_layer(load_experts(save_experts(tmp_path, experts, tp=2), tp=2), experts)


def test_act_order_moves_between_producers(tmp_path, shared_data):
    experts = load_experts(shared_data / "checkpoints" / "gptq_int4_asym_g32_actorder")
    written = write_experts(experts, "compressed-tensors")
    tensors = {PREFIX + name: tensor for name, tensor in written.tensors}
    save(tmp_path, tensors, quantization_config=written.quantization_config, num_experts=4, hidden_size=128)
    assert_same_layer(load_experts(tmp_path), experts)
    with pytest.raises(InputError, match="act-order"):
        write_experts(experts, "awq")


@pytest.mark.parametrize("name", ["fp8-tensor", "nvfp4"])
@pytest.mark.parametrize("producer", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("scale_shape", SCALE_SHAPES)
def test_both_scale_shapes(tmp_path, name, producer, scale_shape):
    experts = seeded(name)
    singles = [tensor for _, tensor in write_experts(experts, producer, scale_shape).tensors if tensor.numel() == 1]
    assert [tensor.shape for tensor in singles] == [() if scale_shape == "scalar" else (1,)] * 12
    assert_same_layer(load_experts(save_experts(tmp_path, experts, producer, scale_shape)), experts)


@pytest.mark.parametrize(
    ("producer", "scale_shape", "message"),
    [("awq", None, "awq does not write nvfp4.*modelopt"), ("modelop", None, "'modelopt'"), (None, "0d", "scalar")],
)
def test_bad_writing_options(producer, scale_shape, message):
    with pytest.raises(InputError, match=message):
        write_experts(seeded("nvfp4"), producer, scale_shape)


def test_granite(tmp_path):
    experts, block = seeded("bf16"), "model.layers.0.block_sparse_moe"
    tensors = {f"{block}.input_linear.weight": experts.w1.data, f"{block}.output_linear.weight": experts.w2.data}
    assert_same_layer(load_experts(save(tmp_path, tensors)), experts)


def test_llama4_is_transposed_even_where_the_shape_cannot_tell(tmp_path):
    experts, block = seeded("bf16", **VARIANTS["llama4"]), "language_model.model.layers.1.feed_forward.experts"
    tensors = {f"{block}.gate_up_proj": experts.w1.data.mT, f"{block}.down_proj": experts.w2.data.mT}
    assert_same_layer(load_experts(save(tmp_path, tensors, text_config={"model_type": "llama4_text"})), experts)


@pytest.fixture
def sharded(tmp_path):
    """Layer 0 is dense. Layers 1 and 10 have their down projections in files of their own."""
    folder, files = tmp_path / "model", {"dense.safetensors": {"model.layers.0.mlp.gate_proj.weight": torch.ones(1)}}
    folder.mkdir()
    for layer in (1, 10):
        for name, tensor in write_experts(seeded("bf16", seed=layer)).tensors:
            file = files.setdefault(f"{layer}-{'down' if 'down' in name else 'up'}.safetensors", {})
            file[f"model.layers.{layer}.mlp.experts.{name}"] = tensor.clone()
            files["dense.safetensors"][f"mtp.layers.0.mlp.experts.{name}"] = torch.ones(1)
    (save(folder, {}) / "model.safetensors").unlink()
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: file for file in files for name in files[file]}}))
    return folder


def test_only_the_layers_shards_are_needed(sharded):
    assert_same_layer(load_experts(sharded), seeded("bf16", seed=1))
    for file in ("dense", "1-up", "1-down"):
        (sharded / f"{file}.safetensors").unlink()
    assert_same_layer(load_experts(sharded, layer=10), seeded("bf16", seed=10))
    with pytest.raises(InputError, match=r"1-down\.safetensors is missing"):
        open_checkpoint(sharded, layer=1)
    with pytest.raises(InputError, match=r"layer 0 .* has no experts.*: 1, 10\."):
        open_checkpoint(sharded, layer=0)


def test_only_the_layers_shards_are_downloaded(sharded, tmp_path, monkeypatch):
    snapshot = tmp_path / "commit"
    snapshot.mkdir()

    def download(repository, name, revision):
        if repository != "org/model":
            raise OSError("no such repository")
        assert revision == (None if name == "config.json" else "commit")
        if not (sharded / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(sharded / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    checkpoint = fetch_checkpoint("org/model", layer=10)
    assert {file.name for file in snapshot.glob("*.safetensors")} == {"10-up.safetensors", "10-down.safetensors"}
    assert_same_layer(load_experts(checkpoint.folder, checkpoint.layer), seeded("bf16", seed=10))
    with pytest.raises(InputError, match=r"'org/other': no such repository"):
        fetch_checkpoint("org/other")


@pytest.mark.parametrize(
    ("shard", "message"), [("../x.safetensors", "outside its folder"), ("1-up.safetensors", "lacks")]
)
def test_a_wrong_index_is_named(sharded, shard, message):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {PREFIX + "0.gate_proj.weight": shard}}))
    with pytest.raises(InputError, match=message):
        open_checkpoint(sharded)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_named(tmp_path, length):
    file = save_experts(tmp_path, seeded("bf16")) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        load_experts(tmp_path)


def test_pickles_are_refused(tmp_path):
    (save(tmp_path, {}) / "model.safetensors").rename(tmp_path / "expected.safetensors")
    assert not has_weights(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    assert has_weights(tmp_path)
    with pytest.raises(InputError, match=r"pytorch_model\.bin is a pickle"):
        load_experts(tmp_path)


@pytest.mark.parametrize(
    ("name", "producer", "suffix", "damage", "message"),
    [
        ("nvfp4", "modelopt", "input_scale", lambda scale: scale.repeat(2), r"has shape \[2\], but a per-tensor"),
        ("fp8-tensor", "compressed-tensors", "weight_scale", lambda scale: scale.repeat(3), r"has shape \[3\]"),
        ("nvfp4", "compressed-tensors", "weight_global_scale", torch.zeros_like, "is no positive finite scale"),
        ("nvfp4", "modelopt", "weight_scale_2", None, "is missing"),
        ("int4-g32", "compressed-tensors", "weight_packed", torch.t, ".*N-first and K-first are mixed up"),
        ("int4-g32", "compressed-tensors", "weight_shape", lambda shape: shape.flip(0), "does not say"),
        ("int4-g32", "gptq", "qweight", torch.t, ".*N-first and K-first are mixed up"),
        ("int4-g32", "gptq", "g_idx", lambda groups: groups + 1, "names a group that does not exist"),
        ("int4-g32", "gptq", "qzeros", torch.zeros_like, "has zero points other than 8"),
        ("bf16", "transformers", "weight", lambda weight: weight.to(torch.float8_e4m3fn), "is torch.float8_e4m3fn"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, producer, suffix, damage, message):
    file, key = save_experts(tmp_path, seeded(name), producer) / "model.safetensors", f"{PREFIX}1.up_proj.{suffix}"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if damage:
        tensors[key] = damage(tensors[key]).contiguous()
    else:
        del tensors[key]
    save_file(tensors, file)
    with pytest.raises(InputError, match=f"{key} {message}"):
        load_experts(tmp_path)


@pytest.mark.parametrize(("tp", "ep", "message"), [(3, 1, "tp is 3"), (1, 4, "ep is 4"), (2, 1, "multiple of 128")])
def test_a_shard_must_divide_the_layer(tmp_path, tp, ep, message):
    with pytest.raises(InputError, match=message):
        load_experts(save_experts(tmp_path, seeded("fp8-block")), tp=tp, ep=ep)


def test_a_given_format_stands_in_for_a_config_that_does_not_tell(tmp_path):
    experts = seeded("fp8-block")
    tensors = {PREFIX + name: tensor for name, tensor in write_experts(experts).tensors}
    save(tmp_path, tensors, quantization_config={"quant_method": "homemade"})
    with pytest.raises(InputError, match="set format:"):
        load_experts(tmp_path)
    assert_same_layer(load_experts(tmp_path, format=experts.format), experts)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "mish"}, "hidden_act: 'mish'"),
        ({"mlp_hidden_act": "relu2"}, "have a gate, unlike relu2"),
        ({"num_experts": 3}, r"2\.gate_proj\.weight is missing"),
        ({"num_experts": 1}, "says 1 experts"),
        ({"hidden_size": None}, "hidden_size"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemv"}}, "gemv"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, config, message):
    save(tmp_path, {PREFIX + name: tensor for name, tensor in write_experts(seeded("bf16")).tensors}, **config)
    with pytest.raises(InputError, match=message):
        load_experts(tmp_path)
