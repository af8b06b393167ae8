"""A model's loss on a data set, as a function of one flat vector of weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from exgrad.checks import require_count
from exgrad.data import Batch, Data, Group, Loss, Runner, progress_bar, require_same_weights
from exgrad.data.layers import Layer, chosen_parameters
from exgrad.errors import ExgradError
from exgrad.sharpness.flat import FlatWeights
from exgrad.sharpness.repeatability import check_repeatable

Layers: TypeAlias = Layer | Iterable[Layer] | None


class Landscape(FlatWeights):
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
        layers: Layers = None,
    ) -> None:
        self.seed, self._progress, self._passes = require_count(seed, "seed", least=0), progress, passes
        self._open = partial(Runner, model, data, loss=loss, group=group, ordered=ordered, seed=self.seed)
        self.runner = self._open(chunk_size=chunk_size)
        with self.runner.ranks.together():
            chosen = chosen_parameters(self.runner.model, layers)
        super().__init__(chosen, self.runner.ranks)
        require_same_weights(self.parameters, self.ranks)
        # The runner freezes a data set's random transforms by its seed, so only another seed shows them.
        self.redrawn = self._open(chunk_size=chunk_size, seed=self.seed + 1)

    def __enter__(self) -> Self:
        total = self._passes and self._passes * self.runner.local_size
        shown = self._progress and self.ranks.rank == 0
        with ExitStack() as stack:
            stack.enter_context(self.runner.measuring())
            self.advance = stack.enter_context(progress_bar("Measuring sharpness", total, enabled=shown))
            check_repeatable(self.runner, self.redrawn, lambda size: self._open(chunk_size=size))
            self._contexts = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.__exit__(*exception)

    def batches(self) -> Iterator[Batch]:
        for batch in self.runner:
            yield batch
            self.advance(len(batch.rows))

    def losses(self, batch: Batch) -> Tensor:
        return self.runner.forward(batch)[0]

    def mean_over_examples(self, local_sum: Tensor, what: str) -> Tensor:
        self.ranks.sum_([local_sum])
        return finite(local_sum, what).div_(self.runner.size)

    @contextmanager
    def moved(self, step: Tensor) -> Iterator[None]:
        """The weights plus ``step``. Their own memory is only set aside, so a caller's graph stays valid."""
        originals = {name: p.data for name, p in self.parameters.items()}
        try:
            for name, change in self.unflatten(step).items():
                self.parameters[name].data = originals[name] + change
            torch.clear_autocast_cache()
            yield
        finally:
            for name, original in originals.items():
                self.parameters[name].data = original
            torch.clear_autocast_cache()


def finite(values: Tensor, what: str) -> Tensor:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise ExgradError(
            f"{what} is not finite although the losses are: the loss has no derivative here, as with a root "
            "or a norm at zero, or the derivative overflows. Smooth that operation, or measure in float64."
        )
    return values
