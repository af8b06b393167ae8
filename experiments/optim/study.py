"""A comparison as the studies run it: resumed from a folder, printed against the first rival, and drawn."""

from pathlib import Path

import torch

import exgrad
from experiments import quick

RUNS = Path(__file__).parent / "runs"


def compare(title, task, rivals, **settings):
    """`rivals` maps a name to the maker of an optimizer, and the rate at which its search starts."""
    torch.set_num_threads(1)
    settings["first_rates"] = {name: rate for name, (_, rate) in rivals.items()}
    settings |= quick.either(
        {"folder": RUNS / title}, {"steps": 2, "seeds": 1, "evaluations": 1, "progress": False}
    )
    makers = {name: make for name, (make, _) in rivals.items()}
    result = exgrad.optim.compare(**task, optimizers=makers, **settings)
    print(f"\n{title}\n{result}\n{result.against(next(iter(rivals))).round(4)}", flush=True)
    if not quick.ON:
        result.plot().savefig(RUNS / title / "figure.png", dpi=80)
    return result
