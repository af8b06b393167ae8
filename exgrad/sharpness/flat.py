"""A model's parameters as one flat vector, and iterations on such vectors that span several ranks."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.flat import FlatSpace

T = TypeVar("T")


class FlatWeights(FlatSpace):
    def __init__(self, parameters: dict[str, Tensor], ranks: Ranks) -> None:
        with ranks.together():
            require_measurable(parameters)
        super().__init__(parameters)
        self.ranks = ranks

    def signs(self, generator: torch.Generator) -> Tensor:
        """A vector of random ±1, the same on any device."""
        bits = torch.randint(2, (self.size,), generator=generator, dtype=torch.int8, device="cpu")
        return bits.to(self.device, self.dtype).mul_(2).sub_(1)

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
