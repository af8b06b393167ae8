"""`clip` refuses wherever one example can move another's gradient, whichever parameters are asked for."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support.checks import any_speed
from tests.zoo import CASES
from tests.zoo.registry import Kit

MIXED = [name for name in CASES if name.startswith(("mixed_", "contrastive", "batch_norm_training"))]
SEPARATE = [
    *(
        "gpt2_eval",
        "resnet_in_eval_mode",
        "experts_chosen_by_top_k",
        "positions_through_a_network",
        "l2_penalty",
    ),
    *("custom_function_owns_a_parameter", "checkpointed_with_dropout", "recurrent_lstm_dropout"),
]


@pytest.fixture
def k():
    torch.manual_seed(0)
    return Kit(5, torch.float64, "cpu")


def clipped(losses, wrt, **options):
    with any_speed():
        return exgrad.gradients(losses, wrt, **options).clip(1)


def stream_clipped(losses, wrt, bound=1):
    with any_speed(), exgrad.stream(losses, wrt) as g:
        total = g.clip(bound).sum()
    return total.result()


def refused(pattern=""):
    return pytest.raises(exgrad.ExgradError, match=f"bound no example's influence.*{pattern}")


def parts_of(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, parameters[:1], parameters[-1:]


@pytest.mark.parametrize("name", [name for name in MIXED if name != "mixed_behind_a_closed_gate"])
def test_any_part_of_a_model_that_mixes_is_refused(name):
    model, losses, _ = CASES[name].build(5, CASES[name].dtypes[0])
    for wrt in parts_of(model):
        with refused():
            clipped(losses, wrt)


@pytest.mark.parametrize("name", SEPARATE)
def test_any_part_of_a_model_that_does_not_is_clipped(name):
    model, losses, _ = CASES[name].build(4, coincide=True)
    for wrt in parts_of(model):
        assert clipped(losses, wrt).norms().max() <= 1 + 1e-9


@pytest.mark.parametrize("mixing", ["exact", "split"])
@pytest.mark.parametrize("body", ["trained", "left out", "frozen"])
def test_a_head_above_a_batch_norm(k, mixing, body):
    m, x = k.chain(nn.Linear(k.d, 3), nn.BatchNorm1d(3), nn.Linear(3, k.c)), k.vectors()
    m[:2].requires_grad_(body != "frozen")
    wrt = m[2:] if body == "left out" else m
    with any_speed():
        g = exgrad.gradients(k.cross_entropy(m(x)), wrt, mixing=mixing)
    for derived in (g, g[:3], g.select(["2.bias"]), pickle.loads(pickle.dumps(g))):
        with refused(r"model\.eval"):
            derived.clip(1)
    for bound in 1, {name: 1 for name, p in wrt.named_parameters() if p.requires_grad}:
        with refused(r"model\.eval"):
            stream_clipped(k.cross_entropy(m(x)), wrt, bound)
    clipped(k.cross_entropy(m.eval()(x)), wrt, mixing=mixing)


def test_an_instance_norm_does_not_mix(k):
    m = k.chain(nn.Linear(k.d, 3), nn.InstanceNorm1d(k.t, affine=True))
    clipped(m(k.sequences()).sin().sum((1, 2)), m)


@pytest.mark.parametrize("other_tower", ["left out", "frozen", "detached"])
def test_the_advice_on_two_towers_does_not_lead_around_it(k, other_tower):
    m = k.model(left=nn.Linear(k.d, 3), right=nn.Linear(k.d, 3))

    def losses(finish=F.normalize):
        logits = F.normalize(m.left(k.vectors())) @ finish(m.right(k.vectors())).T / 0.1
        return F.cross_entropy(logits, k.arange(k.n), reduction="none")

    with pytest.raises(exgrad.ExgradError, match="clip is refused, whichever parameters"):
        exgrad.gradients(losses(), m, strict=True)
    m.right.requires_grad_(other_tower != "frozen")
    with refused("contrastive"):
        clipped(losses(torch.detach if other_tower == "detached" else F.normalize), m.left, strict=True)


def test_a_frozen_head_with_a_class_for_each_example_is_no_second_tower(k):
    m = k.chain(nn.Linear(k.d, 3), nn.Linear(3, k.n, bias=False).requires_grad_(False))
    clipped(F.cross_entropy(m(k.vectors()), k.arange(k.n), reduction="none"), m)


def test_a_mean_that_all_examples_use(k):
    m = k.model(left=nn.Linear(k.d, 3), right=nn.Linear(k.d, 3))
    losses = (m.left(k.vectors()) - m.right(k.vectors()).mean(0)).square().sum(1)
    for wrt in m, m.left:
        with refused("mean over the batch"):
            clipped(losses, wrt)
        with refused("mean over the batch"):
            stream_clipped(losses, wrt)


def test_the_remedy_where_only_values_keep_examples_apart(k):
    m = k.chain(nn.Linear(k.d, k.d), nn.Linear(k.d, k.c))
    hidden, mask = (
        m[0](k.sequences()).view(1, 1, -1, k.d),
        torch.block_diag(*torch.ones(k.n, k.t, k.t)).bool(),
    )
    losses = m[1](((hidden @ hidden.mT) * mask) @ hidden).view(k.n, -1).square().sum(1)
    with refused("select"):
        clipped(losses, m[1])
    exgrad.gradients(losses, m).select(["1.weight", "1.bias"]).clip(1)
