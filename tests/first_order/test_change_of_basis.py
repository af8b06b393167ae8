"""`in_basis` and `dots` against the loop."""

import pytest
import torch

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed
from tests.support.oracle import assert_close, flatten
from tests.zoo import CASES

KINDS = [
    *("mlp_tanh", "cnn", "tied_head", "position_table_embedded", "experts_chosen_by_mask"),
    *("weight_norm", "packed_unsorted_lstm", "frozen_and_unused", "batch_norm_training", "bare_affine"),
]


def check(name, device):
    model, losses, _ = CASES[name].build(5, device=device)
    with any_speed():
        g = exgrad.gradients(losses, model)
    bases, scales, expected = {}, {}, {}
    for at, (key, stack) in enumerate(oracle.loop(losses, model).items()):
        matrices = stack.reshape(5, stack.shape[1] if stack.ndim > 1 else 1, -1)
        left, right = (torch.randn(size, size).to(stack) for size in matrices.shape[1:])
        bases[key] = [(left, right), (left, None), (left, right), None, (None, right)][at % 5]
        matrices = left.T @ matrices if at % 5 < 3 else matrices
        matrices = matrices @ right if at % 5 % 2 == 0 else matrices
        scales[key], expected[key] = torch.randn_like(stack[0]), matrices.reshape(stack.shape)
    scaled = {key: stack * scales[key] for key, stack in expected.items()}
    for changed, tree in [(g.in_basis(bases), expected), (g.in_basis(bases, scales), scaled)]:
        vectors = {key: torch.randn(3, *stack.shape[1:]).to(stack) for key, stack in tree.items()}
        assert_close(changed.stack(), tree, 1e-9)
        assert_close(changed.norms(), flatten(tree).norm(dim=1), 1e-9)
        assert_close(flatten(changed.second_moment(), 0), flatten(tree).square().mean(0), 1e-9)
        assert_close(changed.dots(vectors), flatten(tree) @ flatten(vectors).T, 1e-9)


@pytest.mark.parametrize("name", KINDS)
def test_gradients_in_another_basis(device, name):
    check(name, device)


def test_half_precision_is_widened():
    weight = torch.ones(2, 3, dtype=torch.float16, requires_grad=True)
    g = exgrad.gradients((torch.full((4, 3), 2**-14, dtype=torch.float16) @ weight.T).sum(1), weight)
    assert g.in_basis(None).second_moment().unique().tolist() == [2**-28]


def test_shapes_that_do_not_fit_are_refused():
    weight = torch.ones(2, 3, requires_grad=True)
    g = exgrad.gradients((torch.ones(4, 3) @ weight.T).sum(1), weight)
    with pytest.raises(exgrad.ExgradError, match=r"\(2, 2\) and \(3, 3\)"):
        g.in_basis((torch.eye(3), None))
    with pytest.raises(exgrad.ExgradError, match="vectors"):
        g.dots(torch.ones(2, 3))
