"""One operation at a time: with the examples along each axis of its result, and on a parameter alone."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import exgrad
from exgrad.ownership.node_probe import NodeProbe
from tests.support import oracle
from tests.support.checks import any_speed, check_curvature, check_gradients, count_passes
from tests.support.operations import OPERATIONS
from tests.support.plain_matrices import hessians

pytestmark = pytest.mark.usefixtures("seeded_float64")

# Torch has no second derivative of these to compare with: it is missing, infinite, or wrong where δ is zero.
NO_REFERENCE = {"hardsigmoid", "cdist", "multi_margin", "root_of_clamp", "root_of_relu", "logcumsumexp(-1)"}
# These have no axis map, or mix the entries along every axis.
ALWAYS_PROBED = {
    *(
        "grid_sample",
        "assign",
        "fill_with_tensor",
        "remainder",
        "layer_norm",
        "rms_norm",
        "frozen_batch_norm",
    ),
    *("own_kernel", "addr", "bilinear", "cdist", "solve", "mse_mean", "multi_margin", "median"),
    *("roll_flat", "im2col", "index_put", "diagonal"),
}


def losses_along_each_axis(name, weight):
    outputs = OPERATIONS[name]((torch.randn(81, 3) @ weight).view(3, 3, 3, 3))
    outputs = outputs * torch.randn_like(outputs)
    axes = [axis for axis, size in enumerate(outputs.shape) if size == 3]
    return [outputs.movedim(axis, 0).reshape(3, -1).sum(1) for axis in axes]


@pytest.mark.parametrize("name", OPERATIONS)
def test_examples_along_any_axis(name, monkeypatch):
    """The probes would find the same values, so it counts the axes along which none is needed."""
    weight, probed = torch.randn(3, requires_grad=True), []
    monkeypatch.setattr(
        NodeProbe, "owners", lambda *args, owners=NodeProbe.owners: probes.append(1) or owners(*args)
    )
    for losses in losses_along_each_axis(name, weight):
        expected, probes, passes = oracle.loop(losses, [weight]), [], count_passes(losses)
        with any_speed():
            oracle.assert_close(exgrad.grad(losses, [weight]), expected, 1e-9)
        probed.append(bool(probes) or len(passes) > 1)
    if name.partition("(")[0] not in ALWAYS_PROBED:
        assert sum(probed) <= (1 if name.endswith(")") else len(probed) - 1)


@pytest.mark.parametrize(
    "name",
    [name for name in OPERATIONS if name not in NO_REFERENCE and not name.endswith(("0)", "3)"))],
)
def test_hessians(name):
    wrt = {"weight": torch.randn(3, requires_grad=True)}
    with sdpa_kernel(SDPBackend.MATH):
        losses = losses_along_each_axis(name, wrt["weight"])[0].square()
    try:
        expected = hessians(losses, wrt)
    except RuntimeError as error:
        if "grid_sampler_2d_backward is not implemented" not in str(error):
            raise
        pytest.skip("This release of torch has no second derivative to compare with.")
    with any_speed():
        check_curvature(exgrad.hessians(losses, wrt), expected, wrt, 1e-8)


@pytest.mark.parametrize("name", OPERATIONS)
def test_on_a_parameter(name):
    wrt = {"parameter": torch.randn(3, 3, 3, 3, requires_grad=True)}
    weight = OPERATIONS[name](wrt["parameter"])
    weight = weight.reshape(-1, weight.shape[-1])
    losses = (torch.randn(4, 2, len(weight)) @ weight).tanh().sum((1, 2))
    with any_speed():
        check_gradients(exgrad.gradients(losses, wrt), oracle.loop(losses, wrt), wrt, 1e-9)
