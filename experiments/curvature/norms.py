"""How close `estimate("fro")` comes to the exact norms of true Hessians, how often its error bars hold, and its cost.

python -m experiments.curvature.norms error
python -m experiments.curvature.norms cost
"""

import argparse
import time
from statistics import median

import torch

import exgrad
from experiments.curvature.models import forward, trained

PROBES = 16
CHECKPOINTS = {"CNN": (0, 100, 400), "Transformer": (0, 100, 400), "language model": (400,)}


def error(models, seeds):
    print(
        "| model | steps | passes if exact | plain: error | within 2 stderr "
        "| `outputs`: error | worst example | within 2 stderr | within 3 |"
    )
    print("| --- " * 9 + "|")
    for name, checkpoints in models.items():
        for steps in checkpoints:
            model, *batch = trained(name, steps, examples=8)
            losses, logits = forward(model, *batch)
            h = exgrad.hessians(losses, model)
            exact, cells = h.norms(), [name, str(steps), f"{h.explain('fro').passes:,}"]
            for outputs in (None, logits):
                draws = [
                    h.estimate("fro", probes=PROBES, seed=seed, outputs=outputs) for seed in range(seeds)
                ]
                values, stderrs = map(torch.stack, zip(*draws, strict=True))
                squares, scores = (values / exact - 1).square(), (values - exact).abs() / stderrs
                two, three = (f"{(scores <= bound).float().mean():.0%}" for bound in (2, 3))
                overall, worst = f"{squares.mean().sqrt():.1%}", f"{squares.mean(0).max().sqrt():.1%}"
                cells += [overall, two] if outputs is None else [overall, worst, two, three]
            print("| " + " | ".join(cells) + " |", flush=True)


def cost(models, examples):
    print("| model | a plain pass | plain estimate | with `outputs` |\n" + "| --- " * 4 + "|")
    for name in models:
        plain, *estimates = _seconds(*trained(name, 100, examples))
        ratios = " | ".join(f"{seconds / plain:.0f}" for seconds in estimates)
        print(f"| {name} | {plain * 1e3:.1f} ms | {ratios} |")


def _seconds(model, *batch):
    def plain():
        torch.autograd.grad(forward(model, *batch)[0].mean(), list(model.parameters()))

    def estimate(with_outputs):
        losses, logits = forward(model, *batch)
        exgrad.hessians(losses, model).estimate(
            "fro", probes=PROBES, outputs=logits if with_outputs else None
        )

    def once(work, *arguments):
        start = time.process_time()
        work(*arguments)
        return time.process_time() - start

    rounds = [
        (median(once(plain) for _ in range(9)), once(estimate, False), once(estimate, True)) for _ in range(5)
    ]
    return map(median, zip(*rounds, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["error", "cost"], nargs="?", default="error")
    parser.add_argument("--quick", action="store_true", help="one small model, to see that it runs")
    parser.add_argument("--seeds", type=int, default=20, help="estimates for each row of the error table")
    parser.add_argument("--examples", type=int, default=64, help="the batch of the cost table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    models = {"smooth MLP": (0,)} if options.quick else CHECKPOINTS
    if options.table == "error":
        error(models, 2 if options.quick else options.seeds)
    else:
        cost(models, options.examples)
