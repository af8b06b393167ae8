"""`sharpness.diagonal` and `layers=`, against dense matrices."""

import pytest
import torch
from pytest import approx

from exgrad import ExgradError, sharpness
from tests.sharpness import dense
from tests.sharpness.measures import MEASURES


def flat(tree):
    return torch.cat([value.flatten() for value in tree.values()])


def dense_diagonal(name, matrix):
    problem = dense.problem(name)
    if matrix == "hessian":
        return dense.moments(name)[0].diagonal()
    if matrix == "empirical":
        return problem.gradients().square().mean(0)
    logarithms = problem._replace(loss=lambda logits, _: logits.log_softmax(1))
    chances = logarithms.losses(problem.weights).exp()
    return (chances[:, :, None] * logarithms.gradients().square()).sum(1).mean(0)


@pytest.mark.parametrize("matrix", ["fisher", "empirical", "hessian"])
@pytest.mark.parametrize("name", ["residual", "conv"])
def test_the_exact_diagonal(name, matrix):
    model, data, _ = dense.problem(name)
    diagonal = sharpness.diagonal(model, data, matrix=matrix, chunk_size=4)
    assert {key: value.shape for key, value in diagonal.items()} == {
        key: parameter.shape for key, parameter in model.named_parameters() if parameter.requires_grad
    }
    torch.testing.assert_close(flat(diagonal), dense_diagonal(name, matrix))


@pytest.mark.parametrize("matrix", ["fisher", "hessian"])
def test_the_errors_of_one_probe_average_out_over_the_examples(matrix):
    model, data, _ = dense.problem("tanh")
    copies, truth = (
        tuple(part.repeat(200, *[1] * (part.ndim - 1)) for part in data),
        dense_diagonal("tanh", matrix),
    )
    estimate = flat(sharpness.diagonal(model, copies, matrix=matrix, probes=1, chunk_size=110))
    assert 0 < (estimate - truth).norm() < 0.05 * truth.norm()


@pytest.mark.parametrize("name", MEASURES)
def test_layers_are_as_if_the_others_were_frozen(name):
    model, data, _ = dense.problem("convex")
    chosen = MEASURES[name](model, data, loss=dense.squared_error, layers=["weight"])
    assert model.bias.requires_grad
    model.bias.requires_grad_(False)
    assert chosen == approx(MEASURES[name](model, data, loss=dense.squared_error), rel=1e-9)


def test_a_model_that_returns_probabilities_has_the_same_fisher():
    model, data, _ = dense.problem("tanh")
    normalised = torch.nn.Sequential(model, torch.nn.LogSoftmax(1))
    diagonal = sharpness.diagonal(normalised, data, loss=torch.nn.NLLLoss(reduction="none"))
    torch.testing.assert_close(flat(diagonal), dense_diagonal("tanh", "fisher"))


def test_bad_arguments():
    model, data, _ = dense.problem("tanh")
    for keyword, value in ("matrix", "ggn"), ("probes", 0), ("layers", "head"):
        with pytest.raises(ExgradError, match=keyword):
            sharpness.diagonal(model, data, **{keyword: value})
