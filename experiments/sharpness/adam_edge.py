"""Full-batch Adam holds its preconditioned sharpness at 2(1 + β₁)/((1 − β₁)·rate), as Cohen et al. (2022) found.

python -m experiments.sharpness.adam_edge
"""

import argparse
from statistics import median

import matplotlib.pyplot as plt
import torch
from torch import nn

from exgrad.sharpness import top_eigenvalue
from experiments.datasets import digits
from experiments.sharpness.task import IMAGES, squared_error

SETTINGS = (0.9, 1e-3), (0.9, 3e-3), (0.9, 1e-2), (0.5, 1e-3)  # β₁ and the rate
EXAMPLES, MEASUREMENTS = 500, 30


def edge(beta, lr):
    return 2 * (1 + beta) / ((1 - beta) * lr)


def history(beta, lr, steps, measurements):
    """Rows of the step, the loss, the preconditioned sharpness and the plain one."""
    inputs, labels = digits()
    data = inputs[:EXAMPLES], nn.functional.one_hot(labels[:EXAMPLES]).float()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer, rows = torch.optim.Adam(model.parameters(), lr, (beta, 0.999)), []
    options = {"loss": squared_error, "chunk_size": EXAMPLES, "rtol": 0.01}
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = squared_error(model(data[0]), data[1]).mean()
        loss.backward()
        optimizer.step()
        if step % (steps // measurements) == 0:
            both = [top_eigenvalue(model, data, optimizer=chosen, **options) for chosen in (optimizer, None)]
            rows.append((step, loss.item(), *both))
    return rows


def plot(histories):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for (beta, lr), rows in histories.items():
        steps, _, preconditioned, plain = zip(*rows, strict=True)
        (line,) = left.semilogy(steps, preconditioned, ".-", label=f"β₁ = {beta}, rate {lr:g}")
        left.axhline(edge(beta, lr), color=line.get_color(), linestyle=":")
        right.plot(steps, plain, ".-")
    left.set(xlabel="step", title="Preconditioned sharpness, and each run's edge (dotted)")
    right.set(xlabel="step", title="Plain sharpness", ylim=0)
    right.legend(*left.get_legend_handles_labels(), fontsize="small")
    figure.savefig(IMAGES / "sharpness-adam.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--quick", action="store_true", help="a few steps of one run, and no figure")
    options, histories = parser.parse_args(), {}
    torch.set_num_threads(1)
    print("| β₁ | rate | final loss | the edge x rate | measured x rate: median | range | plain sharpness |")
    for beta, lr in SETTINGS[:1] if options.quick else SETTINGS:
        rows = history(beta, lr, *((20, 2) if options.quick else (options.steps, MEASUREMENTS)))
        histories[beta, lr] = rows
        late = [row[2] * lr for row in rows[len(rows) // 2 :]]
        print(
            f"| {beta} | {lr:g} | {rows[-1][1]:.1e} | {edge(beta, lr) * lr:.0f} | {median(late):.1f} "
            f"| {min(late):.1f} to {max(late):.1f} | {rows[-1][3]:.2f} |",
            flush=True,
        )
    if not options.quick:
        plot(histories)


if __name__ == "__main__":
    main()
