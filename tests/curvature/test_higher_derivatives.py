"""Where torch's own higher derivatives are missing or wrong, against finite differences or a written-out form."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import exgrad
from exgrad.graph.releases import RELEASE
from tests.support import oracle
from tests.support.checks import any_speed, check_curvature, check_gradients, noise
from tests.support.oracle import assert_close

NORMS = {
    "layer": lambda h, m: F.layer_norm(h, (3,), m.gain, m.shift),
    "layer, two axes": lambda h, m: F.layer_norm(h, (3, 3)),
    "instance": lambda h, m: F.instance_norm(h, weight=m.gain, bias=m.shift),
    "batch": lambda h, m: F.batch_norm(h, None, None, m.gain, m.shift, training=True),
    "batch, vectors": lambda h, m: F.batch_norm(h[:, 0], None, None, training=True),
}
SOUND_NORMS = {
    "group": lambda h, m: F.group_norm(h, 1, m.gain, m.shift),
    "rms": lambda h, m: F.rms_norm(h, (3,), m.gain),
    "written out": lambda h, m: (h - h.mean(2, True)) / (h.var(2, keepdim=True) + 1e-5).sqrt(),
    "running statistics": lambda h, m: F.batch_norm(h, h.new_zeros(3), h.new_ones(3), m.gain, m.shift),
}


def by_the_inputs(m, x, norm, order, activation=torch.tanh):
    """Each example's squared derivative of that order."""
    x = x.clone().requires_grad_()
    hidden = activation(norm((x @ m.w).view(-1, 3, 3), m)).flatten(1)
    value = hidden @ noise(x, hidden.shape[1])
    for _ in range(order):
        value = torch.autograd.grad((value * (1 + noise(x, len(x)) ** 2)).sum(), x, create_graph=True)[0][
            :, 0
        ]
    return value.square()


def difference(m, direction, function, step=1e-6):
    values = []
    for move in (step, -2 * step, step):
        with torch.no_grad():
            for name, part in oracle.unflatten(direction, m).items():
                getattr(m, name).add_(move * part)
        values.append(function().detach())
    return (values[0] - values[1]) / (2 * step)


@pytest.fixture
def problem(k):
    m = k.model(w=(2, 9), gain=(3,), shift=(3,))
    return m, k.randn(4, 2), k.randn(24)


@pytest.mark.parametrize("norm", [*NORMS, *SOUND_NORMS])
def test_hessians_of_a_penalty_on_the_input_gradient(problem, norm):
    (m, x, direction), norm = problem, (NORMS | SOUND_NORMS)[norm]
    expected = difference(m, direction, lambda: oracle.flatten(oracle.loop(by_the_inputs(m, x, norm, 1), m)))
    with any_speed():
        h = exgrad.hessians(by_the_inputs(m, x, norm, 1), m)
        products, mean = (
            h.matvec(oracle.unflatten(direction, m)),
            h.mean().matvec(oracle.unflatten(direction, m)),
        )
    assert_close(oracle.flatten(products), expected, 1e-6)
    assert_close(oracle.flatten(mean, 0), expected.mean(0), 1e-6)


@pytest.mark.parametrize("activation", [torch.tanh, lambda h: h], ids=["tanh", "linear"])
@pytest.mark.parametrize("norm", NORMS)
def test_torchs_own_second_derivative_in_the_losses_is_refused(problem, norm, activation):
    m, x, _ = problem
    losses = by_the_inputs(m, x, NORMS[norm], 2, activation)
    for call in exgrad.gradients, exgrad.check, exgrad.hessians:
        refused = pytest.raises(exgrad.ExgradError, match="LayerNorm, InstanceNorm or BatchNorm")
        if RELEASE >= (2, 14) and norm.startswith(("instance", "batch")):  # torch itself refuses these
            refused = pytest.raises((RuntimeError, exgrad.ExgradError), match=r"batch_norm|BatchNorm")
        with any_speed(), refused:
            call(losses, m).trace()


@pytest.mark.parametrize("order", [3, 4])
def test_still_higher_derivatives_are_refused(problem, order):
    m, x, _ = problem
    with pytest.raises(exgrad.ExgradError, match="LayerNorm"):
        exgrad.gradients(by_the_inputs(m, x, NORMS["layer"], order), m)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("by", ["v", "g"])
def test_a_gradient_through_weight_norm_in_the_losses(k, dim, by):
    m, x = k.model(v=(4, 4), g=(1, 4) if dim else (4, 1)), k.vectors()

    def losses(take):
        inner = (x @ torch._weight_norm(m.v, m.g, dim)).tanh().sum(1)
        return (x @ take(inner, getattr(m, by)).expand(4, 4)).square().sum(1)

    def ours():
        return losses(lambda inner, p: exgrad.gradients(inner, p, create_graph=True).sum())

    with pytest.raises(exgrad.ExgradError, match="weight_norm"):
        exgrad.gradients(
            losses(lambda inner, p: torch.autograd.grad(inner.sum(), p, create_graph=True)[0]), m
        )
    direction = k.randn(20)
    expected = difference(m, direction, ours)
    with any_speed():
        assert_close(exgrad.gradients(ours(), m).flat() @ direction, expected, 1e-6)


@pytest.mark.parametrize("norm", SOUND_NORMS)
def test_the_remedies_give_finite_differences_and_no_warning(problem, norm):
    m, x, direction = problem
    expected = difference(m, direction, lambda: by_the_inputs(m, x, SOUND_NORMS[norm], 2))
    with warnings.catch_warnings(action="error"), any_speed():
        slopes = exgrad.gradients(by_the_inputs(m, x, SOUND_NORMS[norm], 2), m).flat() @ direction
    assert_close(slopes, expected, 1e-6)


def test_second_derivatives_from_input_gradients_can_be_differentiated_through_a_layer_norm(problem):
    m, x, direction = problem

    def residuals():
        value = (
            NORMS["layer"](((points := x.clone().requires_grad_()) @ m.w).view(-1, 3, 3), m)
            .tanh()
            .sum((1, 2))
        )
        for _ in range(2):
            value = exgrad.input_gradients(value, points, create_graph=True)[:, 0]
        return value

    expected = difference(m, direction, residuals)
    with warnings.catch_warnings(action="error"), any_speed():
        assert_close(exgrad.gradients(residuals(), m).flat() @ direction, expected, 1e-6)


SHARED_GROUP_NORMS = {
    "constant": lambda m, x: x + F.group_norm(m.w[None], 2)[0, :, 0],
    "standardised weight": lambda m, x: x @ F.group_norm(m.w[None], 4)[0],
    "with a gain": lambda m, x: x @ F.group_norm(m.w, 1, m.gain),
}


@pytest.mark.parametrize("name", SHARED_GROUP_NORMS)
def test_hessians_through_the_group_norm_of_a_parameter(k, name):
    m = k.model(w=(4, 4), gain=(4,))
    losses = SHARED_GROUP_NORMS[name](m, k.vectors()).tanh().square().sum(1)
    with any_speed():
        check_curvature(exgrad.hessians(losses, m), oracle.hessians(losses, m), m, 1e-8)


@pytest.mark.parametrize("on", ["activations", "a parameter", "the losses' path"])
def test_hessians_through_hardsigmoid(k, on):
    m, x = k.model(w=(4, 4), gate=(4,)), 3 * k.vectors()

    def run(gate):
        logits = (gate(x @ m.w) if on == "activations" else x @ m.w) * (
            gate(m.gate) if on == "a parameter" else m.gate
        )
        return (gate(logits) if on == "the losses' path" else logits).square().sum(1), logits

    fused, written_out = run(F.hardsigmoid), run(lambda h: F.relu6(h + 3) / 6)
    check_curvature(exgrad.hessians(fused[0], m), oracle.hessians(written_out[0], m), m, 1e-7)
    check_curvature(exgrad.gauss_newton(*fused, m), oracle.gauss_newton(*written_out, m), m, 1e-7)


COMPLEX = {
    "inverse transform": lambda m, x: (torch.fft.irfft(torch.view_as_complex(m.w)) - 1).square(),
    "modulus": lambda m, x: (torch.view_as_complex(m.w).abs() * x[:4, 0]).sin(),
    "angle": lambda m, x: torch.view_as_complex(m.w).angle().square(),
    "imaginary part": lambda m, x: torch.view_as_complex(m.w).exp().imag * x[:4, 0],
    "shared spectrum": lambda m, x: (x[:, :1] * torch.fft.irfft(torch.view_as_complex(m.w))).sin().sum(1),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_a_real_node_with_a_shared_complex_input(k, name):
    m = k.model(w=(4, 2))
    losses = COMPLEX[name](m, k.vectors())
    with any_speed():
        check_gradients(exgrad.gradients(losses, m), oracle.loop(losses, m), m, 1e-9)
        check_curvature(exgrad.hessians(losses, m), oracle.hessians(losses, m), m, 1e-8)
