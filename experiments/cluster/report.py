"""Tables and plots of the sampling experiment."""

import math
from statistics import mean, median

import matplotlib.pyplot as pyplot
from matplotlib import ticker

from experiments.cluster.methods import METHODS

COLORS = dict(zip(METHODS, ["0.35", "tab:green", "tab:orange", "tab:purple", "tab:blue"], strict=True))
STEPS, SECONDS = 0, 1


def to_target(result, method, axis):
    """One figure per seed; infinite where the target was missed."""
    curves = result["races"][method]["curves"]
    return [curve[-1][axis] if curve and curve[-1][2] <= result["target"] else math.inf for curve in curves]


def print_table(title, results, columns, cell):
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, result in results.items():
        print(f"| {name} | {' | '.join(cell(result, column) for column in columns)} |")


def report(results, folder):
    def steps(result, method):
        low, middle, high = (f"{x:g}".replace("inf", "∞") for x in sorted(to_target(result, method, STEPS)))
        return f"{middle} ({low}–{high})"

    def seconds(result, method):
        return f"{median(to_target(result, method, SECONDS)):.1f}".replace("inf", "∞")

    def reduction(result, method):
        return f"{mean(point['reduction'][method] for point in result['checkpoints']):.1f}"

    print_table("variance reduction", results, METHODS[1:], reduction)
    print_table("steps", results, METHODS, steps)
    print_table("seconds", results, METHODS, seconds)
    print_table(
        "learning rate", results, METHODS, lambda result, method: f"{result['races'][method]['rate']:g}"
    )
    plot_curves(results, STEPS, "steps").savefig(folder / "cluster-steps.png", dpi=90)
    plot_curves(results, SECONDS, "seconds, with clustering").savefig(folder / "cluster-seconds.png", dpi=90)


def plot_curves(results, axis, label):
    """For each method, the seed with the median number of steps."""
    figure, panels = pyplot.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
    for panel, (name, result) in zip(panels.T.flat, results.items(), strict=False):
        for method in METHODS:
            steps = to_target(result, method, STEPS)
            curve = result["races"][method]["curves"][steps.index(median(steps))]
            xs, losses = [point[axis] for point in curve], [point[2] for point in curve]
            panel.plot(xs, losses, color=COLORS[method], label=method, linewidth=1.3)
        panel.axhline(result["target"], color="black", linestyle=":", label="target")
        panel.set(title=name, xlabel=label, ylabel="training loss", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        if panel.get_ylim()[1] < 3 * result["target"]:
            panel.set(yscale="linear", ylim=(0.99 * result["target"], 1.2 * result["target"]))
    panels[0, 0].legend(frameon=False)
    return figure
