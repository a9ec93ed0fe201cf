"""A call must leave its inputs and its weights as they were."""

import hashlib
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from moebench.formats.weights import Experts
from moebench.worker.check import WrongResult

ARGUMENT_NAMES = ("x", "topk_weights", "topk_ids")
CHECKSUM_WORDS = 1021  # a prime, so that rows or experts that trade places land on other words


def check_inputs(given: Sequence[Sequence[Tensor]], originals: Sequence[Sequence[Tensor]]) -> None:
    """Each entry holds one call's arguments."""
    by_position = zip(zip(*given, strict=True), zip(*originals, strict=True), strict=True)
    for position, differs in enumerate(_differing(by_position)):
        if differs:
            name = ARGUMENT_NAMES[position] if len(given[0]) in (1, 3) else f"argument {position}"
            raise WrongResult(f"the call overwrote its input {name}; the caller still needs it")


class WeightsWatch:
    """Of the tensors that a layer was given and keeps. It holds none alive: a backend may repack and free them."""

    def __init__(self, experts: Experts) -> None:
        self._storages = {name: weakref.ref(tensor.untyped_storage()) for name, tensor in experts.tensors().items()}
        self._checksums: dict[str, Tensor] = {}

    def start(self) -> None:
        """Once the layer is built, which may rearrange them in place."""
        self._checksums = self._read()

    def check(self) -> None:
        now = self._read()
        for name, differs in zip(now, _differing(([now[name]], [self._checksums[name]]) for name in now), strict=True):
            if differs:
                raise WrongResult(f"a call changed its weights {name.removesuffix('.data')}; later calls need them")

    def _read(self) -> dict[str, Tensor]:
        alive = ((name, reference()) for name, reference in self._storages.items())
        return {name: _checksum(_bytes(storage)) for name, storage in alive if storage is not None}


def bits_of(outputs: Sequence[Tensor]) -> str:
    """A hash that tells whether two kernels gave the very same outputs."""
    checksum = _checksum(torch.stack(list(outputs)).flatten().view(torch.uint8))
    return hashlib.sha256(bytes(checksum.tolist())).hexdigest()[:16]


def _differing(pairs: Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]) -> list[bool]:
    """For each pair of lists. It waits for the device only once, because a wait is slow beside other workers."""

    def differs(one: Tensor, other: Tensor) -> Tensor:
        return (one != other).any() if one.shape == other.shape else other.new_ones((), dtype=torch.bool)

    flags = [torch.stack(list(map(differs, *pair))).any() for pair in pairs]
    return torch.stack(flags).tolist() if flags else []


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _checksum(data: Tensor) -> Tensor:
    whole = len(data) - len(data) % (8 * CHECKSUM_WORDS)
    sums = data[:whole].view(torch.int64).view(-1, CHECKSUM_WORDS).sum(0)
    return torch.cat([sums.view(torch.uint8), data[whole:]])
