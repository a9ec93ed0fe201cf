"""From winners to a whole table. Pure functions.

The nearest key wins, so a table governs every batch size, and not only those that were tuned.
"""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from itertools import pairwise

from moebench.backends.tuned import Config, nearest
from moebench.tuning.entries import Survey

TunedTable = dict[int, Config | None]
USUAL_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)  # as in vLLM's files


def entry_before(survey: Survey, tokens: int) -> Config | None:
    return survey.steps[bisect_right([first for first, _ in survey.steps], tokens) - 1][1]


def entry_at(table: TunedTable, tokens: int) -> Config | None:
    return table[nearest(table, tokens)]


def table_of(survey: Survey, sizes: Collection[int], winners: Mapping[int, Config]) -> TunedTable:
    """Away from the tuned sizes, it gives each batch size just what it had before."""
    border = survey.facts.get("cuda_up_to")  # no entry may serve both of vLLM's int4 kernels
    keys = {*sizes, *(survey.keys or USUAL_SIZES), *((border, border + 1) if border else ())}
    changes = [first for first, _ in survey.steps[1:]]
    untuned = [(low, high) for low, high in pairwise([0, *sorted(keys), 2**31]) if not {low, high} & {*sizes}]
    for low, high in untuned:
        inside = [first for first in changes if low < first <= high]
        if inside != [(low + high) // 2 + 1] or not low:
            keys |= {size for first in inside for size in (first - 1, first)}
    return {size: winners.get(size) or entry_before(survey, size) for size in sorted(keys)}


def edges(survey: Survey, table: TunedTable, sizes: Collection[int]) -> list[int]:
    """The sizes that are furthest from the key that serves them, where the table changes what runs.

    Twice the last key stands for all that lies beyond it.
    """
    keys = list(table)
    ends = {1, 2 * keys[-1]} | {(low + high) // 2 + step for low, high in pairwise(keys) for step in (0, 1)}
    return sorted(size for size in ends - {*sizes} if entry_at(table, size) != entry_before(survey, size))


def mends(survey: Survey, table: TunedTable, edge: int, for_good: bool) -> TunedTable:
    """Entries that give a size its old tiles back.

    They halve the reach of the key that served it, or `for_good` end it.
    """
    key = nearest(table, edge)
    way = 1 if edge > key else -1
    sizes = {edge}
    if for_good:
        low, high = sorted((key + way, edge))
        sizes |= {key + way} | {size for first, _ in survey.steps if low < first <= high for size in (first - 1, first)}
    return {size: entry_before(survey, size) for size in sizes}
