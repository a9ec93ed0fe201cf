import re
from dataclasses import replace

import pytest
from kernel_cases import compiled, spilled_bytes
from kernel_gpu_cases import COUNTED, EXTRA, TOKEN_HALVES, WHOLE

from moebench.kernels import Target

TARGETS = {  # with the shared memory of one program, in KiB; sm_80 stands for sm_86 and sm_89 too
    "sm_80": (Target("cuda", 80), 99),
    "sm_90": (Target("cuda", 90), 227),
    "sm_100": (Target("cuda", 100), 227),
    "gfx942": (Target("hip", "gfx942"), 64),
    "gfx1151": (Target("hip", "gfx1151"), 64),
}
QWEN = (2048, 768, 128, 8)
# Compiling takes seconds, so the formats are dealt out: each GPU gets an 8-bit dot, packed weights and a third kind.
PORTABLE = [
    ("sm_80", "fp8-block", "plain", 100),
    ("sm_80", "mxfp6-e2m3", "situ", 400),
    ("sm_80", "fp16", "llama4", 4),
    ("sm_90", "fp8-tensor-dynamic", "llama4", 400),
    ("sm_90", "nvfp4", "relu2", 4),
    ("sm_90", "int4-g32-asym", "act-order", 100),
    ("sm_90", "int4-g16-asym", "plain", 400),
    ("sm_90", "int4-g32-fp8", "plain", 400),
    ("sm_100", "fp8-block", "plain", 100),
    ("sm_100", "mxfp4-a16", "gpt-oss", 400),
    ("sm_100", "int8", "plain", 4),
    ("gfx942", "int8", "plain", 400),
    ("gfx942", "mxfp4", "geglu", 4),
    ("gfx942", "fp8-channel", "plain", 100),
    ("gfx1151", "fp8-tensor", "plain", 100),
    ("gfx1151", "int4-g32-asym", "plain", 4),
    ("gfx1151", "mxfp8", "gpt-oss", 100),
]


def left_running(text):
    """Whether a dot that is fed from registers may outlast the next wait, after which they are overwritten."""
    waits = re.findall(r"wgmma\.mma_async\S* \{[^}]*\}, \{.*?wgmma\.wait_group\S* (\d+)", text, re.DOTALL)
    return any(pending != "0" for pending in waits)


@pytest.mark.parametrize(("name", "format", "extras", "tokens"), PORTABLE)
def test_portable_path_fits(compiling, name, format, extras, tokens):
    target, kibibytes = TARGETS[name]
    target = replace(target, shared_bytes=kibibytes * 1024)
    shape = (2048, 768, 3, 3) if format == "fp8-block" else (2880, 736, 3, 3)
    kernels = compiling(compiled, format, shape, tokens, target, extras)
    assert max(shared for _, shared, _ in kernels) <= kibibytes * 1024
    products = [text for kernel, _, text in kernels if kernel == "_project"]
    assert len(products) == 2
    instruction = r"(mma|mfma)\S*[._]" + ("[si]u?8" if format == "int8" else "")
    assert all(re.search(instruction, text) for text in products)
    assert {"griddepcontrol" in text for _, _, text in kernels} == {name in ("sm_90", "sm_100")}
    assert not any(left_running(text) for _, _, text in kernels)
    assert not any(compiling(spilled_bytes, format, shape, tokens, target, extras))


@pytest.mark.parametrize("name", TARGETS)
def test_a_large_batch_is_sorted_in_two_launches(compiling, name):
    target, kibibytes = TARGETS[name]
    layer = "bf16", (128, 128, 512, 10), 1024, replace(target, shared_bytes=kibibytes * 1024), "plain"
    assert [kernel for kernel, _, _ in compiling(compiled, *layer)][:2] == ["_sort_chunk", "_sort"]
    assert compiling(spilled_bytes, *layer)[:2] == [0, 0]


@pytest.mark.parametrize("format", ["nvfp4-a16", "int4-g32-asym"])
def test_two_programs_of_128_tokens_fit_a_multiprocessor(compiling, format):
    kernels = compiling(compiled, format, QWEN, 2048, Target("cuda", 90, shared_bytes=227 * 1024))
    assert [shared <= 113 * 1024 for kernel, shared, _ in kernels if kernel == "_project"] == [True, True]


def test_packed_weights_are_expanded_for_a_very_large_batch(compiling):
    kernels = compiling(compiled, "nvfp4-a16", (512, 384, 3, 3), 4200, Target("cuda", 90))
    assert [kernel for kernel, _, _ in kernels] == ["_expand", "_expand", "_sort", "_gemm", "_gemm", "_sum"]


@pytest.mark.parametrize(("format", "tokens"), [("int4-g32", 8), ("int4-g64", 32)])  # for Triton 3.6, and for 3.7
def test_narrow_tiles_of_packed_weights_do_not_spill_on_blackwell(compiling, format, tokens):
    target = Target("cuda", 100, shared_bytes=227 * 1024)
    assert not any(compiling(spilled_bytes, format, QWEN, tokens, target, "plain"))


def test_the_portable_path_loads_a_narrow_tiles_scales_ahead(compiling):
    layer = "int4-g32", QWEN, 8, Target("cuda", 100, shared_bytes=227 * 1024), "plain"
    (*_, up), _, _ = compiling(compiled, *layer)
    assert re.search(r"cp\.async\.ca\S* .*, 0x8", up)
    assert not re.search(r"ld\.global\S*\.b16", up)


@pytest.mark.parametrize(
    ("format", "tokens", "launches"),
    [
        *(("int4-g128", 1, 2), ("fp8-block", 1, 2), ("int4-g128", 8, 3), ("fp8-block", 8, 5), ("fp8-block", 16, 4)),
        *(("bf16", 1024, 4), ("fp8-block", 1024, 5)),
        *(("mxfp4-a16", 1, 2), ("nvfp4-a16", 8, 3), ("fp8-channel", 1024, 5), ("fp8-channel", 1, 3)),
    ],
)
def test_hopper_path_fits(compiling, format, tokens, launches):
    kernels = compiling(compiled, format, QWEN, tokens, Target("cuda", 90))
    assert len(kernels) == launches
    assert max(shared for _, shared, _ in kernels) <= 227 * 1024
    products = [text for kernel, _, text in kernels if kernel in ("_project", "_gemm")]
    assert len(products) == (0 if tokens == 1 else 2)
    assert all("wgmma" in text for text in products)
    assert not any(left_running(text) for _, _, text in kernels)
    if tokens == 1:  # A step's weights would take 2 KiB or more if they went through shared memory.
        assert max(shared for _, shared, _ in kernels) < 1024


@pytest.mark.parametrize(
    ("format", "extras", "shape"),
    [
        ("int4-g32-asym", "fp16-scales", QWEN),
        ("int8-a16", "plain", QWEN),
        ("mxfp4-a16", "gpt-oss", (2880, 2880, 32, 4)),
        ("nvfp4-a16", "relu2", (1024, 2688, 512, 22)),
        ("int4-g16", "plain", QWEN),  # on the portable path
        ("int4-g128-fp8", "plain", QWEN),
    ],
)
def test_decoded_weights_stay_in_registers(compiling, format, extras, shape):
    kernels = compiling(compiled, format, shape, 8, Target("cuda", 90, shared_bytes=227 * 1024), extras)
    products = [text for kernel, _, text in kernels if kernel == "_project"]
    assert len(products) == 2
    for text in products:
        assert re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", text)
        assert ("e4m3.e4m3" in text) == format.endswith("fp8")
        decoding = re.search(r"((fma|mul)\.rn\.bf16x2|shf\.r\.wrap).*?wgmma\.mma_async", text, re.DOTALL)[0]
        assert not re.search(r"stmatrix|st\.shared", decoding)
        assert not left_running(text)


def test_flags_are_lowered_before_the_next_launch_and_awaited_before_tma_reads(compiling):
    _, (*_, up), (*_, down), _ = compiling(compiled, "bf16", QWEN, 2048, Target("cuda", 90), "plain", EXTRA)
    assert re.search(r"relaxed\S*exch.*launch_dependents.*wgmma.*release\S*exch", up, re.DOTALL)
    assert re.search(r"ld\.acquire.*fence\.proxy\.async\.global.*cp\.async\.bulk", down, re.DOTALL)
    assert not left_running(up)


def test_fp8_blocks_warp_groups_are_staggered_and_two_down_programs_fit_a_multiprocessor(compiling):
    layer = "fp8-block", QWEN, 8192, Target("cuda", 90), "plain", replace(TOKEN_HALVES, narrow=False)
    *_, (*_, up), (_, shared, down), _ = compiling(compiled, *layer)
    assert "%clock" in up.partition("wgmma.mma_async")[0].rpartition("bar.sync")[2]
    assert "%clock" not in down
    assert shared <= 112 * 1024
    assert not any(compiling(spilled_bytes, *layer))


@pytest.mark.parametrize(("plan", "inner"), [(COUNTED, 768), (WHOLE, 256)])
def test_a_tile_is_quantized_after_its_writers_are_counted_and_before_its_flag_is_raised(compiling, plan, inner):
    kernels = compiling(compiled, "fp8-channel", (2048, inner, 128, 8), 512, Target("cuda", 90), "plain", plan)
    _, _, (*_, up), (*_, down), _ = kernels
    storing, counted = re.split(r"acq_rel\S*add", up)
    assert re.search(r"relaxed\S*exch.*launch_dependents.*wgmma", storing, re.DOTALL)
    assert "bar.sync" in storing.rpartition("st.global")[2]
    quantizing, _ = re.split(r"release\S*exch", counted)
    assert re.search(r"bar\.sync.*(ld\.global|cp\.async)\.cg.*e4m3", quantizing, re.DOTALL)
    assert "bar.sync" in quantizing.rpartition("st.global")[2]
    assert "ld.acquire" in down
    assert max(shared for _, shared, _ in kernels) <= 227 * 1024
