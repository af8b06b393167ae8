"""How close `estimate("fro")` comes to the exact norms of true Hessians, how often its error bars hold, and its cost.

python -m experiments.curvature.norms error
python -m experiments.curvature.norms cost
"""

import argparse
import time
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

import exgrad
from experiments.datasets import digits
from experiments.small_tasks import LanguageModel, text

PROBES, TRAINING_ROWS = 16, 1500


def cnn():
    convolutions = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(512, 48), nn.ReLU(), nn.Linear(48, 10)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *convolutions, nn.MaxPool2d(2), *head)


class Transformer(nn.Module):
    """Two blocks, with an image's rows as tokens."""

    def __init__(self, width=32):
        super().__init__()
        self.embed, self.head = nn.Linear(8, width), nn.Linear(width, 10)
        self.position = nn.Parameter(torch.randn(8, width) / 10)
        blocks = (
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True) for _ in "12"
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, images):
        return self.head(self.blocks(self.embed(images.view(-1, 8, 8)) + self.position).mean(1))


MODELS = {
    "CNN": (cnn, digits, (0, 100, 400)),
    "Transformer": (Transformer, digits, (0, 100, 400)),
    "language model": (LanguageModel, lambda: text()["train"], (400,)),
}


def forward(model, inputs, labels):
    logits = model(inputs)
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return losses.view(len(labels), -1).mean(1), logits


def trained(name, steps, examples):
    """The model after so many steps of Adam, and a batch of which it has seen half."""
    build, load, _ = MODELS[name]
    torch.manual_seed(0)
    model, (inputs, labels) = build(), load()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(TRAINING_ROWS, (steps, 32)):
        optimizer.zero_grad()
        forward(model, inputs[rows], labels[rows])[0].mean().backward()
        optimizer.step()
    rows = slice(TRAINING_ROWS - examples // 2, TRAINING_ROWS + examples // 2)
    return model, inputs[rows], labels[rows]


def error(seeds):
    print(
        "| model | steps | passes if exact | plain: error | within 2 stderr "
        "| `outputs`: error | worst example | within 2 stderr | within 3 |"
    )
    print("| --- " * 9 + "|")
    for name, (*_, checkpoints) in MODELS.items():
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


def cost(examples):
    print("| model | a plain pass | plain estimate | with `outputs` |\n" + "| --- " * 4 + "|")
    for name in MODELS:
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
    parser.add_argument("table", choices=["error", "cost"])
    parser.add_argument("--seeds", type=int, default=20, help="estimates for each row of the error table")
    parser.add_argument("--examples", type=int, default=64, help="the batch of the cost table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    error(options.seeds) if options.table == "error" else cost(options.examples)
