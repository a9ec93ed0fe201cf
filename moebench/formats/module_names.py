"""The names by which a `quantization_config` picks modules, and those that a model's experts may have."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import NamedTuple

_USUAL_MODULES = tuple(f"{block}.experts" for block in ("mlp", "block_sparse_moe", "feed_forward", "ffn", "moe"))
_PROJECTIONS = (("0.gate_proj", "0.up_proj", "0.w1", "gate_up_proj"), ("0.down_proj", "0.w2", "down_proj"))
_ROOT = re.compile(r"((?:\w+\.)*)layers\.")
_OTHER_STACK = re.compile("mtp|vis|audio|talker|draft")
_EXPERTS = re.compile(r"layers\.[^.]+\.((?:\w+\.)*experts)\b")


class Place(NamedTuple):
    """Where the experts of any layer may be."""

    roots: tuple[str, ...]  # before `layers.N.`
    modules: tuple[str, ...]  # after it
    sure: bool  # that they are among those modules

    def layers(self, index: int) -> list[str]:
        return [f"{root}layers.{index}" for root in self.roots]

    def projections(self, index: int) -> list[list[str]]:
        """The possible names of an expert's first projection, and of its second."""
        experts = [f"{layer}.{module}" for layer in self.layers(index) for module in self.modules]
        return [[f"{module}.{name}" for module in experts for name in names] for names in _PROJECTIONS]


def place_of(patterns: Iterable[str], own: str | None) -> Place:
    """From all the patterns of a config, which often spell it out, and the module that the family is known to use."""
    texts = [pattern.removeprefix("re:").lstrip("^").replace("\\", "") for pattern in patterns]
    roots = {found[1] for text in texts if (found := _ROOT.match(text)) and not _OTHER_STACK.search(found[1])}
    modules = {found[1] for text in texts if (found := _EXPERTS.search(text))} | ({own} if own else set())
    return Place(tuple(sorted(roots | {"model."})), tuple(sorted(modules)) or _USUAL_MODULES, bool(modules))


def selecting(patterns: Iterable[str] | None, modules: Sequence[str]) -> str | None:
    """A pattern that picks one of the modules.

    Producers write a regular expression after `re:`, a glob, or a run of whole parts of the dotted name.
    """
    literals, expressions = _sorted_by_kind(tuple(patterns or ()))
    for parts in (module.split(".") for module in modules):
        runs = (".".join(parts[start:stop]) for stop in range(len(parts), 0, -1) for start in range(stop))
        if found := next((literals[run] for run in runs if run in literals), None):
            return found
    for pattern, expression in expressions.items():
        if any(expression.match(name if pattern.startswith("re:") else f".{name}.") for name in modules):
            return pattern
    return None


@lru_cache(maxsize=16)
def _sorted_by_kind(patterns: tuple[str, ...]) -> tuple[dict[str, str], dict[str, re.Pattern[str]]]:
    """A config may list every projection of every expert, so literal names are looked up."""
    expressions = {
        pattern: re.compile(pattern[3:] if pattern.startswith("re:") else translate(f"*.{pattern.strip('.')}.*"))
        for pattern in patterns
        if pattern.startswith("re:") or "*" in pattern
    }
    return {pattern.strip("."): pattern for pattern in patterns if pattern not in expressions}, expressions
