"""A `LevenbergMarquardt` that a release stored goes on as it would have."""

from pathlib import Path

import pytest
import torch

from exgrad.optim import LevenbergMarquardt
from tests.released.least_squares import PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_state_of_e6a0c2d_goes_on_as_it_would_have(name):
    stored = torch.load(Path(__file__).parent / "e6a0c2d" / "least_squares.pt", weights_only=True)[name]
    model, residuals = PROBLEMS[name][0]()
    model.load_state_dict(stored["model"])
    optimizer = LevenbergMarquardt(model.parameters())
    optimizer.load_state_dict(stored["state"])
    optimizer.step(residuals)
    optimizer.step(residuals)
    torch.testing.assert_close(model.state_dict(), stored["next"])
