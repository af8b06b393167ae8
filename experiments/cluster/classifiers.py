"""The models, data and training loop of the experiments on coresets and on the online sampler."""

from functools import cache

import torch
from torch import nn

from experiments import datasets
from experiments.cluster.tasks import cnn, standardized


def mlp(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, classes))


def small_cnn(inputs, classes):
    """Letter's 16 features are no image, so there the convolution runs along them."""
    if inputs == 784:
        return cnn()
    layers = nn.Unflatten(1, (1, inputs)), nn.Conv1d(1, 16, 5, padding=2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * inputs, classes))


MODELS = {"MLP": mlp, "CNN": small_cnn}


@cache
def splits(name, letter_path, images=5000):
    """(train, test), each (inputs, targets). Fashion-MNIST gives so many training images."""
    if name == "Fashion-MNIST":
        train = [part[:images] for part in datasets.fashion_mnist("train")]
        return standardized(train, datasets.fashion_mnist("test"))
    inputs, targets = datasets.mnist_5k() if name == "MNIST-5k" else datasets.letter(letter_path)
    rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    return standardized(*[(inputs[part], targets[part]) for part in rows.split(len(rows) * 4 // 5)])


def fresh(model, train, seed):
    torch.manual_seed(seed)
    return MODELS[model](train[0].shape[1], int(train[1].max()) + 1)


def descent(model, steps, rate):
    """A function that takes one step on a loss: SGD with momentum, at a rate that falls linearly to zero."""
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, fused=True)
    rates = iter(torch.linspace(rate, 0, steps + 1).tolist())

    def step(loss):
        optimizer.param_groups[0]["lr"] = next(rates, 0.0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def shuffled_batches(size, batch_size, steps):
    epochs = -(-steps * batch_size // size)
    return torch.cat([torch.randperm(size) for _ in range(epochs)]).split(batch_size)[:steps]


@torch.no_grad()
def accuracy(model, test):
    guesses = torch.cat([model(part).argmax(1) for part in test[0].split(1000)])
    return 100 * (guesses == test[1]).float().mean().item()
