"""What a ``Gradients`` holds, how parts of it are chosen, and how a quantity is declared, run and explained."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from exgrad.eager import eager
from exgrad.einsum.cost import DEFAULT_MAX_BYTES, full_precision
from exgrad.einsum.norms import stack_on
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.bundles import bundled, by_position, unbundled
from exgrad.first_order.explain import explained
from exgrad.first_order.parameter import ParameterGradients, Work
from exgrad.first_order.provenance import Provenance
from exgrad.first_order.trees import Layout, Tree
from exgrad.graph.freshness import CHANGED

# From ParameterGradients, and optional arguments.
Declaration: TypeAlias = Callable[..., Work | Iterable[Work]]
Method = TypeVar("Method", bound=Callable[..., Any])


def quantity(
    declaration: Declaration, bundles: bool = False, averages: bool = False
) -> Callable[[Method], Method]:
    """Marks a method as the quantity whose work for one parameter is ``declaration``. ``explain`` prints that work.

    One that treats all entries alike works on ``bundles`` too. One that ``averages`` needs an example.
    """

    def declare(method: Method) -> Method:
        @functools.wraps(method)
        def run(self: GradientsBase, /, *args: Any, **keywords: Any) -> Any:
            self._require_unchanged()
            if averages and not self._count:
                raise ExgradError(
                    f"{method.__name__}() is a mean over the examples, and the batch is empty. "
                    "Skip this batch, or divide sum() by the expected batch size."
                )
            with full_precision():
                return method(self, *args, **keywords)

        run.declared = declaration, bundles  # type: ignore[attr-defined]
        return cast(Method, eager(run))

    return declare


class GradientsBase:
    def __init__(
        self,
        layout: Layout,
        bundles: list[ParameterGradients],
        count: int,
        max_bytes: int,
        provenance: Provenance,
    ) -> None:
        self._layout, self._bundles, self._count = layout, bundles, count
        self._max_bytes, self._provenance = max_bytes, provenance
        self._versions = [(t, t._version) for g in bundles for t in g.array.tensors() if not t.is_inference()]

    @classmethod
    def _of(
        cls,
        layout: Layout,
        arrays: Sequence[EinsumSum | None],
        count: int,
        max_bytes: int = DEFAULT_MAX_BYTES,
        provenance: Provenance | None = None,
    ) -> Self:
        return cls(layout, bundled(layout, arrays, max_bytes), count, max_bytes, provenance or Provenance())

    @functools.cached_property
    def _parameters(self) -> list[ParameterGradients]:
        """Those that have a gradient, each on its own."""
        # This also turns grad mode on: these views serve later calls too.
        with torch._C._InferenceMode(False):
            return [g for bundle in self._bundles for g in unbundled(self._layout, bundle)]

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

        bundles = [g.with_array(g.array.map(copy)) for g in self._bundles]
        return type(self), (self._layout, bundles, self._count, self._max_bytes, self._provenance)

    @property
    def slow_parameters(self) -> list[Any]:
        """The names (positions, for a tuple) that took a backward pass per example."""
        return list(filter(self._provenance.slow().__contains__, self._layout.names))

    @property
    def unused_parameters(self) -> list[Any]:
        """The names (positions, for a tuple) that the losses' graph does not reach. Their gradients are zero."""
        return list(filter(self._provenance.unused().__contains__, self._layout.names))

    @eager
    def __getitem__(self, rows: Any) -> Self:
        """Some examples' gradients, chosen by a slice, positions or a mask. One position gives a batch of one."""
        self._require_unchanged()
        chosen = torch.arange(self._count, device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows]
        if chosen.ndim > 1:
            raise ExgradError(
                f"The index selects shape {tuple(chosen.shape)}. Choose examples along one axis."
            )
        chosen = chosen.reshape(-1)
        if not len(chosen):
            return self._with([], 0)
        is_range = isinstance(rows, slice) and rows.step in (None, 1)
        if is_range and not any(g.array.is_ragged for g in self._bundles):
            return self._derive(lambda array: array.narrow(0, int(chosen[0]), len(chosen)), len(chosen))
        return self._derive(lambda array: array.index_select(0, chosen.to(array.device)), len(chosen))

    @eager
    def select(self, names: Iterable[Any]) -> Self:
        """The gradients by some of the parameters, named by their keys (positions, for a tuple)."""
        self._require_unchanged()
        known, names = self._layout.positions(), list(names)
        if not names or not known.keys() >= set(names):
            raise ExgradError(
                f"names is {names}, which is not a choice among {list(known)}. Pass one or more."
            )
        chosen = [known[name] for name in dict.fromkeys(names)]
        layout = self._layout._replace(leaves=tuple(self._layout.leaves[at] for at in chosen))
        arrays = {g.position: g.array for g in self._parameters}
        return self._of(layout, list(map(arrays.get, chosen)), self._count, self._max_bytes, self._provenance)

    @eager
    def explain(self, quantity: str = "norms", **arguments: Any) -> str:
        """A table of what that method runs: per parameter the rule, equation, order, FLOPs and scratch bytes.

        Pass those of its ``arguments`` that change the work, as in ``explain("sketch", dim=4096, kind="kronecker")``.

        Above the table it says what took more than one pass.
        """
        methods = [getattr(type(self), name) for name in dir(type(self))]
        known = {method.__name__: method.declared for method in methods if hasattr(method, "declared")}
        if quantity not in known:
            raise ExgradError(
                f"There is no quantity {quantity!r} to explain. Choose among {', '.join(known)}."
            )
        declaration, bundles = known[quantity]
        with full_precision():
            works = {g: declaration(g, **arguments) for g in (self._bundles if bundles else self._parameters)}
            return explained(works, self._layout, self._provenance)

    def _require_unchanged(self) -> None:
        for tensor, version in self._versions:
            if tensor._version != version:
                raise ExgradError(CHANGED)

    def _derive(self, change: Callable[[EinsumSum], EinsumSum], count: int) -> Self:
        return self._with([g.with_array(change(g.array)) for g in self._bundles], count)

    def _with(self, bundles: list[ParameterGradients], count: int) -> Self:
        return type(self)(self._layout, bundles, count, self._max_bytes, self._provenance)

    def _tree(self, compute: Callable[[ParameterGradients], Tensor], *leading: int) -> Tree:
        return self._layout.build(self._each(compute, *leading))

    def _each(self, compute: Callable[[ParameterGradients], Tensor], *leading: int) -> list[Tensor]:
        """From a result for each bundle, one for each parameter in its shape and dtype; zeros if it has no gradient."""
        found: dict[int, Tensor] = {}
        for g in self._bundles:
            found |= by_position(self._layout, g, compute(g))
        leaves = enumerate(self._layout.leaves)
        return [
            leaf.shaped(found[at], *leading) if at in found else leaf.zeros(*leading) for at, leaf in leaves
        ]

    def _added(self, pieces: Sequence[Tensor], *shape: int) -> Tensor:
        """One result from those of all parameters."""
        device = self._layout.leaves[0].device
        if not pieces:
            return torch.zeros(shape, dtype=self._layout.working, device=device)
        return stack_on(device, pieces).sum(0)

    def _averaged(self, fresh: Tensor) -> Tensor:
        return fresh / self._count if fresh.requires_grad else fresh.div_(self._count)
