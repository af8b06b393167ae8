"""On unscaled data, a matrix method's step in float32 is within 1% of that in float64, or says that it is not."""

import warnings
from functools import partial

import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from torch import nn

from exgrad.optim import KFAC, ExactShampoo, FullMatrixAdaGrad, NaturalGradient
from exgrad.optim.linalg import rows
from tests.optim.problems import weights

METHODS = {
    **{
        f"natural-{name}": partial(NaturalGradient, fisher=name)
        for name in ("exact", "empirical", "improved")
    },
    "shampoo": ExactShampoo,
    "shampoo-batch": partial(ExactShampoo, per_example=False),
    "kfac-exact": KFAC,
    "kfac-empirical": partial(KFAC, fisher="empirical"),
    "full": FullMatrixAdaGrad,
    "full-window": partial(FullMatrixAdaGrad, window=128),
}
DATA = {"cancer": load_breast_cancer, "diabetes": partial(load_diabetes, scaled=False)}


def first_step(method, inputs, targets, dtype, width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs.shape[1], width), nn.ReLU(), nn.Linear(width, 1)).to(dtype)
    # A long step is not lost in the rounding of the weights.
    optimizer, before = METHODS[method](model.parameters(), lr=1e3), weights(model)
    outputs = model(inputs.to(dtype))
    optimizer.backward((outputs[:, 0] - targets).square(), outputs)
    optimizer.step()
    return weights(model) - before


def error_and_warnings(method, data, count, width=32):
    inputs, targets = (torch.tensor(array[:count]).float() for array in DATA[data](return_X_y=True))
    with warnings.catch_warnings(action="ignore"):
        expected = first_step(method, inputs, targets, torch.float64, width)
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = first_step(method, inputs, targets, torch.float32, width)
    return (actual - expected).norm() / expected.norm(), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("data", "count", "width"),
    [("cancer", 16, 32), ("cancer", 128, 12), ("diabetes", 16, 32), ("diabetes", 128, 6)],
)
def test_accurate_or_warns(method, data, count, width):
    error, messages = error_and_warnings(method, data, count, width)
    assert error < 0.01 or any("model.double()" in message for message in messages)


@pytest.mark.parametrize(
    "method", ["natural-empirical", "natural-improved", "shampoo", "kfac-exact", "full", "full-window"]
)
def test_most_are_accurate(method):
    error, messages = error_and_warnings(method, "cancer", 16)
    assert error < 0.01 and not messages


@pytest.mark.parametrize("method", ["natural-exact", "natural-empirical", "natural-improved"])
def test_rows_that_are_too_costly_to_form_warn(method, monkeypatch):
    monkeypatch.setattr(rows, "_AFFORDABLE_PRODUCTS", 0)
    _, messages = error_and_warnings(method, "cancer", 16)
    assert any("raise damping" in message for message in messages)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", [method for method in METHODS if method != "full"])
def test_ordinary_training_does_not_warn(method):
    inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
    optimizer, losses = METHODS[method](model.parameters()), []
    for batch in torch.arange(640).split(16):
        outputs = model(inputs[batch].float() / 16)
        losses.append(nn.functional.cross_entropy(outputs, labels[batch], reduction="none"))
        optimizer.backward(losses[-1], outputs)
        optimizer.step()
    assert losses[-1].mean() < losses[0].mean()
