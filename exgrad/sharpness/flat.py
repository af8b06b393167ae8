"""A model's parameters as one flat vector, and iterations on such vectors that span several ranks."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from exgrad.checks import working_dtype
from exgrad.data import Ranks
from exgrad.errors import ExgradError

T = TypeVar("T")


class FlatWeights:
    def __init__(self, parameters: dict[str, Tensor], ranks: Ranks) -> None:
        with ranks.together():
            require_measurable(parameters)
        self.parameters, self.ranks = parameters, ranks
        self.size = sum(p.numel() for p in parameters.values())
        self.device = next(iter(parameters.values())).device
        self.precision = max((p.dtype for p in parameters.values()), key=lambda t: torch.finfo(t).eps)
        self.dtype = working_dtype(self.precision)

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros(*leading, self.size, dtype=self.dtype, device=self.device)

    def signs(self, generator: torch.Generator) -> Tensor:
        """A vector of random ±1, the same on any device."""
        bits = torch.randint(2, (self.size,), generator=generator, dtype=torch.int8, device="cpu")
        return bits.to(self.device, self.dtype).mul_(2).sub_(1)

    def flat(self, tree: Mapping[str, Tensor]) -> Tensor:
        return torch.cat(
            [tree[name].detach().to(self.device, self.dtype).ravel() for name in self.parameters]
        )

    def add_(self, tree: Mapping[str, Tensor], vector: Tensor, alpha: float = 1) -> None:
        """``vector += alpha * flat(tree)``, without that copy."""
        pieces = vector.split([p.numel() for p in self.parameters.values()])
        for (name, parameter), piece in zip(self.parameters.items(), pieces, strict=True):
            piece.view(parameter.shape).add_(tree[name].detach().to(self.device), alpha=alpha)

    def tree(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([p.numel() for p in self.parameters.values()])
        pairs = zip(self.parameters.items(), pieces, strict=True)
        return {name: piece.view(p.shape).to(p) for (name, p), piece in pairs}

    def iterate(self, evaluate: Callable[..., Any], solve: Callable[[Callable[..., Any]], T]) -> T:
        """``solve(evaluate)``, where ``evaluate(vectors, *numbers)`` needs every rank.

        Only the first rank solves, and the others evaluate what it sends. If each ran its own copy, rounding
        that differs between machines could end their loops at different steps.
        """
        ranks = self.ranks
        if ranks.size == 1:
            return solve(evaluate)

        def ask(vectors: Tensor, *numbers: float) -> Any:
            ranks.gather_objects((vectors.shape, numbers))
            ranks.sum_([vectors.to(self.dtype, copy=True)])
            return evaluate(vectors, *numbers)

        message: Any = None
        if ranks.rank == 0:
            message = None, solve(ask)
        while True:
            shape, content = ranks.gather_objects(message)[0]
            if shape is None:
                result: T = content
                return result
            vectors = self.zeros(*shape[:-1])
            ranks.sum_([vectors])
            evaluate(vectors, *content)


def require_measurable(parameters: Mapping[str, Tensor]) -> None:
    if not any(p.numel() for p in parameters.values()):
        raise ExgradError(
            "The model has no trainable parameter, so its loss has no direction to be sharp in. "
            "Call requires_grad_() on the parameters to measure."
        )
    for name, parameter in parameters.items():
        if parameter.is_complex():
            raise ExgradError(f"{name} is complex, but curvature is real. Store it by torch.view_as_real.")
        if type(parameter.data).__name__ == "DTensor":
            raise ExgradError(
                f"{name} is sharded over ranks, but each rank needs all weights. Load the full state_dict "
                "into an unsharded model, and pass that with group=."
            )
