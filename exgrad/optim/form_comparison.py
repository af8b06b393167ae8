"""How far the usual batch statistics are from the per-example ones."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from exgrad import gradients
from exgrad.checks import as_float64
from exgrad.errors import ExgradError
from exgrad.optim.engine.trees import wide
from exgrad.optim.shampoo import outer_product
from exgrad.solvers.dense import as_matrix, eigen

_METHODS = ("diagonal", "shampoo", "full")


class Gap(NamedTuple):
    """The batch form of one preconditioner against its per-example form, on one parameter."""

    ratio: float
    """The trace of the batch form's preconditioner over the per-example one's: 1 if all examples agree."""
    angle: float
    """Degrees between the two updates."""


@dataclass(frozen=True)
class FormComparison:
    """`gaps[method][parameter]` is a `Gap`. Prints as a table.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> losses = torch.tensor([[1.0, 7.0], [1.0, 7.0]]) @ weight
    >>> round(compare_forms(losses, {"weight": weight}, methods=["diagonal"]).gaps["diagonal"]["weight"].ratio, 3)
    1.0
    """

    gaps: dict[str, dict[str, Gap]]

    def __str__(self) -> str:
        names = list(next(iter(self.gaps.values())))
        width = max(map(len, ["parameter", *names]))
        lines = [
            " " * width + "".join(f"{method:>16}" for method in self.gaps),
            "parameter".ljust(width) + f"{'ratio':>9}{'angle':>7}" * len(self.gaps),
        ]
        for name in names:
            cells = (f"{gaps[name].ratio:9.3f}{gaps[name].angle:6.1f}°" for gaps in self.gaps.values())
            lines.append(name.ljust(width) + "".join(cells))
        return "\n".join(lines)


def compare_forms(
    losses: Tensor,
    wrt: nn.Module | dict[str, Tensor],
    *,
    methods: Iterable[str] = ("diagonal", "shampoo", "full"),
    max_dim: int | None = 1024,
    mixing: Literal["exact", "split"] = "exact",
) -> FormComparison:
    """Compare, per parameter, the preconditioner P of this batch's mean gradient m with that of its examples.

    "diagonal" (AdaGrad, Adam) has P = √(mean g_i²), "shampoo" P = L^¼ ⊗ R^¼, and "full" P = (mean g_i g_iᵀ)^½
    on the parameter's own block. The batch form puts m in place of each g_i. An update is P⁺m, as in a first
    step with eps → 0. Where m is zero there is no update, and the angle is NaN.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> losses = torch.tensor([[1.0, 7.0], [1.0, -1.0]]) @ weight
    >>> print(compare_forms(losses, {"weight": weight}, methods=["diagonal"]))
                     diagonal
    parameter    ratio  angle
    weight       0.667  14.0°
    """
    methods = [methods] if isinstance(methods, str) else list(methods)
    if not methods or any(method not in _METHODS for method in methods):
        raise ExgradError(
            f"methods is {methods}, which cannot be compared. Choose one or more of {list(_METHODS)}."
        )
    if not isinstance(wrt, nn.Module | dict):
        raise ExgradError(
            f"wrt is a {type(wrt).__name__}, which has no names for the table. Pass the model or a dict."
        )
    g = gradients(losses, wrt, mixing=mixing)
    means: Any = g.mean()
    for name, mean in means.items():
        if not mean.isfinite().all():
            raise ExgradError(
                f"The gradient of {name} is not finite, so it has no preconditioner. Check the data."
            )
    gaps: dict[str, dict[str, Gap]] = {}
    for method in methods:
        if method == "diagonal":
            squares: Any = g.second_moment()
            gaps[method] = {name: _diagonal_gap(mean, squares[name]) for name, mean in means.items()}
        elif method == "shampoo":
            sides: Any = g.outer_moments(max_dim)
            gaps[method] = {name: _shampoo_gap(mean, sides[name], max_dim) for name, mean in means.items()}
        else:
            gaps[method] = {name: _full_gap(g.select([name]).gram()) for name in means}
    return FormComparison(gaps)


def _gap(ratio: Tensor, cosine: Tensor) -> Gap:
    return Gap(ratio.item(), math.degrees(cosine.clamp(-1, 1).acos().item()))


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    cosine: Tensor = (first * second).sum() / (first.norm() * second.norm())
    return cosine


def _spectrum(side: Tensor) -> tuple[Tensor, Tensor | None]:
    """Eigenvalues, with those below the rounding error set to zero, and eigenvectors unless diagonal."""
    if side.ndim == 1:
        return as_float64(side), None
    values, vectors = eigen(as_float64(side))
    noise = 2 * torch.finfo(wide(side.dtype)).eps * len(side) ** 0.5 * values[-1]
    return values.where(values > noise, 0), vectors


def _diagonal_gap(mean: Tensor, square: Tensor) -> Gap:
    mean, root = as_float64(mean), as_float64(square).sqrt()
    return _gap(mean.abs().sum() / root.sum(), _cosine(mean.sign(), (mean / root).where(root > 0, 0)))


def _shampoo_gap(mean: Tensor, sides: tuple[Tensor, Tensor], max_dim: int | None) -> Gap:
    matrix = as_matrix(mean).to(wide(mean.dtype))
    batch_trace, batch_update = _shampoo(
        matrix, (outer_product(matrix, max_dim), outer_product(matrix.T, max_dim))
    )
    trace, update = _shampoo(matrix, sides)
    return _gap(batch_trace / trace, _cosine(batch_update, update))


def _shampoo(matrix: Tensor, sides: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    update = as_float64(matrix)
    trace = update.new_ones(())
    for side in sides:
        values, vectors = _spectrum(side)
        inverse_roots = values.pow(-0.25).where(values > 0, 0)[:, None]
        update = (
            inverse_roots * update if vectors is None else vectors @ (inverse_roots * (vectors.T @ update))
        )
        update, trace = update.T, trace * values.pow(0.25).sum()
    return trace, update


def _full_gap(gram: Tensor) -> Gap:
    """With G Gᵀ = V σ² Vᵀ, the mean has the coordinates σ Vᵀ1 / N, and P the eigenvalues σ / √N."""
    values, vectors = _spectrum(gram)
    assert vectors is not None
    update = vectors.sum(0).where(values > 0, 0)
    mean = values.sqrt() * update / len(gram)
    return _gap(mean.norm() / (values / len(gram)).sqrt().sum(), _cosine(mean, update))
