"""The models and data of the sampling experiment."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from experiments import quick
from experiments.datasets import fashion_mnist, letter


@dataclass
class Task:
    name: str
    make_model: Callable[[], nn.Module]
    train: tuple
    test: tuple
    steps: int  # the target is the lowest loss that tuned uniform SGD reaches in this many
    refresh: int  # steps between measurements of the gradients
    first_rate: float  # where the search for a learning rate begins


def logistic():
    return nn.Linear(16, 26)


def mlp():
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, 8, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 10),
    )


def subsample(data, size, *, imbalanced):
    """`size` rows. If imbalanced, the odd-numbered classes are a tenth as frequent as the others."""
    inputs, targets = data
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(targets), generator=generator)
    if imbalanced:
        rows = rows[(targets[rows] % 2 == 0) | (torch.rand(len(rows), generator=generator) < 0.1)]
    return inputs[rows[:size]], targets[rows[:size]]


def standardized(train, test):
    center = train[0].mean(0)
    spread = (train[0] - center).std()
    return [((inputs - center) / spread, targets) for inputs, targets in (train, test)]


def load_tasks(letter_path):
    inputs, targets = letter(letter_path)
    split = len(targets) * 4 // 5
    letters = (inputs[:split], targets[:split]), (inputs[split:], targets[split:])
    fashion = fashion_mnist("train"), fashion_mnist("test")
    for name, make_model, (train, test), size, steps, refresh, first_rate in [
        ("logistic, letter", logistic, letters, 8000, 2000, 100, 0.2),
        ("MLP, Fashion-MNIST", mlp, fashion, 5000, 800, 25, 0.05),
        ("CNN, Fashion-MNIST", cnn, fashion, 3000, 500, 25, 0.05),
    ]:
        for imbalanced in (False, True):
            data = standardized(subsample(train, size, imbalanced=imbalanced), test)
            title = name + ", imbalanced" * imbalanced
            yield Task(title, make_model, *data, quick.either(steps, 4), refresh, first_rate)
            if quick.ON:
                return
