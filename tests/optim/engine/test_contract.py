"""What torch users expect of an optimizer, held for all six and their variants."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch

from tests.optim.problems import (
    DETERMINISTIC,
    EVERY,
    SIX,
    assert_near,
    assert_same,
    batches,
    forward,
    fresh,
    grads,
    network,
    part,
    train,
    weights,
)


def over(optimizers):
    return pytest.mark.parametrize("build", optimizers.values(), ids=optimizers)


START = weights(network())


def first_step(build, **options):
    return train(*fresh(build, **options), batches(1)) - START


@over(EVERY)
def test_backward_leaves_the_mean_gradient(build):
    (model, optimizer), twin = fresh(build), network()
    assert isinstance(optimizer, torch.optim.Optimizer)
    optimizer.backward(*forward(model, batches(1)[0]))
    forward(twin, batches(1)[0])[0].mean().backward()
    assert_near(grads(model), grads(twin), 1e-14)
    assert all(p.grad.is_contiguous() and not p.grad.requires_grad for p in model.parameters())


@over(SIX)
def test_defaults_train(build):
    model, optimizer = fresh(build, torch.float32)
    held_out = batches(1, 200, torch.float32, seed=1)[0]
    before = forward(model, held_out)[0].mean()
    train(model, optimizer, batches(40, 16, torch.float32))
    assert forward(model, held_out)[0].mean() < before - (0.02 if build.__name__ == "ExactAdam" else 0.2)


@over(EVERY)
def test_parameter_groups_have_their_own_rate_and_decay(build):
    model = network()
    groups = [
        {"params": model[:2].parameters(), "lr": 0.3},
        {"params": model[3].parameters(), "weight_decay": 2},
    ]
    moved = train(model, build(groups, lr=0.1), batches(1)) - START
    plain = first_step(build, lr=0.1)
    assert_near(moved[:35], 3 * plain[:35])
    assert_near(moved[35:], plain[35:] - 0.1 * 2 * START[35:])


@over(SIX)
def test_a_group_can_be_added_later(build):
    model = network()
    optimizer = build(model[3].parameters())
    assert_same(train(model, optimizer, batches(2))[:35], START[:35])
    optimizer.add_param_group({"params": model[:2].parameters()})
    assert (train(model, optimizer, batches(2))[:35] != START[:35]).all()


@over(SIX)
def test_frozen_and_unused_parameters_stay(build):
    model, spare = network(), torch.ones(2, 2, dtype=torch.float64, requires_grad=True)
    model[0].weight.requires_grad_(False)
    actual = train(model, build([spare, *model.parameters()], weight_decay=0.1), batches(3))
    assert spare.grad is None and (spare == 1).all()
    twin = network()
    assert_near(actual, train(twin, build(list(twin.parameters())[1:], weight_decay=0.1), batches(3)), 1e-7)


@over(SIX)
@pytest.mark.filterwarnings("error")
def test_schedulers(build):
    (model, optimizer), (twin, by_hand) = fresh(build, lr=0.1), fresh(build)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for step, batch in enumerate(batches(3)):
        by_hand.param_groups[0]["lr"] = 0.1 * 0.5**step
        assert_same(train(model, optimizer, [batch]), train(twin, by_hand, [batch]))
        scheduler.step()


@over(SIX)
def test_step_applies_a_grad_that_was_replaced(build):
    model, optimizer = fresh(build)
    optimizer.backward(*forward(model, batches(1)[0]))
    for parameter in model.parameters():
        parameter.grad = -parameter.grad
    optimizer.step()
    assert_near(weights(model) - START, -first_step(build))


@over(SIX)
def test_clipping_a_gradient_of_zero_is_no_error(build):
    model, optimizer = fresh(build, lr=0.1, weight_decay=1)
    outputs = model(batches(1)[0][0])
    optimizer.backward((outputs - outputs.detach()).square().sum(1), outputs)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert_near(weights(model), 0.9 * START)


@over(DETERMINISTIC)
def test_accumulation_equals_one_large_batch(build):
    model, optimizer = fresh(build)
    for batch in batches(4, 9):
        optimizer.zero_grad()
        for rows in (slice(0, 1), slice(1, 6), slice(6, 9)):
            optimizer.backward(*forward(model, part(batch, rows)))
        optimizer.step()
    assert_near(weights(model), train(*fresh(build), batches(4, 9)), 1e-8)


@over({name: build for name, build in DETERMINISTIC.items() if "KFAC" not in name})
def test_accumulation_over_calls_that_use_different_parameters(build):
    def run(model, batch, has_head):
        hidden = model[:3](batch[0])
        outputs = model[3](hidden) if has_head else hidden[:, :3]
        return torch.nn.functional.cross_entropy(outputs, batch[1], reduction="none"), outputs

    (model, optimizer), (twin, at_once) = fresh(build), fresh(build)
    parts = list(zip(batches(3, 3), (False, True, False), strict=True))
    for batch, has_head in parts:
        optimizer.backward(*run(model, batch, has_head))
    optimizer.step()
    inputs, labels = (torch.cat(column) for column in zip(*batches(3, 3), strict=True))
    hidden = twin[:3](inputs)
    outputs = torch.where(torch.arange(9)[:, None] // 3 == 1, twin[3](hidden), hidden[:, :3])
    at_once.step(lambda: (torch.nn.functional.cross_entropy(outputs, labels, reduction="none"), outputs))
    assert_near(weights(model), weights(twin), 1e-8)


@over(SIX)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", [0, 1], ids=["model", "optimizer"])
def test_zero_grad_drops_pending_statistics(build, owner, set_to_none):
    model, optimizer = fresh(build)
    optimizer.backward(*forward(model, batches(1, seed=5)[0]))
    (model, optimizer)[owner].zero_grad(set_to_none)
    optimizer.backward(*forward(model, batches(1)[0]))
    optimizer.step()
    assert_same(weights(model) - START, first_step(build))


@over(SIX)
@pytest.mark.parametrize("calls_backward", [False, True])
def test_closure(build, calls_backward):
    model, optimizer = fresh(build)

    def closure():
        losses, outputs = forward(model, batch)
        if calls_backward:
            optimizer.zero_grad()
            optimizer.backward(losses, outputs)
        return (losses, outputs) if "fisher" in optimizer.defaults else losses

    for batch in batches(3):
        expected = forward(model, batch)[0]
        with torch.no_grad():
            assert_same(optimizer.step(closure), expected)
    assert_same(weights(model), train(*fresh(build), batches(3)))


@over(SIX)
def test_a_closure_that_returns_none_steps_on_what_is_pending(build):
    model, optimizer = fresh(build)
    assert optimizer.step(lambda: None) is None
    assert_same(weights(model), START)
    first, second = batches(2)
    optimizer.backward(*forward(model, first))
    optimizer.step(lambda: None)
    optimizer.step(lambda: optimizer.backward(*forward(model, second)))
    optimizer.step(lambda: None)
    assert_same(weights(model), train(*fresh(build), [first, second]))


@over(EVERY)
@pytest.mark.parametrize("all_inside", [False, True])
def test_bfloat16_autocast(build, all_inside):
    options = {"eps": 0.1} if "eps" in fresh(build)[1].defaults else {}
    model, optimizer = fresh(build, torch.float32, **options)
    with torch.autocast("cpu", torch.bfloat16):
        losses, outputs = forward(model, batches(1, 16, torch.float32)[0])
    with torch.autocast("cpu", torch.bfloat16, enabled=all_inside):
        optimizer.backward(losses, outputs)
        optimizer.step()
    expected = train(*fresh(build, torch.float32, **options), batches(1, 16, torch.float32)) - START
    assert (weights(model) - START - expected).norm() < 0.1 * expected.norm()
    tensors = [
        value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
    assert all(tensor.dtype != torch.bfloat16 for tensor in tensors)


@over(EVERY)
@pytest.mark.filterwarnings("ignore:Rounding error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dict_resumes_bit_for_bit(build, dtype):
    data = batches(5, dtype=dtype)
    model, optimizer = fresh(build, dtype, lr=np.float32(0.02))
    train(model, optimizer, data[:2])
    optimizer.param_groups[0]["lr"] *= np.cos(1)
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    twin, resumed = fresh(build, dtype)
    for owner, saved in zip((twin, resumed), torch.load(file, weights_only=True), strict=True):
        owner.load_state_dict(saved)
    assert_same(train(twin, resumed, data[2:]), train(model, optimizer, data[2:]))


@over(SIX)
def test_copies_share_no_state(build):
    model, optimizer = fresh(build)
    train(model, optimizer, batches(2))
    copied, (twin, loaded) = copy.deepcopy((model, optimizer)), fresh(build)
    twin.load_state_dict(model.state_dict())
    loaded.load_state_dict(optimizer.state_dict())
    expected = train(model, optimizer, batches(2))
    assert_same(train(twin, loaded, batches(2)), expected)
    assert_same(train(*copied, batches(2)), expected)


@over(SIX)
def test_a_step_keeps_nothing_of_the_batch(build):
    model, optimizer = fresh(build)
    inputs, labels = batches(1)[0]
    alive = weakref.ref(inputs.untyped_storage())
    train(model, optimizer, [(inputs, labels)])
    del inputs
    gc.collect(0)
    assert alive() is None
