"""The second tier of ownership. Backward is linear: weight each example's seed, and an entry that comes
back scaled by one example's weight, in every pass, belongs to that example.

The weights are signed powers of two, which scale exactly in any precision, so faint mixing shows too.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.graph.calls import CallHook, Scope
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Seeds, Stops, deltas_at, differentiate
from exgrad.graph.topology import Link
from exgrad.ops import OPS
from exgrad.ops.unfusing import make_twice_differentiable
from exgrad.ownership.owners import NOBODY, Owners, collapse, spelled_out

_EXPONENTS = 16  # from -8 to 7; with the sign, a weight spells one digit of an example's number
_BASE = 2 * _EXPONENTS
_LEAST_PASSES = 3
_REORDERED_SUM = 1e-6  # accelerators do not add in a fixed order


class Verdicts(NamedTuple):
    owners: dict[Link, Owners]  # for each output of the owned vertices that has a gradient
    owned: set[int]  # the vertices in which no entry belongs to several examples


def probe(
    graph: Graph,
    seeds: Seeds,
    root_owners: Sequence[Owners],
    count: int,
    vertices: Collection[int],
    split: bool,
    second_order: bool,
) -> Verdicts:
    """A gradient that is zero here may not be so nearby: ``second_order`` holds its derivative to the same test."""
    stops, device = Stops(graph.topology, vertices), seeds[0][1].device
    weights, numbering = _weights(count)
    weights, numbering = weights.to(device), numbering.to(device)
    examples = [
        spelled_out(o, seed.shape, count, device) for o, (_, seed) in zip(root_owners, seeds, strict=True)
    ]

    def run(weight: Tensor | None) -> dict[Link, Tensor]:
        weighted = [
            (link, seed.detach() if weight is None else seed.detach() * weight[example].to(seed.dtype))
            for (link, seed), example in zip(seeds, examples, strict=True)
        ]
        deltas = (_with_derivatives if second_order else _plain)(graph, weighted, stops)
        return {link: torch.cat([d.real, d.imag]) if d.is_complex() else d for link, d in deltas.items()}

    with Scope():
        for node in graph.nodes if split else ():
            if (pools_batch := OPS[node.op_type].pools_batch) and pools_batch(node, None):
                CallHook(_row_by_row).attach(
                    node.grad_fn.register_hook
                )  # in this mode, its rows count as separate
        if second_order:
            make_twice_differentiable(graph)
        tests = {link: _Test(delta, weights) for link, delta in run(None).items()}
        for number, weight in enumerate(weights):
            for link, delta in run(weight).items():
                tests[link].observe(number, delta, numbering)

    found = {link: test.verdict() for link, test in tests.items()}
    owned = set(vertices) - {link.vertex for link, owners in found.items() if owners is None}
    return Verdicts({link: o for link, o in found.items() if o is not None and link.vertex in owned}, owned)


class _Test:
    """The evidence about one gradient, gathered pass by pass."""

    def __init__(self, plain: Tensor, weights: Tensor) -> None:
        self.plain, self.weights, self.count = plain, weights, weights.shape[1]
        # Scaling is inexact near underflow, so entries this small prove nothing. Half precision has no such room.
        self.negligible = 0.0 if plain.dtype == torch.float16 else torch.finfo(plain.dtype).tiny * 2.0**20
        self.silent = plain.abs() <= self.negligible
        self.pending: list[tuple[int, Tensor]] = []
        self.code = torch.zeros_like(plain, dtype=torch.int32)
        self.owners: Tensor | None = None
        self.holds = plain.isfinite().all()

    def observe(self, number: int, delta: Tensor, numbering: Tensor) -> None:
        self.pending.append((number, delta))
        if self.owners is None:
            ratio = (delta / self.plain).float().nan_to_num_(1, 1, 1)
            exponent = ratio.abs().log2_().round_().add_(_EXPONENTS // 2).clamp_(0, _EXPONENTS - 1)
            self.code += (exponent.int() + _EXPONENTS * (ratio < 0)) * _BASE**number
            if _BASE ** (number + 1) < self.count:
                return
            self.owners = numbering[self.code]
        while self.pending:
            number, delta = self.pending.pop()
            weights = self.weights[number].to(delta.dtype)[self.owners]
            expected, flushed = (
                self.plain * weights,
                weights.abs().clamp_min_(1).mul_(self.negligible * 2.0**-12),
            )
            margin = expected.abs() * min(_REORDERED_SUM, 8 * torch.finfo(delta.dtype).eps)
            margin = torch.where(self.silent, self.negligible * 2.0**9, margin.add_(flushed))
            self.holds &= ((delta - expected).abs_() <= margin).all()

    def verdict(self) -> Tensor | None:
        assert self.owners is not None
        owners = collapse(self.owners.masked_fill(self.silent, NOBODY), 0) if self.holds else None
        return None if owners is None else owners[0]


@lru_cache(maxsize=16)
def _weights(count: int) -> tuple[Tensor, Tensor]:
    """The weights (pass, example), and the example that each code stands for.

    The first passes spell out a random code for each example. The others, drawn independently, confirm it.
    """
    generator = torch.Generator().manual_seed(count)
    digits = next(digits for digits in range(1, 7) if _BASE**digits >= count)
    passes = []
    for _ in range(max(_LEAST_PASSES, digits + 1)):
        passes.append(torch.randperm(_BASE**digits, generator=generator, device="cpu")[:count])
    codes = passes[0]
    spelled = [codes // _BASE**digit for digit in range(digits)]
    symbols = torch.stack(spelled + passes[digits:]) % _BASE
    weights = torch.exp2((symbols % _EXPONENTS - _EXPONENTS // 2).float()) * torch.where(
        symbols < _EXPONENTS, 1, -1
    )
    numbering = torch.zeros(_BASE**digits, dtype=torch.int32, device="cpu")  # an unused code fails the check
    numbering[codes] = torch.arange(count, dtype=torch.int32, device="cpu")
    return weights, numbering


def _plain(graph: Graph, seeds: Seeds, stops: Stops) -> dict[Link, Tensor]:
    return {
        Link(vertex, output): delta[None]
        for vertex, deltas in deltas_at(graph, seeds, stops).items()
        for output, delta in enumerate(deltas)
        if delta is not None and delta.numel()
    }


def _with_derivatives(graph: Graph, seeds: Seeds, stops: Stops) -> dict[Link, Tensor]:
    """Each δ, stacked on its derivative along a random change of all that the graph depends on.

    By the symmetry of second derivatives, that is the gradient at the same place of ⟨gradient, change⟩.
    """
    deltas = _plain(graph, seeds, stops)
    with torch.enable_grad():
        outputs = [graph.edge(link) for link, _ in seeds]
        gradients = differentiate(outputs, [seed for _, seed in seeds], graph.variables())
    varying = [gradient for gradient in gradients if gradient is not None and gradient.requires_grad]
    if not varying or not deltas:
        return deltas
    generator = torch.Generator().manual_seed(0)
    change = [
        torch.randn(gradient.shape, generator=generator, device="cpu").to(gradient) for gradient in varying
    ]
    derivatives = differentiate(varying, change, [graph.edge(link) for link in deltas])
    return {
        link: delta if derivative is None else torch.cat([delta, derivative[None]])
        for (link, delta), derivative in zip(deltas.items(), derivatives, strict=True)
    }


def _row_by_row(gradients: Grads, deltas: Grads) -> Grads:
    """Stands in for a batch norm's backward: it spreads a gradient over its row, and no further."""
    if gradients[0] is None or (delta := deltas[0]) is None:
        return gradients
    generic = 1 + torch.rand(delta.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu").to(
        delta
    )
    return (delta * generic).sum(tuple(range(1, delta.ndim)), keepdim=True) * generic, *gradients[1:]
