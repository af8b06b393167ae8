"""The monitor's sharpness against dense Hessians, and its bound against the rate at which optimizers really diverge."""

import math
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.optim import SGD, Adagrad, Adam, Adamax, AdamW, RMSprop

from exgrad.optim import KFAC, ExactAdaGrad, ExactAdam
from exgrad.sharpness import Monitor
from exgrad.solvers.operators import Operators
from tests.optim.problems import batches, forward, network
from tests.support import oracle

FROZEN = 1 - 1e-12  # a second moment that stays as it is
OPTIMIZERS = {
    "SGD": SGD,
    "momentum": partial(SGD, momentum=0.8),
    "dampened": partial(SGD, momentum=0.8, dampening=0.5),
    "Nesterov": partial(SGD, momentum=0.8, nesterov=True),
    "Adam": partial(Adam, betas=(0.7, FROZEN)),
    "AdamW": partial(AdamW, betas=(0.7, FROZEN), weight_decay=0, amsgrad=True),
    "Adamax": partial(Adamax, betas=(0.7, FROZEN)),
    "RMSprop": partial(RMSprop, alpha=FROZEN, momentum=0.5, centered=True),
    "Adagrad": Adagrad,
    "ExactAdam": partial(ExactAdam, betas=(0.7, FROZEN)),
    "ExactAdaGrad": ExactAdaGrad,
    "ExactAdaGrad-batch": partial(ExactAdaGrad, per_example=False),
}


def test_sharpness_is_that_of_the_whole_model_and_starts_from_the_last(monkeypatch):
    products, multiply = [], Operators.multiply
    monkeypatch.setattr(Operators, "multiply", lambda *arguments: products.append(1) or multiply(*arguments))
    model, (batch,), counts = network(), batches(1, 16), []
    optimizer = SGD(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    monitor = Monitor(model, every=3, sharpness_every=2, layers="1", optimizer=optimizer)
    for step in range(5):
        losses = forward(model, batch)[0]
        products.clear()
        readings = monitor.observe(losses)
        assert (bool(readings), "sharpness" in readings) == (step != 1, step % 2 == 0)
        if step % 2 == 0:
            counts.append(len(products))
            expected = torch.linalg.eigvalsh(oracle.hessians(losses, model).mean(0))[-1].item()
            assert readings["sharpness"] == approx(expected, rel=0.01)
            assert readings["stability_bound"] == approx(2 / (0.02 * 0.9**step))
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        schedule.step()
    assert max(counts[1:]) < counts[0]


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_steps_grow_just_past_the_bound(build):
    model = nn.Linear(1, 1, bias=False).double()
    optimizer = build(model.parameters(), lr=0.1)

    def step(curvature):
        losses = model(torch.ones(3, 1, dtype=torch.float64)).square() * curvature / 2
        optimizer.zero_grad()
        (optimizer.reduce(losses) if hasattr(optimizer, "reduce") else losses.mean()).backward()
        optimizer.step()

    step(1.0)
    # As late in training: a large second moment, which the small steps that follow do not move.
    state = optimizer.state[model.weight]
    state.update({key: state[key] * 0 + 9 for key in state if "sq" in key or key in ("sum", "exp_inf")})
    state.update({"step": state["step"] * 0 + 10**15} if "step" in state else {})
    monitor = Monitor(model, sharpness_every=1, optimizer=optimizer)
    readings = dict(monitor.observe(model(torch.ones(3, 1).double()) ** 2))
    assert readings["stability_ratio"] == approx(readings["sharpness"] / readings["stability_bound"])
    for share, grows in ((0.98, False), (1.02, True)):
        model.weight.data.fill_(1e-12)
        for key in state.keys() & {"momentum_buffer", "exp_avg", "grad_avg"}:
            state[key].zero_()
        for _ in range(60):
            step(share * readings["stability_bound"])
        assert (abs(model.weight.item()) > 1e-12) == grows


def test_the_bound_follows_the_rate_along_the_eigenvector():
    model = nn.Linear(1, 1)
    optimizer = SGD([{"params": model.weight, "lr": 0.1}, {"params": model.bias, "lr": 0.6}])
    readings = Monitor(model, sharpness_every=1, optimizer=optimizer).observe(
        model(torch.tensor([[2.0]])) ** 2 / 2
    )
    # H = (2, 1)ᵀ(2, 1), and D·H has the eigenvalue 4 · 0.1 + 0.6 = 1, which is half of the most that is stable.
    assert (readings["sharpness"], readings["stability_bound"]) == approx((5, 10), rel=1e-4)


@pytest.mark.parametrize("last_rate", [0.01, 0.05])
def test_the_preconditioned_sharpness_and_its_ratio_to_adams_edge(last_rate):
    model, (batch,) = network(), batches(1, 16)
    optimizer = Adam(
        [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": last_rate}], 0.01
    )
    for _ in range(3):
        optimizer.zero_grad()
        forward(model, batch)[0].mean().backward()
        optimizer.step()
    losses = forward(model, batch)[0]
    readings = Monitor(model, sharpness_every=1, optimizer=optimizer).observe(losses)
    hessian = oracle.hessians(losses, model).mean(0)
    squares = torch.cat([optimizer.state[p]["exp_avg_sq"].flatten() for p in model.parameters()])
    inverse = 1 / ((squares / (1 - 0.999**3)).sqrt() + 1e-8)
    rates = torch.cat(
        [torch.full((p.numel(),), g["lr"]) for g in optimizer.param_groups for p in g["params"]]
    )
    for key, left in [("preconditioned_sharpness", inverse), ("stability_ratio", inverse * rates / 38)]:
        assert readings[key] == approx(
            torch.linalg.eigvals(left[:, None] * hessian).real.max().item(), rel=0.01
        )


def test_no_bound_is_made_up():
    model = network()
    losses = forward(model, batches(1)[0])[0]
    monitor = Monitor(model, sharpness_every=1, optimizer=Adam(model.parameters()))
    assert math.isnan(monitor.observe(losses)["stability_bound"])
    with pytest.warns(UserWarning, match="none is known for KFAC"):
        readings = Monitor(model, sharpness_every=1, optimizer=KFAC(model.parameters())).observe(losses)
    assert math.isnan(readings["stability_bound"]) and readings["sharpness"] > 0
