"""The states of `LevenbergMarquardt` that a release stores. To keep them, run this file with that release installed:

python tests/released/least_squares.py tests/released/NAME
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

from exgrad.optim import LevenbergMarquardt


def network():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    nn.utils.vector_to_parameters(torch.randn(13, generator=generator).double(), model.parameters())
    x = torch.randn(24, 2, generator=generator).double()
    return model, lambda: model(x)[:, 0] - x.prod(1)


def decay():
    """Its parameters differ in size, so its steps show how they are damped."""
    model = nn.ParameterList([torch.tensor([500, 1e-3], dtype=torch.float64)])
    t = torch.linspace(0, 800, 12, dtype=torch.float64)
    return model, lambda: model[0][0] * (-model[0][1] * t).exp() - 240 * (-0.004 * t).exp()


PROBLEMS = {"network": (network, {"momentum": 0.5}), "decay": (decay, {})}


def stored_states():
    """Each state, with the weights that the release's next two steps gave."""
    stored = {}
    for name, (build, options) in PROBLEMS.items():
        model, residuals = build()
        optimizer = LevenbergMarquardt(model.parameters(), **options)
        optimizer.step(residuals)
        stored[name] = copy.deepcopy({"model": model.state_dict(), "state": optimizer.state_dict()})
        optimizer.step(residuals)
        optimizer.step(residuals)
        stored[name]["next"] = model.state_dict()
    return stored


if __name__ == "__main__":
    torch.save(stored_states(), Path(sys.argv[1]) / "least_squares.pt")
