"""The table of errors, and the plot in docs/images."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from experiments.least_squares.methods import METHODS
from experiments.least_squares.problems import PROBLEMS

IMAGES = Path(__file__).parents[2] / "docs" / "images"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


SECONDS, STEPS, ERROR = range(3)


def print_errors(results):
    rows = []
    for name, by_method in results.items():
        errors = [[curve[-1][ERROR] for curve in curves] for curves in by_method.values()]
        ours, *rivals = np.median(errors, axis=1)
        cells = [f"{np.median(three):.1e} ({min(three):.1e} to {max(three):.1e})" for three in errors]
        rows.append([name, PROBLEMS[name].seconds, *cells, f"{float(f'{min(rivals) / ours:.2g}'):,.0f}"])
    print_table(["problem", "seconds", *METHODS, "best rival over Levenberg-Marquardt"], rows)


def plot(results):
    figure, panels = plt.subplots(1, len(results), figsize=(12, 3.6), layout="constrained", sharey=True)
    for (name, by_method), panel in zip(results.items(), panels, strict=True):
        seconds = np.linspace(0, PROBLEMS[name].seconds, 100)
        for method, curves in by_method.items():
            tables = [np.array(curve) for curve in curves]
            errors = np.exp([np.interp(seconds, t[:, SECONDS], np.log(t[:, ERROR])) for t in tables])
            panel.semilogy(seconds, np.median(errors, axis=0), label=method)
            panel.fill_between(seconds, errors.min(0), errors.max(0), alpha=0.2)
        panel.set(title=name, xlabel="seconds")
        panel.grid(alpha=0.25)
    panels[0].set(ylabel="relative L2 error", ylim=(1e-9, 3))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(IMAGES / "least-squares.png", dpi=90)
