"""What all rivals share: for each seed, the initial weights, the batches and the random numbers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from exgrad.checks import require_count
from exgrad.data import Batch, Data, Loss, Runner
from exgrad.data.layers import unwrapped
from exgrad.data.randomness import preserved_random_state, seed_globally
from exgrad.data.sources import fingerprint, open_source
from exgrad.data.workers import loader_like
from exgrad.errors import ExgradError


class Task:
    """`runner` holds the validation data, and the model of the latest `restart`."""

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        train: Data,
        validation: Data,
        batch_size: int,
        loss: Loss | None,
        chunk_size: int | None,
    ) -> None:
        self.make_model = make_model
        self.batch_size = batch_size
        self.source = open_source(_whole(train, batch_size), batch_size, seed=0)
        if not self.source.chunks:
            raise ExgradError("train is empty, so there is nothing to learn from. Pass at least one batch.")
        largest = max(map(len, self.source.chunks))
        require_count(batch_size, "batch_size", most=largest, why=", as train yields no batch that large")
        with preserved_random_state():
            first = make_model()
        self.validation = _whole(validation)
        self.runner = Runner(first, self.validation, loss=loss, chunk_size=chunk_size)
        if isinstance(first, nn.parallel.DistributedDataParallel):
            raise ExgradError(
                "make_model wraps the model for several ranks, but a run has one. Return it bare."
            )
        if _addresses(first) & _addresses(self.restart(0)):  # one run would go on from the last one's end
            self.make_model = lambda: copy.deepcopy(make_model())
        self.initial_weights = _weights(self.restart(0))
        if _weights(self.restart(0)) != self.initial_weights:
            raise ExgradError(
                "make_model gave different weights from the same seed, so the rivals would not start alike. "
                "Let it draw from the global generators of torch, NumPy or Python."
            )

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        device = self.runner.device
        with preserved_random_state(device):
            seed_globally(seed)
            if hasattr(backend := torch.get_device_module(device), "manual_seed"):
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
            yield

    def restart(self, seed: int) -> nn.Module:
        with self.seeded(seed):
            self.runner.model = model = unwrapped(self.make_model())
            if any(map(nn.parameter.is_lazy, model.parameters())):
                self.runner.forward(next(self.batches(seed, 1)))
        return model.train()

    def batches(self, seed: int, steps: int) -> Iterator[Batch]:
        chunks = self.source.chunks
        if self.source.any_rows:
            rows = torch.cat(chunks)
            generator = torch.Generator().manual_seed(seed)
            epochs = range(steps * self.batch_size // len(rows) + 1)
            order = torch.cat([rows[torch.randperm(len(rows), generator=generator)] for _ in epochs])
            chunks = list(order.split(self.batch_size)[:steps])
        elif len(chunks[-1]) < self.batch_size:
            chunks = chunks[:-1]
        passes = (map(self.runner.as_batch, self.source.read(chunks), chunks) for _ in count())
        return islice(chain.from_iterable(passes), steps)

    def validation_losses(self) -> Tensor:
        with self.runner.measuring(), self.seeded(0):
            # Only a loss that differentiates the model, as a physics-informed one does, still builds a graph.
            trainable = [weight.requires_grad_(False) for weight in self.trainable()]
            losses = [self.runner.forward(batch)[0].detach().cpu() for batch in self.runner]
            for weight in trainable:
                weight.requires_grad_()
        return torch.cat(losses).double()

    def hashes_of_data(self) -> dict[str, str]:
        validation = open_source(self.validation, self.batch_size, seed=0)  # whatever the chunk_size
        sources = {"training data": self.source, "validation data": validation}
        return {name: fingerprint(source.read(source.chunks)).hex() for name, source in sources.items()}

    def trainable(self) -> list[Tensor]:
        return [weight for weight in self.runner.model.parameters() if weight.requires_grad]


def _whole(data: Data, batch_size: int | None = None) -> Data:
    """Each run reads all the data, in batches of our size, whatever share and size a loader was given."""
    if not isinstance(data, DataLoader) or data.batch_size is None:
        return data
    if isinstance(data.sampler, DistributedSampler) or isinstance(data.dataset, IterableDataset):
        return loader_like(data, batch_size=batch_size or data.batch_size)
    return data


def _weights(model: nn.Module) -> bytes:
    return fingerprint(chain(model.parameters(), model.buffers()))


def _addresses(model: nn.Module) -> set[int]:
    """Of what training changes."""
    changing = chain((weight for weight in model.parameters() if weight.requires_grad), model.buffers())
    return {tensor.data_ptr() for tensor in changing if not nn.parameter.is_lazy(tensor)} - {0}
