"""Square roots of the Hessian Z_i at a tensor of the graph, as signed columns: Z_i = Σ_c sign_ci · r_ci · r_ciᵀ."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.checks import require_memory
from exgrad.curvature.local_hessians import CurvedInput
from exgrad.first_order.sketch import random_signs
from exgrad.graph.nodes import Shape
from exgrad.ops.base import LocalHessian
from exgrad.ownership.owners import Owners, rows_by_example

Map: TypeAlias = Callable[[Tensor], Tensor]


class Entries:
    """Converts between a tensor's own shape and ``(example, entry)``, padded with zeros, after one leading axis."""

    def __init__(self, owners: Owners, shape: Shape, count: int, device: torch.device) -> None:
        self.shape, self.count, self.device = shape, count, device
        self.width, self._places = prod(shape) // count, None
        if count > 1 and not (isinstance(owners, int) and owners == self.width):
            self._places = torch.tensor(rows_by_example(owners, shape, count), device=device)
            self.width = self._places.shape[-1]

    def gather(self, tensors: Tensor) -> Tensor:
        if self._places is None:
            return tensors.reshape(len(tensors), self.count, self.width)
        return torch.nn.functional.pad(tensors.reshape(len(tensors), -1), (0, 1))[:, self._places]

    def scatter(self, entries: Tensor) -> Tensor:
        if self._places is None:
            return entries.reshape(len(entries), *self.shape)
        flat = entries.new_zeros(len(entries), prod(self.shape) + 1)
        flat[:, self._places] = entries
        return flat[:, :-1].reshape(len(entries), *self.shape)

    def basis(self, columns: range, dtype: torch.dtype) -> Tensor:
        """For each column c, every example's c-th entry at once: ``(column, example, entry)``."""
        rows = torch.zeros(len(columns), 1, self.width, dtype=dtype, device=self.device)
        rows[:, 0].diagonal(columns.start).fill_(1)
        return rows.expand(-1, self.count, -1)


class HessianSqrt(NamedTuple):
    """Z_i = R_i · diag(signs_i) · R_iᵀ."""

    entries: Entries
    multiply: Map  # from (column, example, entry) to (column, *the tensor's shape)
    signs: Tensor  # (example, entry)


class Columns(NamedTuple):
    width: int
    take: Callable[[range], tuple[Tensor, Tensor]]  # seeds (column, *shape), and signs (column, example)


def sqrt_of(local: LocalHessian, given: CurvedInput, count: int, dtype: torch.dtype) -> HessianSqrt:
    stride = given.stride * local.signs.numel() // given.size
    entries = Entries(stride, tuple(local.signs.shape), count, local.signs.device)
    signs = entries.gather(local.signs[None])[0].to(dtype)
    return HessianSqrt(entries, lambda vectors: local.times_sqrt(entries.scatter(vectors)), signs)


def dense_sqrt(entries: Entries, times_hessian: Map, dtype: torch.dtype, step: int) -> HessianSqrt:
    """For any loss: compute each Z_i, a column of all of them at a time, and take its eigenvectors."""
    width = entries.width
    subject = "The loss's Hessian, which has no closed form here,"
    require_memory(4 * entries.count * width**2 * dtype.itemsize, entries.device, subject, "Pass samples=.")
    chunks = [range(start, min(width, start + step)) for start in range(0, width, step)]
    columns = [
        entries.gather(times_hessian(entries.scatter(entries.basis(chunk, dtype)))) for chunk in chunks
    ]
    values, vectors = eigh(torch.cat(columns).transpose(0, 1).to(dtype))
    # A zero eigenvalue comes back as rounding error of either sign.
    noise = values.abs().amax(1, keepdim=True) * torch.finfo(dtype).eps * 4
    values = values.masked_fill(values.abs() <= noise, 0)
    sqrt = vectors * values.abs().sqrt()[:, None]
    signs = torch.where(values < 0, -1, 1).to(dtype)
    return HessianSqrt(entries, lambda r: entries.scatter(torch.einsum("nec,knc->kne", sqrt, r)), signs)


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """As torch's, but a matrix that is not finite gets NaN eigenvalues and does not stop the others."""
    broken = ~matrices.isfinite().flatten(1).all(1)
    device = matrices.device if matrices.is_cuda else "cpu"  # Apple's GPUs have no solver
    solved = torch.linalg.eigh(matrices.masked_fill(broken[:, None, None], 0).to(device))
    values, vectors = (part.to(matrices.device) for part in solved)
    return values.masked_fill(broken[:, None], torch.nan), vectors


def exact_columns(sqrt: HessianSqrt) -> Columns:
    def take(columns: range) -> tuple[Tensor, Tensor]:
        signs = sqrt.signs[:, columns.start : columns.stop].T
        return sqrt.multiply(sqrt.entries.basis(columns, sqrt.signs.dtype)), signs

    return Columns(sqrt.entries.width, take)


def sampled_columns(sqrt: HessianSqrt, samples: int, seed: int) -> Columns:
    """R·r for random signs r. Where Z is indefinite, its positive and negative parts get a column each."""
    parts = 2 if (sqrt.signs < 0).any() else 1

    def take(columns: range) -> tuple[Tensor, Tensor]:
        signs = _alternating(columns, parts, sqrt.entries, sqrt.signs.dtype)
        draws = _draws(sqrt.entries, [column // parts for column in columns], seed, sqrt.signs.dtype)
        return sqrt.multiply(draws.mul_(sqrt.signs == signs[:, :, None]).mul_(samples**-0.5)), signs

    return Columns(samples * parts, take)


def sampled_without_sqrt(
    entries: Entries, times_hessian: Map, dtype: torch.dtype, samples: int, seed: int
) -> Columns:
    """r·(Z·r)ᵀ is unbiased for Z, and its symmetric part is a·aᵀ − b·bᵀ with a, b = (αr ± Z·r/α)/2."""

    def take(columns: range) -> tuple[Tensor, Tensor]:
        signs = _alternating(columns, 2, entries, dtype)
        draws = _draws(entries, [column // 2 for column in columns], seed, dtype)
        products = entries.gather(times_hessian(entries.scatter(draws))).to(dtype)
        balance = products.square().mean(2, keepdim=True) ** 0.25
        halves = balance * draws + signs[:, :, None] * products / balance.masked_fill(balance == 0, 1)
        return entries.scatter(halves / (2 * samples**0.5)), signs

    return Columns(2 * samples, take)


def _alternating(columns: range, parts: int, entries: Entries, dtype: torch.dtype) -> Tensor:
    signs = torch.tensor(
        [-1 if column % parts else 1 for column in columns], dtype=dtype, device=entries.device
    )
    return signs[:, None].expand(-1, entries.count)


def _draws(entries: Entries, samples: list[int], seed: int, dtype: torch.dtype) -> Tensor:
    """Each sample has a generator of its own, so a result does not depend on how passes are batched."""
    shape = entries.count, entries.width
    return torch.stack([random_signs(shape, (seed, sample), dtype, entries.device) for sample in samples])
