"""Hooks of every kind, on every kind of node, give what they give in the loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from exgrad.graph.calls import may_be_hooked
from exgrad.graph.graph import Graph
from tests.support import oracle
from tests.support.checks import any_speed, check_gradients, noise

LAYERS = {
    "product": lambda m, x: x @ m.w,
    "linear": lambda m, x: F.linear(x, m.w, m.b),
    "bias": lambda m, x: x @ m.w + m.b,
    "scale": lambda m, x: (x @ m.w) * m.b,
    "layer norm": lambda m, x: F.layer_norm(x @ m.w, (4,), m.b),
    "convolution": lambda m, x: F.conv1d(x[:, :, None], m.w[:, :, None], m.b),
    "lookup": lambda m, x: F.embedding(x.argmax(1), m.w),
    "view": lambda m, x: torch.stack([m.b] * len(x)),
    "activation": lambda m, x: (x @ m.w).tanh(),
    "fused": lambda m, x: F.hardsigmoid(x @ m.w),
}


def tripled(gradients, *_):
    return tuple(None if gradient is None else 3 * gradient for gradient in gradients)


HOOKS = {
    "after the node": lambda y: y.grad_fn.register_hook(tripled),
    "before the node": lambda y: y.grad_fn.register_prehook(tripled),
    "in place": lambda y: y.register_hook(lambda grad: grad.mul_(3)),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_hook_at_a_layers_output(k, layer, hook):
    m = k.model(w=(4, 4), b=(4,), shift=(4,))
    y = LAYERS[layer](m, k.vectors())
    HOOKS[hook](y)
    losses = (y.flatten(1) + m.shift).sin().sum(1)  # the shift's δ is the very tensor that the hook gets next
    with any_speed():
        check_gradients(exgrad.gradients(losses, m), oracle.loop(losses, m), m, 1e-9)


@pytest.mark.parametrize("layer", ["product", "activation"])
def test_a_hook_after_a_node_reaches_the_hessian_too(k, layer):
    m = k.model(w=(4, 4))
    y = LAYERS[layer](m, k.vectors())
    y.grad_fn.register_hook(tripled)
    losses = y.sin().sum(1)
    with any_speed():
        diagonal = exgrad.hessians(losses, m).diagonal()
    oracle.assert_close(oracle.flatten(diagonal), oracle.hessians(losses, m).diagonal(dim1=1, dim2=2), 1e-8)


def test_a_hook_after_a_layer_is_named_as_the_reason_for_the_slow_path(k):
    m = k.model(w=(4, 4))
    y = k.vectors() @ m.w
    with (
        y.grad_fn.register_hook(tripled),
        pytest.warns(exgrad.SlowPathWarning, match="hook on the grad_fn of Mm"),
    ):
        exgrad.gradients(y.sum(1), m)
    exgrad.gradients(y.sum(1), m, strict=True)


def first_row_zeroed(grad):
    grad[0] = 0


def first_row_zeroed_unseen(grad):
    grad.data[0] = 0


@pytest.mark.parametrize("hook", [lambda grad: grad.mul_(3), first_row_zeroed, first_row_zeroed_unseen])
@pytest.mark.parametrize("make", [lambda w: w * 2, lambda w: w.view(4, 4), lambda w: w.softmax(1)])
def test_a_hook_that_writes_into_the_gradient_of_a_shared_tensor(k, make, hook):
    m = k.model(w=(4, 4))
    shared = make(m.w)
    shared.register_hook(hook)
    losses = (k.vectors() @ shared).sin().sum(1)
    check_gradients(exgrad.gradients(losses, m), oracle.loop(losses, m), m, 1e-9)


def test_a_hook_after_a_fused_node_survives_its_unfusing(k):
    m = k.chain(nn.Linear(k.d, 3))
    gated = F.hardsigmoid(m(k.vectors()))
    gated.grad_fn.register_hook(tripled)
    losses = (gated * noise(gated, 3)).sum(1)
    oracle.assert_close(exgrad.grad(losses, m, create_graph=True), oracle.loop(losses, m), 1e-7)


def clipped(grad):
    return grad * (0.01 / grad.norm()).clamp(max=1)


NONLINEAR = {
    "by norm": clipped,
    "in place": lambda grad: grad.copy_(clipped(grad)),
    "by value": lambda grad: grad.clamp(-1e-3, 1e-3),
    "centred": lambda grad: grad - grad.mean(0),
}


def hooked(k, change, place):
    """The hidden tensor has two users."""
    m = k.chain(nn.Linear(k.d, k.d), nn.Tanh(), nn.Linear(k.d, k.d), nn.Linear(k.d, k.c))
    if place == "module":
        m[1].register_full_backward_hook(lambda _, inputs, outputs: (change(inputs[0]),))
    if place == "before module":
        m[1].register_full_backward_pre_hook(lambda _, outputs: (change(outputs[0]),))
    first = m[0](k.vectors())
    hidden = m[1](first)
    losses = k.cross_entropy(logits := m[3](hidden + m[2](hidden)))
    if place in (tensors := {"first": first, "hidden": hidden, "losses": losses}):
        tensors[place].register_hook(change)
    if place == "before node":
        hidden.grad_fn.register_prehook(lambda deltas: (change(deltas[0]),))
    if place == "after node":
        hidden.grad_fn.register_hook(lambda results, _: (change(results[0]),))
    return m, losses, logits


PLACES = "first", "hidden", "losses", "before node", "after node", "module", "before module"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", NONLINEAR)
def test_a_hook_that_is_not_linear_in_each_example_takes_the_loop(k, change, place):
    for _ in range(2):  # without hooks, so that the next graph is known to be newer than any other hook
        exgrad.gradients(*hooked(k, None, None)[1::-1])
    m, losses, _ = hooked(k, NONLINEAR[change], place)
    expected = oracle.loop(losses.clone(), m)
    with pytest.warns(exgrad.SlowPathWarning, match="as clipping does"):
        oracle.assert_close(exgrad.grad(losses, m), expected, 1e-9)
    with any_speed(), exgrad.stream(losses, m) as g:
        norms = g.norms()
    oracle.assert_close(norms.result(), oracle.flatten(expected).norm(dim=1), 1e-9)
    with pytest.raises(exgrad.ExgradError, match="as clipping does"), exgrad.stream(losses, m) as g:
        g.norms(), losses.backward(torch.ones_like(losses))


@pytest.mark.parametrize("place", PLACES)
def test_linear_hooks_stay_fast_and_those_that_only_look_fire_once(k, place):
    seen = []
    for change in lambda grad: -0.3 * grad, lambda grad: seen.append(grad.norm()) or grad:
        m, losses, _ = hooked(k, change, place)
        expected = oracle.flatten(oracle.loop(losses, m)).norm(dim=1)
        seen.clear()
        oracle.assert_close(exgrad.gradients(losses, m, strict=True).norms(), expected, 1e-9)
        with exgrad.stream(losses, m, strict=True) as g:
            norms, _ = g.norms(), losses.mean().backward()
        oracle.assert_close(norms.result(), expected, 1e-9)
    assert len(seen) == 2


def test_columns_find_such_a_hook_too(k):
    m, losses, logits = hooked(k, clipped, "first")
    with pytest.warns(exgrad.SlowPathWarning, match="as clipping does"):
        exgrad.gauss_newton(losses, logits, m).trace()


def test_nothing_is_watched_unless_a_hook_is_newer_than_the_graph(k):
    m = k.chain(nn.Linear(k.d, k.c))
    optimizer = exgrad.optim.ExactAdam(m.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.reduce(k.cross_entropy(m(k.vectors()))).backward()
        optimizer.step()
        losses = k.cross_entropy(m(k.vectors()))
        with exgrad.stream(losses, m) as g:
            g.norms(), losses.sum().backward(retain_graph=True)
        exgrad.gradients(losses, m)
    assert not may_be_hooked(graph := Graph([losses], list(m.parameters())))
    losses.register_hook(clipped)
    assert may_be_hooked(graph)
