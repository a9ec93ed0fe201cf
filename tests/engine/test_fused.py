import re

import pytest
from engine.fused_cases import CASES, compiled_for_hopper, differences

BF16_STEP = 2**-7
LAYER = ["add_norm", "rotate_and_store", "attend", "join_splits", "add_norm", "route"]
ENDING = ["add_norm", "int8_projection", "sample_blocks"]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_its_twin(interpreted, name):
    assert all(distance < BF16_STEP for distance in interpreted(differences, name))


def test_a_step_compiles_for_hopper_and_never_waits_for_the_host(compiling):
    launches = compiling(compiled_for_hopper)
    prefill = [name for name in LAYER if name != "join_splits"]
    assert [name for name, _, _ in launches] == [*prefill, *ENDING, *LAYER, *ENDING]
    for name, shared, text in launches:
        assert shared <= 99 * 1024  # so it fits consumer cards too
        assert name == "attend" or "wgmma" not in text
        first = re.search(r"griddepcontrol\.wait|(ld|st)\.global|cp\.async", text)[0]
        assert (first == "griddepcontrol.wait") == (name in LAYER), name
