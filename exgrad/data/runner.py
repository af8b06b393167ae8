"""A model, a data set and a loss, ready to be measured batch by batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from exgrad.data.batch import Batch, Pair, to_device
from exgrad.data.hugging_face import decoder_keywords, is_encoder_decoder, packed_positions
from exgrad.data.layers import unwrapped
from exgrad.data.loss import IGNORED_CLASS, Loss, cross_entropy, one_per_example
from exgrad.data.randomness import preserved_random_state
from exgrad.data.ranks import Group, Ranks
from exgrad.data.replicas import one_model
from exgrad.data.shares import find_share
from exgrad.data.sources import Data, open_source
from exgrad.eager import uncompiled
from exgrad.errors import ExgradError
from exgrad.losses import tokens
from exgrad.progress import progress_bar


class Runner:
    """This rank's share of `data`, in batches on the model's device. Every pass yields the same batches.

    `data` is a DataLoader, a Dataset, a pair (inputs, targets) or a dict. No row is dropped and no padding repeated.
    `ordered=True` is for callers that return one result per example, and refuses a loader that shuffles.
    `seed` fixes a data set's random transforms. With `group`, each rank passes its share, through a
    DistributedSampler or as a slice of its own (rows then count through the shares in rank order); data
    that is identical on all ranks is split among them. A rank may be left without rows.

    `.size` counts the examples of all ranks, `.local_size` this rank's, and `len()` this rank's batches.
    `.model` is the model without the wrappers of DistributedDataParallel and torch.compile.

    >>> runner = Runner(nn.Linear(3, 2), (torch.ones(5, 3), torch.tensor([0, 1, 1, 0, 1])), chunk_size=2)
    >>> with runner.measuring():
    ...     losses, outputs = runner.collect(runner.forward)
    >>> losses.shape
    torch.Size([5])
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        loss: Loss | None = None,
        chunk_size: int | None = None,
        seed: int = 0,
        progress: bool = False,
        group: Group = None,
        *,
        ordered: bool = False,
        takes_sharded: bool = False,
    ) -> None:
        self.ranks = Ranks(group)
        with self.ranks.together():
            _check_arguments(model, loss, chunk_size, seed)
            self.is_sharded = any(hasattr(module, "_get_fsdp_state") for module in model.modules())
            if self.is_sharded and not takes_sharded:
                raise ExgradError(
                    "The model is sharded by FSDP2, but for this each rank needs all weights. Load the full state_dict "
                    "into an unsharded model, and pass that with group=. A GradientStore can be built as it is."
                )
            self._source = open_source(data, chunk_size and int(chunk_size), int(seed))
            if ordered and self._source.shuffles:
                raise ExgradError(
                    "The loader shuffles, so results could not be matched to the rows it yields. "
                    "Pass its dataset (loader.dataset), or a loader with shuffle=False."
                )
            self._share = find_share(self._source, self.ranks)
        if self._share.total == 0:
            raise ExgradError("data is empty, so there is nothing to measure. Pass at least one example.")
        self.model = unwrapped(model)
        default: Loss = tokens if is_encoder_decoder(self.model) else cross_entropy
        self.loss = default if loss is None else loss
        self.size = self._share.total
        self.local_size = sum(len(rows) for rows in self._share.rows)
        self.largest_batch = max(map(len, self._share.rows), default=0)
        self.progress = progress and self.ranks.rank == 0
        self.description = "Measuring"  # beside the progress bar

    @property
    def device(self) -> torch.device:
        tensors = chain(self.model.parameters(), self.model.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def __len__(self) -> int:
        return len(self._share.rows)

    def __iter__(self) -> Iterator[Batch]:
        with progress_bar(self.description, self.local_size, enabled=self.progress) as advance:
            for pair, rows in zip(self._source.read(self._share.chunks), self._share.rows, strict=True):
                yield self.as_batch(pair, rows)
                advance(len(rows))

    def as_batch(self, pair: Pair, rows: Tensor) -> Batch:
        floats = (parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point())
        inputs, targets = to_device(pair, self.device, next(floats, torch.get_default_dtype()))
        return Batch(inputs, targets, rows)

    def any_batch(self, size: int) -> Batch:
        """The same on all ranks: up to `size` examples from all over one rank's share, or else its first batch."""
        found = None
        if chunks := self._share.chunks:
            rows = torch.cat(chunks)
            rows = rows[:: -(-len(rows) // size)] if self._source.any_rows else chunks[0]
            found = next(iter(self._source.read([rows]))), rows
        return self.as_batch(*next(filter(None, self.ranks.gather_objects(found))))

    def outputs(self, inputs: Any, targets: Any = None) -> Any:
        """Call the model: a tuple is its arguments, a dict its keywords. `.logits` is unwrapped.

        An encoder-decoder gets its decoder's inputs from `targets`.
        """
        keywords = dict(inputs) if isinstance(inputs, Mapping) else {}
        arguments = inputs if type(inputs) in (tuple, list) else (inputs,)
        if isinstance(inputs, Mapping):
            arguments = ()
        if len(arguments) < 3:  # or the third is the decoder's input
            keywords |= decoder_keywords(self.model, keywords, targets)
        outputs = self.model(*arguments, **keywords)
        logits = getattr(outputs, "logits", None)
        return outputs if logits is None else logits

    def forward(self, batch: Batch) -> tuple[Tensor, Any]:
        """The losses, of shape (N,), and the outputs that they were computed from."""
        inputs = batch.inputs
        if packed_positions(batch) is not None and hasattr(getattr(self.model, "config", None), "use_cache"):
            inputs = {**inputs, "use_cache": False}  # with a cache, each document sees those before it
        outputs = self.outputs(inputs, batch.targets)
        return self.losses(outputs, batch), outputs

    def losses(self, outputs: Any, batch: Batch) -> Tensor:
        keywords, positions = {}, packed_positions(batch)
        if positions is not None and "position_ids" in signature(self.loss).parameters:
            keywords = {"position_ids": positions}
        return one_per_example(self.loss(outputs, batch.targets, **keywords), len(batch.rows))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Eval mode, uncompiled, with gradients on. Modes and random state come back afterwards.

        All ranks enter this: they use rank 0's buffers, and fail `together()`.
        """
        modes = [(module, module.training) for module in self.model.modules()]
        with ExitStack() as stack:
            stack.enter_context(self.ranks.together())
            stack.enter_context(preserved_random_state(self.device))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(uncompiled())
            stack.enter_context(one_model(self.model, self.ranks, is_sharded=self.is_sharded))
            if any(isinstance(module, nn.RNNBase) for module, _ in modes):
                # cuDNN's recurrent layers have no backward pass in eval mode. cudnn.flags() would reset the other
                # flags too, and raises once fp32_precision has been set.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            try:
                self.model.eval()
                yield
            finally:
                for module, training in modes:  # parents first, as train() also sets the children
                    if module.training != training:
                        module.train(training)

    def collect(self, measure: Callable[[Batch], Sequence[Tensor]]) -> list[Tensor]:
        """One pass. Each tensor that `measure` gives for a batch, with a row for every example of every rank.

        The results are in data set order and on the CPU. Batches of sequences may differ in width, and are padded with
        zeros, or with torch's ignored class if they hold integers.
        """
        # Copies, since a view would keep its whole storage alive.
        mine = [(batch.rows, [t.detach().to("cpu", copy=True) for t in measure(batch)]) for batch in self]
        everyone = list(chain.from_iterable(self.ranks.gather_objects(mine)))
        results = []
        while everyone[0][1]:
            pieces = [(rows, tensors.pop(0)) for rows, tensors in everyone]
            widest = max((piece for _, piece in pieces), key=lambda piece: piece.shape[1:])
            padding = IGNORED_CLASS if widest.dtype == torch.int64 else 0
            result = widest.new_full((self.size, *widest.shape[1:]), padding)
            for rows, piece in pieces:
                corner = result[(slice(None), *map(slice, piece.shape[1:]))]
                corner[rows] = piece
            results.append(result)
        return results


def _check_arguments(model: Any, loss: Any, chunk_size: Any, seed: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ExgradError(f"model is a {type(model).__name__}, which cannot be run. Pass a torch.nn.Module.")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise ExgradError(
            f"loss={loss!r} cannot be applied to a batch. Pass a function of (outputs, targets), "
            "such as torch.nn.CrossEntropyLoss(reduction='none')."
        )
    if chunk_size is not None and (not isinstance(chunk_size, Integral) or int(chunk_size) < 1):
        raise ExgradError(f"chunk_size={chunk_size!r} is not a count of examples. Pass a positive integer.")
    if not isinstance(seed, Integral):
        raise ExgradError(f"seed={seed!r} cannot seed a generator. Pass an integer.")
