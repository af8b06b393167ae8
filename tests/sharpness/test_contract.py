"""What all the measures promise alike."""

import math

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import TensorDataset

from exgrad import ExgradError, sharpness
from tests.sharpness import dense
from tests.sharpness.measures import MEASURES

EVERY_MEASURE = pytest.mark.parametrize("name", MEASURES)


class AlwaysDrops(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x))


class Jittered(TensorDataset):
    def __getitem__(self, row):
        inputs, target = super().__getitem__(row)
        return inputs + 0.01 * torch.randn_like(inputs), target


@EVERY_MEASURE
def test_batches_do_not_matter(name):
    model, data, loss = problem = dense.problem("convex")
    whole = MEASURES[name](model, data, loss=loss)
    uneven = problem.loader(5, shuffle=name != "rise per example", drop_last=True)
    assert MEASURES[name](model, uneven, loss=loss) == approx(whole, rel=1e-8)
    assert MEASURES[name](model, TensorDataset(*data), loss=loss, chunk_size=8) == approx(whole, rel=1e-8)


@EVERY_MEASURE
def test_nothing_is_changed(name):
    model, (inputs, targets), loss = dense.problem("conv")
    model[2].eval()
    pending = loss(model.eval()(inputs), targets).mean()
    model.train()[2].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    state, random_state = (
        {key: value.clone() for key, value in model.state_dict().items()},
        torch.get_rng_state(),
    )
    with torch.no_grad():
        MEASURES[name](model, (inputs[:3], targets[:3]))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert (model[0].weight.grad == 1).all()
    assert model[4].weight.grad is None
    pending.backward()


@EVERY_MEASURE
def test_randomness_is_refused(name):
    model, data, _ = dense.problem("tanh")
    with pytest.raises(ExgradError, match=r"Two passes.*dropout"):
        MEASURES[name](AlwaysDrops(3, 3).double(), data)
    with pytest.raises(ExgradError, match=r"Two passes.*augmentation"):
        MEASURES[name](model, Jittered(*data))


def test_dropout_is_noticed_at_zero_weights():
    model = AlwaysDrops(3, 3).double()
    nn.init.zeros_(model.weight)
    with pytest.raises(ExgradError, match="different Hessians"):
        sharpness.top_eigenvalue(model, dense.problem("tanh").data)


@pytest.mark.parametrize("name", ["diagonal", "noise scale", "rise"])
def test_randomness_behind_zero_weights_shows_in_the_gradients(name):
    data, dropping, plain = dense.problem("tanh").data, AlwaysDrops(3, 3).double(), nn.Linear(3, 3).double()
    nn.init.zeros_(dropping.weight)
    nn.init.zeros_(plain.weight)
    for model, examples in (dropping, data), (plain, Jittered(*data)):
        with pytest.raises(ExgradError, match="different gradients"):
            MEASURES[name](model, examples)
    assert MEASURES[name](plain, data, chunk_size=4) == approx(MEASURES[name](plain, data), rel=1e-6)


def test_examples_that_interact_are_refused_across_batches():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False)).double()
    with pytest.raises(ExgradError, match="how the data is cut"):
        sharpness.top_eigenvalue(model, dense.problem("tanh").data, chunk_size=6)


@EVERY_MEASURE
def test_bad_models_and_data(name):
    model, (inputs, targets), _ = dense.problem("tanh")
    with pytest.raises(ExgradError, match="reduction='none'"):
        MEASURES[name](model, (inputs, targets), loss=nn.CrossEntropyLoss())
    with pytest.raises(ExgradError, match="empty"):
        MEASURES[name](model, (inputs[:0], targets[:0]))
    with pytest.raises(ExgradError, match="not finite although"):
        MEASURES[name](model, (inputs, targets), loss=lambda outputs, _: (0 * outputs).sum(1).sqrt())
    inputs[7] = math.nan
    with pytest.raises(ExgradError, match=r"1 of 11 examples \(row 7"):
        MEASURES[name](model, (inputs, targets))
    with pytest.raises(ExgradError, match="no trainable"):
        MEASURES[name](model.requires_grad_(False), (inputs, targets))
    assert model.training


@pytest.mark.parametrize(
    ("name", "keyword", "values"),
    [
        ("stability", "lr", [0, -1, math.nan, math.inf, "0.1", None]),
        ("stability", "batch_size", [0, 1.5, 12, True]),
        ("stability", "tol", [-1, math.nan]),
        ("top_eigenvalue", "rtol", [0, 1]),
        ("top_eigenvalue", "max_steps", [0]),
        ("non_uniformity", "max_bytes", [-1]),
        ("noise scale", "seed", [None, 0.5]),
        ("estimated trace", "probes", [0, 1, 2.5]),
        ("density", "steps", [0]),
        ("density", "probes", [0]),
        ("rise", "radius", [-0.1, math.inf]),
    ],
)
def test_bad_numbers_are_named(name, keyword, values):
    model, data, _ = dense.problem("tanh")
    for value in values:
        with pytest.raises(ExgradError, match=keyword):
            MEASURES[name](model, data, **{keyword: value})


def test_progress_is_one_bar_and_off_by_default(capsys):
    model, data, _ = dense.problem("tanh")
    sharpness.top_eigenvalue(model, data)
    assert capsys.readouterr() == ("", "")
    sharpness.top_eigenvalue(model, data, progress=True)
    assert capsys.readouterr().err.count("Measuring sharpness") == 1
