"""Einsums whose rows are sorted into classes, against the same einsums with dense one-hot rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from exgrad.einsum.segments import Segments
from exgrad.einsum.sums import EinsumSum
from tests.einsum.test_planner import einsum

CPU = torch.device("cpu")
SIZES = {"r": 41, "s": 41, "n": 5, "e": 3, "o": 6, "i": 7}
EQUATIONS = [
    "ro,ri,rn->noi",
    "ro,ri,rn->oni",
    "ro,ri,rn,re->neoi",
    "ro,ri,rn,re->eoni",
    "ro,ri,rn,noi->n",
    "ro,ri,rn,re,enoi->",
    "ro,ri,rn,so,si,sn->n",
    "ro,ri,rn,so,si,sn->oi",
    "ro,ri,rn,re,so,si,sn,se->n",
    "rn,so,si,sn->noi",
]


def operands_and_dense(equation):
    """Classes of very unequal size, one of them empty, and rows without one. The first of each was cut off."""
    random = np.random.default_rng(0)
    operands, dense = [], []
    for indices in equation.split("->")[0].split(","):
        shape = [SIZES[index] for index in indices]
        if indices in ("rn", "re", "sn", "se"):
            ids = random.choice([-1, 0, 1, 1, 1, 1, 1, 3, shape[1]], shape[0])
            operands.append(Segments.of(ids, shape[1] + 1, CPU).narrow(1, 1, shape[1]))
            dense.append(F.one_hot(torch.tensor(ids) + 1, shape[1] + 2)[:, 2:].double())
        else:
            operands.append(torch.tensor(random.normal(size=shape)))
            dense.append(operands[-1])
    return operands, dense


@pytest.mark.parametrize("max_bytes", [2**12, 2**28])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_values(equation, max_bytes):
    operands, dense = operands_and_dense(equation)
    expected = torch.einsum(equation, *dense)
    total = EinsumSum([einsum(equation, *operands)] * 2)
    budget = total.budget(torch.float64, max_bytes)
    assert "buckets" in total.plans(budget)[0][0].describe(operands)
    torch.testing.assert_close(total.materialize(budget, torch.full_like(expected, torch.nan)), 2 * expected)


@pytest.mark.parametrize("equation", EQUATIONS)
def test_derivatives(equation):
    operands, dense = operands_and_dense(equation)
    leaves = [operand.requires_grad_() for operand in operands if isinstance(operand, torch.Tensor)]
    results = EinsumSum([einsum(equation, *operands)]).dense(torch.float64), torch.einsum(equation, *dense)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), leaves) for result in results))
