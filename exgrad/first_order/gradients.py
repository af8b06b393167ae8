"""``Gradients``: a batch's per-example gradients, unevaluated, and the questions that can be asked of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from exgrad.capture.guards import CHANGED
from exgrad.checks import require_count
from exgrad.einsum.memory import require_room
from exgrad.einsum.precision import full_precision
from exgrad.einsum.template import scaled, tensors_in
from exgrad.einsum.total import Total
from exgrad.errors import ExgradError
from exgrad.first_order import quantities
from exgrad.first_order.evaluation import Evaluation
from exgrad.first_order.explanation import explain
from exgrad.first_order.trees import Layout, Tree

_SKETCH_BLOCK = 256  # directions drawn at once; changing it changes every seed's map
_USE_CHUNKS = "Go through chunks(), or use a reduced quantity such as norms() or gram()."
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _quantity(
    method: Callable[Concatenate[Gradients, Arguments], Result],
) -> Callable[Concatenate[Gradients, Arguments], Result]:
    @functools.wraps(method)
    def guarded(self: Gradients, /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        self._require_unchanged()
        with full_precision():
            return method(self, *args, **keywords)

    return guarded


class Gradients:
    """The gradients g_i of N losses, kept as the factors that they are products of.

    Made by :func:`exgrad.gradients`. It stays valid after ``backward()`` and an optimizer's step. A *tree* is a
    result with the structure of ``wrt``.
    """

    def __init__(
        self,
        layout: Layout,
        totals: Sequence[Total | None],
        count: int,
        max_bytes: int,
        rules: Sequence[tuple[int, str]] = (),
        slow: Sequence[Any] = (),
        unused: Sequence[Any] = (),
    ) -> None:
        self._layout, self._totals, self._count, self._max_bytes = layout, totals, count, max_bytes
        self._rules, self._slow, self._unused = rules, slow, unused
        held = tensors_in(totals)
        self._versions = [(tensor, tensor._version) for tensor in held if not tensor.is_inference()]
        self._evaluation = Evaluation(layout, totals, count, max_bytes)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Gradients({self._count} examples, {self._layout.size} parameter entries)"

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_unchanged()
        compact: dict[tuple[Any, ...], Tensor] = {}  # a view would bring its whole storage along

        def copy(tensor: Tensor) -> Tensor:
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            return compact[key] if key in compact else compact.setdefault(key, tensor.detach().clone())

        totals = [total and total.map(copy) for total in self._totals]
        return Gradients, (
            self._layout,
            totals,
            self._count,
            self._max_bytes,
            self._rules,
            self._slow,
            self._unused,
        )

    @property
    def slow_parameters(self) -> list[Any]:
        """The names (positions, for a tuple) that took a backward pass per example."""
        return list(self._slow)

    @property
    def unused_parameters(self) -> list[Any]:
        """The names (positions, for a tuple) that the losses' graph does not reach. Their gradients are zero."""
        return list(self._unused)

    @_quantity
    def __getitem__(self, rows: Any) -> Gradients:
        """Some examples' gradients, chosen by a slice, positions or a mask. One position gives a batch of one."""
        chosen = torch.arange(self._count, device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows]
        if chosen.ndim > 1 or not chosen.numel():
            raise ExgradError(f"The index selects shape {tuple(chosen.shape)}. Choose one or more examples.")
        chosen = chosen.reshape(-1)
        if isinstance(rows, slice) and rows.step in (None, 1):
            return self._derive(lambda total: total.narrow(0, int(chosen[0]), len(chosen)), len(chosen))
        return self._derive(lambda total: total.index_select(0, chosen.to(total.device)), len(chosen))

    @_quantity
    def select(self, names: Iterable[Any]) -> Gradients:
        """The gradients by some of the parameters, named by their keys (positions, for a tuple)."""
        known, names = {leaf.name: at for at, leaf in enumerate(self._layout.leaves)}, list(names)
        if not names or not known.keys() >= set(names):
            raise ExgradError(
                f"names is {names}, which is not a choice among {list(known)}. Pass one or more."
            )
        chosen = [known[name] for name in dict.fromkeys(names)]
        layout = self._layout._replace(leaves=tuple(self._layout.leaves[at] for at in chosen))
        rules = [
            (sum((mask >> at & 1) << new for new, at in enumerate(chosen)), rule)
            for mask, rule in self._rules
        ]
        slow, unused = ([name for name in listed if name in names] for listed in (self._slow, self._unused))
        return Gradients(
            layout, [self._totals[at] for at in chosen], self._count, self._max_bytes, rules, slow, unused
        )

    @_quantity
    def clip(self, max_norm: float) -> Gradients:
        """Each gradient scaled down, where needed, to the norm ``max_norm``."""
        if not (isinstance(max_norm, Real | Tensor) and max_norm >= 0):
            raise ExgradError(
                f"max_norm is {max_norm!r}, but no norm is negative. Pass a number of at least 0."
            )
        norms = self.norms()
        over = norms > max_norm
        scales = torch.where(over, max_norm / norms.masked_fill(~over, 1), 1)
        return self._with(scaled(self._totals, scales), self._count)

    @_quantity
    def stack(self, out: Tree = None) -> Tree:
        """A tree of ``(N, *shape)``. Writing into ``out``, a tree like that, saves allocating it."""
        leaves = self._layout.leaves
        if out is None:
            size = self._count * sum([leaf.size * leaf.dtype.itemsize for leaf in leaves])
            require_room(size, leaves[0].device, _USE_CHUNKS)
            return self._layout.build(self._evaluation.stacks())
        buffers = self._layout.parse(out, "out", (self._count,))
        for leaf, buffer in zip(leaves, buffers, strict=True):
            if (buffer.dtype, buffer.device) != (leaf.dtype, leaf.device) or buffer.requires_grad:
                raise ExgradError(
                    f"out[{leaf.name!r}] is {buffer.dtype} on {buffer.device} with requires_grad="
                    f"{buffer.requires_grad}. Pass plain {leaf.dtype} tensors on {leaf.device}."
                )
        self._evaluation.write(buffers)
        return self._layout.build(buffers)

    @_quantity
    def flat(self) -> Tensor:
        """``(N, P)``, with the parameters in the order of ``wrt``."""
        leaves = self._layout.leaves
        dtype = functools.reduce(torch.promote_types, [leaf.dtype for leaf in leaves])
        require_room(self._count * self._layout.size * dtype.itemsize, leaves[0].device, _USE_CHUNKS)
        return self._evaluation.flat(dtype)

    def chunks(self, size: int | None = None) -> Iterator[tuple[Tensor, Tree]]:
        """Yields ``(rows, tree)`` for ``size`` examples at a time: by default as many as fit in ``max_bytes``."""
        if size is None:
            size = max(1, self._max_bytes // max(1, self._layout.size * self._layout.working.itemsize))
        require_count(size, "size")
        rows = torch.arange(self._count, device=self._layout.leaves[0].device)
        return (
            (rows[start : start + size], self[start : start + size].stack())
            for start in range(0, len(rows), size)
        )

    @_quantity
    def norms(self, per_parameter: bool = False) -> Any:
        """The 2-norms ``(N,)``, or a tree of each parameter's."""
        if per_parameter:
            return self._layout.build(self._evaluation.norms_by_parameter())
        return self._evaluation.norms()

    @_quantity
    def sum(self, weights: Any = None) -> Tree:
        """The tree Σ w_i g_i, with all weights 1 by default."""
        if weights is None:
            return self._layout.build(self._evaluation.sums(False))
        weights = torch.as_tensor(weights, dtype=None if isinstance(weights, Tensor) else torch.float64)
        if weights.shape not in ((self._count,), (self._count, 1)):
            raise ExgradError(
                f"weights has shape {tuple(weights.shape)}, expected ({self._count},): one per example."
            )
        return self._with(scaled(self._totals, weights.reshape(-1)), self._count).sum()

    @_quantity
    def mean(self) -> Tree:
        """The tree of the mean gradient."""
        return self._layout.build(self._evaluation.sums(True))

    @_quantity
    def second_moment(self) -> Tree:
        """The tree of the mean of g_i², entry by entry."""
        return self._layout.build(self._evaluation.second_moments())

    @_quantity
    def moments(self) -> tuple[Tree, Tree]:
        """``mean()`` and ``second_moment()``, for less than the two calls cost where gradients have to be formed."""
        means, squares = self._evaluation.moments()
        return self._layout.build(means), self._layout.build(squares)

    @_quantity
    def variance(self) -> Tree:
        """The tree of the mean of (g_i − mean g)², entry by entry."""
        return self._layout.build(self._evaluation.variances())

    @_quantity
    def gram(self, other: Gradients | None = None) -> Tensor:
        """``(N, M)`` inner products with the gradients in ``other``, which may be another batch's, or with these."""
        if other is None or other is self:
            return self._evaluation.own_gram()
        if not isinstance(other, Gradients) or _shapes(other._layout) != _shapes(self._layout):
            raise ExgradError(
                f"other is {other!r:.80}, not a Gradients by parameters with the same names and shapes. "
                "Pass exgrad.gradients(other_losses, wrt) with the same wrt."
            )
        other._require_unchanged()
        return self._evaluation.gram(other._evaluation)

    @_quantity
    def dot(self, v: Tree) -> Tensor:
        """``(N,)`` inner products with the tree ``v``."""
        vectors = self._layout.parse(v, "v")
        return self._evaluation.added(
            [quantities.dot(part, vectors[at]).run() for at, part in self._evaluation.parts.items()],
            self._count,
        )

    @_quantity
    def sketch(self, dim: int, *, seed: int = 0) -> Tensor:
        """An ``(N, dim)`` random projection that keeps inner products in expectation.

        The map depends on ``dim``, ``seed`` and the parameters' shapes alone, so batches can be compared.
        """
        require_count(dim, "dim")
        blocks = []
        for start in range(0, dim, _SKETCH_BLOCK):
            width, pieces = min(_SKETCH_BLOCK, dim - start), []
            for position, part in self._evaluation.parts.items():
                leaf = part.leaf
                sides = [
                    quantities.random_signs(
                        (width, length), (seed, position, start, side), leaf.working, leaf.device
                    )
                    for side, length in enumerate(leaf.sides)
                ]
                pieces.append(quantities.projection(part, *sides).run())
            blocks.append(self._evaluation.added(pieces, self._count, width))
        sketch: Tensor = torch.cat(blocks, 1) / dim**0.5
        return sketch

    @_quantity
    def outer_moments(self, max_dim: int | None = None) -> Tree:
        """For each parameter, seen as a matrix ``(shape[0], -1)``, the pair mean G_i G_iᵀ, mean G_iᵀ G_i.

        A side longer than ``max_dim`` gives only its diagonal.
        """
        if max_dim is not None:
            require_count(max_dim, "max_dim", least=0)
        pairs = []
        for position, leaf in enumerate(self._layout.leaves):
            pair = []
            for side, length in enumerate(leaf.sides):
                diagonal = max_dim is not None and length > max_dim
                shaped = leaf._replace(shape=(length,) if diagonal else (length, length))
                require_room(shaped.size * leaf.working.itemsize, leaf.device, "Pass a max_dim.")
                if (part := self._evaluation.parts.get(position)) is None:
                    pair.append(shaped.zeros())
                    continue
                moment = functools.partial(quantities.outer_moment, side=part.sides[side], diagonal=diagonal)
                total = self._evaluation.safely(position, moment).run()
                pair.append(shaped.shaped(self._evaluation.averaged(total)))
            pairs.append(tuple(pair))
        return self._layout.build(pairs)

    @_quantity
    def kronecker_factors(self, max_dim: int | None = None) -> Tree:
        """For each parameter K-FAC's pair (L, R), or None if its gradient is not a product of two factors.

        With G_i = Σ_t l_it r_itᵀ, seen as a matrix ``(shape[0], -1)``, they are the second moments of l and r,
        scaled so that L ⊗ R approximates the mean of vec(G_i) vec(G_i)ᵀ. ``max_dim`` is as in ``outer_moments``.
        """
        parts = [self._evaluation.parts.get(position) for position in range(len(self._totals))]
        return self._layout.build([part and quantities.kronecker_factors(part, max_dim) for part in parts])

    def explain(self, quantity: str = "norms") -> str:
        """A table of what that method runs: per parameter the rule, equation, order, FLOPs and scratch bytes."""
        return explain(quantity, self._layout, self._evaluation.parts, self._rules)

    def _require_unchanged(self) -> None:
        for tensor, version in self._versions:
            if tensor._version != version:
                raise ExgradError(CHANGED)

    def _derive(self, change: Callable[[Total], Total], count: int) -> Gradients:
        return self._with([total and change(total) for total in self._totals], count)

    def _with(self, totals: Sequence[Total | None], count: int) -> Gradients:
        return Gradients(self._layout, totals, count, self._max_bytes, self._rules, self._slow, self._unused)


def _shapes(layout: Layout) -> list[tuple[Any, ...]]:
    return [(leaf.name, leaf.shape) for leaf in layout.leaves]
