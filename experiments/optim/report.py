"""Print the tables, and draw the plot in docs/images, from the stored runs of the matrix methods."""

from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import NullFormatter, ScalarFormatter

from experiments.optim.compare import BATCH_SIZES, cells, result
from experiments.optim.runs import Runs
from experiments.optim.tasks import MODELS
from experiments.optim.training import METHODS, RUNS

IMAGES = Path(__file__).parents[2] / "docs" / "images"
CONTROLS = {"sgd/batch": "0.65", "adam/batch": "0.1"}
FISHERS = [*(method for method in METHODS if method.startswith(("natural", "kfac"))), *CONTROLS]
STEP, SECONDS, LOSS = range(3)


def style(method):
    if method in CONTROLS:
        return {"color": CONTROLS[method], "linestyle": ":"}
    family, variant = method.split("/")
    shade = ["exact", "sampled", "empirical", "improved"].index(variant)
    return {"color": f"C{shade}", "linestyle": "-" if family == "natural" else "--"}


def final_losses(found):
    return np.array([curve[-1][LOSS] for curve in found["curves"]])


def mean_curve(found):
    length = min(map(len, found["curves"]))
    return np.mean([curve[:length] for curve in found["curves"]], axis=0)


def cell(found):
    losses = final_losses(found)
    if not np.isfinite(losses).all():
        return f"{np.isinf(losses).sum()} of {len(losses)} diverged"
    return f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}" + ("" if found["bracketed"] else " †")


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def print_forms(results):
    rows = []
    for family, size, task in product(("shampoo", "full"), BATCH_SIZES, MODELS):
        if (task, f"{family}/exact", size) in results:
            batch, exact = (results[task, f"{family}/{form}", size] for form in ("batch", "exact"))
            cost = mean_curve(exact)[-1, SECONDS] / mean_curve(batch)[-1, SECONDS]
            rates = f"{batch['lr']:.2g} / {exact['lr']:.2g}"
            rows.append([family, size, task, rates, cell(batch), cell(exact), f"{cost:.1f}"])
    print_table(["method", "batch", "task", "rates", "batch form", "exact form", "time ratio"], rows)


def print_fishers(results):
    for size in BATCH_SIZES:
        rows = []
        for method in FISHERS:
            found = [results.get((task, method, size)) for task in MODELS]
            texts = [
                f"{cell(one)} ({mean_curve(one)[-1, SECONDS]:.2g} s)" if one else "not run" for one in found
            ]
            rows.append([method, *texts])
        print_table([f"batch {size}", *MODELS], rows)


def plot(results):
    figure, panels = plt.subplots(len(BATCH_SIZES), len(MODELS), figsize=(12, 8), layout="constrained")
    lines = {}
    for size, row in zip(BATCH_SIZES, panels, strict=True):
        for task, panel in zip(MODELS, row, strict=True):
            present = [method for method in FISHERS if (task, method, size) in results]
            if set(present) <= set(CONTROLS):
                panel.set_axis_off()
                continue
            for method in present:
                curve = mean_curve(results[task, method, size])
                (lines[method],) = panel.plot(curve[:, STEP], curve[:, LOSS], **style(method))
            panel.set(title=f"{task}, batch {size}", yscale="log")
            lowest = min(np.nanmin(line.get_ydata()) for line in panel.lines)
            panel.set_yticks([0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2])
            panel.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            panel.set_ylim(0.9 * lowest, 2.5)
            panel.grid(alpha=0.25)
    figure.supxlabel("steps")
    figure.supylabel("test loss, mean of three seeds")
    figure.legend(
        lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False, fontsize=9
    )
    figure.savefig(IMAGES / "optim-fishers-steps.png", dpi=80)


def main():
    runs = Runs(RUNS, frozen=True)
    results = {key: result(runs, *key) for key in cells()}
    print_forms(results)
    print_fishers(results)
    plot(results)


if __name__ == "__main__":
    main()
