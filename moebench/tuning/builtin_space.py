"""The plans of the `triton` backend, as the flat entries of `kernels/tables.py`."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any

from moebench.backends.tuned import Config
from moebench.specs import KernelSpec
from moebench.tuning.entries import Survey
from moebench.tuning.space import MOST_REGISTERS, Move, Space, power_of_two_from

Axes = dict[str, Sequence[Any]]
PROJECTIONS = ("up", "down")
_TILED: Axes = {"extra": (0, 16, 32), "flags": (False, True)}
PLAN_AXES: dict[str, Axes] = {
    "single": {"quantizes": (False, True)},
    "grouped": {"tokens": (16, 32, 64, 128, 256), "sort": (False, True), "halvings": (0, 1, 2, 3, 4), **_TILED},
    "prefill": {"tokens": (64, 128), "narrow": (False, True), **_TILED},
    "tiled": {
        "tokens": (16, 32, 64, 128),
        "rows": (32, 64, 128, 256),
        "depth": (32, 64, 128, 256),
        "stages": (1, 2, 3, 4, 5),
        "warps": (2, 4, 8),
        "sort": (False, True),
        "swap": (False, True),
        "splits": (1, 2, 4),
        "halvings": (0, 1, 2, 3),
    },
}
_PIPELINED: Axes = {
    "rows": (64, 128, 256),
    "stages": (2, 3, 4, 6, 8),
    "warps": (4, 8),
    "repeats": (1, 2, 4, 8, 16),
    "registers": (128, 168, None),
    "splits": (1, 2, 4),
}
PART_AXES: dict[str, Axes] = {  # each projection has its own
    "single": {"rows": (2, 4, 8, 16), "groups": (4, 8, 16, 32), "warps": (1, 2, 4, 8), "ahead": (1, 2, 3, 4, 7)},
    "grouped": {**_PIPELINED, "depth": (64, 128), "masked": (False, True)},
    "prefill": {**_PIPELINED, "band": (1, 2, 8, 16), "whole": (False, True)},
    "tiled": {},
}
TILE = {
    "rows": 128,
    "warps": 4,
    "stages": 3,
    "repeats": 1,
    "depth": 128,
    "registers": None,
    "splits": 1,
    "masked": True,
}
BLOCK = {"rows": 256, "warps": 8, "stages": 4, "repeats": 1, "band": 2, "registers": None, "splits": 1, "whole": False}
ELEMENT_BYTES = {  # of an input and of a weight, by the kinds of `kernels/weights.py`
    "dense": (2, 2),
    "fp8-block": (1, 1),
    "fp8-channel": (1, 1),
    "fp8-tensor": (1, 1),
    "int8": (1, 1),
    "int8-a16": (2, 1),
    "int4": (2, 0.5),
    "int4-fp8": (1, 0.5),
    "mxfp4": (2, 0.5),
    "nvfp4": (2, 0.5),
    "other": (1, 0.5),  # at least
}
BY_TOKEN = ("fp8-channel", "int8", "int4-fp8")  # kinds whose input's scale needs a whole row
SHORT = 256  # up to this many columns, a step can take them all
LONG = 4096  # a down projection with this many columns gains from splitting them, and a shorter one from repeats


class BuiltinSpace(Space):
    def __init__(self, spec: KernelSpec, survey: Survey) -> None:
        super().__init__(spec, survey)
        self._kind, self._scales_steps = survey.facts["kind"], survey.facts["scales_steps"]
        self._portable = survey.facts["path"] == "portable"
        self._quantizes_tiles = survey.facts["quantizes_tiles"]
        self._takes_gemv = survey.facts.get("takes_gemv", True)

    def seeds(self, tokens: int, start: Config) -> list[Config]:
        """Other designs and tile widths, which no single step reaches."""
        load, long = self.load(tokens), self.inner >= LONG
        width = min(128, max(16, power_of_two_from(1.25 * load)))
        if self._portable:
            tiles = ((width, 128, 64, 4), (width, 64, 128, 4), (2 * width, 128, 64, 8), (width, 256, 64, 8))
            sized = [start | dict(zip(("tokens", "rows", "depth", "warps"), tile, strict=True)) for tile in tiles]
            return [*sized, start | {"swap": not start.get("swap")}]
        down = {"rows": 64, "stages": 4, "splits": 4} if long else {"repeats": 4}
        grouped = {"design": "grouped", "tokens": width, "sort": tokens > 16, "halvings": 4, "extra": 0, "flags": True}
        seeds = [
            _plan(grouped, TILE | {"rows": 64, "stages": 4}, TILE | down),
            _plan(grouped, TILE | {"rows": 256, "warps": 8}, TILE),
            _plan(grouped, TILE | {"stages": 4}, TILE | {"rows": 64, "stages": 4}),
        ]
        band, repeats = {"band": 8 if long else 2}, {"repeats": 1 if long else 4, "band": 8}
        short = BLOCK | repeats | {"rows": 128, "warps": 4, "stages": 3}  # two or three fit a multiprocessor
        prefill = {"design": "prefill", "extra": 0, "flags": True}
        prefills = [
            _plan(prefill | {"tokens": 128, "narrow": True}, BLOCK | band, BLOCK | repeats),
            _plan(prefill | {"tokens": 64, "narrow": False}, BLOCK | band, short),
        ]
        if self._kind == "fp8-block":
            prefills.insert(1, _plan(prefill | {"tokens": 128, "narrow": True}, BLOCK | band, short))
        if self.inner <= SHORT:
            whole = short | {"rows": 64, "repeats": 16, "whole": True}
            prefills.append(_plan(prefill | {"tokens": 128, "narrow": True}, BLOCK | band, whole))
        part = {"rows": 8, "groups": 16, "warps": 4, "ahead": 1}
        single = _plan({"design": "single", "quantizes": True}, part, part)
        return [single, *(prefills + seeds if load > 64 else seeds + prefills[::-1])]

    def axes(self, config: Config) -> Axes:
        parts = PART_AXES[config["design"]].items()
        return PLAN_AXES[config["design"]] | {f"{name}_{key}": axis for key, axis in parts for name in PROJECTIONS}

    def joint_moves(self, config: Config) -> Sequence[Move]:
        pairs = [("rows", "warps", 1), ("groups", "warps", 1), ("rows", "repeats", -1), ("depth", "stages", -1)]
        moves = [
            {f"{prefix}{first}": way, f"{prefix}{second}": way * sense}
            for prefix in ("", "up_", "down_")
            for first, second, sense in pairs
            for way in (1, -1)
        ]
        return [*moves, {"tokens": 1, "halvings": 1}, {"tokens": 1, "warps": 1}, {"tokens": -1, "extra": 1}]

    def fitted(self, config: Config, tokens: int) -> Config | None:
        config, design = dict(config), config["design"]
        if (design == "single" and not self._takes_gemv) or (design == "prefill" and self._kind == "int4-fp8"):
            return None
        if "sort" in config:  # Without a sort the batch must fit one tile.
            config["sort"] = config["sort"] or tokens > config["tokens"]
        if design in ("grouped", "tiled"):  # A tiled plan of an earlier release lacks the key.
            most = (config["tokens"] // 16).bit_length() - 1
            config["halvings"] = min(config.get("halvings", 0), most) * config["sort"]
        if design == "single":
            config["quantizes"] = config["quantizes"] and self._kind in BY_TOKEN
        if "flags" in config:
            config |= self._fitted_options(config)
        if design == "tiled":
            config["depth"] = 128 if self._scales_steps else config["depth"]
            config["swap"] = config.get("swap", False)  # A tuning of an earlier release lacks these two.
            config["splits"] = min(config.get("splits", 1), power_of_two_from(self.inner / config["depth"]))
            fits = self._fits(config["tokens"], config["rows"], config["depth"], config["warps"], config["stages"])
        else:
            parts = [self._fitted_part(config, name) for name in PROJECTIONS]
            fits = all(parts)
            config = _plan(config, *(part or {} for part in parts))
        if design == "single":  # it reads an expert's weights once for each token
            return config if fits and tokens <= 2 else None
        filled = self.load(tokens) >= 16 if design == "prefill" else config["tokens"] <= max(16, 2 * tokens)
        return config if fits and filled else None

    def _fitted_options(self, config: Config) -> Config:
        """Turns off those that would do nothing, or the same kernel would be tried twice."""
        whole_groups = config["design"] == "prefill" or config["up_rows"] == 128 * self.projections
        in_place = self._kind == "fp8-block" and whole_groups
        by_last = self._quantizes_tiles and config.get("sort", True)
        takes_extra = config["sort"] if config["design"] == "grouped" else self._kind not in ("fp8-block", "fp8-tensor")
        return {
            "extra": min(config["extra"], config["tokens"]) * takes_extra,
            "flags": config["flags"] and (in_place or by_last or self._kind not in ("fp8-block", *BY_TOKEN)),
        }

    def _fitted_part(self, config: Config, name: str) -> Config | None:
        part, up = dict(_part(config, name)), name == "up"
        rows, columns = (self.projections * self.inner, self.hidden) if up else (self.hidden, self.inner)
        if config["design"] == "single":
            runs = columns // 128 * (1 if up else self.top_k)
            part["groups"] = gcd(part["groups"], runs)
            return part | {"ahead": min(part["ahead"], runs // part["groups"])}
        if config["design"] == "prefill":
            part["whole"] = part["whole"] and not up and columns <= SHORT and self._kind != "fp8-block"
            part["splits"] = 1 if up or part["whole"] or columns % 128 else gcd(part["splits"], columns // 128)
            if self._kind == "fp8-block":  # On the way up, a whole group of the result is quantized in place.
                part["rows"] = max(128 * self.projections if up else 128, part["rows"])
        spare = rows // 8 if self.hidden % 128 or self.inner % 128 else 0  # rows that two tiles may both compute
        part["rows"] = max(
            height for height in _PIPELINED["rows"] if height <= part["rows"] and -rows % height <= spare
        )
        part["repeats"] = gcd(part["repeats"], -(-rows // part["rows"]))
        if config["design"] == "grouped":
            part["depth"] = part["depth"] if self._kind == "dense" else 128
            part["splits"] = 1 if up else gcd(part["splits"], -(-columns // part["depth"]))
            part["masked"] = part["masked"] or config["tokens"] < 64
        depth = columns if part.get("whole") else part.get("depth", 128 // ELEMENT_BYTES[self._kind][0])
        width = config["tokens"] + config["extra"]
        held = bool(part.get("whole"))
        fits = self._fits(width, part["rows"], depth, part["warps"], part["stages"], part["registers"], held)
        return part if fits else None

    def _fits(
        self, tokens: int, rows: int, depth: int, warps: int, stages: int, cap: int | None = None, held: bool = False
    ) -> bool:
        """By lower bounds, so that nothing that fits is lost. The compiler refuses the rest.

        Tokens that are `held` in registers take no shared memory.
        """
        input_bytes, weight_bytes = ELEMENT_BYTES[self._kind]
        shared = max(1, stages - 1) * depth * ((0 if held else tokens * input_bytes) + rows * weight_bytes)
        registers = tokens * rows / (warps * (64 if self.amd else 32))  # of the sums alone
        return shared <= self.shared_bytes and registers < (cap or MOST_REGISTERS)


def _plan(fields: Config, up: Config, down: Config) -> Config:
    parts = zip(PROJECTIONS, (up, down), strict=True)
    return fields | {f"{name}_{key}": value for name, part in parts for key, value in part.items()}


def _part(config: Config, name: str) -> Iterator[tuple[str, Any]]:
    return ((key.removeprefix(f"{name}_"), value) for key, value in config.items() if key.startswith(f"{name}_"))
