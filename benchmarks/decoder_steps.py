"""The time of a step of each rival in the language model study, over that of AdamW."""

import argparse
import statistics
import time

import torch

from experiments.optim.language_model import SIZES, MuonWithAdamW, rivals
from experiments.optim.tasks import text


def stepper(task, make, batch_size):
    model = task["make_model"]()
    keywords = {"model": model} if make is MuonWithAdamW else {}
    optimizer = make(model.parameters(), lr=1e-4, **keywords)
    inputs, labels = (part[:batch_size] for part in task["train"])

    def seconds():
        started = time.perf_counter()
        optimizer.zero_grad()
        losses = task["loss"](model(inputs), labels)
        if hasattr(optimizer, "backward"):
            optimizer.backward(losses)
        else:
            losses.mean().backward()
        optimizer.step()
        return time.perf_counter() - started

    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round on a toy model")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    task = text(width=112, depth=2)
    for size in SIZES.values():
        steps = {name: stepper(task, make, size["batch_size"]) for name, (make, _) in rivals(False).items()}
        rounds = [{name: step() for name, step in steps.items()} for _ in range(3 if quick else 13)][2:]
        medians = {name: statistics.median(times[name] for times in rounds) for name in steps}
        for name, median in medians.items():
            print(
                f"batch {size['batch_size']}, {name}: {1e3 * median:.1f} ms, {median / medians['AdamW']:.2f}"
            )
