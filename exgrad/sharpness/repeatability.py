"""The measures need one fixed loss function: the same on every pass, in any batches and on all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor

from exgrad.data import Stream
from exgrad.errors import ExgradError


def check_repeatable(stream: Stream, redrawn: Stream, recut: Callable[[int], Stream]) -> None:
    """Raise unless the losses are finite, and ``redrawn`` and ``recut(chunk_size)`` give them again."""
    losses, longest, eps = _all_losses(stream)
    if not losses.isfinite().all():
        rows = (~losses.isfinite()).nonzero()[:, 0]
        raise ExgradError(
            f"The loss is not finite for {len(rows)} of {len(losses)} examples (row {int(rows[0])} gives "
            f"{float(losses[rows[0]])}), so it has no curvature. Look for NaN in the data and the weights."
        )
    # Sorted, because a stream that shuffles itself has no row numbers of its own.
    check_same_twice("losses", losses.sort().values, _all_losses(redrawn)[0].sort().values, eps)
    if not 2 < longest < stream.size:
        return
    for batch in recut((longest + 1) // 2):
        difference = (stream.forward(batch)[0].detach().cpu() - losses[batch.rows]).abs().max()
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


def _all_losses(stream: Stream) -> tuple[Tensor, int, float]:
    """Every rank's losses, the longest batch, and the rounding unit of the coarsest type on the way."""
    rows, losses = [], []
    dtypes = {p.dtype for p in stream.model.parameters()}
    for batch in stream:
        batch_losses, outputs = stream.forward(batch)
        rows.append(batch.rows)
        losses.append(batch_losses.detach())
        dtypes |= {batch_losses.dtype, getattr(outputs, "dtype", batch_losses.dtype)}
    eps = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    longest, coarsest = zip(*stream.ranks.gather_objects((max(map(len, rows), default=0), eps)), strict=True)
    return stream.gather(rows, losses).double(), max(longest), max(coarsest)
