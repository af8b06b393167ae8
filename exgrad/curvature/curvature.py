"""``Curvature``: one matrix per example, never formed, and the questions that can be asked of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from exgrad.checks import require_count, require_memory
from exgrad.curvature.cost import CostTable, cost_table
from exgrad.curvature.estimate import Estimate, estimate_diagonal, estimate_traces
from exgrad.curvature.frobenius import deflated_estimate, plain_estimate
from exgrad.curvature.gauss_newton import GaussNewton
from exgrad.curvature.hessian import Hessians
from exgrad.curvature.matrices import Matrices
from exgrad.curvature.mean import MeanCurvature
from exgrad.curvature.summands import BOTH
from exgrad.eager import eager
from exgrad.einsum.memory import allocate
from exgrad.errors import ExgradError
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Tree
from exgrad.graph.calls import no_side_effects
from exgrad.graph.freshness import Freshness
from exgrad.solvers.lanczos import MAX_BYTES

_FEWEST_VECTORS, _USUAL_VECTORS = 11, 24  # that an iteration holds for each example


class Curvature:
    """The matrices H_i of N losses, made by ``exgrad.hessians`` or ``exgrad.gauss_newton``.

    It works on the losses' graph, so it raises once ``backward()`` has freed that or the parameters have changed.

    >>> import exgrad
    >>> weight = torch.ones(2, requires_grad=True)
    >>> exgrad.hessians((torch.tensor([[3.0, 4.0], [0.0, 2.0]]) @ weight) ** 2 / 2, weight).trace()
    tensor([25.,  4.])
    """

    def __init__(self, matrices: Matrices, freshness: Freshness) -> None:
        self._unchecked, self._layout, self._freshness = matrices, matrices.layout, freshness
        self._dense_bytes = matrices.count * matrices.layout.size * matrices.dtype.itemsize

    def __len__(self) -> int:
        return self._unchecked.count

    def __repr__(self) -> str:
        return f"Curvature({len(self)} examples, {self._layout.size} parameter entries)"

    @no_side_effects
    def diagonal(self) -> Tree:
        """A tree of ``(N, *shape)``: each H_i's diagonal."""
        self._require_room(self._bytes("diagonal"), "The dense result")
        results = self._zeros()
        for rows, group in self._matrices.groups():
            for summand in group.diagonal():
                summand.add_to(results[summand.position][rows], BOTH)
        return self._diagonals(results)

    @no_side_effects
    def trace(self, *, per_parameter: bool = False) -> Any:
        """``(N,)``: each H_i's trace, or a tree of those of each parameter's diagonal block.

        >>> import exgrad
        >>> model = torch.nn.Linear(2, 1)
        >>> exgrad.hessians(model(torch.tensor([[3.0, 4.0]])).square() / 2, model).trace(per_parameter=True)
        {'weight': tensor([25.]), 'bias': tensor([1.])}
        """
        self._require_room(self._bytes("trace"), "The exact trace")
        traces = torch.cat([group.traces() for _, group in self._matrices.groups()])
        return self._layout.build(traces.unbind(1)) if per_parameter else traces.sum(1)

    @no_side_effects
    def norms(self, kind: Literal["fro", "spectral"] = "fro", *, per_parameter: bool = False) -> Any:
        """``(N,)`` norms of the whole P x P matrices, or a tree of those of each parameter's diagonal block.

        ``"spectral"`` is the largest absolute eigenvalue. Where it is found by iteration, the residual is below
        1e-7 of it in float64 and 1e-4 in float32, or a ``ConvergenceWarning`` says otherwise.
        """
        if kind not in ("fro", "spectral"):
            raise ExgradError(f"kind is {kind!r}. Pass 'fro' or 'spectral'.")
        self._require_room(self._bytes(kind), "The exact norm")
        groups, everything = [group for _, group in self._matrices.groups()], self._matrices.everything

        def of_block(positions: Sequence[int]) -> Tensor:
            if kind == "spectral":
                return torch.cat([group.spectral_norms(positions) for group in groups])
            return torch.cat([group.squared_frobenius(positions) for group in groups]).clamp_min(0).sqrt()

        if per_parameter:
            return self._layout.build([of_block([at]) for at in everything])
        return of_block(everything)

    @no_side_effects
    def matvec(self, v: Tree) -> Tree:
        """A tree of ``(N, *shape)``: H_i·v, where ``v`` is one tree for all, or has a leading N."""
        vectors = dict(enumerate(self._layout.parse(v, "v", (), (len(self),))))
        self._require_room(self._dense_bytes, "The dense result")
        stacks = [self._layout.values(g.stack(), "stack") for g in self._matrices.products_by_group(vectors)]
        parts = stacks[0] if len(stacks) == 1 else list(map(torch.cat, zip(*stacks, strict=True)))
        return self._layout.build(parts)

    @no_side_effects
    def weighted_matvec(self, v: Tree) -> Tree:
        """The tree Σ_i H_i·v_i, for ``v`` with a leading N. No N x P result is written."""
        share = partial(self._matrices.share, dict(enumerate(self._layout.parse(v, "v", (len(self),)))))
        return self._added([group.summed_product(share(rows)) for rows, group in self._matrices.groups()])

    @no_side_effects
    def squared_matvec(self, v: Tree) -> Tree:
        """The tree Σ_i H_i·H_i·v, with H_i·v kept in factors. No N x P array is written."""
        vectors = dict(enumerate(self._layout.parse(v, "v")))
        return self._added([g.summed_product(g.products(vectors)) for _, g in self._matrices.groups()])

    @no_side_effects
    def estimate(
        self,
        what: Literal["diagonal", "trace", "fro"],
        *,
        probes: int,
        seed: int = 0,
        outputs: Tensor | None = None,
        per_parameter: bool = False,
    ) -> Estimate:
        """``.value`` and ``.stderr`` from ``probes`` random draws. One probe has an infinite error.

        A diagonal or a trace is unbiased. It is the mean of a ⊙ b, where a and b are per-example gradients of noise
        that enters at the nonlinear operations. A deep model's trace is blended with Hutchinson's v·Hv, parameter by
        parameter, which about doubles the time. With ``per_parameter``, a trace is a tree of ``(N,)``.

        ``"fro"`` is the root of the mean of ‖Hv‖², for random signs v. For true Hessians, pass the ``outputs`` that
        the losses came from, such as the logits. Up to a quarter of the products then go to the Gauss-Newton
        matrix's leading eigenvectors, along which the norm becomes exact. The other estimates do not need them.

        >>> import exgrad
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 99))
        >>> h = exgrad.hessians(model(torch.randn(8, 4)).logsumexp(1), model)
        >>> value, stderr = h.estimate("trace", probes=16, per_parameter=True)
        >>> value["0.weight"].shape, stderr["0.weight"].shape
        (torch.Size([8]), torch.Size([8]))
        """
        if what not in ("diagonal", "trace", "fro"):
            raise ExgradError(f"There is no estimate of {what!r}. Choose among diagonal, trace, fro.")
        if per_parameter and what != "trace":
            raise ExgradError(
                f"per_parameter serves only the estimate of 'trace', not {what!r}. Leave it out."
            )
        probes, layout, matrices = require_count(probes, "probes"), self._layout, self._matrices
        if what == "trace":
            groups = [estimate_traces(g, probes, seed, per_parameter) for _, g in matrices.groups()]
            both = (torch.cat(parts).unbind(1) for parts in zip(*groups, strict=True))
            return Estimate(*(layout.build(parts) if per_parameter else parts[0] for parts in both))
        if what == "diagonal":
            largest = self._dense_bytes * max(leaf.size for leaf in layout.leaves) // max(1, layout.size)
            self._require_room(2 * (self._dense_bytes + largest), "The dense estimate, with its errors,")
            values, errors = self._zeros(), self._zeros()
            for rows, group in matrices.groups():
                samples = group.samples(probes, seed)
                estimate_diagonal(samples, probes, [v[rows] for v in values], [e[rows] for e in errors])
            return Estimate(self._diagonals(values), self._diagonals(errors))
        if outputs is None:
            return plain_estimate(matrices, probes, seed)
        if not isinstance(matrices, Hessians):
            raise ExgradError("outputs serves the estimate of 'fro' only from exgrad.hessians. Leave it out.")
        return deflated_estimate(matrices, outputs, probes, seed)

    @no_side_effects
    def explain(self, quantity: Literal["diagonal", "trace", "fro", "spectral"]) -> CostTable:
        """A table of the backward passes that this exact quantity takes, with their number as ``.passes``.

        ``.bytes`` is the peak memory to expect besides the forward pass's graph, roughly.
        It runs only the pass or two that find the gradients' factors. For an iteration, the number is a typical one.

        >>> import exgrad
        >>> model = torch.nn.Linear(40, 3)
        >>> exgrad.hessians(model(torch.randn(8, 40)).logsumexp(1), model).explain("fro")  # doctest: +ELLIPSIS
        passes  work
             6  weight: two for each entry of an example's factors of the gradient
             3  bias: one for each entry
             9  in all, with about ... kB of memory
        """
        if quantity not in ("diagonal", "trace", "fro", "spectral"):
            raise ExgradError(
                f"There is no quantity {quantity!r}. Choose among diagonal, trace, fro, spectral."
            )
        stages, size = self._matrices.stages(quantity), self._bytes(quantity)
        if any(stage.iterative for stage in stages):
            usual = min(_USUAL_VECTORS * self._dense_bytes, MAX_BYTES)
            size += max(_FEWEST_VECTORS * self._dense_bytes, usual)
        return cost_table(stages, size, self._matrices.cheaper_call(quantity))

    @eager
    def mean(self) -> MeanCurvature:
        """The batch's mean matrix, with ``matvec``, ``diagonal``, ``eigenvalues``, ``eigenpairs`` and ``to_scipy``."""
        return MeanCurvature(self._matrices, self._freshness)

    @no_side_effects
    def columns(self) -> tuple[Gradients, Tensor]:
        """For Gauss-Newton, ``(u, signs)`` with H_i = Σ_c signs[i, c] · u[i·C + c] · u[i·C + c]ᵀ.

        ``u`` is a ``Gradients`` with N·C rows, and outlives the graph as they all do.
        """
        if not isinstance(self._matrices, GaussNewton):
            raise ExgradError("A true Hessian has no low-rank columns. Use exgrad.gauss_newton, or matvec.")
        return self._matrices.columns()

    @no_side_effects
    def _column_losses(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For streaming ``columns()``: for each c, losses whose gradients are the u[i·C + c], and signs[:, c]."""
        assert isinstance(self._matrices, GaussNewton)
        return map(no_side_effects(self._matrices.column_losses), range(self._matrices.width))

    @property
    def _matrices(self) -> Matrices:
        self._freshness.require()
        return self._unchecked

    def _bytes(self, quantity: str) -> int:
        return self._matrices.scratch_bytes(quantity) + self._dense_bytes * (quantity == "diagonal")

    def _require_room(self, size: int, subject: str) -> None:
        remedy = "Use a smaller batch or fewer parameters; trace() and mean().diagonal() hold no N x P array."
        require_memory(size, self._layout.leaves[0].device, subject, remedy)

    def _zeros(self) -> list[Tensor]:
        leaves = self._layout.leaves
        return [allocate((len(self), *leaf.shape), leaf.working, leaf.device).zero_() for leaf in leaves]

    def _diagonals(self, results: list[Tensor]) -> Tree:
        pairs = zip(self._layout.leaves, results, strict=True)
        return self._layout.build([result.to(leaf.dtype) for leaf, result in pairs])

    def _added(self, trees: list[dict[int, Tensor]]) -> Tree:
        return self._layout.build([torch.stack([tree[at] for tree in trees]).sum(0) for at in trees[0]])
