"""Squared norms of unevaluated sums that keep their digits.

The factored route squares both the rounding error and the factors' range. So an entry that cancelled, overflowed or
underflowed there is computed again on the materialized route.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.einsum.memory import to_device
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum

# A factored square's error is about eps times the size that it would have without cancellation.
_CANCELLATION = {torch.float32: 1 / 64, torch.float64: 1e-4}
# Below this, a square may be what is left of a factor that underflowed, times a large one.
_FAINT = {dtype: torch.finfo(dtype).tiny ** 0.25 for dtype in _CANCELLATION}


class Squares(NamedTuple):
    values: Tensor
    are_sound: bool  # the factors were seen to keep their digits, as they will in other products


def square(
    array: EinsumSum, kept: Sequence[int], dtype: torch.dtype, max_bytes: int = DEFAULT_MAX_BYTES
) -> Product:
    indices = array.indices
    return Product(array, array, (indices, indices, tuple([indices[dim] for dim in kept])), dtype, max_bytes)


def squared_norms(squares: Sequence[Product]) -> list[Squares]:
    """Run products that ``square`` made, and whose results have one shape."""
    results = []
    margins = {}
    for number, product in enumerate(squares):
        values, uncancelled = product.run_with_uncancelled()
        results.append(Squares(values, product.route.factored or product.left.stored is not None))
        if product.route.factored:
            margins[number] = values if uncancelled is None else margin(values, uncancelled)
    for number, rows in _doubtful(margins, squares) if margins else ():
        results[number] = Squares(_mended(squares[number], results[number].values, rows), False)
    return results


def _doubtful(margins: dict[int, Tensor], squares: Sequence[Product]) -> list[tuple[int, Tensor]]:
    """The squares that may have lost digits, each with a mask of those entries."""
    # One look at all of them, since each look makes an accelerator wait.
    seen = stack_on(squares[0].budget.device, list(margins.values())).detach().cpu()
    least, most = torch.aminmax(seen)
    if least.item() >= _FAINT[torch.float32] and most.item() < inf:
        return []
    dtypes = [squares[number].budget.dtype for number in margins]
    faint = [(row >= 0) & (row < _FAINT[dtype]) for row, dtype in zip(seen, dtypes, strict=True)]
    suspects = [
        squares[n].left.tensors() if rows.any() else () for n, rows in zip(margins, faint, strict=True)
    ]
    parts = zip((seen >= 0) & seen.isfinite(), faint, have_large_factors(suspects, dtypes), strict=True)
    doubtful = [~sound | (rows & large) for sound, rows, large in parts]
    return [(number, rows) for number, rows in zip(margins, doubtful, strict=True) if rows.any()]


def margin(value: Tensor, uncancelled: Tensor) -> Tensor:
    """Negative where a difference of larger numbers has too few digits left."""
    return torch.sub(value, uncancelled, alpha=_CANCELLATION[value.dtype])


def have_large_factors(arrays: Sequence[Sequence[Tensor]], dtypes: Sequence[torch.dtype]) -> list[bool]:
    """Without one, a factored product neither overflows, nor loses more than a faint result to underflow."""
    ends: list[Tensor] = []
    owners: list[int] = []
    for number, factors in enumerate(arrays):
        for tensor in filter(Tensor.is_floating_point, factors):
            ends += torch.aminmax(tensor)
            owners += number, number
    large = [False] * len(arrays)
    on_host = all(end.is_cpu for end in ends)  # an accelerator should wait once, and not for each
    values = map(Tensor.item, ends) if on_host else stack_on(ends[0].device, ends).tolist()
    for number, end in zip(owners, values, strict=True):
        large[number] |= abs(end) * _FAINT[dtypes[number]] > 1
    return large


def safe_sqrt(squares: Tensor) -> Tensor:
    """With derivative zero at zero, as torch's norms have."""
    if not squares.requires_grad:
        return squares.sqrt()
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def stack_on(device: torch.device, tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor if tensor.device == device else tensor.to(device) for tensor in tensors])


def _mended(product: Product, values: Tensor, doubtful: Tensor) -> Tensor:
    array, (indices, _, output), budget = product.left, product.equation, product.budget
    dim = indices.index(output[0]) if len(output) == 1 else None
    if dim is None or not (array.can_rearrange(dim) or (dim == 0 and array.is_ragged)):
        return product.materialized().run()
    rows = to_device(doubtful.nonzero()[:, 0], values.device)
    again = square(array.index_select(dim, rows), [dim], budget.dtype, budget.max_bytes).materialized()
    return values.index_copy(0, rows, again.run())
