"""Unbiased samples of Hessians' diagonals, by curvature propagation (Martens, Sutskever and Swersky, 2012).

``cuts.py`` writes H as a sum of Jᵀ·Z·J. With Z = S·Tᵀ and random signs e for each summand, a = Σ Jᵀ·S·e and
b = Σ Jᵀ·T·e are per-example gradients, and E[a ⊙ b] is H's diagonal. Unlike v ⊙ Hv, that does not suffer from the
blocks between layers. Its noise is least if a and b are equally large, so S and T are square roots of Z where one is
known. Elsewhere S is a diagonal that balances them, and T·e = Z·S⁻¹·e is the derivative of the cut's gradient r.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from exgrad.capture import Capture
from exgrad.checks import working_dtype
from exgrad.curvature.closed_form_diagonal import ClosedNode
from exgrad.curvature.cost import columns_per_pass
from exgrad.curvature.cuts import Cuts
from exgrad.curvature.local_hessians import local_hessians
from exgrad.curvature.matrices import Matrices, Samples
from exgrad.curvature.summands import Arrays, Summand, entrywise_products
from exgrad.einsum.expression import axis_names
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.sketch import random_signs
from exgrad.graph.topology import Edge, positions_in
from exgrad.ownership.owners import ONE_EACH, Owners

# So many random directions measure the balance. An entry's own measure is noisy, and gets this share of its row's.
_PILOTS, _SHARE_OF_ROW = 3, 0.5
_FEW_SUMMANDS = 24  # as three blocks of a Transformer have


def propagated_samples(matrices: Matrices, capture: Capture, ones: Tensor, probes: int, seed: int) -> Samples:
    cuts, graph = Cuts(capture), capture.graph
    closed, exact = local_hessians(capture, ones, cuts.closed), []
    # After training, most noise would come from the loss's few directions. So the topmost nodes are taken
    # exactly, as far as that takes no more passes than the probes do.
    room = 2 * probes * matrices.count
    for node_id in sorted(closed, reverse=True):
        if (room := room - closed[node_id].signs.numel()) < 0:
            break
        node = ClosedNode(matrices, capture, cuts.closed[node_id], closed.pop(node_id))
        exact.append(node.by_columns(positions_in(graph.topology.reach(node.given.edge))))

    gradients = cuts.during(partial(capture.summed, [ones], create_graph=True))[1] if cuts.are_open else {}
    scales = _balancing_scales(capture, gradients, seed) if gradients else []
    edges = [*(cuts.closed[node_id].edge for node_id in closed), *gradients]
    owners = cast(list[Owners], [capture.states[edge] for edge in edges])
    inputs = [graph.torch_edge(edge) for edge in edges]
    to_a = Capture(inputs, owners, matrices.count, matrices.tensors)
    to_b = Capture([*inputs[: len(closed)], *gradients.values()], owners, matrices.count, matrices.tensors)

    def pushed_back(side: Capture, seeds: list[Tensor]) -> Arrays:
        seeds = [seed.to(graph.dtype(edge)) for seed, edge in zip(seeds, edges, strict=True)]
        return matrices.run(side, seeds, matrices.everything, columns=True)

    def at_nodes(batch: slice) -> list[Summand]:
        likes = [*(local.signs for local in closed.values()), *scales]
        noise = _noise(likes, batch, seed, probes, matrices.dtype)
        rooted = list(zip(closed.values(), noise, strict=False))
        scaled = list(zip(scales, noise[len(closed) :], strict=True))
        a = pushed_back(to_a, [z.times_sqrt(e) for z, e in rooted] + [e * s for s, e in scaled])
        divided = [e.div_(s.masked_fill(s == 0, torch.inf)) for s, e in scaled]
        b = pushed_back(to_b, [z.times_sqrt(e * z.signs) for z, e in rooted] + divided)
        return entrywise_products(a, b)

    def at_parameters(probe: int) -> list[Summand]:
        """v ⊙ ∂⟨g, v⟩/∂θ, with the signs at the parameters themselves, since examples have no rows of those."""
        signs = {}
        for at in unfinished:
            leaf = matrices.leaves[at]
            signs[at] = random_signs(leaf.shape, (seed, probe, at + 1), leaf.dtype, leaf.device)
        second, unit = matrices.slopes(rest, signs, [matrices.tensors[at] for at in unfinished])
        products = matrices.run(second, [unit[None] / probes], unfinished, columns=True)
        stacks = {at: signs[at].reshape(1, *array.shape[2:]) for at, array in products.items()}
        vectors = {at: EinsumSum.of(stack, axis_names(stack.ndim)) for at, stack in stacks.items()}
        return entrywise_products(vectors, products, left_axes="c")

    def draw(batch: slice) -> list[Summand]:
        return (at_nodes(batch) if edges else []) + (at_parameters(batch.start) if unfinished else [])

    if unfinished := positions_in(cuts.unfinished):
        rest, _ = cuts.during(partial(matrices.run, capture, [ones], matrices.everything, create_graph=True))
    step = 1 if unfinished else columns_per_pass(to_b, matrices.dtype.itemsize)
    return Samples(chain.from_iterable(exact), draw, step, is_deep=len(edges) > _FEW_SUMMANDS)


def _noise(likes: list[Tensor], batch: slice, seed: int, probes: int, dtype: torch.dtype) -> list[Tensor]:
    """e for each summand, with an axis for this batch of probes, and of a size that makes their sum a mean."""
    sizes, device = [like.numel() for like in likes], likes[0].device
    draws = [random_signs([sum(sizes)], (seed, probe), dtype, device) for probe in range(probes)[batch]]
    parts = torch.stack(draws).mul_(probes**-0.5).split(sizes, 1)
    return [part.view(-1, *like.shape).to(like.device) for part, like in zip(parts, likes, strict=True)]


def _balancing_scales(capture: Capture, gradients: Mapping[Edge, Tensor], seed: int) -> list[Tensor]:
    """For each cut, S = √(|ṙ| / |ẋ|), where the dots are derivatives along random directions of the parameters.

    They tell how much of the noise at an entry reaches b, and how much reaches a. Any S leaves a ⊙ b unbiased.
    """
    inputs = [capture.graph.torch_edge(edge) for edge in gradients]
    with torch.enable_grad():
        seeds = [r.new_zeros(()).expand(r.shape).requires_grad_() for r in [*gradients.values()] * 2]
    both = Capture([*inputs, *gradients.values()], [ONE_EACH] * len(seeds), 1, capture.targets)
    pulled = [p for p in both.summed(seeds, create_graph=True) if p is not None and p.requires_grad]
    pushed = Capture(pulled, [ONE_EACH] * len(pulled), 1, seeds)
    sizes = [torch.zeros_like(like, dtype=working_dtype(like.dtype)) for like in seeds]
    generator = torch.Generator().manual_seed(seed % 2**63)
    for _ in range(_PILOTS):
        # Not signs, which could cancel exactly, and so pass an entry off as a constant.
        direction = [torch.rand(p.shape, generator=generator, device="cpu").sub_(0.5).to(p) for p in pulled]
        for size, tangent in zip(sizes, pushed.summed(direction), strict=True):
            size += 0 if tangent is None else tangent.abs()
    return list(map(_balance, sizes[: len(gradients)], sizes[len(gradients) :]))


def _balance(of_input: Tensor, of_gradient: Tensor) -> Tensor:
    """Zero for a row of which either is constant, since that adds nothing to the diagonal."""
    for size in (of_input, of_gradient):
        size.add_(size.mean(-1, keepdim=True), alpha=_SHARE_OF_ROW).sqrt_()
    return (of_gradient / of_input).nan_to_num_(1, 1).masked_fill_((of_gradient == 0) | (of_input == 0), 0)
