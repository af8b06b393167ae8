"""One short training run of a matrix method, or of SGD or Adam beside it."""

import math
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from exgrad import ExgradError, optim
from experiments.optim.tasks import MODELS, splits

RUNS = Path(__file__).parent / "runs" / "runs.jsonl"
METHODS = {
    "adam/batch": torch.optim.Adam,
    "shampoo/batch": partial(optim.ExactShampoo, per_example=False),
    "shampoo/exact": optim.ExactShampoo,
    "full/batch": partial(optim.FullMatrixAdaGrad, window=512, per_example=False),
    "full/exact": partial(optim.FullMatrixAdaGrad, window=512),
    **{
        f"natural/{fisher}": partial(optim.NaturalGradient, fisher=fisher)
        for fisher in ("exact", "sampled", "empirical", "improved")
    },
    "sgd/batch": torch.optim.SGD,
    **{f"kfac/{fisher}": partial(optim.KFAC, fisher=fisher) for fisher in ("exact", "empirical")},
}


def step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    outputs = model(inputs)
    losses = cross_entropy(outputs, labels, reduction="none")
    if hasattr(optimizer, "backward"):
        optimizer.backward(losses, outputs)
    else:
        losses.mean().backward()
    optimizer.step()


@torch.no_grad()
def _loss(model, inputs, labels):
    loss = cross_entropy(model(inputs), labels).item()
    return loss if math.isfinite(loss) else math.inf


def train(task, build_optimizer, *, batch_size, steps, seed, split):
    """``[(step, CPU seconds of training, loss on split)]``; a diverged run ends with an infinite loss."""
    data = splits(task)
    inputs, labels = data["train"]
    torch.manual_seed(seed)
    model = MODELS[task]()
    optimizer = build_optimizer(model.parameters())
    epochs = math.ceil(steps * batch_size / len(labels))
    order = torch.cat([torch.randperm(len(labels)) for _ in range(epochs)])[: steps * batch_size]
    fractions = [1] if split == "validation" else [0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1]
    checkpoints = {math.ceil(fraction * steps) for fraction in fractions}
    curve, seconds = [], 0.0
    for done, rows in enumerate(order.split(batch_size), start=1):
        batch = inputs[rows], labels[rows]
        started = time.process_time()
        try:
            step(model, optimizer, *batch)
        except ExgradError as error:
            if "not finite" not in str(error):
                raise
            return [*curve, (done, seconds, math.inf)]
        seconds += time.process_time() - started
        if done in checkpoints:
            curve.append((done, seconds, _loss(model, *data[split])))
    return curve


def curve(runs, task, method, *, lr, batch_size, steps, seed, split, **options):
    key = task, method, float(f"{lr:.3g}"), batch_size, steps, seed, split, *options.values()
    build = partial(METHODS[method], lr=key[2], **options)
    return runs.curve(
        key, partial(train, task, build, batch_size=batch_size, steps=steps, seed=seed, split=split)
    )
