"""On a torch newer than any that we have tried, a rule that has gone wrong is dropped before it serves."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import exgrad
from exgrad.first_order import self_check
from exgrad.graph import releases
from exgrad.graph.graph import forget_topologies
from exgrad.ops import OPS
from tests.support import oracle


@pytest.fixture(autouse=True)
def a_newer_torch(monkeypatch):
    known = dict(OPS)
    monkeypatch.setattr(releases, "NEWEST_TRIED", (2, 0))
    monkeypatch.setattr(self_check, "_tried", set())
    yield
    OPS.update(known)
    forget_topologies()


def problem():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Conv1d(2, 2, 2))
    return model(torch.randn(5, 2, 3)).square().sum((1, 2)), model


def test_sound_rules_stay_and_the_random_state_is_untouched():
    known, arguments, state = dict(OPS), problem(), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        exgrad.gradients(*arguments)
    assert known == OPS and self_check._tried == {"cpu"} and torch.equal(state, torch.get_rng_state())


def renamed(rule):
    return lambda use: use.saved("an_attribute_that_is_gone")


def of_another_meaning(rule):
    return lambda use: rule(replace(use, deltas=[2 * use.delta, *use.deltas[1:]]))


@pytest.mark.parametrize("change", [renamed, of_another_meaning])
@pytest.mark.parametrize("op_type", ["Convolution", "NativeLayerNorm"])
def test_a_rule_that_went_wrong_is_dropped(op_type, change):
    OPS[op_type] = replace(OPS[op_type], rule=change(OPS[op_type].rule))
    losses, model = problem()
    with pytest.warns(exgrad.SlowPathWarning) as caught:
        found = exgrad.grad(losses, model)
    assert f"its rules for {op_type} disagree" in str(caught[0].message)
    oracle.assert_close(found, oracle.loop(losses, model), 1e-4)
