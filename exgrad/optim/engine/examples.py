"""The examples of one call of `reduce` or `backward`, and the one backward pass that gives their statistics."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from exgrad import Gradients
from exgrad.data import Ranks
from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch, used
from exgrad.optim.engine.changes import Factors, ParameterHooks
from exgrad.optim.engine.pending import Pending, Route
from exgrad.optim.engine.slots import Tree, is_sharded
from exgrad.streaming import StepStream, running_pass

Reading = Callable[[Factors], Batch]  # gives the statistics after the pass, from what the hooks did in it
Request = Callable[["ReducedExamples"], Reading]  # asks for what they need, before it

_OTHER_TERMS = (
    "The loss had a term beside optimizer.reduce(losses), such as a penalty or a second reduce(). It adds to .grad, "
    "but not to the examples' statistics. Add it to each loss, as in reduce(losses + penalty), and give further "
    "examples a backward pass of their own."
)
_UNEVEN_RANKS = (
    "The ranks scaled optimizer.reduce(losses) by different factors, which statistics that are sharded cannot follow. "
    "Put weights into the losses, as in reduce(weights * losses)."
)


class ReducedExamples:
    """After `start` comes the pass: the caller's for `reduce`, and `take_pass` for `backward`."""

    def __init__(self, losses: Tensor, outputs: Any, parameters: Tree, mixing: Any, ranks: Ranks) -> None:
        self.losses, self.outputs, self.parameters = losses, outputs, parameters
        self.ranks = ranks
        self.stream = StepStream(losses, parameters, mixing=mixing)
        self.size = self.stream.total_count  # under FSDP2, of all ranks
        self.unused = set.intersection(*self.stream.of_all_ranks(set(self.stream.unused_parameters)))
        self.is_streamed = False  # whether anything was asked of the stream
        self._moments: Any = None
        are_gathered = self.stream.is_sharded and not any(map(is_sharded, parameters.values()))
        if are_gathered or (self.size and self.unused == parameters.keys()):
            raise ExgradError(
                "None of the parameters is in the losses' graph: they came from another model, or were replaced by "
                "sharded ones. Build the optimizer right after fully_shard. FSDP1 and DeepSpeed are not supported."
            )

    def gradients(self) -> Callable[[], Gradients]:
        """Ask for every layer's factors at once."""
        self.is_streamed = True
        return self.stream.kept().result

    def second_moment(self) -> Callable[[], Tree]:
        """Ask for it layer by layer. `take_pass` needs the mean too, which costs least together with this."""
        self.is_streamed = True
        if self._route == "reduce":
            squares = self.stream.second_moment()
            return lambda: used(squares.result(), self.unused)
        self._moments = self.stream.moments()
        return lambda: used(self._moments.result()[1], self.unused)

    def start(self, route: Route, request: Request, earlier: Batch) -> Callable[[], Batch]:
        """Returns what gives the batch after the pass. Until then, `hooks` must stay open."""
        self._route = route
        self.earlier = earlier.size  # how many examples the step has already
        read = request(self) if self.size else Batch().scaled
        self.hooks = ParameterHooks(self.parameters)
        names = self.parameters.keys() - self.unused if self.size else set()
        return lambda: replace(read(self.hooks.on_arrival), size=self.size, names=names)

    def take_pass(self, retain_graph: bool | None) -> Tree:
        """Returns the mean gradient, after the parameters' hooks.

        Unlike autograd's, this pass does not start DistributedDataParallel or reach other tensors, and it takes the
        mean from the examples' factors instead of forming it a second time.
        """
        if not self.size:
            return {}
        with torch.enable_grad():  # one summed loss takes one pass, however the examples mix
            stream = self.stream if self.is_streamed else StepStream(self.losses.sum()[None], self.parameters)
        total = None if self._moments else stream.sum()
        stream.close(keep_graph=not self.stream.is_checkpointed if retain_graph is None else retain_graph)
        if total is None:
            mean = used(self._moments.result()[0], self.unused)
        else:
            mean = {name: part.div_(self.size) for name, part in used(total.result(), self.unused).items()}
        for name, parameter in self.parameters.items():
            if name in mean and parameter._backward_hooks and not is_sharded(parameter):
                (mean[name],) = torch.autograd.grad(parameter, parameter, mean[name])
        return mean


class CallersPass:
    """A hook on the mean loss. If a pass through it adds to `.grad`, the examples join the pending batch.

    What cannot be followed does not break that pass, in which other ranks may wait. It refuses the step.
    """

    def __init__(self, examples: ReducedExamples, request: Request, pending: Pending) -> None:
        self._examples: ReducedExamples | None = examples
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
        read = examples.start("reduce", self._request, earlier)
        pending.until_reset.enter_context(examples.hooks)
        pending.until_reset.callback(examples.stream.cancel)
        seed, weight = _even_out(seed, examples.stream) if examples.stream.is_sharded else (seed, None)

        def finish() -> None:
            batch = _weighted(read(), examples.stream, weight)
            batch.refusal = pending.batch.refusal or batch.refusal
            pending.keep((earlier + batch).scaled(examples.hooks.on_total), "reduce", examples.parameters)

        (examples.stream.open if examples.is_streamed else running_pass.when_finished)(finish)
        return seed


def _adds_to_grad(examples: ReducedExamples) -> bool:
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
