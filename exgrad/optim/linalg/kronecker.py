"""Precondition a parameter by a function of two matrices, one for each of its sides, as Shampoo and K-FAC do."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.factors import eigenbasis
from exgrad.optim.engine.peaks import on_host
from exgrad.optim.engine.slots import Slot
from exgrad.optim.linalg.rounding import FLOAT64_EPS, warn_if_inaccurate
from exgrad.solvers.dense import as_matrix

SIDES = ("left", "right")
Spectrum = Callable[[Tensor, Tensor, float], Tensor]  # of the two sides' eigenvalues, and a bound from below


class _Eigenbasis(NamedTuple):
    vectors: Tensor | None  # None for a side that keeps only its diagonal
    values: Tensor
    noise: Tensor  # the rounding error of each value


def by_side(pairs: dict[str, Any]) -> dict[str, Any]:
    """A tree of pairs as the statistics "left" and "right". A parameter may have None for its pair."""
    return {side: {name: pair[at] for name, pair in pairs.items() if pair} for at, side in enumerate(SIDES)}


def outer_product(matrix: Tensor, max_dim: int | None) -> Tensor:
    """The left side of one gradient."""
    return matrix @ matrix.T if max_dim is None or len(matrix) <= max_dim else matrix.square().sum(1)


def blank_sides(slot: Slot, dtype: torch.dtype | None = None) -> dict[str, Any]:
    state = {}
    for name, size in zip(SIDES, as_matrix(slot.parameter).shape, strict=True):
        state[name] = outer_product(slot.zeros(size, 1, dtype=dtype), slot.options["max_dim"])
        if state[name].ndim == 2 and slot.options["refresh_every"] > 1:
            state[f"{name}_basis"] = torch.eye(size).to(state[name])
    return state


def precondition(slots: list[Slot], spectrum: Spectrum, bound: str, masked: set[str]) -> list[Tensor]:
    """Each `.grad`, divided by the `spectrum` of its state's sides. `bound` names the hyper-parameter that it takes."""
    steps, errors = {}, {}
    for slot in slots:
        step, errors[slot.name] = _divide_in_eigenbasis(slot, spectrum, slot.options[bound])
        # The sides mix the entries, which must not move one that a mask holds still.
        steps[slot.name] = step * (slot.grad != 0) if slot.name in masked else step
    norms = on_host(errors, {name: step.norm() for name, step in steps.items()})
    error, size = (math.hypot(*tree.values()) for tree in norms)
    warn_if_inaccurate(error / size if size else 0.0, bound)
    return list(steps.values())


def _divide_in_eigenbasis(slot: Slot, spectrum: Spectrum, bound: float) -> tuple[Tensor, Tensor]:
    """The direction, and the norm of its error. K-FAC may have only a diagonal, which needs no basis."""
    if "diagonal" in slot.state:
        return slot.grad / (slot.state["diagonal"] + bound), slot.grad.new_zeros(())
    left, right = (_decompose(slot, name) for name in SIDES)
    matrix = as_matrix(slot.grad).to(left.values.device).to(left.values.dtype)
    matrix = matrix if left.vectors is None else left.vectors.T @ matrix
    matrix = matrix if right.vectors is None else matrix @ right.vectors

    # The sides hold this gradient, so where one is zero but for rounding, so is the gradient. Unless the damping
    # drowns that noise, the quotient of the two would be of any size.
    lost_rows, lost_columns = (side.values < 2 * side.noise for side in (left, right))
    least = spectrum(left.values.where(~lost_rows, 0)[:, None], right.values.where(~lost_columns, 0), bound)
    most = spectrum((left.values + left.noise)[:, None], right.values + right.noise, bound)
    step = (matrix / least).masked_fill_((lost_rows[:, None] | lost_columns) & (most > 1.1 * least), 0)
    error = torch.dist(step, matrix / most)

    step = step if left.vectors is None else left.vectors @ step
    step = step if right.vectors is None else step @ right.vectors.T
    return step.reshape(slot.parameter.shape).to(slot.grad), error


def _decompose(slot: Slot, name: str) -> _Eigenbasis:
    """Between refreshes the eigenvectors are kept, and the eigenvalues are the side's diagonal in that basis."""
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
    noise = eps * (side.diagonal() @ vectors.square()) + FLOAT64_EPS * side.trace()
    return _Eigenbasis(vectors, values, noise)
