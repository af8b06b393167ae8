"""The measures need one fixed loss function: the same on every pass, in any batches and on all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor

from exgrad.data import Batch, Runner
from exgrad.errors import ExgradError


def check_repeatable(runner: Runner, redrawn: Runner, recut: Callable[[int], Runner]) -> None:
    """Raise unless the losses are finite, and ``redrawn`` and ``recut(chunk_size)`` give them again."""
    losses, longest, eps = _all_losses(runner)
    if not losses.isfinite().all():
        rows = (~losses.isfinite()).nonzero()[:, 0]
        raise ExgradError(
            f"The loss is not finite for {len(rows)} of {len(losses)} examples (row {int(rows[0])} gives "
            f"{float(losses[rows[0]])}), so it has no curvature. Look for NaN in the data and the weights."
        )
    # Sorted, because a stream that shuffles itself has no row numbers of its own.
    check_same_twice("losses", losses.sort().values, _all_losses(redrawn)[0].sort().values, eps)
    if not 2 < longest < runner.size:
        return
    for batch in recut((longest + 1) // 2):
        difference = (runner.forward(batch)[0].detach().cpu() - losses[batch.rows]).abs().max()
        # Lenient, since batches of another shape may run through other kernels.
        if not difference <= eps ** (1 / 3) * losses.abs().max() + eps:
            raise ExgradError(
                f"An example's loss changes by {difference:.2g} in a smaller batch, so the result would "
                "depend on how the data is cut. Examples interact (batch statistics, a contrastive loss) or "
                "padding counts in the loss. Remove that, or set chunk_size to the size of the data."
            )
        break


def check_same_twice(what: str, first: Tensor, second: Tensor, eps: float) -> None:
    if first.shape != second.shape or not (first - second).abs().max() <= eps**0.5 * first.abs().max():
        raise ExgradError(
            f"Two passes over the data gave different {what}, so there is no one loss function to measure. "
            "Something is random even in eval mode, such as F.dropout without training=self.training, random "
            "augmentation or a sampler that draws with replacement. Turn it off, or draw the data once and "
            "pass (inputs, targets)."
        )


def _all_losses(runner: Runner) -> tuple[Tensor, int, float]:
    """Every rank's losses, the longest batch, and the rounding unit of the coarsest type on the way."""
    coarsest = max(torch.finfo(p.dtype).eps for p in runner.model.parameters() if p.is_floating_point())

    def measure(batch: Batch) -> tuple[Tensor, Tensor]:
        losses, outputs = runner.forward(batch)
        dtypes = losses.dtype, getattr(outputs, "dtype", losses.dtype)
        eps = max([coarsest, *(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])
        return losses, torch.full((len(losses),), eps, device="cpu")

    losses, eps = runner.collect(measure)
    return losses.double(), max(runner.ranks.gather_objects(runner.largest_batch)), float(eps.max())
