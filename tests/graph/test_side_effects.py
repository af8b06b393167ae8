"""A call leaves nothing behind, and its result does not depend on what happens next."""

import gc
import weakref

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, check_every_quantity, check_gradients
from tests.support.oracle import assert_close
from tests.zoo import CASES

# Between them: structure, the probe, shared subgraphs, replayed nodes, recomputation and both loops.
EVERY_ROUTE = [
    *("mlp_dropout_train", "resnet_in_eval_mode", "experts_chosen_by_top_k", "positions_through_a_network"),
    *("recurrent_lstm_dropout", "encoder_layer_batch_first", "checkpointed_with_dropout", "spectral_norm"),
    *("checkpointed_batch_norm", "batch_norm_training", "custom_function_owns_a_parameter", "l2_penalty"),
    *("layer_used_twice", "weight_norm", "table_with_a_row_per_example", "elementwise_parameters"),
]


def use_first_order(model, losses, outputs):
    g = exgrad.gradients(losses, model)
    g.stack(), g.sketch(4), g.variance(), g.gram()


def use_check(model, losses, outputs):
    assert exgrad.check(losses, model).ok


def use_gauss_newton(model, losses, outputs):
    exgrad.gauss_newton(losses, outputs, model, samples=2).trace()


def use_hessians(model, losses, outputs):
    exgrad.hessians(losses, model).estimate("trace", probes=2)


CALLS = [
    pytest.param(name, use, id=f"{name}-{use.__name__}")
    for name in EVERY_ROUTE
    for use in (use_first_order, use_check, use_gauss_newton, use_hessians)
    if not (use is use_hessians and CASES[name].may_refuse)
]


@pytest.mark.parametrize(("name", "use"), CALLS)
def test_no_call_changes_any_state(device, name, use):
    model, losses, outputs = CASES[name].build(5, torch.float32, device)
    untouched = CASES[name].build(5, torch.float32, device)
    parameters = list(model.parameters())
    parameters[0].grad = torch.ones_like(parameters[0])
    outputs.retain_grad()
    attributes = [set(vars(holder)) for holder in (*model.modules(), *parameters)]
    random_state = torch.get_rng_state()

    with any_speed():
        use(model, losses, outputs)

    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), untouched.model.state_dict(), rtol=0, atol=0)
    assert [set(vars(holder)) for holder in (*model.modules(), *parameters)] == attributes
    assert (parameters[0].grad == 1).all() and all(p.grad is None for p in parameters[1:])
    assert outputs.grad is None

    parameters[0].grad = None
    losses.mean().backward()
    untouched.losses.mean().backward()
    assert_close([p.grad for p in parameters], [p.grad for p in untouched.model.parameters()], 1e-6)
    assert outputs.grad is not None


@pytest.mark.parametrize("mix", [lambda h: h, lambda h: h[[1, 0, 2, 4, 3]], lambda h: h - h.mean(0)])
def test_retained_gradients_keep_their_values(k, mix):
    m = k.chain(nn.Linear(k.d, k.d), nn.Linear(k.d, k.c))
    x = k.vectors().requires_grad_()
    hidden = m[0](x)
    losses = k.cross_entropy(m[1](mix(hidden).tanh()))
    hidden.retain_grad(), losses.retain_grad()
    losses.mean().backward(retain_graph=True)
    before = [t.grad.clone() for t in (x, hidden, losses)]
    with any_speed():
        exgrad.gradients(losses, m).norms()
        exgrad.hessians(losses, m).trace()
    torch.testing.assert_close([t.grad for t in (x, hidden, losses)], before, rtol=0, atol=0)


@pytest.mark.parametrize("name", EVERY_ROUTE)
def test_gradients_stay_valid_after_backward_and_a_step(device, name):
    model, losses, _ = CASES[name].build(5, torch.float32, device)
    expected = oracle.loop(losses, model)
    with any_speed():
        g = exgrad.gradients(losses, model)
    losses.mean().backward()
    torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5).step()
    check_every_quantity(g, expected, model, 1e-4)


def test_gradients_stay_valid_after_running_statistics_move(device):
    model, losses, _ = CASES["batch_norm_eval_on_vectors"].build(5, device=device)
    expected, g = oracle.loop(losses, model), exgrad.gradients(losses, model)
    model.train()(torch.ones(3, 4, dtype=torch.float64, device=device))
    check_gradients(g, expected, model, 1e-9)


@pytest.mark.parametrize("name", EVERY_ROUTE)
def test_hooks_on_parameters_are_not_applied(device, name):
    model, losses, _ = CASES[name].build(5, torch.float32, device)
    expected, accumulated = oracle.loop(losses, model), []
    for p in model.parameters():
        p.register_hook(lambda grad: 3 * grad)
        p.register_post_accumulate_grad_hook(accumulated.append)
    with any_speed():
        assert_close(exgrad.grad(losses, model), expected, 1e-4)
        assert exgrad.check(losses, model).ok
    assert not accumulated
    losses.sum().backward()
    tripled = {name: 3 * leaf.sum(0) for name, leaf in expected.items()}
    assert_close({name: p.grad for name, p in model.named_parameters()}, tripled, 1e-4, "hooks afterwards")


@pytest.mark.parametrize("name", ["mlp_tanh", "layer_used_twice", "batch_norm_training"])
def test_hooks_on_parameters_do_not_reach_curvature(device, name):
    model, losses, _ = CASES[name].build(3, device=device)
    dense = oracle.hessians(losses, model)
    for p in model.parameters():
        p.register_hook(lambda grad: 3 * grad)
    vector = torch.ones_like(dense[0, 0])
    with any_speed():
        h = exgrad.hessians(losses, model)
        assert_close(oracle.flatten(h.diagonal()), dense.diagonal(dim1=1, dim2=2), 1e-8)
        product = h.mean().matvec(oracle.unflatten(vector, model))
    assert_close(oracle.flatten(product, 0), dense.mean(0) @ vector, 1e-8)


@pytest.fixture
def no_garbage_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_thousand_calls_hold_no_more_than_ten(k, no_garbage_collector):
    m = k.chain(nn.Linear(k.d, k.c))

    def objects_after(calls):
        for _ in range(calls):
            exgrad.gradients(k.cross_entropy(m(k.vectors())), m).norms()
        return len(gc.get_objects())

    after_ten = objects_after(10)
    assert objects_after(990) < after_ten + 100


@pytest.mark.parametrize(("name", "use"), [call for call in CALLS if call.values[1] is not use_check])
def test_a_call_keeps_no_part_of_the_graph_alive(device, name, use):
    saved = []

    def pack(tensor):
        copy = tensor.detach().clone()
        saved.append(weakref.ref(copy.untyped_storage()))
        return copy

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy):
            run = CASES[name].build(3, torch.float32, device)
        with any_speed():
            use(*run)
        assert any(reference() is not None for reference in saved)
        del run
        assert all(reference() is None for reference in saved)
    finally:
        gc.enable()


def test_a_backward_that_overwrites_its_gradient_spoils_no_later_pass(k):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.mul_(-0.5))

    weight, inputs = k.randn(k.d).requires_grad_(), k.vectors()
    torch.testing.assert_close(
        exgrad.grad(Reverse.apply(inputs @ weight), weight, strict=True), -0.5 * inputs
    )


def test_no_cache_keeps_a_function_that_was_made_for_one_call(k):
    def run(scale):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * scale)
            backward = staticmethod(lambda ctx, grad: grad * scale)

        weight = k.randn(k.d).requires_grad_()
        exgrad.gradients(Scale.apply(k.vectors() @ weight), weight).norms()
        return weakref.ref(scale)

    held = run(k.randn(k.n))
    gc.collect()
    assert held() is None
