import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from exgrad import ExgradError
from exgrad.cluster import coreset, herding
from exgrad.store import GradientStore
from tests.cluster.problems import loop_gradients, problem


def checkpoints(size=60):
    (first, data), (second, _) = problem(size), problem(size, seed=1)
    return [first, second], data


def test_it_picks_what_a_plain_greedy_search_does():
    models, data = checkpoints()
    gradients, expected = torch.stack([loop_gradients(model, data) for model in models], 1), []
    for label in range(3):
        rows = (data[1] == label).nonzero()[:, 0]
        norms = gradients[rows].norm(dim=2)
        hardness = (norms / norms.mean(0)).mean(1)
        rows, weights = rows[hardness.argsort()[:-1]], hardness.sort().values[:-1].sqrt()
        units = F.normalize(gradients[rows], dim=2).flatten(1)
        kernel, chosen = (units @ units.T / 2).clamp(min=0) ** 3, []

        def distance(picks, kernel=kernel, weights=weights):
            gap = torch.tensor(picks).bincount(minlength=len(kernel)) / len(picks) - weights / weights.sum()
            return gap @ kernel @ gap

        for _ in range(4):
            chosen = min(([*chosen, at] for at in range(len(rows)) if at not in chosen), key=distance)
        expected += rows[chosen].tolist()
    assert coreset(models, data, 12).tolist() == sorted(expected)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 59, 60])
@pytest.mark.parametrize("block", [7, 2048])
def test_any_size_gives_so_many_distinct_rows(size, block, monkeypatch):
    monkeypatch.setattr(herding, "_BLOCK", block)
    models, (inputs, _) = checkpoints()
    targets = torch.tensor([0] * 50 + [1] * 9 + [2])
    rows = coreset(models, (inputs, targets), size)
    assert len(rows) == len(rows.unique()) == size
    assert size < 3 or len(targets[rows].unique()) == 3


def test_stores_serve_as_their_modules_do(tmp_path):
    models, data = checkpoints()
    stores = [GradientStore.build(model, data, tmp_path / str(at)) for at, model in enumerate(models)]
    expected = coreset(models, data, 12)
    for given in ((stores, data), (stores, None), ([stores[0], models[1]], data)):
        assert torch.equal(coreset(*given, 12), expected)


def test_layers_of_the_first_module_mean_the_same_in_the_others():
    models, data = checkpoints()
    assert torch.equal(coreset(models, data, 9, layers=models[0][2]), coreset(models, data, 9, layers="2"))


def test_regression_covers_every_mode_and_leaves_out_an_outlier():
    inputs = torch.eye(4).repeat(10, 1)
    targets = torch.full((40, 1), 2.5).index_fill(0, torch.tensor(5), 500)
    model = nn.Linear(4, 1, bias=False)
    rows = coreset([model], (inputs, targets), 4, loss=lambda outputs, y: (outputs - y).square()[:, 0])
    assert sorted((rows % 4).tolist()) == [0, 1, 2, 3] and 5 not in rows


def test_bad_use():
    models, data = checkpoints()
    store = GradientStore.build(models[0], data)
    for arguments, message in [
        ((models[0], data, 5), "not a list of modules"),
        (([], data, 5), "not a list of modules"),
        (([copy.deepcopy(models[0]).state_dict()], data, 5), "not a list of modules"),
        (([models[0]] * 2, data, 5), "deepcopy"),
        ((models, None, 5), "data is None"),
        ((models, data, 61), "more than the 60"),
        (([store], None, 61), "more than the 60"),
        ((models, data, 0), "size"),
        (([store], problem(30)[1], 5), "do not match"),
        (([store], (data[0], data[1].roll(1)), 5), "do not match"),
    ]:
        with pytest.raises(ExgradError, match=message):
            coreset(*arguments)
