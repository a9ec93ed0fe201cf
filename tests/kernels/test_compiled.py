import pytest
from kernel_cases import compiled

from moebench.kernels import Target

TARGETS = {  # with the shared memory of one program, in KiB; sm_80 stands for sm_86 and sm_89 too
    "sm_80": (Target("cuda", 80), 99),
    "sm_90": (Target("cuda", 90), 227),
    "sm_100": (Target("cuda", 100), 227),
    "gfx942": (Target("hip", "gfx942"), 64),
    "gfx1151": (Target("hip", "gfx1151"), 64),
}
QWEN = (2048, 768, 128, 8)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("format", "tokens"), [("fp16", 100), ("fp8-block", 100), ("int4-g32-asym", 4)])
def test_portable_path_fits(compiling, name, format, tokens):
    target, kibibytes = TARGETS[name]
    # Hopper has kernels of its own for every size that fp8-block allows.
    shape = (2048, 768, 2, 2) if format == "fp8-block" else (2880, 736, 3, 3)
    kernels = compiling(compiled, format, shape, tokens, target)
    assert max(shared for _, shared, _ in kernels) <= kibibytes * 1024
    products = [text for kernel, _, text in kernels if kernel in ("_project", "_gemm")]
    assert len(products) == 2
    assert all("mma" in text or "mfma" in text for text in products)
    if not (target.hopper and format == "fp8-block"):
        assert not any("griddepcontrol" in text for _, _, text in kernels)


@pytest.mark.parametrize(
    ("format", "tokens", "launches"),
    [("int4-g128", 1, 2), ("fp8-block", 1, 2), ("int4-g128", 8, 3), ("fp8-block", 8, 5), ("bf16", 1024, 4)],
)
def test_hopper_path_fits(compiling, format, tokens, launches):
    kernels = compiling(compiled, format, QWEN, tokens, Target("cuda", 90))
    assert len(kernels) == launches
    assert max(shared for _, shared, _ in kernels) <= 227 * 1024
    assert all("wgmma" in text for kernel, _, text in kernels if kernel in ("_project", "_gemm"))
    if tokens == 1:  # A step's weights would take 2 KiB or more if they went through shared memory.
        assert max(shared for _, shared, _ in kernels) < 1024
