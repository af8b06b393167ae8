"""How well influence predicts retraining, beside kronfluence: the linear datamodeling score on MNIST.

    pip install kronfluence
    python -m experiments.influence.datamodeling

Fifty models are trained on random halves of 4,500 images. For each of 500 other images, the score is the rank
correlation between those models' losses and the losses that a half's summed influences predict. The retrained models'
losses are kept in runs/. Seconds are process time on one thread, from the trained model to the matrix of scores.
"""

import time
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

from exgrad import influence
from exgrad.store import GradientStore
from experiments import quick
from experiments.datasets import mnist_5k

RUNS = quick.folder(Path(__file__).parent / "runs")
QUERIES = quick.either(500, 10)
HALVES = quick.either(50, 3)
CHUNK_SIZE = 500
DAMPINGS = (1e-4, 1e-3, 1e-2, 1e-1)


def mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


MODELS = {"logistic": lambda: nn.Sequential(nn.Linear(784, 10)), "MLP": mlp}


def fit(make_model, inputs, targets, seed):
    torch.manual_seed(seed)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    for _ in range(quick.either(20, 1)):
        for rows in torch.randperm(len(targets)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
    return model


def retrained(name, train, queries):
    """Which rows each half holds, (HALVES, N), and its model's losses, (HALVES, Q)."""
    path, size = RUNS / f"{name}.pt", len(train[1])
    if not path.exists():
        halves = torch.rand(HALVES, size, generator=torch.Generator().manual_seed(1)).argsort() < size // 2
        losses = []
        for seed, half in enumerate(halves, 1):
            model = fit(MODELS[name], train[0][half], train[1][half], seed)
            losses.append(F.cross_entropy(model(queries[0]), queries[1], reduction="none").detach())
        RUNS.mkdir(exist_ok=True)
        torch.save((halves, torch.stack(losses)), path)
    return torch.load(path)


def datamodeling_score(scores, halves, losses):
    predicted = -halves.to(scores) @ scores.T
    return sum(spearmanr(*pair).statistic for pair in zip(predicted.T, losses.T, strict=True)) / len(scores)


def kronfluence_scores(*problem, **settings):
    from experiments.influence import rival

    return rival.kronfluence_scores(*problem, CHUNK_SIZE, **settings)


def store_scores(model, train, queries):
    return influence.scores(model, GradientStore.build(model, train, chunk_size=CHUNK_SIZE), queries)


def methods():
    ours = partial(influence.scores, chunk_size=CHUNK_SIZE)
    yield "exgrad", ours
    yield "kronfluence", kronfluence_scores
    yield "kronfluence, its relative damping", partial(kronfluence_scores, damping_factor=None)
    for damping in DAMPINGS:
        yield f"exgrad, damping {damping:g}", partial(ours, damping=damping)
        yield f"kronfluence, damping {damping:g}", partial(kronfluence_scores, damping_factor=damping)
    yield "exgrad, a store", store_scores
    yield "exgrad, curvature=None", partial(ours, curvature=None)


def split():
    inputs, targets = mnist_5k()
    rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    inputs = (inputs - inputs.mean()) / inputs.std()
    return [(inputs[part], targets[part]) for part in (rows[QUERIES:], rows[:QUERIES])]


def main():
    quick.parser(__doc__).parse_args()
    torch.set_num_threads(1)
    train, queries = split()
    for name, make_model in MODELS.items():
        truth, model, table = retrained(name, train, queries), fit(make_model, *train, seed=0), {}
        for warm_up in quick.either(
            (influence.scores, kronfluence_scores), ()
        ):  # imports stay out of the timings
            warm_up(model, [part[:20] for part in train], [part[:5] for part in queries])
        for method, compute in islice(methods(), quick.either(None, 1)):
            began = time.process_time()
            scores = compute(model, train, queries)
            seconds = time.process_time() - began
            table[method] = {"score": datamodeling_score(scores, *truth), "seconds": seconds}
        print(f"{name}\n{pd.DataFrame(table).T.round(3)}\n", flush=True)


if __name__ == "__main__":
    main()
