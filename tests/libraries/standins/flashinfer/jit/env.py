import os
from pathlib import Path

_DATA = Path(__file__).resolve().parents[1] / "data"
FLASHINFER_WORKSPACE_DIR = Path(os.environ["FLASHINFER_WORKSPACE_BASE"]) / "90a"
FLASHINFER_AOT_DIR, FLASHINFER_CSRC_DIR, FLASHINFER_INCLUDE_DIR = (_DATA / name for name in ("aot", "csrc", "include"))
