"""Minima found by SGD at several rates and batch sizes, and whether other settings escape from them."""

import copy
from itertools import product

import torch

from experiments import quick
from experiments.sharpness.task import RUNS, loss_and_accuracy, network, squared_error

WIDTHS = quick.either((196, 100, 100, 10), (196, 8, 10))
N_EXAMPLES = quick.either(300, 10)
RATES = (0.5, 1.0, 2.0)
BATCH_SIZES = quick.either((4, 10, 25, N_EXAMPLES), (4,))
SEEDS = quick.either((0, 1, 2), (0,))
FITTED = quick.either(1e-4, 0.2)
MAX_STEPS = quick.either(40_000, 100)

TRIAL_RATES = (0.35, 0.7, 1.4, 2.8)
TRIAL_BATCH_SIZES = quick.either((1, 4, 25, N_EXAMPLES), (4,))
TRIAL_STEPS = quick.either(1000, 5)
ESCAPED = 100 * FITTED


def descend(model, data, lr, batch_size, seed):
    """Take SGD steps for as long as asked. Each batch is drawn afresh, as the theory assumes."""
    optimizer, generator = torch.optim.SGD(model.parameters(), lr), torch.Generator().manual_seed(seed)
    while True:
        rows = torch.randperm(N_EXAMPLES, generator=generator)[:batch_size]
        optimizer.zero_grad()
        squared_error(model(data[0][rows]), data[1][rows]).mean().backward()
        optimizer.step()
        yield


def find_minimum(data, lr, batch_size, seed):
    """The model, or None if this setting does not fit the data, and whether each trial escapes from it."""
    path, model = RUNS / "minima" / f"lr{lr}-batch{batch_size}-seed{seed}.pt", network(WIDTHS, seed)
    if not path.exists():
        for step, _ in enumerate(descend(model, data, lr, batch_size, seed), 1):
            if step % 100 == 0 and (step >= MAX_STEPS or not loss_and_accuracy(model, data)[0] > FITTED):
                break
        fitted = loss_and_accuracy(model, data)[0] <= FITTED
        trials = product(TRIAL_RATES, TRIAL_BATCH_SIZES) if fitted else ()
        escapes = {trial: escapes_from(copy.deepcopy(model), data, *trial, seed) for trial in trials}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save((model.state_dict(), escapes), path)
    weights, escapes = torch.load(path)
    model.load_state_dict(weights)
    return model if escapes else None, escapes


def escapes_from(model, data, lr, batch_size, seed):
    for step, _ in enumerate(descend(model, data, lr, batch_size, seed + len(SEEDS)), 1):
        if step % 5 == 0 and not loss_and_accuracy(model, data)[0] < ESCAPED:
            return True
        if step == TRIAL_STEPS:
            return False
