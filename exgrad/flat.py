"""Trees as flat vectors: the entries of all parameters, one parameter after the other."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from exgrad.checks import working_dtype


class FlatSpace:
    """The vectors with an entry for each entry of ``parameters``, or of anything with a shape, dtype and device.

    By default they lie on the first parameter's device, in the finest of the dtypes and at least in float32.

    >>> space = FlatSpace({"weight": torch.zeros(1, 2), "bias": torch.zeros(1)})
    >>> space.flatten({"bias": torch.ones(1)})
    tensor([0., 0., 1.])
    >>> space.unflatten(torch.arange(3.0))
    {'weight': tensor([[0., 1.]]), 'bias': tensor([2.])}
    """

    def __init__(
        self,
        parameters: Mapping[Any, Any],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.parameters = dict(parameters)
        self.sizes = [prod(parameter.shape) for parameter in parameters.values()]
        self.size = sum(self.sizes)
        dtypes = sorted({p.dtype for p in parameters.values()}, key=lambda dtype: torch.finfo(dtype).eps)
        self.precision: torch.dtype = dtypes[-1]  # the coarsest, which bounds the accuracy of results
        self.dtype = dtype or working_dtype(dtypes[0])
        self.device: torch.device = device or next(iter(parameters.values())).device

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros(*leading, self.size, dtype=self.dtype, device=self.device)

    def flatten(self, tree: Mapping[Any, Tensor], *leading: int, keep_graph: bool = False) -> Tensor:
        """``(*leading, size)``, from a tree of ``(*leading, *shape)``. What the tree lacks counts as zero."""
        parts = []
        for name, size in zip(self.parameters, self.sizes, strict=True):
            part = tree[name] if name in tree else torch.zeros(*leading, size, device=self.device)
            part = part if keep_graph else part.detach()
            # In two steps, since the parameter's device may lack float64.
            parts.append(part.reshape(*leading, size).to(self.device).to(self.dtype))
        return torch.cat(parts, -1)

    def views(self, vectors: Tensor) -> dict[Any, Tensor]:
        """The tree that shares the memory of ``vectors``, with their leading axes."""
        pairs = zip(self.parameters.items(), vectors.split(self.sizes, -1), strict=True)
        return {name: part.view((*part.shape[:-1], *p.shape)) for (name, p), part in pairs}

    def unflatten(self, vectors: Tensor, *, widened: bool = False) -> dict[Any, Tensor]:
        """``views``, on each parameter's device and in its dtype, or with ``widened`` at least in float32."""
        tree = self.views(vectors)
        for name, p in self.parameters.items():
            tree[name] = tree[name].to(working_dtype(p.dtype) if widened else p.dtype).to(p.device)
        return tree

    def add_(self, vector: Tensor, tree: Mapping[Any, Tensor], alpha: float = 1) -> None:
        """``vector += alpha * flatten(tree)``, without that copy."""
        for name, part in self.views(vector).items():
            part.add_(tree[name].detach().to(self.device), alpha=alpha)

    def spread(self, numbers: Mapping[Any, float]) -> Tensor:
        """Each parameter's number, in all of its entries."""
        values = torch.tensor([numbers[name] for name in self.parameters], dtype=self.dtype)
        return values.repeat_interleave(torch.tensor(self.sizes)).to(self.device)
