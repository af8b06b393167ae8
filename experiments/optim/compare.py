"""The matrix methods over 100 steps: exact against batch forms, and the Fishers, each at its own tuned rate.

python -m experiments.optim.compare [METHOD_PATTERN ...]    # trains; resumes if interrupted
python -m experiments.optim.report                          # tables and plot
"""

import sys
from fnmatch import fnmatch
from functools import partial

import torch

from experiments.optim.runs import Runs
from experiments.optim.tasks import MODELS
from experiments.optim.training import METHODS, RUNS, curve

STEPS = 100
BATCH_SIZES = (8, 64, 512)
TUNING_SEED, SEEDS = 0, (1, 2, 3)
FIRST_RATE = {"adam": 0.01, "shampoo": 0.1, "full": 0.1, "sgd": 0.1}
FIRST_RATE_BY_DAMPING = {0.1: 0.05, 1.0: 0.3}


def cells():
    for batch_size in BATCH_SIZES:
        for task in MODELS:
            for method in METHODS:
                if is_affordable(task, method, batch_size):
                    yield task, method, batch_size


def is_affordable(task, method, batch_size):
    if method.startswith("full"):
        return task == "digits"
    if method.startswith(("natural", "kfac")) and batch_size == 512:
        return task in ("digits", "fashion-mlp") and method != "natural/exact"
    return (task, method, batch_size) != ("transformer", "natural/exact", 64)


def search(loss, first, trials):
    """``(loss, best rate, bracketed)``: steps of 3 until the best is bracketed, then bisection."""
    tried = {rate: loss(rate) for rate in (first, 3 * first)}
    while len(tried) < trials:
        rates = sorted(tried)
        best = min(rates, key=tried.get)
        if best == rates[0]:
            rate = best / 3
        elif best == rates[-1]:
            rate = best * 3
        else:
            lower, upper = rates[rates.index(best) - 1], rates[rates.index(best) + 1]
            gaps = {
                other: (round(max(other / best, best / other), 2), -tried[other]) for other in (lower, upper)
            }
            rate = (best * max(gaps, key=gaps.get)) ** 0.5
        tried[rate] = loss(rate)
    best = min(sorted(tried), key=tried.get)
    return tried[best], best, min(tried) < best < max(tried)


def tune(runs, task, method, batch_size):
    """By validation loss: six rates, or for a Fisher four rates at each of two dampings."""

    def loss(rate, **options):
        size = {"batch_size": batch_size, "steps": STEPS}
        return curve(runs, task, method, lr=rate, seed=TUNING_SEED, split="validation", **size, **options)[
            -1
        ][2]

    if (family := method.split("/")[0]) in FIRST_RATE:
        _, rate, bracketed = search(loss, FIRST_RATE[family], trials=6)
        return {"lr": rate}, bracketed
    _, rate, bracketed, damping = min(
        (*search(partial(loss, damping=damping), first, trials=4), damping)
        for damping, first in FIRST_RATE_BY_DAMPING.items()
    )
    return {"lr": rate, "damping": damping}, bracketed


def result(runs, task, method, batch_size):
    tuned, bracketed = tune(runs, task, method, batch_size)
    options = {"batch_size": batch_size, "steps": STEPS, "split": "test", **tuned}
    curves = [curve(runs, task, method, seed=seed, **options) for seed in SEEDS]
    return {**tuned, "bracketed": bracketed, "curves": curves}


def main(patterns):
    torch.set_num_threads(1)
    runs = Runs(RUNS)
    for task, method, batch_size in cells():
        if any(fnmatch(method, pattern) for pattern in patterns):
            found = result(runs, task, method, batch_size)
            ends = " ".join(f"{one[-1][2]:.3f}" for one in found["curves"])
            seconds = found["curves"][0][-1][1]
            print(
                f"{task} {method} {batch_size}: lr {found['lr']:.2g}, loss {ends}, {seconds:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
