"""Square roots of the Hessian Z_i at a tensor of the graph, as signed columns: Z_i = Σ_c sign_ci · r_ci · r_ciᵀ."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.checks import require_memory
from exgrad.curvature.cost import chunks
from exgrad.graph.nodes import Shape
from exgrad.ownership.owners import Owners, rows_by_example

Map: TypeAlias = Callable[[Tensor], Tensor]


class Entries:
    """Converts between a tensor's own shape and ``(example, entry)``, padded with zeros, after one leading axis."""

    def __init__(self, owners: Owners, shape: Shape, count: int, device: torch.device) -> None:
        self.shape, self.count, self.device = shape, count, device
        self.width, self._table = prod(shape) // count, None
        if count > 1 and not (isinstance(owners, int) and owners == self.width):
            self._table = torch.tensor(rows_by_example(owners, shape, count), device=device)
            self.width = self._table.shape[-1]

    def gather(self, tensors: Tensor) -> Tensor:
        if self._table is None:
            return tensors.reshape(len(tensors), self.count, self.width)
        return torch.nn.functional.pad(tensors.reshape(len(tensors), -1), (0, 1))[:, self._table]

    def scatter(self, entries: Tensor) -> Tensor:
        if self._table is None:
            return entries.reshape(len(entries), *self.shape)
        flat = entries.new_zeros(len(entries), prod(self.shape) + 1)
        flat[:, self._table] = entries
        return flat[:, :-1].reshape(len(entries), *self.shape)

    def basis(self, columns: slice, dtype: torch.dtype) -> Tensor:
        """For each column c, every example's c-th entry at once: ``(column, example, entry)``."""
        rows = torch.zeros(columns.stop - columns.start, 1, self.width, dtype=dtype, device=self.device)
        rows[:, 0].diagonal(columns.start).fill_(1)
        return rows.expand(-1, self.count, -1)


class HessianSqrt(NamedTuple):
    """Z_i = R_i · diag(signs_i) · R_iᵀ."""

    entries: Entries
    multiply: Map  # by R, from (column, example, entry) to (column, *the tensor's shape)
    signs: Tensor  # (column, example)

    def take(self, columns: slice) -> Tensor:
        return self.multiply(self.entries.basis(columns, self.signs.dtype))


def dense_sqrt(entries: Entries, times_hessian: Map, dtype: torch.dtype, step: int) -> HessianSqrt:
    """For any loss: compute each Z_i, a column of all of them at a time, and take its eigenvectors."""
    subject = "The loss's Hessian, which has no closed form here,"
    size = 4 * entries.count * entries.width**2 * dtype.itemsize
    require_memory(size, entries.device, subject, "Pass samples=.")
    bases = (entries.scatter(entries.basis(chunk, dtype)) for chunk in chunks(entries.width, step))
    hessians = torch.cat([entries.gather(times_hessian(basis)) for basis in bases]).transpose(0, 1)
    values, vectors = eigh(hessians.to(dtype))
    # A zero eigenvalue comes back as rounding error of either sign.
    noise = values.abs().amax(1, keepdim=True) * torch.finfo(dtype).eps * 4
    values = values.masked_fill(values.abs() <= noise, 0)
    sqrt = vectors * values.abs().sqrt()[:, None]
    signs = torch.where(values.T < 0, -1, 1).to(dtype)
    return HessianSqrt(entries, lambda r: entries.scatter(torch.einsum("nec,knc->kne", sqrt, r)), signs)


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """As torch's, but a matrix that is not finite gets NaN eigenvalues and does not stop the others."""
    broken = ~matrices.isfinite().flatten(1).all(1)
    device = matrices.device if matrices.is_cuda else "cpu"  # Apple's GPUs have no solver
    solved = torch.linalg.eigh(matrices.masked_fill(broken[:, None, None], 0).to(device))
    values, vectors = (part.to(matrices.device) for part in solved)
    return values.masked_fill(broken[:, None], torch.nan), vectors
