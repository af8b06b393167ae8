"""The statistics belong to the `.grad` that a step applies, whatever scaled it. Any other mix is refused."""

from functools import partial

import pytest
import torch
from torch import nn

from exgrad import ExgradError
from exgrad.optim import ExactAdaGrad, ExactAdam, ExactShampoo, FullMatrixAdaGrad, NaturalGradient
from tests.optim.engine.test_subclass import EveryKind, variant
from tests.optim.problems import (
    DETERMINISTIC,
    SIX,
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
from tests.support import oracle

DATA = batches(3, 8)
START = weights(network())
MASK = (torch.arange(20).view(5, 4) % 3 > 0).double()
FISHERS = {name: build for name, build in DETERMINISTIC.items() if name.startswith(("Natural", "KFAC"))}
FOLLOWERS = {name: build for name, build in DETERMINISTIC.items() if name not in FISHERS} | {"own": EveryKind}
ROUTES = {
    "backward": lambda optimizer, *losses: optimizer.backward(*losses),
    "reduce": lambda optimizer, *losses: optimizer.reduce(*losses).backward(),
}
by_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def over(optimizers):
    return pytest.mark.parametrize("build", optimizers.values(), ids=optimizers)


def run(model, optimizer, route=ROUTES["backward"], change=lambda model: None):
    for batch in DATA:
        optimizer.zero_grad()
        route(optimizer, *forward(model, batch))
        change(model)
        optimizer.step()
    return weights(model)


def adagrad_by_loop(changed):
    """With `changed(g)` in place of the (N, P) gradients g."""
    model, total = network(), 0
    for batch in DATA:
        g = changed(oracle.flatten(oracle.loop(forward(model, batch)[0], model)))
        total = total + g.square().sum(0)
        step = 0.01 * g.sum(0) / (total.sqrt() + 1e-10)
        nn.utils.vector_to_parameters(weights(model) - step, model.parameters())
    return weights(model)


def clip_by_norm(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.01)


@over(FOLLOWERS)
@by_route
def test_clipping_by_norm_is_a_step_on_scaled_losses(build, route):
    twin, plain = fresh(build)
    for batch in DATA:
        losses = forward(twin, batch)[0]
        norm = oracle.flatten(oracle.loop(losses.mean()[None], twin)).norm()
        plain.step(lambda losses=losses, norm=norm: losses * 0.01 / (norm + 1e-6))
    assert_near(run(*fresh(build), route, clip_by_norm), weights(twin), 1e-7)


@over(FISHERS)
def test_the_fisher_is_the_model_s_so_clipping_shortens_the_step(build):
    model, optimizer = fresh(build)
    optimizer.backward(*forward(model, DATA[0]))
    norm = clip_by_norm(model)
    optimizer.step()
    assert_near(weights(model) - START, 0.01 / (norm + 1e-6) * (train(*fresh(build), DATA[:1]) - START))


def mask_through_data(model):
    model[0].weight.grad.data.mul_(MASK)


def reverse(model):
    model[0].weight.grad = -model[0].weight.grad


def unset(model):
    model[0].weight.grad = None


def on_first(factor):
    return lambda g: torch.cat([g[:, :20] * factor(g[:, :20].mean(0)), g[:, 20:]], 1)


CHANGES = {
    "norm": (clip_by_norm, lambda g: g * 0.01 / (g.mean(0).norm() + 1e-6)),
    "one norm": (
        lambda model: nn.utils.clip_grad_norm_(model[0].weight, 0.01),
        on_first(lambda mean: 0.01 / (mean.norm() + 1e-6)),
    ),
    "value": (
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.02),
        lambda g: g * (0.02 / g.mean(0).abs()).clamp(max=1),
    ),
    "mask": (mask_through_data, on_first(lambda _: MASK.flatten())),
    "sign": (reverse, on_first(lambda _: -1)),
    "unset": (unset, on_first(lambda _: 0)),
}


@by_route
@pytest.mark.parametrize("name", CHANGES)
def test_adagrad_follows_a_change_of_grad(name, route):
    change, changed = CHANGES[name]
    assert_near(run(*fresh(ExactAdaGrad), route, change), adagrad_by_loop(changed))


def add_decay(model):
    for parameter in model.parameters():
        parameter.grad.add_(parameter.detach(), alpha=1e-4)


@pytest.mark.parametrize("change", [clip_by_norm, CHANGES["value"][0], add_decay])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(ExactAdaGrad, torch.optim.Adagrad), (ExactAdam, torch.optim.Adam)]
)
def test_the_batch_form_is_torch_s_whatever_is_done_to_grad(ours, theirs, change):
    expected = run(*fresh(theirs), lambda _, losses, outputs: losses.mean().backward(), change)
    assert_near(run(*fresh(ours, per_example=False), ROUTES["reduce"], change), expected, 1e-12)


def mask_in_place(parameter):
    parameter.grad.mul_(MASK)


def halve_in_place(parameter):
    parameter.grad.mul_(0.5)


HOOKS = {
    "mask": (lambda p: p.register_hook(lambda grad: grad * MASK), lambda _: MASK.flatten()),
    "zero": (lambda p: p.register_hook(torch.zeros_like), lambda _: 0),
    "two": (lambda p: [p.register_hook(lambda grad, f=f: f * grad) for f in (-2, 3)], lambda _: -6),
    "clamp": (
        lambda p: p.register_hook(lambda grad: grad.clamp(-0.02, 0.02)),
        lambda mean: (0.02 / mean.abs()).clamp(max=1),
    ),
    "onlooker": (lambda p: p.register_hook(lambda grad: None), lambda _: 1),
    "halving after": (lambda p: p.register_post_accumulate_grad_hook(halve_in_place), lambda _: 0.5),
    "after": (lambda p: p.register_post_accumulate_grad_hook(mask_in_place), lambda _: MASK.flatten()),
}


@by_route
@pytest.mark.parametrize("name", HOOKS)
def test_adagrad_follows_a_hook(name, route):
    (model, optimizer), (register, factor) = fresh(ExactAdaGrad), HOOKS[name]
    register(model[0].weight)
    assert_near(run(model, optimizer, route), adagrad_by_loop(on_first(factor)))


@by_route
def test_hooks_run_once_a_pass_and_ours_do_not_stay(route):
    (model, optimizer), seen = fresh(ExactAdaGrad), []
    model[0].weight.register_hook(seen.append)
    model[0].weight.register_post_accumulate_grad_hook(seen.append)
    run(model, optimizer, route)
    assert len(seen) == 2 * len(DATA)
    assert len(model[0].weight._backward_hooks) == len(model[0].weight._post_accumulate_grad_hooks) == 1


@over(SIX | {"own": EveryKind, "improved": DETERMINISTIC["NaturalGradient-improved"]})
@by_route
def test_masked_weights_stay_and_the_others_train_as_if_they_were_constants(build, route):
    (model, optimizer), (twin, plain) = fresh(build), fresh(build)
    model[0].weight.register_hook(lambda grad: grad * MASK)
    moved = (run(model, optimizer, route) - START).abs() > 1e-9
    assert_same(moved, torch.cat([MASK.flatten() > 0, torch.ones(33, dtype=torch.bool)]))
    if "left" in optimizer.state[model[0].weight]:  # a mask has no Kronecker form
        return

    def masked(inputs):
        weight = twin[0].weight.where(MASK > 0, twin[0].weight.detach())
        return twin[1:](inputs @ weight.T + twin[0].bias)

    for batch in DATA:
        plain.step(partial(forward, masked, batch))
    assert_near(weights(model), weights(twin), 1e-7)


def test_a_mask_holds_through_accumulation():
    model, optimizer = fresh(NaturalGradient)
    model[0].weight.register_hook(lambda grad: grad * MASK)
    for batch in DATA:
        optimizer.backward(*forward(model, batch))
    optimizer.step()
    assert_same((weights(model) - START)[:20].abs() > 1e-9, MASK.flatten() > 0)


def test_an_entry_whose_examples_cancel_is_unscaled_with_the_others():
    weight = torch.zeros(3, requires_grad=True)
    optimizer = ExactAdaGrad([weight])
    (1024 * optimizer.reduce(torch.tensor([[1.0, 1.0, 8.0], [-1.0, 1.0, 8.0]]) @ weight)).backward()
    weight.grad.div_(1024).clamp_(max=4)
    optimizer.step()
    assert optimizer.state[weight]["sum"].tolist() == [2, 2, 32]


def test_zeroing_drops_a_batch_whose_gradient_was_zero_already():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = ExactAdaGrad([weight])
    optimizer.backward(weight * torch.tensor([5.0, -5.0]))
    weight.grad.zero_()
    optimizer.step(lambda: weight * torch.tensor([3.0, 4.0]))
    assert optimizer.state[weight]["sum"].item() == 25


def test_a_statistic_that_overflows_beside_a_finite_grad_refuses_the_step():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = ExactAdaGrad([weight])
    optimizer.reduce(weight * torch.tensor([1e25, -1e25])).backward()
    with pytest.raises(ExgradError, match=r"statistic 'square' .* not finite"):
        optimizer.step()


@pytest.mark.parametrize("scales", [(0.5, 0.5), (1, 1), (0.3, 2), (0.5, -0.5), (0, 1)])
@over({"diagonal": ExactAdaGrad, "sides": ExactShampoo, "own": EveryKind})
def test_each_example_counts_as_much_as_in_grad(build, scales):
    """As when a trainer divides by the number of passes, though an epoch's last batch is short."""
    (model, optimizer), (twin, plain) = fresh(build), fresh(build)
    for rows, scale in zip((slice(6), slice(6, 8)), scales, strict=True):
        (scale * optimizer.reduce(*forward(model, part(DATA[0], rows)))).backward()
    optimizer.step()
    shares = torch.tensor([scales[0] * 8 / 6] * 6 + [scales[1] * 8 / 2] * 2, dtype=torch.float64)
    plain.step(lambda: shares * forward(twin, DATA[0])[0])
    assert_near(weights(model), weights(twin), 1e-8)


@by_route
def test_clipping_between_two_passes_scales_the_first_alone(route):
    (model, optimizer), (twin, plain) = fresh(ExactAdaGrad), fresh(ExactAdaGrad)
    route(optimizer, *forward(model, part(DATA[0], slice(4))))
    factor = 0.01 / (clip_by_norm(model).item() + 1e-6)
    route(optimizer, *forward(model, part(DATA[0], slice(4, 8))))
    optimizer.step()
    plain.step(lambda: torch.tensor([factor] * 4 + [1] * 4, dtype=torch.float64) * forward(twin, DATA[0])[0])
    assert_near(weights(model), weights(twin), 1e-8)


@by_route
def test_loading_a_state_keeps_the_batch_as_it_keeps_grad(route):
    model, optimizer = fresh(ExactAdaGrad)
    for rows in (slice(4), slice(4, 8)):
        route(optimizer, *forward(model, part(DATA[0], rows)))
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert_near(weights(model), train(*fresh(ExactAdaGrad), DATA[:1]), 1e-8)


def penalty(model):
    return 0.01 * model[3].bias.square().sum()


def losses_of(model):
    return forward(model, DATA[0])[0]


def weighted_beside(model, optimizer):
    losses = losses_of(model)
    (optimizer.reduce(losses) + losses[0]).backward()


def twice(model, optimizer):
    loss = optimizer.reduce(losses_of(model))
    loss.backward(retain_graph=True)
    loss.backward()


def failing(model, optimizer):
    optimizer.reduce(losses_of(model)).backward()
    hidden = model[0](DATA[1][0])
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.reduce(*forward(model[1:], (hidden, DATA[1][1]))).backward()


def noisy_hook(model, optimizer):
    with model[0].weight.register_hook(lambda grad: grad + 0.01 * MASK):
        optimizer.backward(losses_of(model))


MIXES = {
    "a penalty beside": lambda m, o: (o.reduce(losses_of(m)) + penalty(m)).backward(),
    "two terms": lambda m, o: (o.reduce(losses_of(m)) + 0.01 * o.reduce(m(DATA[0][0]).sum(1))).backward(),
    "two equal terms": lambda m, o: (o.reduce(losses_of(m)) + o.reduce(m(DATA[0][0]).sum(1))).backward(),
    "weights beside": weighted_beside,
    "a penalty before": lambda m, o: (penalty(m).backward(), o.reduce(losses_of(m)).backward()),
    "a penalty before backward": lambda m, o: (penalty(m).backward(), o.backward(losses_of(m))),
    "a penalty after": lambda m, o: (o.reduce(losses_of(m)).backward(), penalty(m).backward()),
    "a penalty between": lambda m, o: [
        (o.reduce(losses_of(m)).backward(), i or penalty(m).backward()) for i in (0, 1)
    ],
    "decay by hand": lambda m, o: (o.backward(losses_of(m)), add_decay(m)),
    "two routes": lambda m, o: (o.backward(losses_of(m)), o.reduce(losses_of(m)).backward()),
    "one loss twice": twice,
    "a pass that failed": failing,
    "a hook that adds": noisy_hook,
}


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
@over({"diagonal": ExactAdam, "rows": FullMatrixAdaGrad})
def test_any_other_mix_is_refused_and_training_goes_on(build, mix):
    model, optimizer = fresh(build)
    with pytest.raises(ExgradError):
        mix(model, optimizer)
        optimizer.step()
    assert_same(weights(model), START)
    model.zero_grad(set_to_none=False)
    optimizer.reduce(losses_of(model)).backward()
    optimizer.step()
    assert_near(weights(model), train(*fresh(build), DATA[:1]))


def test_a_grad_left_from_the_last_step_is_refused_by_reduce_and_replaced_by_backward():
    model, optimizer = fresh(ExactAdaGrad)
    for batch in DATA:
        optimizer.backward(*forward(model, batch))
        optimizer.step()
    assert_same(weights(model), run(*fresh(ExactAdaGrad)))
    optimizer.reduce(losses_of(model)).backward()
    with pytest.raises(ExgradError, match="earlier step"):
        optimizer.step()


@over({"batch form": partial(ExactAdam, per_example=False), "fisher": partial(NaturalGradient, lr=1.0)})
def test_a_penalty_beside_is_fine_where_no_statistic_is_of_the_gradients(build):
    (model, optimizer), twin = fresh(build), network()
    (optimizer.reduce(*forward(model, DATA[0])) + penalty(model)).backward()
    (losses_of(twin).mean() + penalty(twin)).backward()
    optimizer.step()
    gradient = grads(twin)
    if "fisher" in optimizer.defaults:
        fisher = oracle.gauss_newton(*forward(twin, DATA[0]), twin).mean(0)
        assert_near(START - weights(model), torch.linalg.solve(fisher + torch.eye(53), gradient))
    else:
        assert_near(START - weights(model), 1e-3 * gradient / (gradient.abs() + 1e-8))


@pytest.mark.parametrize(
    ("build", "change", "message"),
    [
        (ExactShampoo, CHANGES["value"][0], "entry by entry"),
        (EveryKind, CHANGES["one norm"][0], "different factors"),
        (variant(statistics=lambda self, g: {"mean": g.clip(100).mean()}), clip_by_norm, "Do not clip"),
        (variant(statistics=lambda self, g: {"mean": g.clip(0.01).mean()}), clip_by_norm, "Do not clip"),
    ],
)
def test_a_statistic_that_cannot_follow_says_so(build, change, message):
    model, optimizer = fresh(build)
    for batch in DATA:  # with a loss scale, and passes whose weights add up to 1 but for rounding
        (1024 * optimizer.reduce(*forward(model, batch)) / 3).backward()
    torch._foreach_div_([parameter.grad for parameter in model.parameters()], 1024)
    optimizer.step()
    optimizer.backward(losses_of(model))
    change(model)
    before = snapshot(model, optimizer)
    with pytest.raises(ExgradError, match=message):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_does_not_hide_that_clipping_is_one_factor(dtype):
    model, optimizer = fresh(EveryKind, dtype)
    for batch in batches(10, dtype=dtype):
        optimizer.backward(*forward(model, batch))
        torch._foreach_div_([parameter.grad for parameter in model.parameters()], 3)
        clip_by_norm(model)
        optimizer.step()
    assert weights(model).isfinite().all()


@by_route
def test_a_sparse_gradient(route):
    def step(sparse):
        table = nn.Embedding.from_pretrained(DATA[0][0].clone(), freeze=False, sparse=sparse)
        optimizer = ExactAdam(table.parameters())
        route(optimizer, table(torch.tensor([0, 3, 3])).sin().sum(1))
        optimizer.step()
        return table.weight

    assert_near(step(True), step(False))
