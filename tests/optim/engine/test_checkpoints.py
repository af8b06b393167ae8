"""torch's hooks on `state_dict`, and `torch.distributed.checkpoint`, work as with torch's own optimizers."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from exgrad import ExgradError
from exgrad.optim import ExactAdaGrad, ExactAdam, LevenbergMarquardt
from tests.optim.problems import EVERY, SIX, assert_same, batches, fresh, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BUILDS = {**EVERY, "LevenbergMarquardt": partial(LevenbergMarquardt, momentum=0.5)}


def run(model, optimizer, data):
    if not isinstance(optimizer, LevenbergMarquardt):
        return train(model, optimizer, data)
    for inputs, _ in data:
        optimizer.step(lambda x=inputs: model(x) - x[:, :3])
    return weights(model)


def states(model, optimizer, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))


def restore(model, optimizer, saved, options=None):
    set_state_dict(
        model,
        optimizer,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=options,
    )


@pytest.mark.parametrize(("name", "flatten"), [*((name, False) for name in BUILDS), ("ExactAdam", True)])
def test_a_distributed_checkpoint_resumes_bit_for_bit(name, flatten, tmp_path):
    data, options = batches(4, dtype=torch.float32), StateDictOptions(flatten_optimizer_state_dict=flatten)
    (model, optimizer), (twin, resumed) = (fresh(BUILDS[name], torch.float32) for _ in range(2))
    run(model, optimizer, data[:2])
    optimizer.param_groups[0]["lr"] /= 2
    dcp.save(states(model, optimizer, options), checkpoint_id=tmp_path)
    loaded = states(twin, resumed, options)
    dcp.load(loaded, checkpoint_id=tmp_path)
    restore(twin, resumed, loaded, options)
    assert_same(run(twin, resumed, data[2:]), run(model, optimizer, data[2:]))


@pytest.mark.parametrize("name", BUILDS)
def test_asking_for_the_state_before_training_changes_nothing(name):
    model, optimizer = fresh(BUILDS[name])
    states(model, optimizer)
    assert_same(run(model, optimizer, batches(2)), run(*fresh(BUILDS[name]), batches(2)))


def test_a_distributed_checkpoint_of_another_method_is_refused():
    with pytest.raises(ExgradError, match="state of ExactAdam"):
        restore(*fresh(ExactAdaGrad), states(*fresh(ExactAdam)))


@pytest.mark.filterwarnings("ignore:Rounding error")
@pytest.mark.parametrize("build", SIX.values())
def test_hooks_see_and_decide_what_is_stored_and_loaded(build):
    (model, optimizer), (_, resumed) = fresh(build, torch.bfloat16), fresh(build, torch.bfloat16)
    train(model, optimizer, batches(2, dtype=torch.bfloat16))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    resumed.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    seen = []
    resumed.register_load_state_dict_post_hook(lambda loaded: seen.extend(map(dict, loaded.state.values())))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(seen, list(optimizer.state.values()))


def test_a_pre_hook_can_change_the_state():
    model, optimizer = fresh(ExactAdaGrad)
    train(model, optimizer, batches(1))
    halve = lambda state: {key: {"sum": entry["sum"] / 2} for key, entry in state.items()}  # noqa: E731
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved | {"state": halve(saved["state"])})
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], halve(saved["state"]))
