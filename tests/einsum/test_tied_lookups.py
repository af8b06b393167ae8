"""One table read in two ways, whose cross terms multiply different one-hot rows."""

import pytest
import torch
import torch.nn.functional as F

import exgrad
from tests.support import oracle
from tests.support.checks import check_curvature, check_gradients
from tests.support.plain_matrices import hessians, score

pytestmark = pytest.mark.usefixtures("seeded_float64")

COUNT, SIZE = 3, 12


def ids(*shape):
    return torch.randint(SIZE, shape)


USES = {
    "rows": lambda table: F.embedding(ids(COUNT, 2), table),
    "columns": lambda table: table.T[ids(COUNT, 2)],
    "entries": lambda table: table[ids(COUNT, 2), ids(COUNT, 2)],
    "one_column": lambda table: torch.randn(COUNT, SIZE) * table[:, 1],
    "gathered": lambda table: table.gather(0, ids(COUNT, SIZE)),
    "gathered_across": lambda table: table.gather(1, ids(SIZE, COUNT)).T,
    "gathered_weight": lambda table: torch.randn(COUNT, 2) @ table.gather(0, ids(2, SIZE)),
    "bag_maximum": lambda table: F.embedding_bag(ids(COUNT, 2), table, mode="max"),
}


@pytest.mark.parametrize("name", USES)
def test_with_each_other_use(name):
    wrt = {"table": torch.randn(SIZE, SIZE, requires_grad=True)}
    for other in USES.values():
        losses = score(USES[name](wrt["table"])) + score(other(wrt["table"]))
        check_gradients(exgrad.gradients(losses, wrt), oracle.loop(losses, wrt), wrt, 1e-9)


def test_hessians_of_a_gathered_and_transposed_weight():
    weight = torch.randn(1, 18, requires_grad=True)
    gathered = torch.stack([weight, -weight], 1).gather(0, torch.zeros(1, 2, 18, dtype=torch.long))
    losses = score(torch.randn(6, 2, 18) * gathered) + score(torch.randn(6, 9, 2) * weight.T.reshape(9, 2))
    wrt = {"weight": weight}
    check_curvature(exgrad.hessians(losses, wrt), hessians(losses, wrt), wrt, 1e-8)
