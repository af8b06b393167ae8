"""Hutchinson's estimates, from products with random signs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.curvature.matrices import Vectors
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.sketch import random_signs
from exgrad.first_order.trees import Layout, Tree

QUANTITIES = "diagonal", "trace", "fro"
Products: TypeAlias = Callable[[Vectors], list[Gradients]]  # H_i·v_i, for consecutive groups of examples


class Estimate(NamedTuple):
    """``value`` has the shape of the exact quantity, and so has its standard error."""

    value: Tree
    stderr: Tree


def probe_signs(layout: Layout, seed: int, probe: int) -> list[Tensor]:
    return [
        random_signs(leaf.shape, (seed, probe, position), leaf.dtype, leaf.device)
        for position, leaf in enumerate(layout.leaves)
    ]


def estimate(
    what: str, products: Products, layout: Layout, probes: int, seed: int, offsets: Tensor | None = None
) -> Estimate:
    """E[v ⊙ Hv] is the diagonal, E[v·Hv] the trace, and E‖Hv‖² the squared Frobenius norm.

    ``offsets`` (probe, example) are added to the samples, and have mean zero.
    """
    means: list[Tensor] = []
    spreads: list[Tensor] = []
    for probe in range(probes):
        signs = probe_signs(layout, seed, probe)
        samples = _samples(what, products(signs), signs, layout)
        if offsets is not None:
            samples[0] += offsets[probe]
        if not means:
            means, spreads = samples, [torch.zeros_like(sample) for sample in samples]
            continue
        for mean, spread, sample in zip(means, spreads, samples, strict=True):  # Welford's update
            step = sample - mean
            mean += step / (probe + 1)
            spread += step * (sample - mean)
    errors = [(s / (probes * (probes - 1))).sqrt() if probes > 1 else s + torch.inf for s in spreads]
    if what == "diagonal":
        return Estimate(layout.build(means), layout.build(errors))
    if what == "trace":
        return Estimate(means[0], errors[0])
    # The root's slope has no bound at zero, so a square smaller than its own error counts as that error.
    slopes = 2 * torch.maximum(means[0], errors[0].nan_to_num(posinf=0)).sqrt()
    return Estimate(means[0].clamp_min(0).sqrt(), errors[0] / slopes.masked_fill(slopes == 0, 1))


def _samples(what: str, groups: Sequence[Gradients], signs: list[Tensor], layout: Layout) -> list[Tensor]:
    if what == "trace":
        return [torch.cat([group.dot(layout.build(signs)) for group in groups])]
    if what == "fro":
        return [torch.cat([group.norms().square() for group in groups])]
    return [stack.mul_(sign) for stack, sign in zip(stacked(groups, layout), signs, strict=True)]


def stacked(groups: Sequence[Gradients], layout: Layout) -> list[Tensor]:
    """The groups' gradients, one group after the other, as a tensor for each parameter."""
    stacks = [layout.parse(group.stack(), "stack", (len(group),)) for group in groups]
    return stacks[0] if len(stacks) == 1 else [torch.cat(parts) for parts in zip(*stacks, strict=True)]
