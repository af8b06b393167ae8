"""A `LevenbergMarquardt` that a release stored goes on as it would have."""

from pathlib import Path

import pytest
import torch

from exgrad.optim import LevenbergMarquardt
from tests.released.least_squares import PROBLEMS


def through_distributed_checkpoint(state, model, folder):
    """It keeps the state by the parameters' names, and asks by default for every entry that today's has."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    names = list(dict(model.named_parameters()))
    by_name = {names[number]: entries for number, entries in state["state"].items()}
    saved = {"state": by_name, "param_groups": [state["param_groups"][0] | {"params": names}]}
    dcp.save(saved, checkpoint_id=folder)
    optimizer = LevenbergMarquardt(model.parameters(), momentum=0.5 * ("0.weight" in names), scaled=False)
    loaded = get_optimizer_state_dict(model, optimizer)
    dcp.load(loaded, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizer, loaded)
    return optimizer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_state_of_e6a0c2d_goes_on_as_it_would_have(name, is_folder, tmp_path):
    stored = torch.load(Path(__file__).parent / "e6a0c2d" / "least_squares.pt", weights_only=True)[name]
    model, residuals = PROBLEMS[name][0]()
    model.load_state_dict(stored["model"])
    if is_folder:
        optimizer = through_distributed_checkpoint(stored["state"], model, tmp_path)
    else:
        optimizer = LevenbergMarquardt(model.parameters())
        optimizer.load_state_dict(stored["state"])
    optimizer.step(residuals)
    optimizer.step(residuals)
    torch.testing.assert_close(model.state_dict(), stored["next"])
