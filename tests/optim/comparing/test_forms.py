import math

import pytest
import torch

from exgrad import ExgradError
from exgrad.optim import compare_forms
from tests.optim.problems import batches, forward, network
from tests.support import oracle


def power(matrix, exponent):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * torch.where(values > 1e-12 * values[-1], values**exponent, 0) @ vectors.T


def preconditioner(method, g):
    flat, matrices = g.flatten(1), g.reshape(*g.shape[:2], -1)
    if method == "diagonal":
        return flat.square().mean(0).sqrt().diag()
    if method == "full":
        return power(flat.T @ flat / len(g), 0.5)
    return torch.kron(
        power((matrices @ matrices.mT).mean(0), 0.25), power((matrices.mT @ matrices).mean(0), 0.25)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float32, 2e-2)])
@pytest.mark.parametrize("size", [3, 25])
def test_against_dense_preconditioners(size, dtype, tolerance):
    model = network(dtype)
    gaps = compare_forms(forward(model, batches(1, size, dtype)[0])[0], model).gaps
    assert list(gaps) == ["diagonal", "shampoo", "full"]
    assert all(parameter.grad is None for parameter in model.parameters())
    model = network()
    for name, g in oracle.loop(forward(model, batches(1, size)[0])[0], model).items():
        for method in gaps:
            both = preconditioner(method, g.mean(0, keepdim=True)), preconditioner(method, g)
            updates = [power(matrix, -1) @ g.mean(0).flatten() for matrix in both]
            angle = math.degrees(torch.cosine_similarity(*updates, dim=0).clamp(max=1).acos())
            assert gaps[method][name].ratio == pytest.approx(
                (both[0].trace() / both[1].trace()).item(), rel=tolerance
            )
            assert gaps[method][name].angle == pytest.approx(angle, rel=tolerance, abs=1e-4)


def test_equal_examples_have_no_gap():
    model, (inputs, labels) = network(), batches(1, 1)[0]
    comparison = compare_forms(forward(model, (inputs.expand(5, -1), labels.expand(5)))[0], model, max_dim=4)
    for gap in (gap for gaps in comparison.gaps.values() for gap in gaps.values()):
        assert gap == pytest.approx((1, 0), abs=1e-4)
    assert str(comparison).splitlines()[2].split() == ["0.weight", *["1.000", "0.0°"] * 3]


def test_an_unused_parameter_has_no_angle():
    model = network()
    comparison = compare_forms(forward(model[:3], batches(1)[0])[0], model)
    for gaps in comparison.gaps.values():
        assert math.isnan(gaps["3.weight"].angle) and gaps["0.weight"].angle > 0


def test_bad_input():
    model = network()
    losses = forward(model, batches(1)[0])[0]
    with pytest.raises(ExgradError, match="'diagonal', 'shampoo', 'full'"):
        compare_forms(losses, model, methods=["adam"])
    with pytest.raises(ExgradError, match="Pass the model"):
        compare_forms(losses, model.parameters())
    with pytest.raises(ExgradError, match="not finite"):
        compare_forms(losses * torch.inf, model)


def test_a_parameter_without_entries_has_no_gap():
    weight, empty = (torch.ones(size, requires_grad=True) for size in (2, 0))
    gaps = compare_forms(weight + empty.sum(), {"weight": weight, "empty": empty}, methods="diagonal").gaps
    assert gaps["diagonal"]["weight"].ratio == pytest.approx(0.5**0.5)
    assert math.isnan(gaps["diagonal"]["empty"].ratio)
