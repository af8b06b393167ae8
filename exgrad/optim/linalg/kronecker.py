"""Precondition a parameter by a function of two matrices, one for each of its sides, as Shampoo and K-FAC do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.factors import eigenbasis
from exgrad.optim.engine.slots import Slot
from exgrad.optim.linalg.rounding import FLOAT64_EPS
from exgrad.solvers.dense import as_matrix

SIDES = ("left", "right")


class _Eigenbasis(NamedTuple):
    vectors: Tensor | None  # None for a side that keeps only its diagonal
    values: Tensor
    noise: Tensor  # the rounding error of each value

    @property
    def is_lost(self) -> Tensor:
        return self.values < 2 * self.noise


def by_side(pairs: dict[str, Any]) -> dict[str, Any]:
    """A tree of pairs as the statistics "left" and "right". A parameter may have None for its pair."""
    return {
        side: {name: pair[position] for name, pair in pairs.items() if pair is not None}
        for position, side in enumerate(SIDES)
    }


def blank_sides(slot: Slot, dtype: torch.dtype | None = None) -> dict[str, Any]:
    state = {}
    for name, size in zip(SIDES, as_matrix(slot.parameter).shape, strict=True):
        is_matrix = size <= (slot.options["max_dim"] or size)
        state[name] = slot.zeros(size, size, dtype=dtype) if is_matrix else slot.zeros(size, dtype=dtype)
        if is_matrix and slot.options["refresh_every"] > 1:
            state[f"{name}_basis"] = torch.eye(size).to(state[name])
    return state


def divide_in_eigenbasis(
    slot: Slot, spectrum: Callable[[Tensor, Tensor], Tensor], is_masked: bool
) -> tuple[Tensor, Tensor]:
    """`.grad`, divided by `spectrum` of the eigenvalues of the state's two sides, and its error's norm.

    Between refreshes the eigenvectors are kept, and the eigenvalues are the sides' diagonals in that basis.
    """
    left, right = (_decompose(slot, name) for name in SIDES)
    matrix = as_matrix(slot.grad).to(left.values.device).to(left.values.dtype)
    matrix = matrix if left.vectors is None else left.vectors.T @ matrix
    matrix = matrix if right.vectors is None else matrix @ right.vectors

    # The sides hold this gradient, so where one is zero but for rounding, so is the gradient. Unless the damping
    # drowns that noise, the quotient of the two would be of any size.
    least = spectrum(
        left.values.masked_fill(left.is_lost, 0)[:, None], right.values.masked_fill(right.is_lost, 0)
    )
    most = spectrum((left.values + left.noise)[:, None], right.values + right.noise)
    step = (matrix / least).masked_fill_((left.is_lost[:, None] | right.is_lost) & (most > 1.1 * least), 0)
    error = torch.dist(step, matrix / most)

    step = step if left.vectors is None else left.vectors @ step
    step = step if right.vectors is None else step @ right.vectors.T
    step = step.reshape(slot.parameter.shape).to(slot.grad)
    # The sides mix the entries, which must not move one that a mask holds still.
    return step * (slot.grad != 0) if is_masked else step, error


def _decompose(slot: Slot, name: str) -> _Eigenbasis:
    state = slot.state
    side, key, refresh_every = state[name], f"{name}_basis", slot.options["refresh_every"]
    vectors = state.pop(key, None)
    if side.ndim == 1:
        return _Eigenbasis(None, side, torch.zeros_like(side))
    if vectors is None or (state["step"] - 1) % refresh_every == 0:
        values, vectors = eigenbasis(side)
    else:
        values = (side @ vectors).mul_(vectors).sum(0).clamp_(min=0)
    if refresh_every > 1:
        state[key] = vectors
    eps = torch.finfo(slot.parameter.dtype).eps
    if side.dtype == torch.float64 and eps > FLOAT64_EPS:
        eps = (2 * eps) ** 2  # only the gradients were rounded, and not their products
    return _Eigenbasis(
        vectors, values, eps * (side.diagonal() @ vectors.square()) + FLOAT64_EPS * side.trace()
    )
