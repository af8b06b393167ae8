"""Backward passes for a stack of seeds, its *columns*: batched where torch can do that, and checked."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from exgrad.graph.calls import Scope, on_exit
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds
from exgrad.graph.releases import may_use_tf32

_TF32_NOISE = 2**-8
# vmap warns of each operation that it has to loop over. Unlike catch_warnings, one entry leaves other threads alone.
_IGNORE_VMAP_LOOPS = "ignore", re.compile("There is a performance drop"), Warning, re.compile(r"exgrad\."), 0


def for_each_column(run: Callable[[Seeds], Grads], seeds: Seeds) -> Grads:
    """``run`` for each entry along the seeds' leading axis, with the results stacked."""
    edges, stacks = [edge for edge, _ in seeds], [seed for _, seed in seeds]
    defined: list[bool] = []

    def one(*column: Tensor) -> list[Tensor]:
        results = run(list(zip(edges, column, strict=True)))
        defined[:] = [result is not None for result in results]
        return [result for result in results if result is not None] or [column[0]]

    # Some of torch's batching rules, such as layer norm's, drop a part of the second derivative.
    stacked = _batched(one, stacks) if len(stacks[0]) > 1 and not torch.is_grad_enabled() else None
    if stacked is None or not _agrees(one, stacks, stacked):
        columns = [one(*column) for column in zip(*stacks, strict=True)]
        stacked = [
            parts[0][None] if len(parts) == 1 else torch.stack(parts) for parts in zip(*columns, strict=True)
        ]
    results = iter(stacked)
    return tuple(next(results) if present else None for present in defined)


def generic(shape: Sequence[int], like: Tensor) -> Tensor:
    """Fixed numbers between 1 and 2, with no symmetry that could hide a difference."""
    return (1 + torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")).to(like)


def mixture(stack: Tensor) -> Tensor:
    """A fixed, generic combination along the leading axis."""
    return (generic(stack.shape[:1], stack) @ stack.reshape(len(stack), -1)).view(stack.shape[1:])


def _batched(run: Callable[..., list[Tensor]], stacks: Sequence[Tensor]) -> list[Tensor] | None:
    """None for an operation or a hook that cannot be batched. A real error comes again without batching."""
    functorch, filters = torch._C._functorch, warnings.filters
    assert isinstance(filters, list)

    def warn_again() -> None:
        with suppress(ValueError):
            filters.remove(_IGNORE_VMAP_LOOPS)

    with Scope(), suppress(RuntimeError):
        depth = functorch.get_dynamic_layer_stack_depth()
        on_exit(partial(functorch.pop_dynamic_layer_stack_and_undo_to_depth, depth))  # after an interrupt
        on_exit(warn_again)
        filters.insert(0, _IGNORE_VMAP_LOOPS)
        results: list[Tensor] = torch.vmap(run)(*stacks)
        return results
    return None


def _agrees(run: Callable[..., list[Tensor]], stacks: Sequence[Tensor], batched: Sequence[Tensor]) -> bool:
    """One plain pass, on a mixture of the columns, checks the batched one: torch batches cdist wrongly, for one."""
    pairs = list(zip(run(*map(mixture, stacks)), map(mixture, batched), strict=True))
    sizes = torch.stack([plain.norm() for plain, _ in pairs])
    errors = torch.stack([(plain - mixed).norm() for plain, mixed in pairs])
    tolerance = max(torch.finfo(plain.dtype).eps for plain, _ in pairs) ** 0.5
    tolerance = max(tolerance, _TF32_NOISE * may_use_tf32(sizes.device, frozenset(["Convolution"])))
    return bool((errors <= tolerance * (sizes + 1e-3 * sizes.max())).all())
