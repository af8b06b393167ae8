"""What AdaGrad and Adam share: one second moment for each entry, and its root."""

import torch
from torch import Tensor

from exgrad.optim.engine.batch import Batch, Law, used
from exgrad.optim.engine.changes import Factors
from exgrad.optim.engine.passes import Examples, Reading
from exgrad.optim.engine.slots import Slot


def request(examples: Examples) -> Reading:
    """The second moment, which the stream takes layer by layer."""
    squares = examples.second_moment()

    def read(hooks: Factors) -> Batch:
        means = {"square": used(squares(), examples.unused)}
        return Batch(means=means, laws={"square": Law(2, is_entrywise=True)}).scaled(hooks)

    return read


def mean_squares(batch: Batch, slots: list[Slot]) -> list[Tensor]:
    """mean g_i², in tensors that may be overwritten. The batch form has the mean gradient as its one example."""
    if "square" not in batch.means:
        return [slot.grad.square() for slot in slots]
    return [
        batch["square"][slot.name].to(slot.parameter.device) for slot in slots
    ]  # FSDP2 may offload shards


def roots(squares: list[Tensor], spent: list[Tensor]) -> list[Tensor]:
    """The square roots, in the memory of `spent`. On a CPU, zeros slow `sqrt` down fivefold."""
    return [torch.rsqrt(square, out=out).reciprocal_() for square, out in zip(squares, spent, strict=True)]


def add_eps_(roots: list[Tensor], slots: list[Slot]) -> None:
    # With eps=0, this keeps an entry that never had a gradient from 0/0.
    floors = [torch.finfo(root.dtype).tiny ** 0.5 for root in roots]
    torch._foreach_add_(roots, [s.options["eps"] or floor for s, floor in zip(slots, floors, strict=True)])
