"""The probe is the oracle for what structure concludes, and cached conclusions serve only their own graph."""

import pytest
import torch

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed
from tests.support.owners import check_owners
from tests.zoo import CASES, select
from tests.zoo.registry import Path


@pytest.mark.parametrize("name", select(lambda case: case.path is Path.FAST))
def test_the_probe_confirms_every_owner(name, device):
    model, losses, _ = CASES[name].build(4, CASES[name].dtypes[0], device, coincide=True)
    check_owners(losses, [p for p in model.parameters() if p.requires_grad])


def test_graphs_that_differ_in_one_setting_are_analysed_apart():
    model, x = torch.nn.Linear(4, 4).double(), torch.randn(4, 4).double()
    for dim in (1, 0, 1):
        losses = model(x).softmax(dim).square().sum(1)
        with any_speed():
            g = exgrad.gradients(losses, model)
        assert bool(g.slow_parameters) == (dim == 0)
        oracle.assert_close(g.stack(), oracle.loop(losses, model), 1e-9)
