"""Benchmarks fused Mixture-of-Experts kernels. The public Python API is `load` and `__version__`.

Nothing is imported here: workers load this package under interpreters that have only torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import os

    import pandas as pd

__version__ = "0.2.0"
__all__ = ["__version__", "load"]


def load(path: str | os.PathLike[str]) -> pd.DataFrame:
    """The rows of a stored run, as `moebench report --to json` prints them."""
    import pandas as pd

    from moebench.report.sources import read_document

    return pd.DataFrame(read_document(path).rows)
