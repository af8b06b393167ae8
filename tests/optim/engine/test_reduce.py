"""`reduce`, against the plain mean for `.grad` and against `backward` for the step."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import exgrad
from exgrad import ExgradError
from exgrad.optim import KFAC, ExactAdaGrad, NaturalGradient
from tests.optim.problems import (
    DETERMINISTIC,
    EVERY,
    assert_near,
    assert_same,
    batches,
    forward,
    fresh,
    grads,
    network,
    part,
    snapshot,
    train,
    weights,
)

BATCH, OTHER = batches(2, 8)
FEW = {name: EVERY[name] for name in ("ExactAdaGrad", "ExactAdam-batch", "NaturalGradient-improved", "KFAC")}


def over(optimizers):
    return pytest.mark.parametrize("build", optimizers.values(), ids=optimizers)


def one_step(build=ExactAdaGrad):
    return train(*fresh(build), [BATCH])


@over(DETERMINISTIC)
def test_accumulated_steps_are_those_of_backward(build):
    model, optimizer = fresh(build)
    for batch in batches(2, 9):
        for rows in (slice(0, 1), slice(1, 6), slice(6, 9)):
            losses, outputs = forward(model, part(batch, rows))
            (optimizer.reduce(losses, outputs) * len(losses) / 9).backward()
        optimizer.step()
        model.zero_grad()
    assert_near(weights(model), train(*fresh(build), batches(2, 9)), 1e-8)


@over(FEW)
@pytest.mark.parametrize("scale", [-3, 0])
@pytest.mark.parametrize("others", ["none", "layer", "input", "retained"])
def test_every_grad_is_that_of_the_plain_mean(build, scale, others):
    def run(reduces):
        model, inputs = network(), BATCH[0].clone().requires_grad_(others == "input")
        model[3].bias.register_hook(lambda grad: 2 * grad)
        model[0].bias.grad = torch.ones_like(model[0].bias)
        optimizer = build((model[1:] if others == "layer" else model).parameters())
        losses, outputs = forward(model, (inputs, BATCH[1]))
        if others == "retained":
            outputs.retain_grad()
        loss = optimizer.reduce(losses, outputs) if reduces else losses.mean()
        loss *= scale
        loss.backward()
        return loss, grads(model), inputs.grad, outputs.grad if outputs.retains_grad else None

    assert_near(run(True), run(False), 1e-13)


def test_a_layer_that_another_optimizer_trains():
    model, twin = network(), network()
    optimizers = [ExactAdaGrad(net[1:].parameters()) for net in (model, twin)]
    optimizers[0].reduce(*forward(model, BATCH)).backward()
    optimizers[0].step()
    assert_near(weights(model), train(twin, optimizers[1], [BATCH]))


@pytest.mark.parametrize("when", ["before", "between"])
def test_no_trace_without_a_pass_that_accumulates(when):
    model, optimizer = fresh(ExactAdaGrad)

    def evaluate():
        optimizer.reduce(*forward(model, OTHER))
        torch.autograd.grad(optimizer.reduce(*forward(model, OTHER)), model[0].weight)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_same(optimizer.reduce(*forward(model, OTHER)), forward(model, OTHER)[0].mean())

    if when == "before":
        evaluate()
    optimizer.reduce(*forward(model, BATCH)).backward(
        inputs=list(model.parameters()), retain_graph=when == "before"
    )
    if when == "between":
        evaluate()
    optimizer.step()
    assert_near(weights(model), one_step())


def test_it_can_be_differentiated_twice():
    model, optimizer = fresh(ExactAdaGrad)

    def twice(loss):
        (first,) = torch.autograd.grad(loss**2, model[0].weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), model[3].weight)

    assert_near(twice(optimizer.reduce(*forward(model, BATCH))), twice(forward(model, BATCH)[0].mean()))


def test_a_checkpointed_model():
    model, optimizer = fresh(ExactAdaGrad)
    optimizer.reduce(*forward(lambda x: checkpoint(model, x, use_reentrant=False), BATCH)).backward()
    optimizer.step()
    assert_near(weights(model), one_step())


@over(FEW)
@pytest.mark.parametrize("retain_graph", [None, True, False])
@pytest.mark.parametrize("is_checkpointed", [True, False])
def test_backward_frees_the_graph_where_checkpoints_ask_for_it(build, is_checkpointed, retain_graph):
    model, optimizer = fresh(build)
    losses, outputs = forward(
        partial(checkpoint, model, use_reentrant=False) if is_checkpointed else model, BATCH
    )
    optimizer.backward(losses, outputs, retain_graph=retain_graph)
    shows_checkpoints = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
    keeps = not (is_checkpointed and shows_checkpoints) if retain_graph is None else retain_graph
    with nullcontext() if keeps else pytest.raises(ExgradError, match="freed"):
        exgrad.gradients(losses, model)
    optimizer.step()
    assert_near(weights(model), one_step(build))


def test_a_kept_loss_does_not_keep_the_graph():
    model, optimizer = fresh(ExactAdaGrad)
    inputs = BATCH[0].clone()
    alive, loss = weakref.ref(inputs.untyped_storage()), optimizer.reduce(*forward(model, (inputs, BATCH[1])))
    del inputs
    loss.backward()
    gc.collect(0)
    assert alive() is None


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", [0, 1], ids=["model", "optimizer"])
def test_zero_grad_drops_the_statistics(owner, set_to_none):
    model, optimizer = fresh(ExactAdaGrad)
    optimizer.reduce(*forward(model, OTHER)).backward()
    loss = optimizer.reduce(*forward(model, BATCH))
    (model, optimizer)[owner].zero_grad(set_to_none)
    loss.backward()
    optimizer.step()
    assert_near(weights(model), one_step())


def half_step(model, optimizer, scaler, batch, factor=1.0, clip=None):
    for rows in (slice(4), slice(4, 8)):
        with torch.autocast("cpu", torch.float16):
            losses, outputs = forward(model, part(batch, rows))
        scaler.scale(optimizer.reduce(factor * losses, outputs) / 2).backward()
    if clip:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad(set_to_none=bool(clip))


@over({**DETERMINISTIC, "sampled": EVERY["KFAC-sampled"]})
@pytest.mark.filterwarnings("ignore:Rounding error")
def test_a_scaler_skips_an_overflow_and_its_statistics(build):
    (model, optimizer), (twin, undisturbed) = (fresh(build, torch.float32) for _ in range(2))
    bad, good = batches(2, 8, torch.float32)
    half_step(model, optimizer, torch.amp.GradScaler("cpu", 2.0**40), bad)
    half_step(model, optimizer, torch.amp.GradScaler("cpu"), (bad[0] * 1e9, bad[1]), clip=1)
    assert_same(weights(model), weights(twin))
    for pair in ((model, optimizer), (twin, undisturbed)):
        half_step(*pair, torch.amp.GradScaler("cpu", 2.0**8), good)
    assert_same(weights(model), weights(twin))
    assert not torch.equal(weights(model), weights(network(torch.float32)))


@pytest.mark.parametrize("per_example", [True, False])
def test_the_scale_keeps_float16_from_underflowing(per_example):
    batch = batches(1, 8, torch.float32)[0]
    (model, optimizer), (twin, exact) = (
        fresh(ExactAdaGrad, torch.float32, eps=1e-11, per_example=per_example) for _ in range(2)
    )
    half_step(model, optimizer, torch.amp.GradScaler("cpu", 2.0**36), batch, factor=1e-9)
    exact.step(lambda: 1e-9 * forward(twin, batch)[0])
    for ours, theirs in zip(optimizer.state.values(), exact.state.values(), strict=True):
        assert (ours["sum"] * 1e18).dist(theirs["sum"] * 1e18) < 0.01 * (theirs["sum"] * 1e18).norm()
    assert_near(weights(model), weights(twin), 5e-4)


def test_a_scaler_with_clipping_takes_the_steps_of_backward():
    (model, optimizer), (twin, plain) = (fresh(ExactAdaGrad, torch.float32) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu")
    for batch in batches(3, 8, torch.float32):
        scaler.scale(optimizer.reduce(*forward(model, batch))).backward()
        scaler.unscale_(optimizer)
        plain.backward(*forward(twin, batch))
        for net in (model, twin):
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        plain.step()
        optimizer.zero_grad()
    assert_near(weights(model), weights(twin), 1e-7)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model, _: forward(model, OTHER)[0].mean().backward(), "ordinary backward"),
        (lambda model, opt: opt.reduce(forward(model, OTHER)[0] * torch.nan).backward(), "not finite"),
        (lambda model, _: model.zero_grad(False), "no per-example statistics"),
    ],
)
def test_a_refused_step_changes_nothing_and_the_next_works(spoil, message):
    model, optimizer = fresh(ExactAdaGrad)
    optimizer.reduce(*forward(model, BATCH)).backward()
    spoil(model, optimizer)
    before = snapshot(model, optimizer)
    with pytest.raises(ExgradError, match=message):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)
    model.zero_grad()
    optimizer.reduce(*forward(model, BATCH)).backward()
    optimizer.step()
    assert_near(weights(model), one_step())


def test_bad_use():
    model, optimizer = fresh(ExactAdaGrad)
    with pytest.raises(ExgradError, match="reduction='none'"):
        optimizer.reduce(forward(model, BATCH)[0].mean())
    with pytest.raises(ExgradError, match="another model"):
        optimizer.reduce(*forward(copy.deepcopy(model), BATCH))
    optimizer.reduce(*forward(model, BATCH)).backward()
    with pytest.raises(ExgradError, match="keep to one"):
        optimizer.backward(*forward(model, BATCH))
    optimizer.zero_grad()
    optimizer.reduce(*forward(model[:3], BATCH)).backward()
    model[3].weight.grad = torch.ones_like(model[3].weight)
    with pytest.raises(ExgradError, match="parameter 4"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fisher", ["exact", "sampled", "empirical"])
@pytest.mark.parametrize("kind", [KFAC, NaturalGradient])
def test_batch_norm_with_split_mixing(kind, fisher):
    model, held_out = network(), batches(1, 100, seed=1)[0]
    model[1] = nn.BatchNorm1d(5).double()
    optimizer, before = (
        kind(model.parameters(), fisher=fisher, mixing="split"),
        forward(model, held_out)[0].mean(),
    )
    train(model, optimizer, batches(12, 16))
    assert forward(model, held_out)[0].mean() < before - 0.2
    assert kind is NaturalGradient or optimizer.state[model[0].weight]["left"].shape == (5, 5)


def test_split_factors_are_the_second_moments_of_the_layer_s_rows():
    model = network()
    model[1] = nn.BatchNorm1d(5).double()
    hidden = model[0](BATCH[0])
    losses, _ = forward(model[1:], (hidden, BATCH[1]))
    (deltas,) = torch.autograd.grad(losses.sum(), hidden, retain_graph=True)
    optimizer = KFAC(model.parameters(), fisher="empirical", mixing="split")
    optimizer.step(lambda: losses)
    state = optimizer.state[model[0].weight]
    assert_near((state["left"], state["right"]), (deltas.T @ deltas / 8, BATCH[0].T @ BATCH[0] / 8))
