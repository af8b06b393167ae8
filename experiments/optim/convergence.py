"""Adam's statistics and AdaGrad's two forms, trained to convergence at a small and a large batch.

python -m experiments.optim.convergence           # trains; resumes if interrupted
python -m experiments.optim.convergence_report    # tables and plot
"""

import math
from functools import partial
from pathlib import Path

import torch

from exgrad import ExgradError, optim
from experiments.optim.convergence_tasks import TASKS, losses
from experiments.optim.runs import Runs

RUNS = Path(__file__).parent / "runs" / "convergence.jsonl"
SEEDS = (0, 1, 2)  # the first one tunes the rate
WARMUP, CHECKPOINTS = 0.05, 10
METHODS = {
    "Adam": torch.optim.Adam,
    **{
        f"ExactAdam, {statistic}": partial(optim.ExactAdam, statistic=statistic)
        for statistic in ("mean_square", "squared_mean", "variance")
    },
    "Adagrad": torch.optim.Adagrad,
    "ExactAdaGrad": optim.ExactAdaGrad,
}
# Rates are powers of 2. The search starts from these exponents, at the small and the large batch.
FIRST_EXPONENTS = dict(
    zip(METHODS, [(-7, -6), (-5, -3), (-8, -7), (-5, -3), (-3, -3), (-4, -5)], strict=True)
)


@torch.no_grad()
def _mean_loss(model, inputs, labels):
    loss = losses(model, inputs, labels).mean().item()
    return loss if math.isfinite(loss) else math.inf


def train(task, method, batch_size, exponent, seed, steps):
    """Rows of ``{"step", "validation"}``, of which the last also has ``"train"`` and ``"test"`` losses."""
    data = TASKS[task].splits()
    inputs, labels = data["train"]
    torch.manual_seed(seed)
    model = TASKS[task].model()
    optimizer = METHODS[method](model.parameters(), lr=2.0**exponent)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP, (steps - step) / (1 - WARMUP)) / steps
    )
    order = torch.cat(
        [torch.randperm(len(labels)) for _ in range(math.ceil(steps * batch_size / len(labels)))]
    )
    curve = []
    for step, rows in enumerate(order.split(batch_size)[:steps], start=1):
        optimizer.zero_grad()
        batch_losses = losses(model, inputs[rows], labels[rows])
        try:
            optimizer.backward(batch_losses) if hasattr(
                optimizer, "backward"
            ) else batch_losses.mean().backward()
            optimizer.step()
        except ExgradError as error:
            if "not finite" not in str(error):
                raise
            return [*curve, {"step": step, **dict.fromkeys(data, math.inf)}]
        schedule.step()
        if step % (steps // CHECKPOINTS) == 0:
            splits = data if step == steps else ["validation"]
            curve.append({"step": step, **{split: _mean_loss(model, *data[split]) for split in splits}})
    return curve


def curve(runs, task, method, batch_size, exponent, seed=SEEDS[0], length=1):
    key = task, method, batch_size, exponent, seed, length * TASKS[task].steps[batch_size]
    return runs.curve(key, partial(train, *key))


def tune(runs, task, method, batch_size):
    """The exponent whose final validation loss is lower than that of both its neighbours."""

    def loss(exponent):
        return curve(runs, task, method, batch_size, exponent)[-1]["validation"]

    best = FIRST_EXPONENTS[method][list(TASKS[task].steps).index(batch_size)]
    while True:
        lower = (
            other for other in (best - 1, best + 1) if loss(other) < loss(best) or loss(best) == math.inf
        )
        if (better := next(lower, None)) is None:
            return best
        best = better


def result(runs, task, method):
    """By batch size, the best exponent and each seed's curve.

    "carried" has the large batch's curves at the small batch's rate, as it is and by the square-root rule.
    """
    small, large = TASKS[task].steps
    exponents = {size: tune(runs, task, method, size) for size in (large, small)}
    curves = {
        size: [curve(runs, task, method, size, exponent, seed) for seed in SEEDS]
        for size, exponent in exponents.items()
    }
    factors = (1, round((large / small) ** 0.5))
    carried = [
        curve(runs, task, method, large, exponents[small] + int(math.log2(factor))) for factor in factors
    ]
    return {"exponents": exponents, "curves": curves, "carried": carried}


def twice_as_long(runs, task, batch_size):
    """How far from converged the runs are: Adam at its tuned rate, on a schedule of twice the length."""
    return curve(runs, task, "Adam", batch_size, tune(runs, task, "Adam", batch_size), length=2)


def main():
    torch.set_num_threads(1)
    runs = Runs(RUNS)
    for task in TASKS:
        for method in METHODS:
            print(task, method, result(runs, task, method)["exponents"], flush=True)
        for batch_size in TASKS[task].steps:
            twice_as_long(runs, task, batch_size)


if __name__ == "__main__":
    main()
