import pytest

from moebench.auto.edits import EVERYWHERE, edited_spans

SOURCE = '''\
"""A module."""
from a import b
BLOCK = 64
def plain(x, wide=False):
    """Does."""
    if wide:
        x = b(x)
        x += 1
    return x
@triton.jit
def kernel(x):
    return x * 2
def early():
    return 3
SIZE = early()
class Layer:
    width = 1
    @staticmethod
    def call(x):
        return -x
'''


@pytest.mark.parametrize(
    ("old", "new", "spans"),
    [
        ("Does.", "Does more.", []),
        ("x += 1", "x += (1)  # why", []),
        ("    return x\n", "    return c(x)\nfrom a import c\n", [(9, 9)]),
        ("import b", "import b, patches", [EVERYWHERE]),
        ("from a import b\n", "", [EVERYWHERE]),
        ("SIZE = early()", "SIZE = early(); from fast import plain", [EVERYWHERE]),
        ("SIZE = early()", "SIZE = early(); plain = compile(plain)", [EVERYWHERE]),
        ("BLOCK = 64", "BLOCK = 64; OTHER = 2", []),
        ("x += 1", "x += 2", [(8, 8)]),
        ("        x += 1\n", "", [(6, 7)]),
        ("        x += 1", "    x += 1", [(6, 7), (8, 8)]),
        ("if wide", "if not wide", [(6, 8)]),
        ("wide=False", "wide=True", [(4, 9)]),
        ("-x", "+x", [(20, 20)]),
        ("@triton.jit\n", "@triton.jit\ndef new(): pass\n@triton.jit\n", [(11, 11)]),
        ("x * 2", "x * 3", [EVERYWHERE]),
        ("def plain", "@cache\ndef plain", [EVERYWHERE]),
        ("64", "32", [EVERYWHERE]),
        ("return 3", "return 4", [EVERYWHERE]),
        ("width = 1", "width = 2", [EVERYWHERE]),
        ("from a", "from c", [EVERYWHERE]),
        ("SIZE = early()", "SIZE = early(); b = early", [EVERYWHERE]),
        ("    @staticmethod\n    def call(x):\n        return -x\n", "", [EVERYWHERE]),
        ("return x\n", "return x +\n", [EVERYWHERE]),
    ],
)
def test_an_edit_is_placed_on_the_lines_that_must_run(old, new, spans):
    assert old in SOURCE
    assert edited_spans(SOURCE.encode(), SOURCE.replace(old, new).encode()) == spans


def test_an_import_may_go_with_its_last_use():
    new = SOURCE.replace("from a import b\n", "").replace("b(x)", "-x")
    assert edited_spans(SOURCE.encode(), new.encode()) == [(6, 6)]
