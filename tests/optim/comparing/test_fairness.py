"""Rivals meet the same conditions, and the figures are those of a plain training loop."""

import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from exgrad import optim
from tests.optim.comparing.problems import TRAIN, VALIDATION, X, linear, losses_of, quickly

DATASET = TensorDataset(*TRAIN)


class Sam(torch.optim.SGD):
    """It wants a gradient first, and then calls the closure at other weights."""

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        shifts = [0.5 * weight.grad for weight in weights]
        torch._foreach_add_(weights, shifts)
        closure()
        torch._foreach_sub_(weights, shifts)
        super().step()


class IgnoresClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


class TakesNoClosure(torch.optim.SGD):
    def step(self):
        torch.rand(5)  # which must not change the dropout
        super().step()


def plain_loop(make, rate, seed, factors):
    torch.manual_seed(seed)
    model = linear()
    optimizer = make(model.parameters(), lr=rate)

    def closure():
        optimizer.zero_grad()
        outputs = model(TRAIN[0])
        losses = F.cross_entropy(outputs, TRAIN[1], reduction="none")
        if isinstance(optimizer, optim.PerExampleOptimizer):
            return losses, outputs
        losses.mean().backward()
        return losses.mean()

    for factor in factors:
        optimizer.param_groups[0]["lr"] = rate * factor
        if make is Sam:
            closure()
        optimizer.step(torch.enable_grad()(closure))
    return F.cross_entropy(model(VALIDATION[0]), VALIDATION[1]).item()


def test_the_table_is_what_plain_loops_give():
    rivals = {
        "adam": torch.optim.Adam,
        "lbfgs": partial(torch.optim.LBFGS, max_iter=2),
        "sam": Sam,
        "natural": optim.NaturalGradient,
    }
    result = quickly(rivals, batch_size=32, seeds=3)
    table = result.table
    finals = {
        name: np.array([plain_loop(make, table["rate"][name], seed, [1, 2 / 3, 1 / 3]) for seed in (1, 2, 3)])
        for name, make in rivals.items()
    }
    for name, make in rivals.items():
        assert table["loss"][name] == pytest.approx(finals[name].mean(), rel=1e-4)
        assert table["stderr"][name] == pytest.approx(stats.sem(finals[name]), abs=1e-4)
        tuned = [plain_loop(make, table["rate"][name] * step, 0, [1, 2 / 3, 1 / 3]) for step in (0.5, 1, 2)]
        assert np.argmin(tuned) == 1
        best = finals[table["loss"].idxmin()]
        assert table["difference_stderr"][name] == pytest.approx(stats.sem(finals[name] - best), abs=1e-4)


def test_one_method_in_any_guise_gives_one_curve():
    def make_model():
        return nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))

    rivals = {
        "class": torch.optim.SGD,
        "ignores": IgnoresClosure,
        "takes none": TakesNoClosure,
        "model": lambda parameters, rate, model: torch.optim.SGD(model.parameters(), rate),
    }
    state = torch.get_rng_state()
    result = quickly(rivals, make_model)
    assert all(losses_of(result, name) == losses_of(result, "class") for name in rivals)
    assert result.table["verdict"].tolist() == ["baseline", "level", "level", "level"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_that_is_handed_out_again_stays_untrained():
    backbone = nn.Linear(3, 3)
    before = backbone.weight.clone()
    result = quickly(dict.fromkeys("ab", torch.optim.SGD), lambda: nn.Sequential(backbone, linear()))
    assert losses_of(result, "a") == losses_of(result, "b")
    assert torch.equal(backbone.weight, before)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(DATASET[row] for row in range(32))


@pytest.mark.parametrize(
    "train",
    [
        (TRAIN[0].double().numpy(), TRAIN[1].tolist()),
        {"input": TRAIN[0], "labels": TRAIN[1]},
        DATASET,
        DataLoader(DATASET, batch_size=5, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(X, torch.cat([TRAIN[1], VALIDATION[1]])), sampler=range(32)),
    ],
)
def test_forms_of_data_give_one_result(train):
    assert losses_of(quickly(train=train), "sgd") == losses_of(quickly(), "sgd")


@pytest.mark.parametrize(
    "train",
    [
        TRAIN,
        DataLoader(DATASET, sampler=range(31, -1, -1)),
        Streamed(),
        DataLoader(Streamed(), batch_size=3),
        DataLoader(list(DataLoader(DATASET, batch_size=16)), batch_size=None),
        DataLoader(DATASET, batch_sampler=[*BatchSampler(range(32), 8, False)]),
    ],
)
def test_each_epoch_shows_each_example_once(train):
    seen = []

    def make_model():
        model = linear()
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]) if model.training else None)
        return model

    quickly(make_model=make_model, train=train, steps=8, seeds=1)
    assert {len(batch) for batch in seen} == {8}
    for epoch in (seen[-8:-4], seen[-4:]):
        assert sorted(torch.cat(epoch)[:, 0].tolist()) == sorted(TRAIN[0][:, 0].tolist())


def test_seconds_count_the_steps_alone(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(nn.Linear):
        def forward(self, inputs):
            now[0] += 1 if self.training else 100
            return super().forward(inputs)

    result = quickly({"sgd": torch.optim.SGD, "sam": Sam}, lambda: Slow(3, 2), steps=4, evaluations=2)
    assert result.table["seconds"].tolist() == [4, 8]
    halfway = result.curves.query("name == 'sam' and step == 2")["loss"].mean()
    assert result.table["equal_time_loss"].tolist() == pytest.approx([result.table["loss"]["sgd"], halfway])


def test_least_squares_fits_a_loss_that_differentiates_the_model(device):
    class Slope(nn.Linear):
        def forward(self, inputs):
            inputs = inputs.requires_grad_()
            return torch.autograd.grad(super().forward(inputs).sum(), inputs, create_graph=True)[0][:, 0]

    data = X, torch.full((48,), 3.0)
    result = quickly(
        {"lm": optim.LevenbergMarquardt},
        lambda: Slope(3, 1, bias=False).to(device),
        data,
        data,
        loss=nn.MSELoss(reduction="none"),
        schedule=lambda step: 1.0,
    )
    assert result.table["note"]["lm"] == ""
    assert result.table["rate"]["lm"] == 1
    assert result.table["loss"]["lm"] < 1e-6
