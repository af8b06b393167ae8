"""Print the tables of the runs to convergence, and draw their plot in docs/images."""

import matplotlib.pyplot as plt
import numpy as np

from experiments.optim.convergence import METHODS, RUNS, result, twice_as_long
from experiments.optim.convergence_tasks import TASKS
from experiments.optim.report import IMAGES, print_table
from experiments.optim.runs import Runs


def finals(curves, split):
    return np.array([curve[-1][split] for curve in curves])


def print_losses(task, results):
    rows = []
    for method, found in results.items():
        rows.append([method])
        for size in TASKS[task].steps:
            train, test = (finals(found["curves"][size], split) for split in ("train", "test"))
            rate = 2.0 ** found["exponents"][size]
            rows[-1] += [f"{rate:.2g}", f"{train.mean():.3f}", f"{test.mean():.3f} ± {test.std(ddof=1):.3f}"]
    columns = [name for size in TASKS[task].steps for name in (f"batch {size}: rate", "training", "test")]
    print_table([task, *columns], rows)


def print_transfer(results):
    rows = [[method] for method in METHODS]
    for task, by_method in results.items():
        small, large = TASKS[task].steps
        for row, found in zip(rows, by_method.values(), strict=True):
            best = found["curves"][large][0][-1]["validation"]
            row.append(f"{2.0 ** (found['exponents'][large] - found['exponents'][small]):g}")
            row += [f"{curve[-1]['validation'] / best - 1:+.1%}" for curve in found["carried"]]
    columns = [name for task in results for name in (f"{task}: best ratio", "same rate", "4 x the rate")]
    print_table(["method", *columns], rows)


def print_lengths(runs, results):
    rows = []
    for task in TASKS:
        for size, steps in TASKS[task].steps.items():
            ends = results[task]["Adam"]["curves"][size][0][-1], twice_as_long(runs, task, size)[-1]
            epochs = steps * size / len(TASKS[task].splits()["train"][1])
            pairs = (" / ".join(f"{end[split]:.3f}" for end in ends) for split in ("train", "validation"))
            rows.append([task, size, f"{steps:,}", f"{epochs:.0f}", *pairs])
    print_table(["task", "batch", "steps", "epochs", "training loss", "validation loss"], rows)


def plot(results):
    figure, panels = plt.subplots(len(TASKS), 2, figsize=(10, 6.5), layout="constrained")
    for (task, by_method), row in zip(results.items(), panels, strict=True):
        for size, panel in zip(TASKS[task].steps, row, strict=True):
            for method, found in by_method.items():
                curves = found["curves"][size]
                losses = np.mean([[point["validation"] for point in curve] for curve in curves], axis=0)
                style = "-" if method.startswith("Exact") else "--"
                panel.plot([point["step"] for point in curves[0]], losses, style, label=method)
            panel.set_title(f"{task}, batch {size}")
            panel.grid(alpha=0.25)
    figure.supxlabel("steps")
    figure.supylabel("validation loss, mean of three seeds")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(IMAGES / "optim-convergence.png", dpi=80)


def main():
    runs = Runs(RUNS, frozen=True)
    results = {task: {method: result(runs, task, method) for method in METHODS} for task in TASKS}
    for task, by_method in results.items():
        print_losses(task, by_method)
    print_transfer(results)
    print_lengths(runs, results)
    plot(results)


if __name__ == "__main__":
    main()
