"""Can per-example gradients win? Four ideas against their strongest plain rivals, on images and on text."""

from functools import partial

import torch

from exgrad.optim import ExactAdaGrad
from experiments import quick
from experiments.optim import recipes, tasks
from experiments.optim.study import compare

TASKS = {"images": tasks.images, "text": partial(tasks.text, width=32, depth=1)}
RATE = 2**-6
SIZE = {"steps": 250, "batch_size": 32, "seeds": 5, "evaluations": 1}


def clipping(name, make_task):
    rivals = {"Adam": (torch.optim.Adam, RATE), "batch clipping": (recipes.BatchClippedAdam, RATE)}
    for by in ("loss", "norm"):
        for quantile in (0.5, 0.9):
            rivals[f"by {by}, {quantile}"] = partial(recipes.ClippedAdam, by=by, quantile=quantile), RATE
    compare(f"clipping-{name}", make_task(corrupt=0.1), rivals, **SIZE)


def shrinking(name, make_task):
    rivals = {
        "Adam": (torch.optim.Adam, RATE),
        "noise from batches": (partial(recipes.ShrunkAdam, per_example=False), 2 * RATE),
        "noise from examples": (partial(recipes.ShrunkAdam, per_example=True), 2 * RATE),
    }
    compare(f"shrinking-{name}", make_task(), rivals, **SIZE)


def growing(name, make_task):
    """All rivals get the same examples and the same number of updates."""
    task = make_task()
    steps = quick.either(500, 2)
    updates = max(2, steps // 5)
    scales = recipes.noise_scales(task, rate=RATE, updates=updates, batch_size=80)
    print(f"\nThe noise scale on {name}:", scales[:: max(1, updates // 10)].round().tolist())
    shapes = {
        "constant": torch.ones(updates),
        "linear ramp": torch.arange(1.0, updates + 1),
        "noise scale": scales,
        "its root": scales.sqrt(),
    }
    rivals = {key: (partial(recipes.GrowingAdam, sizes=shapes[key], steps=steps), RATE) for key in shapes}
    compare(f"growing-{name}", task, rivals, **SIZE | {"steps": steps, "batch_size": 16})


def carrying(name, make_task):
    """The large batch's search starts from the small one's best rate, and so tells what keeping it costs."""
    makers = {"Adagrad": torch.optim.Adagrad, "exact": ExactAdaGrad, "carrying": recipes.CarryingAdaGrad}
    rates = dict.fromkeys(makers, 2**-3) | {"Adam": RATE}
    makers["Adam"] = torch.optim.Adam
    for batch_size, steps, seeds in ((8, 300, 3), (128, 60, 8)):
        rivals = {key: (makers[key], rates[key]) for key in makers}
        size = SIZE | {"steps": steps, "batch_size": batch_size, "seeds": seeds}
        result = compare(f"carrying-{name}-{batch_size}", make_task(), rivals, **size)
        rates = result.table["rate"]
    for key, tried in result.search.groupby("name"):
        kept = tried.set_index("rate")["loss"][rivals[key][1]]
        print(f"{key}: the small batch's rate raises the loss by {kept / tried['loss'].min() - 1:.1%}")


def on_each_task(idea):
    for name in quick.either(TASKS, ["text"]):
        idea(name, TASKS[name])


if __name__ == "__main__":
    ideas = clipping, shrinking, growing, carrying
    quick.run_parts(__doc__, {idea.__name__: partial(on_each_task, idea) for idea in ideas})
