"""The backward pass in which an optimizer reads some examples' gradients: the caller's, or one of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch, used
from exgrad.optim.engine.changes import Factors, HookWatch
from exgrad.optim.engine.pending import Pending
from exgrad.optim.engine.stream import StepStream
from exgrad.optim.engine.trees import Tree, is_sharded
from exgrad.training import running_pass

# Gives the statistics once the pass has ended, given what hooks have done to the parameters' gradients.
Reading = Callable[[Factors], Batch]

_OTHER_TERMS = (
    "The loss had a term beside optimizer.reduce(losses), such as a penalty or a second reduce(). It adds to .grad, "
    "but not to the examples' statistics. Add it to each loss, as in reduce(losses + penalty), and give further "
    "examples a backward pass of their own."
)


class Examples:
    """What one call of `backward` or `reduce` was given, and the stream of its gradients."""

    def __init__(self, losses: Tensor, outputs: Tensor | None, parameters: Tree, mixing: Any) -> None:
        self.losses, self.outputs, self.parameters = losses, outputs, parameters
        self.stream = StepStream(losses, parameters, mixing=mixing)
        self.is_streamed = False  # whether anything was asked of the stream
        self.earlier = 0  # how many examples the step has already
        self.names = (
            parameters.keys() - set(self.stream.unused_parameters) if self.stream.total_count else set()
        )
        if len(losses) and not self.names:
            raise ExgradError(
                "None of the parameters is in the losses' graph: they came from another model, or were replaced by "
                "sharded ones. Build the optimizer after fully_shard. FSDP1 and DeepSpeed are not supported."
            )

    def ask(self) -> StepStream:
        self.is_streamed = True
        return self.stream

    def batch(self, reading: Reading, factors: Factors) -> Batch:
        return replace(reading(factors), size=self.stream.total_count, names=self.names)


Request = Callable[[Examples], Reading]


def own_pass(examples: Examples, request: Request) -> tuple[Batch, Tree]:
    """The statistics and the mean gradient, after the parameters' hooks. The graph is kept, and `.grad` left alone."""
    if not examples.stream.total_count:
        return Batch(), {}
    reading, stream = request(examples), examples.stream
    if not examples.is_streamed:  # one summed loss needs no rows, however the examples mix
        with torch.enable_grad():
            stream = StepStream(examples.losses.sum()[None], examples.parameters)
    total = stream.sum()
    stream.close()
    gradient = used(total.result(), stream.unused_parameters)
    gradient = {name: part.div_(examples.stream.total_count) for name, part in gradient.items()}
    hooked = {name: p for name, p in examples.parameters.items() if name in gradient and p._backward_hooks}
    with HookWatch(hooked) as watch:
        for name, parameter in hooked.items():
            (gradient[name],) = torch.autograd.grad(parameter, parameter, gradient[name].to(parameter.dtype))
    return examples.batch(reading, watch.on_arrival), gradient


class CallersPass:
    """A hook on the mean loss. If a pass through it adds to `.grad`, the examples join the pending batch.

    What cannot be followed does not break that pass, in which other ranks may wait. It refuses the step.
    """

    def __init__(self, examples: Examples, request: Request, pending: Pending) -> None:
        self._examples: Examples | None = examples
        self._request, self._pending = request, pending

    @eager
    def __call__(self, seed: Tensor) -> None:
        examples, pending = self._examples, self._pending
        if examples is None or not _adds_to_grad(examples.parameters):
            return
        self._examples = None  # a loss that is kept for a log must not keep the graph
        if pending.running == running_pass.pass_id():
            pending.batch.refusal = _OTHER_TERMS
            return
        earlier = pending.before_pass("reduce", examples.parameters)
        # A pass that fails leaves a `.grad` without a batch.
        pending.reset(examples.parameters)
        pending.running = running_pass.pass_id()
        examples.earlier = earlier.size
        reading = self._request(examples) if examples.stream.total_count else lambda _: Batch()
        watch = HookWatch(examples.parameters)

        def finish() -> None:
            watch.close()
            batch = earlier + _weighted(examples.batch(reading, watch.on_arrival), examples)
            batch.refusal = batch.refusal or pending.batch.refusal
            pending.keep(batch.scaled(watch.on_total), "reduce", examples.parameters)

        if examples.is_streamed:
            examples.stream.open(finish)
        else:
            running_pass.when_finished(finish)


def _adds_to_grad(parameters: Tree) -> bool:
    if any(map(is_sharded, parameters.values())):
        return running_pass.is_whole()
    return running_pass.accumulates(get_gradient_edge(parameter).node for parameter in parameters.values())


def _weighted(batch: Batch, examples: Examples) -> Batch:
    """With the weight that the caller's pass gave each example."""
    if not batch.laws:
        return batch
    least, most = torch.stack(examples.stream.seed.aminmax()).tolist()
    if least != most or examples.stream.has_other_terms:
        return replace(batch, refusal=_OTHER_TERMS)
    return replace(batch, weight=most).with_weight(abs(most))
