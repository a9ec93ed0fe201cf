"""A user's kernels and activations, through real workers."""

import pytest
from commands import SMALL, commit, moebench, write

pytestmark = pytest.mark.slow

KERNELS = """\
import torch

F = torch.nn.functional


def layer(activate, x, w1, w2, weights, ids):
    inner = activate(torch.einsum("mh,mknh->mkn", x.float(), w1.float()[ids.long()]))
    return (torch.einsum("mki,mkhi->mkh", inner, w2.float()[ids.long()]) * weights[..., None]).sum(1)


def mish(gate, up):
    return F.mish(gate) * up


def undeclared(*arguments):
    return layer(lambda rows: F.gelu(rows.chunk(2, -1)[0]) * rows.chunk(2, -1)[1], *arguments)


def declared(x, w1, w2, weights, ids, activation):
    own = {"relu2": lambda up: up.relu() ** 2, "k.py:mish": lambda rows: mish(*rows.chunk(2, -1))}
    return layer(own[activation.name], x, w1, w2, weights, ids)


declared.variants = ["relu2", "k.py:mish"]
"""


def test_each_kernel_is_right_only_for_its_own_activations(tmp_path):
    scenario = f"{SMALL}backend: [k.py:undeclared, k.py:declared]\nvariant: [geglu, swiglu, relu2, k.py:mish]"
    write(tmp_path / "beside", {"k.py": KERNELS, "s.yaml": scenario})
    rows = moebench(tmp_path, "run", "beside/s.yaml", "--to", "json").rows
    assert [row["status"] for row in rows if row["backend"] == "k.py:undeclared"] == ["ok", "wrong", "crashed", "wrong"]
    skipped, _, *own = (row for row in rows if row["backend"] == "k.py:declared")
    assert skipped["reason"] == "declared declares the variants relu2, k.py:mish, and not geglu"
    assert [row["status"] for row in own] == ["ok", "ok"]
    # Two matrices an expert in place of three.
    assert [round(row["tflop_per_s"] * row["time_us"] * 1e6) for row in own] == [2 * 2 * n * 64 * 32 for n in (2, 3)]


def test_both_sides_are_held_to_the_working_trees_activation(tmp_path):
    commit(tmp_path, {"k.py": KERNELS, "s.yaml": f"{SMALL}backend: k.py:declared\nvariant: k.py:mish"})
    write(tmp_path, {"k.py": KERNELS.replace("F.mish(gate)", "gate.tanh()")})
    (row,) = moebench(tmp_path, "ab", "s.yaml", "--base", "HEAD", "--looks", "2", "--to", "json").rows
    assert (row["base_status"], row["pr_status"]) == ("wrong", "ok")
