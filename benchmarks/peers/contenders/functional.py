"""torch.func: `vmap` of `grad`, whole, in chunks and compiled."""

from contextlib import contextmanager

import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.memory import MIB

from ..agreement import sampled_positions
from . import Call, NotApplicable
from .autograd import direction
from .reductions import REDUCTIONS


@contextmanager
def batchable_kernels(work):
    """vmap has no rule for the fused attention and LSTM kernels of the CPU."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(not work.is_recurrent, None, None):
        yield


def one_loss(work):
    """One example's loss as a function of the weights, and the weights."""

    def loss(weights, inputs, targets):
        return work.loss(functional_call(work.model, weights, inputs[None]), targets[None])[0]

    return loss, {name: p.detach() for name, p in work.model.named_parameters()}


def eager(work, quantity):
    loss, weights = one_loss(work)
    stack, kernels = vmap(grad(loss), in_dims=(None, 0, 0)), batchable_kernels(work)
    return Call(kernels(lambda: REDUCTIONS[quantity](stack(weights, work.inputs, work.targets))))


def chunked(work, quantity):
    """A few examples at a time, so that their gradients stay in the cache."""
    loss, weights = one_loss(work)
    stack, count = vmap(grad(loss), in_dims=(None, 0, 0)), len(work.inputs)
    size = 32 * MIB // sum(weight.nbytes for weight in weights.values())
    if not 1 < size < count:
        raise NotApplicable

    def parts():
        for inputs, targets in zip(work.inputs.split(size), work.targets.split(size), strict=True):
            yield len(inputs) / count, REDUCTIONS[quantity](stack(weights, inputs, targets))

    def second_moment():
        totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        for share, moments in parts():
            for name, moment in moments.items():
                totals[name].add_(moment, alpha=share)
        return totals

    runs = {"norms": lambda: torch.cat([norms for _, norms in parts()]), "second_moment": second_moment}
    return Call(batchable_kernels(work)(runs[quantity]))


_compiled_stacks = {}


def compiled(work, quantity):
    """Compile the reduction too, so that it is fused. For a large model, one graph serves all quantities."""
    loss, weights = one_loss(work)
    stack, reduce, kernels = (
        vmap(grad(loss), in_dims=(None, 0, 0)),
        REDUCTIONS[quantity],
        batchable_kernels(work),
    )
    batch = weights, work.inputs, work.targets
    if work.compile_once:
        stack = _compiled_stacks.setdefault(work.inputs, torch.compile(stack, dynamic=False))
        return Call(kernels(lambda: reduce(stack(*batch))), warm_ups=1)
    fused = torch.compile(lambda *batch: reduce(stack(*batch)), dynamic=False)
    return Call(kernels(lambda: fused(*batch)), warm_ups=1)


def matvec(work, mode):
    """vmap of a Hessian-vector product, by forward or reverse mode over the gradient."""
    (loss, weights), vector = one_loss(work), direction(work.model)

    def forward(inputs, targets):
        return jvp(lambda weights: grad(loss)(weights, inputs, targets), (weights,), (vector,))[1]

    def reverse(inputs, targets):
        return torch.func.vjp(lambda weights: grad(loss)(weights, inputs, targets), weights)[1](vector)[0]

    product = vmap({"forward": forward, "reverse": reverse}[mode])
    return Call(lambda: product(work.inputs, work.targets))


def sampled_hessian_diagonal(work):
    """The entries that `agreement.sampled_entries` keeps, each as a second derivative along its own axis."""
    weights = {name: p.detach() for name, p in work.model.named_parameters()}

    def entry(name, position):
        axis = torch.zeros_like(weights[name])
        axis.view(-1)[position] = 1

        def losses(weight):
            return work.loss(functional_call(work.model, {name: weight}, work.inputs), work.targets)

        return jvp(lambda weight: jvp(losses, (weight,), (axis,))[1], (weights[name],), (axis,))[1]

    def diagonal(name):
        stack = weights[name].new_zeros(len(work.inputs), weights[name].numel())
        for position in sampled_positions(stack.shape[1]):
            stack[:, position] = entry(name, position)
        return stack

    return Call(lambda: {name: diagonal(name) for name in weights})
