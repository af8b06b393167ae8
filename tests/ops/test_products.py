"""Matrix products with their scales, and with a sparse factor."""

import pytest
import torch

import exgrad
from tests.support import oracle

pytestmark = pytest.mark.usefixtures("seeded_float64")


@pytest.mark.parametrize("sparse", [False, True])
def test_addmm_scales_its_product_and_its_bias(sparse):
    wrt = [torch.randn(5, 3, requires_grad=True), torch.randn(6, 3, requires_grad=True)]
    inputs = torch.randn(5, 6).relu()
    addmm = torch.sparse.addmm if sparse else torch.addmm
    losses = addmm(wrt[0], inputs.to_sparse() if sparse else inputs, wrt[1], beta=0.5, alpha=-3).sin().sum(1)
    oracle.assert_close(exgrad.gradients(losses, wrt, strict=True).stack(), oracle.loop(losses, wrt), 1e-9)
