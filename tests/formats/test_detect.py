import subprocess
import sys

import pytest

from moebench.errors import InputError
from moebench.formats.detect import format_of
from moebench.formats.facts import NAMES, format_named


def test_names_and_aliases():
    assert [format_named(name).name for name in NAMES] == list(NAMES)
    spellings = {
        "fp8_w8a8": "fp8-tensor",
        "int8_w8a16": "int8-a16",
        "INT4_W4A16": "int4-g128",
        "mxfp4-even": "mxfp4",
        "mxfp4-floor": "mxfp4-floor",
    }
    assert {spelling: format_named(spelling).name for spelling in spellings} == spellings


@pytest.mark.parametrize(("name", "message"), [("nvpf4", "Did you mean 'nvfp4'"), ("int4-g12", "multiple of 8")])
def test_a_bad_name_gets_a_remedy(name, message):
    with pytest.raises(InputError, match=message):
        format_named(name)


def test_sizes_must_hold_whole_blocks():
    assert "hidden to be a multiple of 128" in format_named("fp8-block").misfit(2880, 2880)
    assert format_named("mxfp4").misfit(2880, 2880) is None
    assert format_named("fp8-channel").misfit(37, 21) is None


def test_modelopts_own_file_counts_when_the_config_is_silent(shared_data):
    folder = shared_data / "checkpoints" / "modelopt_nvfp4_w4a4"
    assert format_of({}, folder).name == "nvfp4"
    assert format_of({}).name == "bf16"


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}


def compressed(weights, inputs=None, targets=("Linear",), **rest):
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **rest}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"torch_dtype": "float16"}, "fp16"),
        ({"text_config": {"dtype": "float32"}}, "bf16"),
        ({"text_config": {"quantization_config": AWQ}}, "int4-g64-asym"),
        ({"quantization_config": AWQ | {"modules_to_not_convert": ["gate", "mlp.gate"]}}, "int4-g64-asym"),
        ({"quantization_config": AWQ | {"modules_to_not_convert": ["mlp.experts"]}}, "bf16"),
        ({"quantization_config": compressed(INT4, ignore=["re:.*shared_experts.*", "re:.*gate$"])}, "int4-g32"),
        ({"quantization_config": compressed(INT4, ignore=[r"re:.*\.experts\..*"])}, "bf16"),
        ({"quantization_config": compressed(INT4, targets=["re:.*experts.*"])}, "int4-g32"),
        (
            {"quantization_config": {"quant_algo": "FP8", "ignore": ["model.layers.0*"]}, "num_hidden_layers": 8},
            "fp8-tensor",
        ),
    ],
)
def test_the_format_is_the_routed_experts(config, name):
    assert format_of(config).name == name


@pytest.mark.parametrize(
    ("quantization", "found"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq"}, "malformed"),
        (AWQ | {"bits": 3}, "3 bits"),
        (AWQ | {"group_size": 12}, "multiple of 8"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"\[64, 64\]"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(INT4, {"type": "float", "num_bits": 8, "strategy": "tensor"}), "int4 weights.* float8 activations"),
        (compressed(INT4, ignore=["re:("]), "malformed"),
    ],
)
def test_an_unknown_scheme_is_named_with_the_remedy(quantization, found):
    with pytest.raises(InputError, match=f"{found}.*set format:"):
        format_of({"quantization_config": quantization})


def test_the_controllers_part_never_imports_torch(shared_data):
    program = (
        "import sys; from moebench.formats.checkpoints.locate import fetch_checkpoint;"
        "print(fetch_checkpoint(sys.argv[1]).format.name, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, shared_data / "checkpoints" / "ct_mxfp4"]
    assert subprocess.check_output(command, text=True).split() == ["mxfp4", "False"]
