"""Small classification problems whose wrong labels are known."""

from functools import cache

import numpy as np
import torch
from torch import nn

from exgrad.mislabel import MislabelDetector

WRONG = [3, 40, 77]


def blobs(size=120, width=4, classes=3, wrong=WRONG):
    """Far-apart clusters: inputs, given labels and true labels."""
    truth = np.arange(size) % classes
    inputs = np.random.default_rng(0).normal(size=(size, width)) + 8 * np.eye(classes, width)[truth]
    labels = truth.copy()
    labels[wrong] = (labels[wrong] + 1) % classes
    return inputs, labels, truth


@cache
def lopsided():
    """A detector, and the wrong labels of a rule that gives one class much of the other: they look right."""
    rng = np.random.default_rng(0)
    truth = np.arange(600) % 2
    inputs = rng.normal(size=(600, 3)) + 3 * truth[:, None] * [1, 0, 0]
    labels = np.where(inputs[:, 0] + 2 * rng.normal(size=600) < 3, 0, truth)
    return MislabelDetector(0, checkpoints=3).fit(inputs, labels), labels != truth


def tensors(size=120, wrong=WRONG):
    inputs, labels, _ = blobs(size, wrong=wrong)
    return torch.from_numpy(inputs / 4), torch.from_numpy(labels)


def mlp(hidden=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 3)).double()


def descend(model, inputs, labels, steps=3, lr=0.5):
    for _ in range(steps):
        outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
        loss = nn.functional.cross_entropy(getattr(outputs, "logits", outputs), labels)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.no_grad():
            for parameter, slope in zip(trainable, torch.autograd.grad(loss, trainable), strict=True):
                parameter -= lr * slope


def track(tracker, model, inputs, labels, checkpoints=3):
    for _ in range(checkpoints):
        descend(model, inputs, labels)
        tracker.record()
    return tracker


def stripes(size=60, side=12):
    """Pictures of horizontal or vertical stripes, as bytes, and which they are."""
    rng = np.random.default_rng(0)
    truth = np.arange(size) % 2
    waves = np.sin(np.arange(side) / 1.5 + rng.uniform(0, 6, (size, 1)))[:, :, None].repeat(side, 2)
    waves = np.where(truth[:, None, None], waves, waves.transpose(0, 2, 1))
    return (128 + 90 * waves + rng.uniform(-20, 20, waves.shape)).astype(np.uint8), truth


def sentences(size=90):
    rng = np.random.default_rng(0)
    topics = [["goal", "match", "team", "coach", "league"], ["bank", "share", "profit", "market", "price"]]
    truth = np.arange(size) % 2
    texts = [" ".join([*rng.choice(topics[k], 5), *rng.choice(["the", "a", "new", "big"], 3)]) for k in truth]
    return texts, truth
