"""How far the usual batch statistics are from the per-example ones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from exgrad import gradients
from exgrad.checks import as_float64, working_dtype
from exgrad.errors import ExgradError
from exgrad.optim.linalg.kronecker import outer_product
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
    """`gaps[method][parameter]` has the preconditioners' `.ratio` and the updates' `.angle`. Prints as a table.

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
        raise ExgradError(f"methods={methods} cannot be compared. Choose one or more of {list(_METHODS)}.")
    if not isinstance(wrt, nn.Module | dict):
        raise ExgradError(f"wrt is a {type(wrt).__name__}, which has no names. Pass the model or a dict.")
    g = gradients(losses, wrt, mixing=mixing)
    means: Any = g.mean()
    if spoilt := [name for name, mean in means.items() if not mean.isfinite().all()]:
        raise ExgradError(f"The gradient of {spoilt[0]} is not finite. Look for NaN in the data.")
    gaps: dict[str, dict[str, Gap]] = {}
    for method in methods:
        if method == "diagonal":  # Shampoo with one side, which keeps only its diagonal
            squares: Any = g.second_moment()
            columns = {name: as_float64(mean).reshape(-1, 1) for name, mean in means.items()}
            gaps[method] = {name: _sided_gap(columns[name], [squares[name].flatten()], 0) for name in means}
        elif method == "shampoo":
            sides: Any = g.outer_moments(max_dim)
            gaps[method] = {name: _sided_gap(as_matrix(means[name]), sides[name], max_dim) for name in means}
        else:
            gaps[method] = {name: _full_gap(g.select([name]).gram()) for name in means}
    return FormComparison(gaps)


def _gap(ratio: Tensor, first: Tensor, second: Tensor) -> Gap:
    cosine = (first * second).sum() / (first.norm() * second.norm())
    return Gap(ratio.item(), math.degrees(cosine.clamp(-1, 1).acos().item()))


def _spectrum(side: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, with those below the rounding error set to zero, and eigenvectors."""
    values, vectors = eigen(as_float64(side))
    noise = 2 * torch.finfo(working_dtype(side.dtype)).eps * len(side) ** 0.5 * values[-1:]
    return values.where(values > noise, 0), vectors


def _sided_gap(mean: Tensor, sides: Sequence[Tensor], max_dim: int | None) -> Gap:
    mean = mean.to(working_dtype(mean.dtype))
    batch_sides = [outer_product(matrix, max_dim) for matrix in (mean, mean.T)[: len(sides)]]
    batch_trace, batch_update = _trace_and_update(mean, batch_sides)
    trace, update = _trace_and_update(mean, sides)
    return _gap(batch_trace / trace, batch_update, update)


def _trace_and_update(mean: Tensor, sides: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    update, power = as_float64(mean), 0.5 / len(sides)
    trace = update.new_ones(())
    for side in sides:
        values, vectors = _spectrum(side) if side.ndim == 2 else (as_float64(side), None)
        inverses = values.pow(-power).where(values > 0, 0)[:, None]
        update = inverses * update if vectors is None else vectors @ (inverses * (vectors.T @ update))
        update, trace = update.T, trace * values.pow(power).sum()
    return trace, update


def _full_gap(gram: Tensor) -> Gap:
    """With G Gᵀ = V σ² Vᵀ, the mean has the coordinates σ Vᵀ1 / N, and P the eigenvalues σ / √N."""
    values, vectors = _spectrum(gram)
    update = vectors.sum(0).where(values > 0, 0)
    mean = values.sqrt() * update / len(gram)
    return _gap(mean.norm() / (values / len(gram)).sqrt().sum(), mean, update)
