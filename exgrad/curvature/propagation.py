"""Unbiased samples of Hessians' diagonals, by curvature propagation (Martens, Sutskever and Swersky, 2012).

``cuts.py`` writes H as a sum of Jᵀ·Z·J. With Z = S·Tᵀ and random signs e for each summand, a = Σ Jᵀ·S·e and
b = Σ Jᵀ·T·e are per-example gradients, and E[a ⊙ b] is H's diagonal. Unlike v ⊙ Hv, that does not suffer from the
blocks between layers. Its noise is least if a and b are equally large, so S and T are square roots of Z where one is
known. Elsewhere S is a diagonal that balances them, and T·e = Z·S⁻¹·e is the derivative of the cut's gradient r.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.capture.terms import COLUMN
from exgrad.checks import working_dtype
from exgrad.curvature.closed_form_diagonal import diagonal_by_columns
from exgrad.curvature.cuts import Cuts
from exgrad.curvature.local_hessians import local_hessians
from exgrad.curvature.matrices import Arrays, DiagonalPart, Matrices, Samples, probes_per_pass
from exgrad.curvature.progress import Progress
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.sketch import random_signs
from exgrad.graph.nodes import TorchEdge
from exgrad.graph.topology import Edge, positions_in
from exgrad.ownership.owners import ONE_EACH, Owners

# So many random directions measure the balance. An entry's own measure is noisy, and gets this share of its row's.
_PILOTS, _SHARE_OF_ROW = 3, 0.5
_FEW_SUMMANDS = 24  # as three blocks of a Transformer have


class Propagation:
    def __init__(self, matrices: Matrices, capture: Capture, ones: Tensor, probes: int, seed: int) -> None:
        self._matrices, self._capture, self._probes, self._seed = matrices, capture, probes, seed
        cuts, graph = Cuts(capture), capture.graph
        closed = local_hessians(capture, ones, cuts.closed) if cuts.closed else {}
        self._exact: list[Iterator[DiagonalPart]] = []
        # After training, most noise would come from the loss's few directions. So the topmost nodes are taken
        # exactly, as far as that takes no more passes than the probes do.
        room = 2 * probes * matrices.count
        for node_id in sorted(closed, reverse=True):
            if (room := room - closed[node_id].signs.numel()) < 0:
                break
            given, local = cuts.closed[node_id], closed.pop(node_id)
            positions = positions_in(graph.topology.reach(given.edge))
            self._exact.append(diagonal_by_columns(matrices, capture, given, local, positions, Progress(0)))
        self._closed = list(closed.values())
        found = cuts.during(partial(capture.summed, [ones], create_graph=True))[1] if cuts.are_open else {}
        self._scales = self._balancing_scales(found) if found else []
        edges = [*(cuts.closed[node_id].edge for node_id in closed), *found]
        self._dtypes = [graph.dtype(edge) for edge in edges]
        owners = cast(list[Owners], [capture.states[edge] for edge in edges])
        lefts: list[TorchEdge | Tensor] = [graph.torch_edge(edge) for edge in edges]
        rights = [*lefts[: len(closed)], *found.values()]
        self._sides = [
            Capture(roots, owners, matrices.count, matrices.tensors) for roots in (lefts, rights) if roots
        ]
        self._unfinished = positions_in(cuts.unfinished)
        if self._unfinished:
            self._rest = cuts.during(partial(capture.run, [ones], Options(create_graph=True)))[0].gradients

    def samples(self) -> Samples:
        return Samples(chain.from_iterable(self._exact), self._drawn(), len(self._dtypes) > _FEW_SUMMANDS)

    def _drawn(self) -> Iterator[list[DiagonalPart]]:
        if not self._sides and not self._unfinished:
            return
        step = (
            1 if self._unfinished else probes_per_pass(self._sides[1], self._matrices.layout.working.itemsize)
        )
        with Progress(self._probes, "Estimating curvature") as progress:
            for probes in progress.over(self._probes, step):
                yield [*self._propagated(probes), *self._of_the_rest(probes.start)]

    def _propagated(self, probes: range) -> Iterator[DiagonalPart]:
        if not self._sides:
            return
        noise = self._noise(probes)
        closed = list(zip(self._closed, noise, strict=False))
        scaled = list(zip(self._scales, noise[len(closed) :], strict=True))
        lefts = self._pushed_back(
            self._sides[0], [local.times_sqrt(e) for local, e in closed], [e * scale for scale, e in scaled]
        )
        rights = self._pushed_back(
            self._sides[1],
            [local.times_sqrt(e * local.signs) for local, e in closed],
            [e.div_(scale.masked_fill(scale == 0, torch.inf)) for scale, e in scaled],
        )
        for position, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            if left is not None and right is not None:
                yield DiagonalPart.of(position, left, right)

    def _noise(self, probes: range) -> list[Tensor]:
        """e for each summand, with an axis for the probes, and of a size that makes their sum a mean."""
        likes = [*(local.signs for local in self._closed), *self._scales]
        sizes, dtype = [like.numel() for like in likes], self._matrices.layout.working
        draws = [random_signs([sum(sizes)], (self._seed, probe), dtype, likes[0].device) for probe in probes]
        parts = torch.stack(draws).mul_(self._probes**-0.5).split(sizes, 1)
        return [part.view(-1, *like.shape).to(like.device) for part, like in zip(parts, likes, strict=True)]

    def _pushed_back(self, side: Capture, closed: Sequence[Tensor], scaled: Sequence[Tensor]) -> Arrays:
        """a or b, as (probe, example, *axes)."""
        seeds = [seed.to(dtype) for seed, dtype in zip([*closed, *scaled], self._dtypes, strict=True)]
        return self._matrices.capture(side, seeds, self._matrices.everything, columns=True)

    def _of_the_rest(self, probe: int) -> Iterator[DiagonalPart]:
        """v ⊙ ∂⟨g, v⟩/∂θ, with the signs at the parameters themselves, since examples have no rows of those."""
        matrices = self._matrices
        if not self._unfinished:
            return
        signs = {
            at: random_signs(leaf.shape, (self._seed, probe, at + 1), leaf.dtype, leaf.device)
            for at, leaf in enumerate(matrices.layout.leaves)
            if at in self._unfinished
        }
        with torch.enable_grad():
            slopes = matrices.inner(self._rest, 1, [signs.get(at) for at in matrices.everything])
        second = Capture(
            [slopes], [ONE_EACH], matrices.count, [matrices.tensors[at] for at in self._unfinished]
        )
        seed = torch.full_like(slopes, 1 / self._probes)[None]
        for at, right in enumerate(matrices.capture(second, [seed], self._unfinished, columns=True)):
            if right is not None:
                left = EinsumSum.of(signs[at].reshape(1, *right.shape[2:]), (COLUMN, *right.indices[2:]))
                yield DiagonalPart(at, left, right)

    def _balancing_scales(self, found: Mapping[Edge, Tensor]) -> list[Tensor]:
        """For each cut, S = √(|ṙ| / |ẋ|), where the dots are derivatives along random directions of the parameters.

        They tell how much of the noise at an entry reaches b, and how much reaches a. Any S leaves a ⊙ b unbiased.
        """
        torch_edges = [self._capture.graph.torch_edge(edge) for edge in found]
        with torch.enable_grad():
            seeds = [r.new_zeros(()).expand(r.shape).requires_grad_() for r in [*found.values()] * 2]
        both = Capture([*torch_edges, *found.values()], [ONE_EACH] * len(seeds), 1, self._matrices.tensors)
        pulled = [
            part for part in both.summed(seeds, create_graph=True) if part is not None and part.requires_grad
        ]
        pushed = Capture(pulled, [ONE_EACH] * len(pulled), 1, seeds)
        sizes = [torch.zeros_like(seed, dtype=working_dtype(seed.dtype)) for seed in seeds]
        generator = torch.Generator().manual_seed(self._seed % 2**63)
        for _ in range(_PILOTS):
            # Not signs, which could cancel exactly, and so pass an entry off as a constant.
            direction = [
                torch.rand(p.shape, generator=generator, device="cpu").sub_(0.5).to(p) for p in pulled
            ]
            for size, tangent in zip(sizes, pushed.summed(direction), strict=True):
                size += 0 if tangent is None else tangent.abs()
        return list(map(_balance, sizes[: len(found)], sizes[len(found) :]))


def _balance(of_input: Tensor, of_gradient: Tensor) -> Tensor:
    """Zero for a row of which either is constant, since that adds nothing to the diagonal."""
    below, above = (
        size.add_(size.mean(-1, keepdim=True), alpha=_SHARE_OF_ROW).sqrt_()
        for size in (of_input, of_gradient)
    )
    return (above / below).nan_to_num_(1, 1).masked_fill_((above == 0) | (below == 0), 0)
