"""The names by which a `quantization_config` picks modules, and those that a model's experts may have."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import NamedTuple

_USUAL_MODULES = tuple(f"{block}.experts" for block in ("mlp", "block_sparse_moe", "feed_forward", "ffn", "moe"))
_WRAPPED_ROOTS = ("model.language_model.", "language_model.model.")
_PROJECTIONS = (  # of one expert, and then of all experts stacked
    ("{}.gate_proj", "{}.up_proj", "{}.w1", "{}.w3", "gate_up_proj", "up_proj", "input_linear"),
    ("{}.down_proj", "{}.w2", "down_proj", "output_linear"),
)
_ROOT = re.compile(r"((?:\w+\.)*)layers\.")
_OTHER_STACK = re.compile("mtp|vis|audio|talker|draft")
_EXPERTS = re.compile(r"layers\.[^.]+\.((?:\w+\.)*experts)\b")
_ONE_EXPERT = re.compile(r"(?:layers\.(\d{1,9})\.[\w.]*?)?experts\.\(?(\d{1,9})\b")


class Place(NamedTuple):
    """Where the experts of any layer may be."""

    roots: tuple[str, ...]  # before `layers.N.`
    modules: tuple[str, ...]  # after it
    sure: bool  # that they are among those modules
    named: Mapping[str, set[int]]  # the experts that patterns name, by the layer's number, or by "" for any layer

    def layers(self, index: int) -> list[str]:
        return [f"{root}layers.{index}" for root in self.roots]

    def projections(self, index: int, count: int) -> list[list[str]]:
        """The possible names of the first projection and of the second, for a few experts that may differ."""
        named = self.named.get(str(index), set()) | self.named.get("", set())
        unnamed = next((expert for expert in range(count) if expert not in named), 0)
        experts = sorted({0, unnamed, max((expert for expert in named if expert < count), default=0)})
        starts = [f"{layer}.{module}" for layer in self.layers(index) for module in self.modules]
        return [
            [f"{start}.{name.format(expert)}" for start in starts for name in names if _may_have(start, name)]
            for expert in experts
            for names in _PROJECTIONS
        ]


def _may_have(module: str, projection: str) -> bool:
    """Step's projections lie beside its router, so a pattern such as `moe.gate*` must not count as theirs."""
    return module.endswith("experts") or "gate" not in projection


def place_of(patterns: Iterable[str], own: tuple[str, ...], wrapped: bool) -> Place:
    """From all the patterns of a config, which often spell it out, and the modules that the family is known to use."""
    texts = [pattern.removeprefix("re:").lstrip("^").replace("\\", "") for pattern in patterns]
    roots = {found[1] for text in texts if (found := _ROOT.match(text)) and not _OTHER_STACK.search(found[1])}
    roots |= {"model.", *(_WRAPPED_ROOTS if wrapped else ())}
    modules = {found[1] for text in texts if (found := _EXPERTS.search(text))}.union(own)
    named = defaultdict[str, set[int]](set)
    for found in filter(None, map(_ONE_EXPERT.search, texts)):
        named[found[1] or ""].add(int(found[2]))
    return Place(tuple(sorted(roots)), tuple(sorted(modules)) or _USUAL_MODULES, bool(modules), named)


def selecting(patterns: Iterable[str] | None, modules: Sequence[str]) -> str | None:
    """A pattern that picks one of the modules.

    Producers write a regular expression, a glob, or a run of whole parts of the dotted name.
    """
    literals, expressions = _sorted_by_kind((patterns,) if isinstance(patterns, str) else tuple(patterns or ()))
    for parts in (module.split(".") for module in modules):
        runs = (".".join(parts[start:stop]) for stop in range(len(parts), 0, -1) for start in range(stop))
        if found := next((literals[run] for run in runs if run in literals), None):
            return found
    return next((pattern for pattern, expression in expressions.items() if any(map(expression.match, modules))), None)


@lru_cache(maxsize=16)
def _sorted_by_kind(patterns: tuple[str, ...]) -> tuple[dict[str, str], dict[str, re.Pattern[str]]]:
    """A config may list every projection of every expert, so literal names are looked up."""
    expressions = {pattern: re.compile(source) for pattern in patterns if (source := _as_expression(pattern))}
    literals = {pattern.strip(".").removesuffix(".weight"): pattern for pattern in patterns}
    return {name: pattern for name, pattern in literals.items() if pattern not in expressions}, expressions


def _as_expression(pattern: str) -> str | None:
    if pattern.startswith("re:"):
        return pattern[3:]
    if re.search(r"[\\$|]", pattern):  # transformers needs no prefix
        return rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))"
    if re.search(r"[*[]", pattern):
        glob = pattern.strip(".").removesuffix(".weight")
        return "|".join(translate(f"{before}{glob}{after}") for before in ("", "*.") for after in ("", ".*"))
    return None
