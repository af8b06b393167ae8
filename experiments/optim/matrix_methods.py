"""Shampoo, full-matrix AdaGrad, natural gradient and K-FAC over 100 steps, beside Adam and SGD."""

from functools import partial

import torch
from torch import nn

from exgrad.optim import KFAC, ExactShampoo, FullMatrixAdaGrad, NaturalGradient
from experiments import quick
from experiments.datasets import digits
from experiments.optim.study import compare
from experiments.optim.tasks import images

RIVALS = {
    "Adam": (torch.optim.Adam, 2**-5),
    "SGD": (torch.optim.SGD, 2**-1),
    "Shampoo, batch": (partial(ExactShampoo, per_example=False), 2**-1),
    "Shampoo, exact": (ExactShampoo, 2**-2),
    **{f"K-FAC, {fisher}": (partial(KFAC, fisher=fisher), 2**-2) for fisher in ("exact", "empirical")},
    **{
        f"natural, {fisher}": (partial(NaturalGradient, fisher=fisher), 1)
        for fisher in ("exact", "sampled", "empirical", "improved")
    },
}
FULL_MATRIX = {
    "full matrix, batch": (partial(FullMatrixAdaGrad, per_example=False), 1),
    "full matrix, exact": (FullMatrixAdaGrad, 2**-2),
}


def small_digits():
    """Few enough parameters to decompose their whole matrix at each step."""
    inputs, labels = digits()
    inputs = nn.functional.avg_pool2d(inputs.view(-1, 1, 8, 8), 2).flatten(1)
    inputs = (inputs - inputs.mean()) / inputs.std()
    train, validation = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).split(1200)
    return {
        "make_model": lambda: nn.Sequential(nn.Linear(16, 10), nn.Tanh(), nn.Linear(10, 10)),
        "train": (inputs[train], labels[train]),
        "validation": (inputs[validation], labels[validation]),
    }


def study(name, make_task, rivals):
    compare(f"matrix-{name}", make_task(), rivals, steps=100, batch_size=32, evaluations=2)


if __name__ == "__main__":
    parts = {"digits": (small_digits, RIVALS | FULL_MATRIX), "images": (images, RIVALS)}
    quick.run_parts(__doc__, {name: partial(study, name, *part) for name, part in parts.items()})
