"""New tokens for every timed replay, so that no kernel can answer from memory, and a spot check of those answers."""

from collections.abc import Sequence
from random import SystemRandom

import torch
from torch import Tensor

from moebench.backends.base import Declaration
from moebench.formats.weights import Experts
from moebench.worker.check import Checker, WrongResult
from moebench.worker.inputs import Draws
from moebench.worker.planting import with_pairs_swapped

SPOT_TOKENS = 4
# So few tokens have a noisy error. The limit need only tell a computed answer from a stale one, which is off by 1.
SPOT_FACTOR = 10


class FreshTokens:
    """Flips the signs of random columns. That changes every output, and neither the magnitudes nor the routing.

    That would change what a block's router chooses, so there the columns that it weighs alike trade places instead.
    Tokens are also shuffled, each with its routing. Every expert keeps its load, but a remembered sort is of no use.
    """

    def __init__(self, draws: Draws, buffers: list[tuple[Tensor, ...]], of_block: bool) -> None:
        """`buffers` are each draw's arguments, as the kernel gets them. They still hold the draws, and `x` is first."""
        self._draws, self._of_block = draws, of_block
        self._buffers = [list(same) for same in zip(*buffers, strict=True)]  # by argument, then draw
        self._routing = [torch.stack(same) for same in self._buffers[1:]]
        # Not from the case's seed: a kernel could keep another process's answers on disk.
        random, tokens = SystemRandom(), draws.x.shape[1]
        self._generator = torch.Generator(draws.x.device).manual_seed(random.getrandbits(62))
        self._call, rows = random.randrange(len(draws)), random.sample(range(tokens), min(SPOT_TOKENS, tokens))
        self._rows = torch.tensor(rows, device=draws.x.device, dtype=torch.int64)
        self._order = torch.arange(tokens, device=draws.x.device)  # for each row of the buffers, the draws' token
        self._spots: list[tuple[Tensor, ...]] = []  # some rows of a call's output, and of each field of its draw

    def renew(self) -> None:
        x = self._draws.x
        if x.shape[1] > 1:
            self._order = torch.randperm(x.shape[1], generator=self._generator, device=x.device)
            x = x[:, self._order]
            for buffers, routing in zip(self._buffers[1:], self._routing, strict=True):
                torch._foreach_copy_(buffers, routing[:, self._order].unbind())
        if self._of_block:
            x = with_pairs_swapped(x, self._generator)
        else:
            x = x * torch.randn(x.shape[-1], generator=self._generator, device=x.device, dtype=x.dtype).sign_()
        torch._foreach_copy_(self._buffers[0], x.unbind())  # one launch, so that the host stays ahead

    def keep_spot(self, outputs: Sequence[Tensor], reused: bool) -> None:
        """After a timed replay. Of a `reused` output buffer, only the last call's answer is left."""
        call = len(outputs) - 1 if reused else self._call
        routing = (tensor[call][self._order[self._rows]] for tensor in self._draws.tensors()[1:])
        self._spots.append((outputs[call][self._rows], self._buffers[0][call][self._rows], *routing))

    def check_spots(self, experts: Experts, declaration: Declaration | None) -> None:
        if not self._spots:
            return
        outputs, *fields = zip(*self._spots, strict=True)
        checker = Checker(experts, Draws(*map(torch.stack, fields)), declaration)
        checker.limit *= SPOT_FACTOR
        try:
            checker.check(outputs)
        except WrongResult as wrong:
            size = f"a relative error of {wrong.error:.3g}" if wrong.error else "values that are not finite"
            raise WrongResult(f"timed calls, whose tokens are new every time, gave {size}", wrong.error) from None
