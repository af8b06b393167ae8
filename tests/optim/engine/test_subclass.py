"""An optimizer written against the public interface alone."""

import io

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from exgrad import ExgradError
from exgrad.optim import ExactAdaGrad, ExactAdam, PerExampleOptimizer
from tests.optim.problems import (
    assert_near,
    assert_same,
    batches,
    forward,
    fresh,
    network,
    part,
    train,
    weights,
)


class EveryKind(PerExampleOptimizer):
    """It uses a tree, one number and the gradients themselves."""

    def __init__(self, params, lr=0.1, floor=0.5, **options):
        super().__init__(params, lr, floor=floor, **options)

    def statistics(self, g):
        mean = g.mean()
        return {"mean_gradient": mean, "mean": mean, "norm": g.norms().mean(), "g": g}

    def directions(self, batch, slots):
        median = torch.cat([g.norms() for g in batch["g"]]).median()
        for slot in slots:
            total = slot.buffer("total").add_(batch["mean"][slot.name].abs())
            slot.state["ever_positive"] = slot.state.get("ever_positive", False) | (slot.grad > 0)
            yield slot.grad / (total / slot.count_step() + batch["norm"] * median + slot.options["floor"])


def by_hand(data, clip):
    model, total = network(), 0
    for step, batch in enumerate(data, 1):
        rows = [
            torch.autograd.grad(one, [*model.parameters()], retain_graph=True)
            for one in forward(model, batch)[0]
        ]
        g = clip * torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
        total, norms = total + g.mean(0).abs(), g.norm(dim=1)
        direction = g.mean(0) / (total / step + norms.mean() * norms.median() + 0.5)
        torch.nn.utils.vector_to_parameters(weights(model) - 0.1 * direction, model.parameters())
    return weights(model)


@pytest.mark.parametrize("route", ["backward", "reduce"])
@pytest.mark.parametrize("pieces", [[slice(7)], [slice(2), slice(2, 7)]])
def test_its_steps_are_those_of_a_loop(route, pieces):
    model, optimizer = fresh(EveryKind)
    for batch in batches(3):
        optimizer.zero_grad()
        for rows in pieces:
            losses = forward(model, part(batch, rows))[0]
            if route == "backward":
                optimizer.backward(losses)
            else:
                (optimizer.reduce(losses) * len(losses) / 7).backward()
        for parameter in model.parameters():
            parameter.grad.mul_(0.5)
        optimizer.step()
    assert_near(weights(model), by_hand(batches(3), clip=0.5))


@pytest.mark.parametrize("how", ["torch.save", "distributed"])
def test_it_resumes(how):
    (model, optimizer), (twin, resumed) = fresh(EveryKind, floor=0.3), fresh(EveryKind)
    train(model, optimizer, batches(2))
    if how == "distributed":
        get_state_dict(twin, resumed)
        assert_same(weights(twin), weights(network()))
        saved = get_state_dict(model, optimizer)
        set_state_dict(twin, resumed, model_state_dict=saved[0], optim_state_dict=saved[1])
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        twin.load_state_dict(model.state_dict())
    assert_same(train(twin, resumed, batches(2)), train(model, optimizer, batches(2)))


def variant(**methods):
    defaults = {
        "statistics": lambda self, g: {},
        "directions": lambda self, batch, slots: [s.grad for s in slots],
    }
    return type("Variant", (PerExampleOptimizer,), defaults | methods)


def test_another_s_state_is_refused():
    with pytest.raises(ExgradError, match="state of EveryKind"):
        fresh(variant())[1].load_state_dict(fresh(EveryKind)[1].state_dict())


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"statistics": lambda self, g: g.norms()}, "Return a dict"),
        ({"statistics": lambda self, g: {"sides": g.outer_moments()}}, "two names"),
        ({"statistics": lambda self, g: {"v": g.variance()}}, "'v' is not a mean"),
        ({"statistics": lambda self, g: {"s": g.sum()}}, "'s' is not a mean"),
        ({"statistics": lambda self, g: {"n": g.norms()}}, "'n' is not a mean"),
        ({"statistics": lambda self, g: {"n": g.norms().mean() / 0}}, "not finite"),
        ({"directions": lambda self, batch, slots: None}, "0 tensors for 6 slots"),
        ({"directions": lambda self, batch, slots: [s.grad.sum() for s in slots]}, "parameter's shape"),
    ],
)
def test_mistakes_are_named(methods, message):
    model, optimizer = fresh(variant(**methods))
    with pytest.raises(ExgradError, match=message):
        for batch in batches(2):
            optimizer.backward(*forward(model, batch))
        optimizer.step()
    assert_same(weights(model), weights(network()))


@pytest.mark.parametrize("parent", [ExactAdaGrad, ExactAdam])
def test_a_subclass_may_read_its_parents_directions_twice(parent):
    class UnitStep(parent):
        def directions(self, batch, slots):
            directions = super().directions(batch, slots)
            length = sum(direction.square().sum() for direction in directions).sqrt()
            return [direction / length for direction in directions]

    weight = torch.zeros(2, requires_grad=True)
    optimizer = UnitStep([weight], lr=1.0)
    optimizer.backward(torch.tensor([[3.0, 4.0]]) @ weight)
    optimizer.step()
    assert weight.norm().item() == pytest.approx(1)
