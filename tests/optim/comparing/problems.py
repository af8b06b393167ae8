"""A comparison that takes a fraction of a second."""

import torch
from torch import nn

from exgrad.optim import compare

X = torch.randn(48, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X.roll(1, 0)[:, 1] > 0).long()
TRAIN = X[:32], Y[:32]
VALIDATION = X[32:], Y[32:]


def linear():
    return nn.Linear(3, 2)


def quickly(optimizers=None, make_model=linear, train=TRAIN, validation=VALIDATION, **settings):
    optimizers = {"sgd": torch.optim.SGD} if optimizers is None else optimizers
    defaults = {"steps": 3, "batch_size": 8, "seeds": 2, "evaluations": 1, "progress": False}
    if isinstance(optimizers, dict):
        defaults["first_rates"] = dict.fromkeys(optimizers, 1.0)
    return compare(make_model, train, validation, optimizers, **defaults | settings)


def losses_of(result, name):
    return result.curves.query("name == @name")["loss"].tolist()
