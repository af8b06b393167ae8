"""What a ``Gradients`` holds, how parts of it are chosen, and how a quantity is declared, run and explained."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from exgrad.checks import describe_bytes
from exgrad.einsum.cost import DEFAULT_MAX_BYTES, Cost, full_precision
from exgrad.einsum.explanation import Explanation, describe
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.parameter import ParameterGradients
from exgrad.first_order.trees import Layout, Tree
from exgrad.graph.freshness import CHANGED
from exgrad.graph.topology import Mask

Work: TypeAlias = Product | EinsumSum  # unevaluated, and so both something to run and something to describe
Declaration: TypeAlias = Callable[
    ..., Work | Sequence[Work]
]  # from ParameterGradients, and optional arguments
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Holder = TypeVar("Holder", bound="GradientsBase")


class Provenance(NamedTuple):
    """What the capture found out besides the gradients."""

    rules: Sequence[tuple[Mask, str]] = ()
    slow: Sequence[Any] = ()
    unused: Sequence[Any] = ()
    mixing: str | None = None  # how each loss depends on other examples, if it is known to


def quantity(
    declaration: Declaration,
) -> Callable[
    [Callable[Concatenate[Holder, Arguments], Result]], Callable[Concatenate[Holder, Arguments], Result]
]:
    """Marks a method as the quantity whose work for one parameter is ``declaration``. ``explain`` prints that work."""

    def declare(
        method: Callable[Concatenate[Holder, Arguments], Result],
    ) -> Callable[Concatenate[Holder, Arguments], Result]:
        @functools.wraps(method)
        def run(self: Holder, /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            self._require_unchanged()
            with full_precision():
                return method(self, *args, **keywords)

        run.declaration = declaration  # type: ignore[attr-defined]
        return run

    return declare


def evaluate(g: ParameterGradients, work: Work) -> Tensor:
    return work.run() if isinstance(work, Product) else work.dense(g.leaf.working, g.max_bytes)


class GradientsBase:
    def __init__(
        self,
        layout: Layout,
        arrays: Sequence[EinsumSum | None],
        count: int,
        max_bytes: int = DEFAULT_MAX_BYTES,
        provenance: Provenance = Provenance(),  # noqa: B008
    ) -> None:
        self._layout, self._arrays, self._count = layout, arrays, count
        self._max_bytes, self._provenance = max_bytes, provenance
        self._parameters = [
            ParameterGradients(position, layout.leaves[position], array, max_bytes)
            for position, array in enumerate(arrays)
            if array is not None
        ]
        held = [tensor for g in self._parameters for tensor in g.array.tensors()]
        self._versions = [(tensor, tensor._version) for tensor in held if not tensor.is_inference()]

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

        arrays = [array and array.map(copy) for array in self._arrays]
        return type(self), (self._layout, arrays, self._count, self._max_bytes, self._provenance)

    @property
    def slow_parameters(self) -> list[Any]:
        """The names (positions, for a tuple) that took a backward pass per example."""
        return list(self._provenance.slow)

    @property
    def unused_parameters(self) -> list[Any]:
        """The names (positions, for a tuple) that the losses' graph does not reach. Their gradients are zero."""
        return list(self._provenance.unused)

    def __getitem__(self, rows: Any) -> Self:
        """Some examples' gradients, chosen by a slice, positions or a mask. One position gives a batch of one."""
        self._require_unchanged()
        chosen = torch.arange(self._count, device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows]
        if chosen.ndim > 1 or not chosen.numel():
            raise ExgradError(f"The index selects shape {tuple(chosen.shape)}. Choose one or more examples.")
        chosen = chosen.reshape(-1)
        if isinstance(rows, slice) and rows.step in (None, 1):
            return self._derive(lambda array: array.narrow(0, int(chosen[0]), len(chosen)), len(chosen))
        return self._derive(lambda array: array.index_select(0, chosen.to(array.device)), len(chosen))

    def select(self, names: Iterable[Any]) -> Self:
        """The gradients by some of the parameters, named by their keys (positions, for a tuple)."""
        self._require_unchanged()
        known, names = {leaf.name: at for at, leaf in enumerate(self._layout.leaves)}, list(names)
        if not names or not known.keys() >= set(names):
            raise ExgradError(
                f"names is {names}, which is not a choice among {list(known)}. Pass one or more."
            )
        chosen, (rules, slow, unused, mixing) = (
            [known[name] for name in dict.fromkeys(names)],
            self._provenance,
        )
        rules = [
            (sum((mask >> at & 1) << new for new, at in enumerate(chosen)), rule) for mask, rule in rules
        ]
        slow, unused = ([name for name in listed if name in names] for listed in (slow, unused))
        layout = self._layout._replace(leaves=tuple(self._layout.leaves[at] for at in chosen))
        arrays = [self._arrays[at] for at in chosen]
        return type(self)(
            layout, arrays, self._count, self._max_bytes, Provenance(rules, slow, unused, mixing)
        )

    def explain(self, quantity: str = "norms") -> str:
        """A table of what that method runs: per parameter the rule, equation, order, FLOPs and scratch bytes."""
        declared = {name: getattr(getattr(type(self), name), "declaration", None) for name in dir(type(self))}
        if (declaration := declared.get(quantity)) is None:
            choices = ", ".join(name for name, known in declared.items() if known)
            raise ExgradError(f"There is no quantity {quantity!r} to explain. Choose among {choices}.")
        with full_precision():
            found = {g.position: self._explain(g, declaration(g)) for g in self._parameters}
        rows, notes = [("parameter", "rule", "FLOPs", "scratch bytes")], [""]
        for position, leaf in enumerate(self._layout.leaves):
            rule, equation, steps, cost = found.get(position, ("none", "zero", ["nothing to do"], Cost()))
            rows.append((str(leaf.name), rule, f"{cost.flops:.3g}", describe_bytes(cost.scratch)))
            notes.append(f"\n    equation  {equation}\n    order     " + f";\n{'':14}".join(steps))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return Explanation("\n".join(map(str.__add__, lines, notes)))

    def _explain(
        self, g: ParameterGradients, works: Work | Sequence[Work]
    ) -> tuple[str, str, list[str], Cost]:
        rules = [
            rule.replace("_", " ") for mask, rule in self._provenance.rules if rule and mask >> g.position & 1
        ]
        equation = " + ".join(dict.fromkeys(term.equation for term in g.array.terms))
        parts = [describe(work, g.budget) for work in (works if isinstance(works, Sequence) else [works])]
        cost = functools.reduce(Cost.then, [cost for _, cost in parts], Cost())
        return ", ".join(dict.fromkeys(rules)), equation, [step for steps, _ in parts for step in steps], cost

    def _require_unchanged(self) -> None:
        for tensor, version in self._versions:
            if tensor._version != version:
                raise ExgradError(CHANGED)

    def _derive(self, change: Callable[[EinsumSum], EinsumSum], count: int) -> Self:
        arrays = [array and change(array) for array in self._arrays]
        return type(self)(self._layout, arrays, count, self._max_bytes, self._provenance)

    def _tree(self, compute: Callable[[ParameterGradients], Tensor], *leading: int) -> Tree:
        """A result for each parameter, in its shape and dtype. One that has no gradient gets zeros."""
        return self._layout.build(self._each(compute, *leading))

    def _each(self, compute: Callable[[ParameterGradients], Tensor], *leading: int) -> list[Tensor]:
        found = {g.position: g.leaf.shaped(compute(g), *leading) for g in self._parameters}
        return [
            found[at] if at in found else leaf.zeros(*leading) for at, leaf in enumerate(self._layout.leaves)
        ]

    def _added(self, pieces: Sequence[Tensor], *shape: int) -> Tensor:
        """One result from those of all parameters."""
        device = self._layout.leaves[0].device
        if not pieces:
            return torch.zeros(shape, dtype=self._layout.working, device=device)
        return torch.stack([piece if piece.device == device else piece.to(device) for piece in pieces]).sum(0)

    def _averaged(self, fresh: Tensor) -> Tensor:
        return fresh / self._count if fresh.requires_grad else fresh.div_(self._count)
