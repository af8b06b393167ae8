"""Sharpness against non-uniformity: which minima SGD finds, which it leaves, and how they generalise.

python -m experiments.sharpness.escape
"""

import json
from dataclasses import asdict
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from exgrad import sharpness
from experiments import quick
from experiments.sharpness import minima
from experiments.sharpness.minima import BATCH_SIZES, N_EXAMPLES, RATES, SEEDS, TRIAL_BATCH_SIZES
from experiments.sharpness.task import IMAGES, RUNS, examples, loss_and_accuracy, squared_error

# Wide enough that the minima's small negative eigenvalues do not decide the radius test.
RADIUS_TOL = 0.01
MEASURES = ("sharpness", "non-uniformity", "trace", "rise", "adaptive rise", "noise scale")


def cached(name, compute):
    path = RUNS / "minima" / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def measure(model, train, test):
    options = {"loss": squared_error, "chunk_size": N_EXAMPLES}
    (train_loss, _), (test_loss, accuracy) = loss_and_accuracy(model, train), loss_and_accuracy(model, test)
    return {
        "sharpness": sharpness.top_eigenvalue(model, train, **options),
        "non-uniformity": sharpness.non_uniformity(model, train, **options),
        "trace": sharpness.hessian_trace(model, train, **options).value,
        "rise": sharpness.worst_case_rise(model, train, radius=0.05, **options),
        "adaptive rise": sharpness.worst_case_rise(model, train, radius=0.5, adaptive=True, **options),
        "noise scale": sharpness.gradient_noise_scale(model, train, unbiased=False, **options),
        "gap": test_loss - train_loss,
        "test accuracy": accuracy,
    }


def certify(model, train, batch_size):
    options = {"loss": squared_error, "chunk_size": N_EXAMPLES, "tol": RADIUS_TOL, "rtol": 1e-3}
    return asdict(sharpness.stability(model, train, lr=1, batch_size=batch_size, **options))


def collect():
    """One row per minimum, and one per trial of another setting from it."""
    train, test = examples("train", N_EXAMPLES, pool=2), examples("test", 10_000, pool=2)
    found, trials = [], []
    for seed, lr, batch_size in product(SEEDS, RATES, BATCH_SIZES):
        model, escapes = minima.find_minimum(train, lr, batch_size, seed)
        if model is None:
            print(f"Rate {lr} with batch {batch_size} and seed {seed} did not fit the data.")
            continue
        name = f"lr{lr}-batch{batch_size}-seed{seed}"
        row = cached(name, partial(measure, model, train, test))
        found.append({**row, "lr": lr, "batch": batch_size, "seed": seed})
        for (trial_lr, trial_batch), escaped in escapes.items():
            radius = cached(f"{name}-at{trial_batch}", partial(certify, model, train, trial_batch))
            trials.append({**radius, **row, "lr": trial_lr, "batch": trial_batch, "escaped": escaped})
    return pd.DataFrame(found), pd.DataFrame(trials)


def non_uniformity_bound(lr, batch):
    return np.sqrt(batch * (N_EXAMPLES - 1) / np.maximum(N_EXAMPLES - batch, 1e-300)) / lr


def score_predictions(trials):
    too_sharp = trials["sharpness"] > 2 / trials["lr"]
    too_uneven = trials["non-uniformity"] > non_uniformity_bound(trials["lr"], trials["batch"])
    predictions = {
        "sharpness bound": too_sharp,
        "both bounds": too_sharp | too_uneven,
        f"radius with tol={RADIUS_TOL}": trials["lr"] > trials["max_lr"],
    }
    print("| test | trials | passed, stayed | passed, escaped | failed, stayed | failed, escaped | right |")
    for name, fails in predictions.items():
        escaped = trials["escaped"]
        counts = [((fails == a) & (escaped == b)).sum() for a, b in product((False, True), repeat=2)]
        print(f"| {name} | {len(fails)} | {' | '.join(map(str, counts))} | {(fails == escaped).mean():.1%} |")
    lifted = (1 - trials["lr"] * trials["min_eigenvalue"]) ** 2 > 1 + 1e-4
    print(f"A negative eigenvalue alone fails the default tol in {lifted.sum()} of {len(lifted)} trials.")
    print("Smallest eigenvalues:", trials["min_eigenvalue"].agg(["min", "max"]).tolist())


def plot_bounds(found, trials):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for color, (batch, rows) in enumerate(found.groupby("batch")):
        for marker, (lr, same) in zip("os^", rows.groupby("lr"), strict=False):
            left.plot(lr * same["sharpness"], lr * same["non-uniformity"], marker, color=f"C{color}")
        left.plot([], [], color=f"C{color}", linewidth=6, label=f"batch {batch}")
        if batch < N_EXAMPLES:
            left.hlines(non_uniformity_bound(1, batch), 0, 2, color=f"C{color}", linestyle="--")
    for marker, lr in zip("os^", RATES, strict=True):
        left.plot([], [], marker, color="gray", label=f"rate {lr:g}")
    left.axvline(2, color="black", linestyle="--")
    left.set(xlabel="rate × sharpness", ylabel="rate × non-uniformity", xlim=(0, 2.2))
    left.set_ylim(bottom=0)
    left.set_title("Minima that SGD found, and their bounds")
    left.legend(loc="upper left", ncols=2, fontsize="small")

    noisy = trials[trials["batch"] < N_EXAMPLES]
    for escaped, rows in noisy.groupby("escaped"):
        across = rows["non-uniformity"] / non_uniformity_bound(rows["lr"], rows["batch"])
        style = (
            {"marker": "x", "color": "C3", "label": "escaped"} if escaped else {"s": 12, "label": "stayed"}
        )
        right.scatter(rows["lr"] * rows["sharpness"] / 2, across, alpha=0.7, linewidths=1, **style)
    right.axvline(1, color="black", linestyle="--")
    right.axhline(1, color="black", linestyle="--")
    right.set(xscale="log", yscale="log", xlabel="sharpness / its bound", ylabel="non-uniformity / its bound")
    right.set_title(f"Restarts at other rates, batches {TRIAL_BATCH_SIZES[:-1]}")
    right.legend()
    figure.savefig(IMAGES / "sharpness-bounds.png", dpi=100)


def plot_gap(found):
    figure, axes = plt.subplots(2, 3, figsize=(10, 5.5), sharey=True, layout="constrained")
    print("| measure | Kendall's τ with the gap | within each seed |")
    for ax, name in zip(axes.flat, MEASURES, strict=True):
        for batch, rows in found.groupby("batch"):
            ax.plot(rows[name], rows["gap"], "o", label=f"batch {batch}")
        overall = found[name].corr(found["gap"], method="kendall")
        by_seed = [rows[name].corr(rows["gap"], method="kendall") for _, rows in found.groupby("seed")]
        ax.set(xlabel=name, title=f"τ = {overall:.2f}")
        print(f"| {name} | {overall:.2f} | {', '.join(f'{tau:.2f}' for tau in by_seed)} |")
    axes[0, 0].legend(fontsize="small")
    figure.supylabel("test loss − training loss", fontsize="medium")
    figure.savefig(IMAGES / "sharpness-gap.png", dpi=100)


def main():
    quick.parser(__doc__).parse_args()
    found, trials = collect()
    print(found.groupby(["lr", "batch"])[["sharpness", "non-uniformity", "gap", "test accuracy"]].mean())
    too_sharp = found["sharpness"] > 2 / found["lr"]
    too_uneven = found["non-uniformity"] > non_uniformity_bound(found["lr"], found["batch"])
    print(f"{(~too_sharp & ~too_uneven).sum()} of {len(found)} minima lie within their own bounds.")
    score_predictions(trials)
    plot_bounds(found, trials)
    plot_gap(found)


if __name__ == "__main__":
    main()
