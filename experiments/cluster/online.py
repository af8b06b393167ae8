"""Seconds to a test accuracy: the online sampler beside uniform sampling and InfoBatch's rule.

python -m experiments.cluster.online letter.csv.gz [--tasks TASK ...]

Each budget of steps is a run of its own, whose rate falls to zero at its end and is tuned on a separate seed. Seconds
are process time on one thread, with all that a sampler does. Every method reads its batches through a DataLoader.
"""

import argparse
import time
from functools import partial
from itertools import chain, count, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from exgrad.cluster import OnlineSampler
from experiments import datasets
from experiments.cluster.classifiers import accuracy, descent, fresh, splits

BATCH_SIZE, BUDGETS, SEEDS, RATES = 128, (400, 800, 1600), (1, 2, 3), [0.0125 * 2**k for k in range(7)]
TASKS = {  # the data, the model, and the share of labels that are made wrong
    "fashion-mlp": ("Fashion-MNIST", "MLP", 0),
    "fashion-cnn": ("Fashion-MNIST", "CNN", 0),
    "letter-mlp": ("letter", "MLP", 0),
    "fashion-mlp-noisy": ("Fashion-MNIST", "MLP", 0.1),
}


def batches_of(train, rows):
    parts = rows.split(BATCH_SIZE)
    return zip(DataLoader(TensorDataset(*train), None, sampler=parts), parts, strict=True)


def uniform(model, train, steps, seed):
    """Each method yields a batch's loss and its rows."""
    for (x, y), rows in chain.from_iterable(
        batches_of(train, torch.randperm(len(train[1]))) for _ in count()
    ):
        yield F.cross_entropy(model(x), y), rows


def info_batch(model, train, steps, seed):
    """Qin et al. (2024): drop half of those whose last loss is below the mean, and double the others' weight."""
    last, taken = torch.ones(len(train[1])), 0
    while True:
        is_easy = (last < last.mean()) & (taken < 0.875 * steps)
        kept = (~is_easy | (torch.rand(len(last)) < 0.5)).nonzero()[:, 0]
        for (x, y), rows in batches_of(train, kept[torch.randperm(len(kept))]):
            losses = F.cross_entropy(model(x), y, reduction="none")
            last[rows], taken = losses.detach(), taken + 1
            yield (losses * (1 + is_easy[rows])).mean(), rows


def online(model, train, steps, seed, correction):
    sampler = OnlineSampler(len(train[1]), BATCH_SIZE, seed=seed, correction=correction)
    loader = sampler.loader(tuple(train))
    for (x, y), rows, weights in chain.from_iterable(loader for _ in count()):
        outputs = model(x)
        losses = F.cross_entropy(outputs, y, reduction="none")
        sampler.observe(rows, losses, outputs)
        yield weights @ losses, rows


METHODS = {
    "uniform": uniform,
    "InfoBatch": info_batch,
    "correction=1": partial(online, correction=1),
    "correction=0": partial(online, correction=0),
}


def run(method, name, train, test, wrong, steps, rate, seed):
    """Test accuracy, seconds, the share of wrong labels in the second half's batches, and the test loss."""
    model, drawn = fresh(name, train, seed), []
    step, start = descent(model, steps, rate), time.process_time()
    for loss, rows in islice(METHODS[method](model, train, steps, seed), steps):
        step(loss)
        drawn.append(rows)
    seconds = time.process_time() - start
    share = wrong[torch.cat(drawn[steps // 2 :])].float().mean().item()
    with torch.no_grad():
        loss = F.cross_entropy(torch.cat([model(part) for part in test[0].split(1000)]), test[1]).item()
    return accuracy(model, test), seconds, share, loss


def tuned(score, at):
    """From this place in RATES to one that beats both its neighbours."""
    scores = {}
    while True:
        near = [other for other in (at - 1, at, at + 1) if 0 <= other < len(RATES)]
        scores |= {other: score(RATES[other]) for other in near if other not in scores}
        if (best := max(near, key=scores.get)) == at:
            return at
        at = best


def digits():
    inputs, labels = datasets.digits()
    return (inputs[:1500], labels[:1500]), (inputs[1500:], labels[1500:])


def compare(task, letter_path, budgets):
    data, name, noise = TASKS[task]
    (inputs, labels), test = splits(data, letter_path, 20_000) if letter_path else digits()
    generator, classes = torch.Generator().manual_seed(0), int(labels.max()) + 1
    wrong = torch.rand(len(labels), generator=generator) < noise
    train = inputs, (labels + wrong * torch.randint(1, classes, labels.shape, generator=generator)) % classes
    curves = {}
    for method in METHODS:
        at, curves[method] = (5 if data == "letter" else 2), []
        for steps in budgets:
            setting = method, name, train, test, wrong, steps
            at = tuned(lambda rate, setting=setting: run(*setting, rate, 0)[0], at)
            curves[method].append(np.mean([run(*setting, RATES[at], seed) for seed in SEEDS], axis=0))
    target, uniform_seconds, *_ = curves["uniform"][-1]
    for method, curve in curves.items():
        accuracies, seconds, shares, losses = np.array(curve).T
        needed = np.exp(np.interp(target, np.maximum.accumulate(accuracies), np.log(seconds), right=np.nan))
        cells = [f"{found:.1f} in {taken:.1f} s" for found, taken in zip(accuracies, seconds, strict=True)]
        print(
            "|",
            " | ".join([task, method, *cells]),
            f"| {needed / uniform_seconds:.2f} | {losses[-1]:.3f} | {shares[-1]:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("letter", nargs="?", help="UCI Letter Recognition, as a CSV file")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--quick", action="store_true", help="a few steps on scikit-learn's digits")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.quick:
        compare("letter-mlp", None, (16,))
    elif options.letter is None:
        parser.error("pass the letter data's file, or --quick")
    else:
        for task in options.tasks:
            compare(task, options.letter, BUDGETS)
