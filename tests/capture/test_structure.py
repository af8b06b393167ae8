"""The probe is the oracle for what structure concludes, and cached conclusions serve only their own graph."""

import pytest
import torch

import exgrad
from exgrad.capture import Capture, Options
from exgrad.graph.calls import no_side_effects
from exgrad.ownership.owners import NOBODY, spelled_out
from tests import oracle
from tests.core.checks import any_speed
from tests.zoo import CASES, select


@pytest.mark.parametrize("name", select(lambda case: case.one_pass))
def test_the_probe_confirms_every_stride(name, device):
    model, losses, _ = CASES[name].build(4, CASES[name].dtypes[0], device, coincide=True)
    capture = no_side_effects(Capture)([losses], [1], 4, [p for p in model.parameters() if p.requires_grad])
    unowned = {link.vertex for link, state in capture.states.items() if not isinstance(state, int)}
    owned = {link.vertex for link in capture.states} - unowned
    verdicts = no_side_effects(capture.probe)(capture.seeded([torch.ones_like(losses)]), Options(), owned)
    assert verdicts.owners and verdicts.owned == owned
    for link, found in verdicts.owners.items():
        expected = spelled_out(capture.states[link], found.shape, 4, device)
        assert ((found == expected) | (found == NOBODY)).all(), capture.graph.nodes[link.vertex].name


def test_graphs_that_differ_in_one_setting_are_analysed_apart():
    model, x = torch.nn.Linear(4, 4).double(), torch.randn(4, 4).double()
    for dim in (1, 0, 1):
        losses = model(x).softmax(dim).square().sum(1)
        with any_speed():
            g = exgrad.gradients(losses, model)
        assert bool(g.slow_parameters) == (dim == 0)
        oracle.assert_close(g.stack(), oracle.loop(losses, model), 1e-9)
