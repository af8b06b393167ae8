"""The backward pass in which an optimizer reads some examples' gradients: the caller's, or the stream's own."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from exgrad.data import Ranks
from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch, used
from exgrad.optim.engine.changes import Factors, HookWatch
from exgrad.optim.engine.pending import Pending
from exgrad.optim.engine.trees import Tree, is_sharded
from exgrad.streaming import StepStream, running_pass

_OTHER_TERMS = (
    "The loss had a term beside optimizer.reduce(losses), such as a penalty or a second reduce(). It adds to .grad, "
    "but not to the examples' statistics. Add it to each loss, as in reduce(losses + penalty), and give further "
    "examples a backward pass of their own."
)
_UNEVEN_RANKS = (
    "The ranks scaled optimizer.reduce(losses) by different factors, which statistics that are sharded cannot follow. "
    "Put weights into the losses, as in reduce(weights * losses)."
)


class Examples:
    """What one call of `backward` or `reduce` was given, and the stream of its gradients."""

    def __init__(self, losses: Tensor, outputs: Any, parameters: Tree, mixing: Any, ranks: Ranks) -> None:
        self.losses, self.outputs, self.parameters = losses, outputs, parameters
        self.ranks = ranks
        self.stream = StepStream(losses, parameters, mixing=mixing)
        self.size = self.stream.total_count  # under FSDP2, of all ranks
        self.unused = set.intersection(*self.stream.of_all_ranks(set(self.stream.unused_parameters)))
        self.is_streamed = False  # whether anything was asked of the stream
        self.moments: Any = None  # a handle, where the mean comes with the second moment
        self.is_own_pass = False
        self.earlier = 0  # how many examples the step has already
        are_gathered = self.stream.is_sharded and not any(map(is_sharded, parameters.values()))
        if are_gathered or (self.size and self.unused == parameters.keys()):
            raise ExgradError(
                "None of the parameters is in the losses' graph: they came from another model, or were replaced by "
                "sharded ones. Build the optimizer right after fully_shard. FSDP1 and DeepSpeed are not supported."
            )

    @property
    def is_part(self) -> bool:
        """Whether the step has other examples too."""
        return self.earlier > 0 or self.ranks.size > 1

    def ask(self) -> StepStream:
        self.is_streamed = True
        return self.stream

    def second_moment(self) -> Callable[[], Tree]:
        """Our own pass must form the mean too, which costs least together with this."""
        if not self.is_own_pass:
            return self.ask().second_moment().result
        self.moments = moments = self.ask().moments()
        return lambda: moments.result()[1]

    def label(self, batch: Batch) -> Batch:
        return replace(batch, size=self.size, names=self.parameters.keys() - self.unused)


# Gives the statistics once the pass has ended, from what hooks have done to the parameters' gradients.
Reading = Callable[[Factors], Batch]
Request = Callable[[Examples], Reading]


def own_pass(examples: Examples, request: Request) -> tuple[Batch, Tree]:
    """The statistics and the mean gradient, after the parameters' hooks.

    Unlike `backward()`, it keeps the graph, reaches no other tensor, and does not start DistributedDataParallel.
    """
    if not examples.size:
        return Batch(), {}
    examples.is_own_pass = True
    reading = request(examples)
    gradient = _mean_gradient(examples)
    hooked = {name: p for name, p in examples.parameters.items() if p._backward_hooks and not is_sharded(p)}
    with HookWatch(hooked) as watch:
        for name in filter(hooked.__contains__, gradient):
            (gradient[name],) = torch.autograd.grad(hooked[name], hooked[name], gradient[name])
    return examples.label(reading(watch.on_arrival)), gradient


def _mean_gradient(examples: Examples) -> Tree:
    """This takes the pass."""
    stream = examples.stream
    if examples.moments is not None:
        stream.close()
        return used(examples.moments.result()[0], examples.unused)
    if not examples.is_streamed:  # one summed loss takes one pass, however the examples mix
        with torch.enable_grad():
            stream = StepStream(examples.losses.sum()[None], examples.parameters)
    total = stream.sum()
    stream.close()
    return {name: part.div_(examples.size) for name, part in used(total.result(), examples.unused).items()}


class CallersPass:
    """A hook on the mean loss. If a pass through it adds to `.grad`, the examples join the pending batch.

    What cannot be followed does not break that pass, in which other ranks may wait. It refuses the step.
    """

    def __init__(self, examples: Examples, request: Request, pending: Pending) -> None:
        self._examples: Examples | None = examples
        self._request, self._pending = request, pending

    @eager
    def __call__(self, seed: Tensor) -> Tensor:
        examples, pending = self._examples, self._pending
        if examples is None or not _adds_to_grad(examples):
            return seed
        self._examples = None  # a loss that is kept for a log must not keep the graph
        if pending.running == running_pass.pass_id():
            pending.batch.refusal = _OTHER_TERMS
            return seed
        earlier = pending.before_pass("reduce", examples.parameters)
        pending.reset(examples.parameters)  # if the pass fails, it leaves a `.grad` without a batch
        pending.running = running_pass.pass_id()
        examples.earlier = earlier.size
        reading = self._request(examples) if examples.size else Batch().scaled
        watch = pending.until_reset.enter_context(HookWatch(examples.parameters))
        pending.until_reset.callback(examples.stream.cancel)
        seed, weight = _even_out(seed, examples.stream) if examples.stream.is_sharded else (seed, None)

        def finish() -> None:
            batch = _weighted(examples.label(reading(watch.on_arrival)), examples.stream, weight)
            batch.refusal = pending.batch.refusal or batch.refusal
            pending.keep((earlier + batch).scaled(watch.on_total), "reduce", examples.parameters)

        (examples.stream.open if examples.is_streamed else running_pass.when_finished)(finish)
        return seed


def _adds_to_grad(examples: Examples) -> bool:
    if examples.stream.is_sharded:
        return running_pass.is_whole()
    return running_pass.accumulates(get_gradient_edge(p).node for p in examples.parameters.values())


def _even_out(seed: Tensor, stream: StepStream) -> tuple[Tensor, float]:
    """FSDP2 averages the ranks' means. This seed makes that the mean over all examples, which then have this weight.

    A rank's own seed must be that of all, or in proportion to its examples already. Otherwise the weight is NaN.
    """
    seeds = stream.of_all_ranks(float(seed))
    each = sum(seeds) / max(stream.total_count, 1)
    fits = len(set(seeds)) == 1 or math.isclose(float(seed), each * len(stream), rel_tol=1e-5)
    if not all(stream.of_all_ranks(fits)):
        return seed, math.nan
    return seed.new_tensor(each * len(stream)), each / stream.gradient_divisor


def _weighted(batch: Batch, stream: StepStream, weight: float | None) -> Batch:
    """With the weight that the caller's pass gave each example."""
    if not batch.laws:
        return batch
    seeds: set[float] = set() if stream.seed is None else set(stream.seed.tolist())
    if len(stream) and (stream.has_other_terms or len(seeds) != 1):
        return replace(batch, refusal=_OTHER_TERMS)
    weight = seeds.pop() if weight is None else weight
    if math.isnan(weight):
        return replace(batch, refusal=_UNEVEN_RANKS)
    return replace(batch, weight=weight).with_weight(abs(weight))
