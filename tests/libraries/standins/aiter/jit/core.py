import os
from functools import cache
from pathlib import Path


class _Configs:
    @property
    def AITER_CONFIG_FMOE_FILE(self):
        return self.get_config_file()

    @staticmethod
    @cache
    def get_config_file():
        """Every installation writes its merged table to the same place."""
        if named := os.environ.get("AITER_CONFIG_FMOE"):
            return named
        merged = Path(os.environ["STANDIN_MERGED_TABLE"])
        merged.write_text("tuned_gemm1")
        return str(merged)


AITER_CONFIGS = _Configs()
