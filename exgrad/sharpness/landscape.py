"""A model's loss on a data set, as a function of one flat vector of weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from exgrad.checks import require_count
from exgrad.data import Batch, Data, Group, Loss, Stream, progress_bar, require_same_weights
from exgrad.errors import ExgradError
from exgrad.sharpness.repeatability import check_repeatable

T = TypeVar("T")


class Landscape:
    """A context in which the model is in eval mode, its losses are known to repeat, and ranks fail together.

    ``passes`` sizes the progress bar.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        loss: Loss | None,
        chunk_size: int | None,
        seed: int,
        progress: bool,
        group: Group,
        *,
        passes: int | None = None,
        ordered: bool = False,
    ) -> None:
        self.seed, self._progress, self._passes = require_count(seed, "seed", least=0), progress, passes
        self._open = partial(Stream, model, data, loss=loss, group=group, ordered=ordered, seed=self.seed)
        self.stream = self._open(chunk_size=chunk_size)
        self.ranks = self.stream.ranks
        self.parameters = {name: p for name, p in self.stream.model.named_parameters() if p.requires_grad}
        with self.ranks.together():
            _check_parameters(self.parameters)
            require_same_weights(self.parameters, self.ranks)
        self.size = sum(p.numel() for p in self.parameters.values())
        self.device = self.stream.device
        self.precision = max((p.dtype for p in self.parameters.values()), key=lambda t: torch.finfo(t).eps)
        self.dtype = torch.promote_types(self.precision, torch.float32)
        # The stream freezes a data set's random transforms by its seed, so only another seed shows them.
        self.redrawn = self._open(chunk_size=chunk_size, seed=self.seed + 1)

    def __enter__(self) -> Self:
        total = self._passes and self._passes * self.stream.local_size
        shown = self._progress and self.ranks.rank == 0
        with ExitStack() as stack:
            stack.enter_context(self.stream.measuring())
            self.advance = stack.enter_context(progress_bar("Measuring sharpness", total, enabled=shown))
            check_repeatable(self.stream, self.redrawn, lambda size: self._open(chunk_size=size))
            self._contexts = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.__exit__(*exception)

    def batches(self) -> Iterator[Batch]:
        for batch in self.stream:
            yield batch
            self.advance(len(batch.rows))

    def losses(self, batch: Batch) -> Tensor:
        return self.stream.forward(batch)[0]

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

    def tree(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([p.numel() for p in self.parameters.values()])
        pairs = zip(self.parameters.items(), pieces, strict=True)
        return {name: piece.view(p.shape).to(p) for (name, p), piece in pairs}

    def mean_over_examples(self, local_sum: Tensor, what: str) -> Tensor:
        self.ranks.sum_([local_sum])
        return finite(local_sum, what).div_(self.stream.size)

    @contextmanager
    def moved(self, step: Tensor) -> Iterator[None]:
        """The weights plus ``step``. Their own memory is only set aside, so a caller's graph stays valid."""
        originals = {name: p.data for name, p in self.parameters.items()}
        try:
            for name, change in self.tree(step).items():
                self.parameters[name].data = originals[name] + change
            torch.clear_autocast_cache()
            yield
        finally:
            for name, original in originals.items():
                self.parameters[name].data = original
            torch.clear_autocast_cache()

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


def finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise ExgradError(
            f"{what} is not finite although the losses are: the loss has no derivative here, as with a root "
            "or a norm at zero, or the derivative overflows. Smooth that operation, or measure in float64."
        )
    return values


def _check_parameters(parameters: Mapping[str, Tensor]) -> None:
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
