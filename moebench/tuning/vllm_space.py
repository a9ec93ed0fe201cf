"""vLLM's Triton configs. The axes and seeds follow the commonest tiles of its own files."""

from collections.abc import Mapping, Sequence
from math import gcd
from typing import Any

from moebench.backends.tuned import Config
from moebench.specs import KernelSpec
from moebench.tuning.entries import Survey
from moebench.tuning.space import MOST_REGISTERS, Move, Space, power_of_two_from

M, N, K, GROUP, WARPS, STAGES = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
)
NVIDIA_AXES = {
    M: (16, 32, 64, 128, 256),
    N: (32, 64, 128, 256),
    K: (32, 64, 128, 256),
    STAGES: (2, 3, 4, 5),
    WARPS: (4, 8),
    GROUP: (1, 16, 32, 64),
}
AMD_AXES = NVIDIA_AXES | {
    N: (16, 32, 64, 128, 256),
    STAGES: (1, 2),
    WARPS: (1, 2, 4, 8),
    GROUP: (1, 4, 8, 16, 32),
    "waves_per_eu": (0, 1, 2, 4),
}
INSTINCT_AXES = AMD_AXES | {"matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)}
CUDA_INT4_AXES = {M: (1, 2, 4, 8, 16, 32, 64), N: (128, 256, 512, 1024), K: (32, 64, 128, 256, 512, 1024)}
JOINT_MOVES: tuple[Move, ...] = (
    *({size: way, WARPS: way} for size in (N, M) for way in (1, -1)),
    *({K: way, other: -way} for other in (STAGES, N) for way in (1, -1)),
    {M: 1, K: -1},
    {M: -1, K: 1},
)
# Up to so many tokens per expert: M, N, K in bytes of the input, warps and stages.
SEEDS = (
    (2, [(16, 64, 256, 4, 4), (16, 128, 128, 4, 4), (16, 32, 256, 4, 5), (16, 128, 256, 8, 3), (64, 128, 128, 4, 3)]),
    (8, [(16, 64, 256, 4, 3), (16, 128, 256, 4, 3), (64, 128, 128, 4, 3), (16, 128, 128, 4, 4), (32, 128, 256, 4, 3)]),
    (16, [(32, 128, 256, 4, 3), (64, 128, 128, 4, 3), (16, 128, 256, 4, 3), (64, 64, 128, 4, 4)]),
    (32, [(64, 128, 128, 4, 3), (32, 128, 256, 4, 3), (64, 64, 128, 4, 4), (64, 128, 256, 8, 3)]),
    (64, [(64, 128, 128, 4, 3), (128, 256, 128, 8, 4), (128, 128, 128, 8, 3), (64, 256, 128, 4, 4)]),
    (1e9, [(128, 256, 128, 8, 4), (128, 128, 128, 8, 3), (64, 128, 128, 4, 3), (64, 256, 128, 8, 4)]),
)


class VllmSpace(Space):
    def __init__(self, spec: KernelSpec, survey: Survey) -> None:
        super().__init__(spec, survey)
        dtype, block = survey.facts["dtype"] or "", survey.facts["block"] or (0, 0)
        self._cuda_up_to, self._group = survey.facts["cuda_up_to"], block[1]
        self._weight_only = dtype.endswith("a16")
        self._deepest = min(block) if min(block) > 0 else 256  # vLLM cuts K to a block of scales
        self._input_bytes = 1 if dtype.endswith("a8") else 2
        self._weight_bytes = 0.5 if "_w4" in dtype else 1 if "_w8" in dtype else 2
        self._axes = INSTINCT_AXES if survey.arch.startswith("gfx9") else AMD_AXES if self.amd else NVIDIA_AXES
        # What Triton and vLLM's int4 launcher take for a key that is left out.
        self._defaults = {N: 64, K: 32, GROUP: 1, WARPS: 4, STAGES: 2 if self.amd else 3}
        extras = {"waves_per_eu": 0, "matrix_instr_nonkdim": 16, "kpack": 1}
        self._defaults |= {key: value for key, value in extras.items() if key in self._axes}

    def seeds(self, tokens: int, start: Config) -> list[Config]:
        if tokens <= self._cuda_up_to:
            return [{M: start[M], N: width, K: depth} for depth in (256, 128) for width in (256, 128, 1024)]
        tiles = next(tiles for load, tiles in SEEDS if self.load(tokens) <= load)
        group = 16 if self.load(tokens) > 128 else 1
        return [
            {M: m, N: n, K: k // self._input_bytes, GROUP: group, WARPS: warps, STAGES: 2 if self.amd else stages}
            for m, n, k, warps, stages in tiles
        ]

    def axes(self, config: Config) -> Mapping[str, Sequence[Any]]:
        return self._axes if WARPS in config else CUDA_INT4_AXES

    def joint_moves(self, config: Config) -> Sequence[Move]:
        return JOINT_MOVES

    def fitted(self, config: Config, tokens: int) -> Config | None:
        if tokens <= self._cuda_up_to:
            return self._fitted_for_cuda(config)
        config = {M: config[M]} | self._defaults | config
        config[N] = min(config[N], power_of_two_from(max(self.hidden, self.projections * self.inner, 32)))
        config[K] = min(config[K], power_of_two_from(max(self.hidden, self.inner, 32)), self._deepest)
        config.pop("SPLIT_K", None)
        if self._weight_only:  # that kernel has the argument, and only the other's launcher fills it in
            config["SPLIT_K"] = 1
        m, n, k = config[M], config[N], config[K]
        # Lower bounds, so that nothing that fits is lost. The compiler refuses the rest.
        shared = max(1, config[STAGES] - 1) * k * (m * self._input_bytes + n * self._weight_bytes)
        registers = m * n / (config[WARPS] * (64 if self.amd else 32))
        useful = m <= max(64, 2 * power_of_two_from(tokens))
        return config if shared <= self.shared_bytes and registers <= MOST_REGISTERS and useful else None

    def _fitted_for_cuda(self, config: Config) -> Config | None:
        """`moe_wna16_gemm` has a thread for each of N rows, and takes 1, 2, 4 or 8 whole groups a step."""
        m, n, k = config[M], config.get(N, 128), config.get(K, max(128, self._group))
        k = min(gcd(k, self.hidden, self.inner), 8 * self._group)
        fits = m <= 64 and n >= 128 and k >= self._group
        return {M: m, N: n, K: k, GROUP: 1, "SPLIT_K": 1} if fits and 2 * m * k <= 48 * 1024 else None
