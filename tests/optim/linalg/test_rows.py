import torch
from torch import nn

import exgrad
from exgrad.data import Ranks
from exgrad.optim.linalg.rows import Float64Space, Rows
from tests.support import oracle


def test_rows_stay_factored_where_a_parameter_s_columns_are_stretched_alike():
    layer = nn.Linear(100, 100).double()
    losses = layer(torch.randn(200, 100).double()).sin().sum(1)
    space = Float64Space(dict(layer.named_parameters()))
    factors = space.flatten({"weight": torch.full((100, 100), 0.3), "bias": torch.rand(100)})
    rows = Rows([exgrad.gradients(losses, layer)], space)
    rows.stretch(factors)
    expected = oracle.flatten(oracle.loop(losses[:3], layer)) * factors
    torch.testing.assert_close(rows.gram(Ranks(False))[:3, :3], expected @ expected.T)
    assert "factored" in rows.pieces[0].select(["weight"]).explain("gram")
