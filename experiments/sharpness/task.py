"""The paper's task: a ReLU network fits one-hot labels of Fashion-MNIST images by squared error."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from experiments import quick
from experiments.datasets import fashion_mnist

RUNS = quick.folder(Path(__file__).parent / "runs")
IMAGES = quick.folder(Path(__file__).parents[2] / "docs" / "images")


def examples(split, count, *, pool=1):
    """The first ``count`` images, averaged over squares of ``pool`` pixels a side, and one-hot labels."""
    images, labels = fashion_mnist(split)
    images = nn.functional.avg_pool2d(images[:count].reshape(-1, 1, 28, 28), pool)
    return images.flatten(1), nn.functional.one_hot(labels[:count], 10).float()


def network(widths, seed):
    torch.manual_seed(seed)
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def squared_error(outputs, targets):
    """The mean over the ten outputs, as in the authors' code."""
    return (outputs - targets).square().mean(-1)


@torch.no_grad()
def loss_and_accuracy(model, data):
    inputs, targets = data
    outputs = model(inputs)
    right = outputs.argmax(1) == targets.argmax(1)
    return squared_error(outputs, targets).mean().item(), right.float().mean().item()
