"""How close the monitor's noise scale is to the whole data set's, and how well it predicts the critical batch size.

python -m experiments.training.noise_scale [accuracy] [critical]
"""

import copy
import math

import numpy as np
import pandas as pd
import torch
from torch import nn

from exgrad.sharpness import Monitor, gradient_noise_scale
from experiments import quick
from experiments.small_tasks import images, losses

BATCH_SIZES = quick.either((4, 16, 64, 256, 1024), (16, 64))
TARGETS = quick.either((0.7, 0.55), (3.0,))
MOST_STEPS = 20_000


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10))


def cnn():
    first = nn.Conv2d(1, 8, 4, stride=2), nn.GroupNorm(2, 8), nn.ReLU()
    second = nn.Conv2d(8, 12, 3), nn.GroupNorm(2, 12), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(192, 10))


MODELS = {"MLP": mlp, "CNN": cnn}


def steps_of(model, batch_size, rate, monitors=()):
    """Plain SGD on batches drawn with replacement. Yields each step's number and the monitors' readings."""
    (inputs, labels), optimizer = images()["train"], torch.optim.SGD(model.parameters(), rate, fused=True)
    for step in range(1, MOST_STEPS + 1):
        rows = torch.randint(len(labels), (batch_size,))
        batch = losses(model, inputs[rows], labels[rows])
        readings = [monitor.observe(batch) for monitor in monitors]
        optimizer.zero_grad()
        batch.mean().backward()
        optimizer.step()
        yield step, readings


def after(count, steps):
    return next(readings for step, readings in steps if step == count)


def accuracy():
    """At fixed weights, the monitor sees as many examples as the data set has."""
    table, data = {}, images()["train"]
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        for total, further in quick.either(((30, 30), (300, 270)), ((2, 2),)):
            after(further, steps_of(model, 64, 0.05))
            row = table[name, total] = {
                "whole": gradient_noise_scale(model, data, chunk_size=1024, unbiased=False)
            }
            for size in quick.either((8, 256), (256,)):
                monitors = [Monitor(model), Monitor(model, layers=[nn.LayerNorm, nn.GroupNorm])]
                whole, norms = after(len(data[1]) // size, steps_of(model, size, 0.0, monitors))
                row[f"batch {size}"] = whole["noise_scale"]
            row["norm layers, batch 256"] = norms["noise_scale"]
    print(pd.DataFrame(table).T.round(1).to_string(), flush=True)


def steps_to_targets(start, batch_size, rate, most):
    torch.manual_seed(1)
    model, found, check = copy.deepcopy(start), [], 1
    inputs, labels = (part[:2048] for part in images()["train"])
    for step, _ in steps_of(model, batch_size, rate):
        if step >= check:
            with torch.no_grad():
                loss, check = losses(model, inputs, labels).mean().item(), step * 1.07
            found += [step for target in TARGETS[len(found) :] if loss < target]
            if len(found) == len(TARGETS) or not loss < 100 or step > most:
                break
    return [*found, *[math.inf] * (len(TARGETS) - len(found))]


def fewest_steps(start, batch_size):
    """For each target, over rates in factors of two; and the best rate for the last."""
    runs = {}
    for exponent in (-4, -5, -6, -7, -3, -2, -1, 0):
        most = min([steps[-1] for steps in runs.values()], default=math.inf)
        runs[2.0**exponent] = steps_to_targets(start, batch_size, 2.0**exponent, most)
    return np.min(list(runs.values()), axis=0), min(runs, key=lambda rate: runs[rate][-1])


def critical():
    """Fits steps = least · (1 + critical / batch size), as McCandlish et al. (2018) do."""
    table = {}
    for name, build in MODELS.items():
        torch.manual_seed(0)
        start = build()
        steps, rates = zip(*[fewest_steps(start, size) for size in BATCH_SIZES], strict=True)
        for target, needed in zip(TARGETS, np.array(steps).T, strict=True):
            slope, least = np.polyfit(1 / np.array(BATCH_SIZES), needed, 1, w=1 / needed)
            row = table[name, target] = dict(zip(BATCH_SIZES, needed, strict=True))
            model, at = copy.deepcopy(start), BATCH_SIZES.index(64)
            monitor = Monitor(model, horizon=2000)
            (readings,) = after(needed[at], steps_of(model, 64, rates[at], [monitor]))
            row |= {"critical": slope / least, "noise scale": readings["noise_scale"]}
    print(pd.DataFrame(table).T.round(0).to_string(), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    quick.run_parts(__doc__, {"accuracy": accuracy, "critical": critical})
