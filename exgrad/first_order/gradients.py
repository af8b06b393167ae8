"""``Gradients``, and the quantities that can be asked of it.

Each quantity is declared by a function that gives its work for one parameter, unevaluated. The method checks its
arguments, evaluates that work and puts the results together; ``explain`` prints the same work.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from exgrad.checks import require_count, require_memory
from exgrad.eager import eager
from exgrad.einsum.cost import full_precision
from exgrad.einsum.memory import allocate
from exgrad.einsum.norms import margin, safe_sqrt
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.base import GradientsBase, quantity
from exgrad.first_order.change_of_basis import changed_basis, checked_bases
from exgrad.first_order.groups import checked_groups, grouped
from exgrad.first_order.kronecker import factor_moments, factor_scales, outer_products
from exgrad.first_order.parameter import ParameterGradients, guard_together, squares_of, sum_and_squares
from exgrad.first_order.sketch import KINDS, projections
from exgrad.first_order.trees import Leaf, Tree
from exgrad.flat import FlatSpace

_USE_CHUNKS = "Go through chunks(), or use a reduced quantity such as norms() or gram()."


def _themselves(g: ParameterGradients) -> EinsumSum:
    return g.array


def _sum(g: ParameterGradients) -> EinsumSum:
    return g.array.keeping(slice(1, None))


def _gram(g: ParameterGradients, other: ParameterGradients | None = None) -> Product:
    return g.inner_products(other or g)


def _dots(g: ParameterGradients, vectors: Tensor | None = None) -> Product:
    vectors = g.leaf.zeros(1) if vectors is None else vectors.to(g.leaf.device)
    indices = ("vector", *g.axes)
    stack = EinsumSum.of(vectors.reshape(len(vectors), *g.array.shape[1:]), indices)
    return g.times(stack, indices, (g.example, "vector"))


class Gradients(GradientsBase):
    """The gradients g_i of N losses, kept as the factors that they are products of.

    Made by ``exgrad.gradients``. It stays valid after ``backward()`` and an optimizer's step. A *tree* is a
    result with the structure of ``wrt``.

    ``len(g)`` is N. ``g[rows]`` has some examples' gradients, chosen by a slice, positions or a mask. With N = 0,
    per-example results have no rows, sums are zeros, and means raise.

    >>> import exgrad
    >>> weight = torch.ones(2, requires_grad=True)
    >>> g = exgrad.gradients(torch.tensor([[3.0, 4.0], [0.0, 2.0]]) @ weight, weight)
    >>> g.mean(), g[:1].norms()
    (tensor([1.5000, 3.0000]), tensor([5.]))
    """

    @quantity(ParameterGradients.square, bundles=True)
    def norms(self, per_parameter: bool = False) -> Any:
        """The 2-norms ``(N,)``, or a tree of each parameter's."""
        if not per_parameter:
            parts = [squares.values for squares in squares_of(self._bundles)]
            return safe_sqrt(self._added(parts, self._count))
        norms = [self._added([], self._count) for _ in self._layout.leaves]
        for g, squares in zip(self._parameters, squares_of(self._parameters), strict=True):
            norms[g.position] = safe_sqrt(squares.values)
        return self._layout.build(norms)

    @quantity(ParameterGradients.square, bundles=True)
    def clip(self, max_norm: float | Tree) -> Gradients:
        """Each gradient scaled down, where needed, to the norm ``max_norm``.

        A tree of numbers bounds each parameter's part on its own. It is refused where examples mix, since one
        example then moves the others' gradients, and the sum by any number of bounds.
        """
        is_tree = isinstance(max_norm, Mapping | list | tuple)
        bounds = self._layout.values(max_norm, "max_norm", "number") if is_tree else [max_norm]
        for bound in bounds:
            is_number = isinstance(bound, Real) or (isinstance(bound, Tensor) and bound.numel() == 1)
            if not (is_number and bound >= 0):
                raise ExgradError(
                    f"max_norm {'holds' if is_tree else 'is'} {bound!r:.80}, but no norm is negative. Pass a number "
                    "of at least 0, or a tree with one for each parameter."
                )
        self._require_unmixed()
        if not is_tree:
            scales = clipping_scales(self.norms(), max_norm)
            return self._derive(lambda array: array.scaled(scales), self._count)
        clipped = [
            g.with_array(g.array.scaled(clipping_scales(safe_sqrt(squares.values), bounds[g.position])))
            for g, squares in zip(self._parameters, squares_of(self._parameters), strict=True)
        ]
        return self._with(clipped, self._count)

    @eager
    def group(self, index: Any, size: int | None = None) -> Gradients:
        """The gradients whose row k is the sum of the rows with ``index == k``. They stay factored.

        Use it to sum by user, domain or document. ``size`` is the number of groups, by default the largest index + 1.

        >>> import exgrad
        >>> weight = torch.ones(2, requires_grad=True)
        >>> losses = torch.tensor([[3.0, 0.0], [1.0, 0.0], [0.0, 4.0]]) @ weight
        >>> exgrad.gradients(losses, weight).group([0, 1, 0]).norms()
        tensor([5., 1.])
        """
        self._require_unchanged()
        groups, size = checked_groups(index, self._count, size)
        bundles = [g.with_array(grouped(g.array, groups, size, g.leaf.working)) for g in self._bundles]
        return self._with(bundles, size)

    @quantity(_themselves)
    def stack(self, out: Tree = None) -> Tree:
        """A tree of ``(N, *shape)``. Writing into ``out``, a tree like that, saves allocating it."""
        leaves, count = self._layout.leaves, self._count
        if out is not None:
            return self._layout.build(self._write(self._layout.parse_buffers(out, count)))
        size = count * sum([leaf.size * leaf.dtype.itemsize for leaf in leaves])
        require_memory(size, leaves[0].device, "The dense result", _USE_CHUNKS)
        if self._is_differentiable:
            return self._tree(lambda g: g.evaluate(_themselves(g)), count)
        return self._layout.build(
            self._write([allocate((count, *p.shape), p.dtype, p.device) for p in leaves])
        )

    @quantity(_themselves)
    def flat(self) -> Tensor:
        """``(N, P)``, with the parameters in the order of ``wrt``."""
        layout, count = self._layout, self._count
        dtype = reduce(torch.promote_types, [leaf.dtype for leaf in layout.leaves])
        device = layout.leaves[0].device
        require_memory(count * layout.size * dtype.itemsize, device, "The dense result", _USE_CHUNKS)
        space = FlatSpace(dict(enumerate(layout.leaves)), dtype)
        if self._is_differentiable:
            stacks = self._each(lambda g: g.evaluate(_themselves(g)), count)
            return space.flatten(dict(enumerate(stacks)), count, keep_graph=True)
        result = allocate((count, layout.size), dtype, device)
        self._write(list(space.views(result).values()))
        return result

    def chunks(self, size: int | None = None) -> Iterator[tuple[Tensor, Tree]]:
        """Yields ``(rows, tree)`` for ``size`` examples at a time: by default as many as fit in ``max_bytes``.

        ``rows`` is a tensor of their positions.
        """
        if size is None:
            size = max(1, self._max_bytes // max(1, self._layout.size * self._layout.working.itemsize))
        step = require_count(size, "size")
        rows = torch.arange(self._count, device=self._layout.leaves[0].device)
        return ((rows[at : at + step], self[at : at + step].stack()) for at in range(0, len(rows), step))

    @quantity(_sum, bundles=True)
    def sum(self, weights: Any = None) -> Tree:
        """The tree Σ w_i g_i, with all weights 1 by default."""
        if weights is None:
            return self._tree(lambda g: g.evaluate(_sum(g)))
        if not isinstance(weights, Tensor):
            weights = torch.as_tensor(weights, dtype=self._layout.working, device="cpu")
        if weights.shape not in ((self._count,), (self._count, 1)):
            raise ExgradError(
                f"weights has shape {tuple(weights.shape)}, expected ({self._count},): one per example."
            )
        weights = weights.reshape(-1)
        return self._derive(lambda array: array.scaled(weights), self._count).sum()

    @quantity(_sum, bundles=True, averages=True)
    def mean(self) -> Tree:
        """The tree of the mean gradient."""
        return self._tree(lambda g: self._averaged(g.evaluate(_sum(g))))

    @quantity(ParameterGradients.entry_squares, bundles=True, averages=True)
    def second_moment(self) -> Tree:
        """The tree of the mean of g_i², entry by entry."""
        guard_together(self._bundles, by_entry=True)
        return self._tree(lambda g: self._averaged(_not_negative(g.entry_squares())))

    @quantity(ParameterGradients.entry_squares, bundles=True, averages=True)
    def moments(self) -> tuple[Tree, Tree]:
        """``mean()`` and ``second_moment()``, for less than both calls cost where gradients must be materialized."""
        guard_together(self._bundles, by_entry=True)
        pairs = {g: self._moments(g) for g in self._bundles}
        return self._tree(lambda g: pairs[g][0]), self._tree(lambda g: pairs[g][1])

    @quantity(ParameterGradients.entry_squares, bundles=True, averages=True)
    def variance(self) -> Tree:
        """The tree of the mean of (g_i − mean g)², entry by entry."""
        guard_together(self._bundles, by_entry=True)
        return self._tree(self._variance)

    @quantity(_gram, bundles=True)
    def gram(self, other: Gradients | None = None) -> Tensor:
        """``(N, M)`` inner products with the gradients in ``other``, which may be another batch's, or with these."""
        if other is None:
            other = self
        elif isinstance(other, Gradients) and self._layout.matches(other._layout):
            other._require_unchanged()
        else:
            raise ExgradError(
                f"other is {other!r:.80}, not a Gradients by parameters with the same names and shapes. "
                "Pass exgrad.gradients(other_losses, wrt) with the same wrt."
            )
        # The sum so far, and one parameter's part.
        self._require_memory(
            2 * len(self) * len(other), "The Gram matrix", "Take it in blocks: g[a:b].gram(g)."
        )
        alike = [g.members for g in self._bundles] == [g.members for g in other._bundles]
        ours, theirs = (self._bundles, other._bundles) if alike else (self._parameters, other._parameters)
        guard_together(ours)
        guard_together(theirs)
        result = self._added([], len(self), len(other))
        partners = {(g.position, *g.members): g for g in theirs}
        for g in ours:
            if partner := partners.get((g.position, *g.members)):
                _add_onto(result, _gram(g, partner))
        return result

    @quantity(_dots)
    def dots(self, vectors: Tree) -> Tensor:
        """``(N, M)`` inner products with M trees, given as one tree of ``(M, *shape)``."""
        first = self._layout.values(vectors, "vectors")[0]
        count = len(first) if isinstance(first, Tensor) and first.ndim else 1
        stacks = self._layout.parse(vectors, "vectors", (count,))
        self._require_memory(2 * len(self) * count, "The result", "Pass fewer vectors at a time.")
        result = self._added([], len(self), count)
        for g in self._parameters:
            _add_onto(result, _dots(g, stacks[g.position]))
        return result

    @eager
    def in_basis(self, bases: Tree, scales: Tree = None) -> Gradients:
        """The gradients Uᵀ·G_i·V, with each parameter's seen as a matrix ``(shape[0], -1)``. They stay factored.

        ``bases`` is a tree of pairs (U, V) of square matrices, with None for a side or a parameter that stays as it
        is. The tree ``scales`` then multiplies each entry. Results have at least single precision.
        """
        self._require_unchanged()
        layout = self._layout
        pairs = list(map(checked_bases, layout.values(bases, "bases"), layout.leaves))
        factors = [None] * len(pairs) if scales is None else layout.parse(scales, "scales")
        with full_precision():
            found = {
                g.position: changed_basis(g, pairs[g.position], factors[g.position]) for g in self._parameters
            }
        layout = layout._replace(leaves=tuple(leaf._replace(dtype=leaf.working) for leaf in layout.leaves))
        arrays = [found.get(at) for at in range(len(pairs))]
        return self._of(layout, arrays, self._count, self._max_bytes, self._provenance)

    @quantity(_dots)
    def dot(self, v: Tree) -> Tensor:
        """``(N,)`` inner products with the tree ``v``."""
        vectors = self._layout.parse(v, "v")
        products = [_dots(g, vectors[g.position][None]).run()[:, 0] for g in self._parameters]
        return self._added(products, self._count)

    @quantity(projections)
    def sketch(
        self, dim: int, *, seed: int = 0, kind: Literal["rank_one", "kronecker"] = "rank_one"
    ) -> Tensor:
        """An ``(N, dim)`` random projection that keeps inner products in expectation.

        The map depends on ``dim``, ``seed``, ``kind`` and the parameters' shapes alone, so batches can be compared.
        The cost of ``"kronecker"`` grows with √dim only, and it needs about four times the ``dim`` for equal error.
        """
        dim = require_count(dim, "dim")
        if kind not in KINDS:
            raise ExgradError(f"kind is {kind!r}, which is no map. Pass one of {KINDS}.")
        self._require_memory(
            2 * self._count * dim, "The sketch", "Pass a smaller dim, or take g[a:b] in turn."
        )
        result = self._added([], self._count, dim)
        for g in self._parameters:
            start = 0
            for work in projections(g, dim, seed, kind):
                block = g.evaluate(work).flatten(1)[:, : dim - start]
                result[:, start : start + block.shape[1]] += block.to(result.device)
                start += block.shape[1]
        return result.div_(dim**0.5)

    @quantity(outer_products, averages=True)
    def outer_moments(self, max_dim: int | None = None) -> Tree:
        """For each parameter, seen as a matrix ``(shape[0], -1)``, the pair mean G_i G_iᵀ, mean G_iᵀ G_i.

        A side longer than ``max_dim`` gives only its diagonal.
        """
        if max_dim is not None:
            require_count(max_dim, "max_dim", least=0)
        sides = [leaf.moments(max_dim) for leaf in self._layout.leaves]
        self._require_memory(
            sum(side.size for pair in sides for side in pair), "The result", "Pass a max_dim."
        )
        guard_together(self._parameters)
        found = {}
        for g in self._parameters:
            means = [self._averaged(product.run()) for product in outer_products(g, max_dim)]
            found[g.position] = tuple(map(Leaf.shaped, sides[g.position], means))
        return self._layout.build(
            [found.get(at) or tuple(map(Leaf.zeros, pair)) for at, pair in enumerate(sides)]
        )

    @quantity(factor_moments, averages=True)
    def kronecker_factors(self, max_dim: int | None = None) -> Tree:
        """For each parameter K-FAC's pair (L, R), or None if its gradient is not a product of two factors.

        With G_i = Σ_t l_it r_itᵀ, seen as a matrix ``(shape[0], -1)``, they are the second moments of l and r,
        scaled so that L ⊗ R approximates the mean of vec(G_i) vec(G_i)ᵀ. ``max_dim`` is as in ``outer_moments``.
        """
        pairs: list[tuple[Tensor, ...] | None] = [None] * len(self._layout.leaves)
        for g in self._parameters:
            if moments := factor_moments(g, max_dim):
                sides = g.leaf.moments(max_dim)
                self._require_memory(sum(side.size for side in sides), "The result", "Pass a max_dim.")
                means = [
                    g.evaluate(work) / scale for work, scale in zip(moments, factor_scales(g), strict=True)
                ]
                pairs[g.position] = tuple(map(Leaf.shaped, sides, means))
        return self._layout.build(pairs)

    def _require_unmixed(self) -> None:
        if self._provenance.mixing:
            raise ExgradError(f"clip would bound no example's influence, since {self._provenance.mixing}")

    def _times(self, factors: Mapping[Any, float | Tensor]) -> Gradients:
        """With the named parameters' parts multiplied by a number, or entry by entry."""
        scaled = []
        for g in self._parameters:
            factor = torch.as_tensor(factors.get(g.leaf.name, 1), dtype=g.leaf.working, device=g.array.device)
            if factor.ndim:
                array = changed_basis(g, (None, None), factor)
            else:  # without the example's index, it would cost a Gram matrix its factored route
                array = g.array.scaled(factor.repeat(self._count))
            scaled.append(g.with_array(array) if g.leaf.name in factors else g)
        return self._with(scaled, self._count)

    @property
    def _is_differentiable(self) -> bool:
        return any(g.budget.differentiable for g in self._bundles)

    def _require_memory(self, entries: int, subject: str, remedy: str) -> None:
        require_memory(
            entries * self._layout.working.itemsize, self._layout.leaves[0].device, subject, remedy
        )

    def _write(self, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
        for g in self._parameters:
            g.write(buffers[g.position])
        for position in set(range(len(buffers))) - {g.position for g in self._parameters}:
            buffers[position].zero_()
        return buffers

    def _moments(self, g: ParameterGradients) -> tuple[Tensor, Tensor]:
        product = g.entry_squares()
        if product.route.factored or g.array.requires_grad or g.array.stored is not None:
            total, squares = g.evaluate(_sum(g)), _not_negative(product)
        else:
            total, squares = sum_and_squares(product)
        return self._averaged(total), self._averaged(squares)

    def _variance(self, g: ParameterGradients) -> Tensor:
        mean, moment = self._moments(g)
        variance = moment - mean.square()
        if not (margin(variance, moment) < 0).any():
            return variance
        # Similar gradients: centre them before squaring. The derivative of the plain formula is still right.
        constant = g.with_array(g.array.map(Tensor.detach))
        product = constant.times(constant.array, g.array.indices, g.axes).materialized()
        return self._averaged(sum_and_squares(product, mean.detach())[1]) + (variance - variance.detach())


def _add_onto(result: Tensor, product: Product) -> None:
    is_alike = product.budget.dtype == result.dtype and product.budget.device == result.device
    if is_alike and not result.requires_grad:
        product.run(onto=result)
    else:
        result += product.run().to(result.device)


def _not_negative(squares: Product) -> Tensor:
    result = squares.run()
    may_be_negative = squares.route.factored and squares.left.can_cancel and not result.requires_grad
    return result.clamp_min_(0) if may_be_negative else result


def clipping_scales(norms: Tensor, bound: Any) -> Tensor:
    over = norms > bound
    return torch.where(over, bound / norms.masked_fill(~over, 1), 1)
