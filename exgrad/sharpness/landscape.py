"""A model's loss on a data set, as a function of one flat vector of weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from exgrad import gradients
from exgrad.checks import require_count
from exgrad.data import Batch, Data, Group, Loss, Runner, progress_bar, require_same_weights
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.errors import ExgradError
from exgrad.sharpness.flat import FlatWeights
from exgrad.sharpness.repeatability import check_repeatable, check_same_twice


class Landscape(FlatWeights):
    advance: Callable[..., None]  # the progress bar, by so many examples

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        loss: Loss | None,
        chunk_size: int | None,
        seed: int,
        group: Group,
        layers: Layers,
        ordered: bool = False,
    ) -> None:
        self.seed = require_count(seed, "seed", least=0)
        self._open = partial(Runner, model, data, loss, group=group, ordered=ordered)
        self.runner = self._open(chunk_size, self.seed)
        # The runner freezes a data set's random transforms by its seed, so only another seed shows them.
        self.redrawn = self._open(chunk_size, self.seed + 1)
        with self.runner.ranks.together():
            chosen = chosen_parameters(self.runner.model, layers)
        super().__init__(chosen, self.runner.ranks)
        require_same_weights(self.parameters, self.ranks)

    @contextmanager
    def measuring(self, progress: bool, one_pass: bool = False) -> Iterator[None]:
        """Within it, the model is in eval mode, its losses are known to repeat, and ranks fail together."""
        total = self.runner.local_size if one_pass else None
        bar = progress_bar("Measuring sharpness", total, enabled=progress and self.ranks.rank == 0)
        with self.runner.measuring(), bar as self.advance:
            check_repeatable(self.runner, self.redrawn, lambda size: self._open(size, self.seed))
            yield

    def check_gradients_repeat(self) -> None:
        """Behind a weight of zeros, such as a new adapter's, the losses repeat even under dropout."""

        def norms(batch: Batch) -> list[Tensor]:
            return [gradients(self.losses(batch), self.parameters).norms()]

        if not all(parameter.any() for parameter in self.parameters.values()):
            first, second = (each.collect(norms)[0].sort().values for each in (self.runner, self.redrawn))
            check_same_twice(
                "gradients", finite(first, "The gradient"), second, torch.finfo(self.precision).eps
            )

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
