"""`jacobians` against one backward pass per entry. A slow path that is not expected fails the test."""

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def cnn(*middle):
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(32, 3))


def deeponet(model):
    return model[0](torch.randn(6, 3)) @ model[1](torch.randn(14, 1)).T


def equations(model):
    x = torch.randn(7, 2, requires_grad=True)
    u = model(x)
    return torch.cat([torch.autograd.grad(u[:, 0].sum(), x, create_graph=True)[0][:, 0], u[:, 1]])


def routed(model):
    x = torch.randn(7, 2)
    rows = torch.tensor([0, 2, 2, 5, 6, 6, 6])
    return model[1](torch.zeros(7, 4).index_add(0, rows, model[0](x)).tanh())


def masked(model):
    hidden = model[0](torch.randn(6, 2))
    return model[1](torch.eye(6) @ hidden)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 4), layer, nn.Linear(4, 2))


CASES = {
    "logits": (cnn, lambda model: model(torch.randn(4, 1, 4, 4))),
    "one image": (cnn, lambda model: model(torch.randn(1, 1, 4, 4))),
    "flattened": (cnn, lambda model: model(torch.randn(4, 1, 4, 4)).flatten().exp()),
    "examples last": (lambda: mlp(2, 3), lambda model: model(torch.randn(4, 2)).T),
    "a grid of points": (lambda: mlp(2, 3), lambda model: model(torch.randn(4, 5, 2)).transpose(1, 2)),
    "one per example": (lambda: mlp(2, 1), lambda model: model(torch.randn(4, 2))),
    "one number": (lambda: mlp(2, 3), lambda model: model(torch.randn(4, 2)).sum()),
    "tokens": (encoder, lambda model: model(torch.randint(9, (3, 4)))),
    "deeponet": (lambda: nn.ModuleList([mlp(3, 4), mlp(1, 4)]), deeponet),
    "flat deeponet": (
        lambda: nn.ModuleList([mlp(3, 4), mlp(1, 4), mlp(1, 1)]),
        lambda m: deeponet(m).flatten(),
    ),
    "equations": (lambda: mlp(2, 2), equations),
    "routed": (lambda: nn.ModuleList([mlp(2, 4), mlp(4, 3)]), routed),
    "masked": (lambda: nn.ModuleList([mlp(2, 4), mlp(4, 3)]), masked),
    "recurrent": (lambda: nn.LSTM(2, 3, batch_first=True), lambda model: model(torch.randn(4, 2, 2))[0]),
}


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_rows_are_the_entries_gradients(name):
    model = CASES[name][0]()
    outputs = CASES[name][1](model)
    expected = oracle.loop(outputs.flatten(), model)
    with torch.no_grad():
        g = exgrad.jacobians(outputs, model, strict=True)
    flat = oracle.flatten(expected)
    oracle.assert_close(g.stack(), expected, 1e-9)
    oracle.assert_close(g.gram(), flat @ flat.T, 1e-9)
    oracle.assert_close(g[len(g) // 2 :].norms(), flat[len(g) // 2 :].norm(dim=1), 1e-9)
    assert "batched autograd" not in g.explain() and all(p.grad is None for p in model.parameters())


def test_a_layer_that_also_embeds_the_classes_needs_no_loop():
    model = mlp(2, 4)
    outputs = model(torch.randn(5, 2)) @ model(torch.randn(3, 2)).T
    g = exgrad.jacobians(outputs, model, strict=True)
    oracle.assert_close(g.stack(), oracle.loop(outputs.flatten(), model), 1e-9)


def test_each_tower_holds_only_its_own_rows():
    model = nn.ModuleList([mlp(3, 4), mlp(1, 4)])
    g = exgrad.jacobians(deeponet(model), model)
    assert max(t.numel() for bundle in g._bundles for t in bundle.array.tensors()) <= len(g) * 60


def test_examples_that_mix_are_exact_and_warn():
    model = cnn(nn.BatchNorm2d(2))
    outputs = model(torch.randn(4, 1, 4, 4))
    with pytest.warns(exgrad.SlowPathWarning, match="BatchNorm"):
        g = exgrad.jacobians(outputs, model)
    oracle.assert_close(g.stack(), oracle.loop(outputs.flatten(), model), 1e-9)
    assert g.slow_parameters == ["0.weight", "0.bias"]
    with pytest.raises(exgrad.ExgradError, match="strict"):
        exgrad.jacobians(outputs, model, strict=True)


def test_gradients_of_flattened_outputs_point_to_jacobians():
    model = cnn()
    outputs = model(torch.randn(4, 1, 4, 4)).flatten()
    with pytest.raises(exgrad.ExgradError, match=r"exgrad\.jacobians"):
        exgrad.gradients(outputs, model, strict=True)
    with pytest.warns(exgrad.SlowPathWarning, match=r"exgrad\.jacobians"):
        g = exgrad.gradients(outputs, model)
    oracle.assert_close(g.stack(), oracle.loop(outputs, model), 1e-9)
    assert "several losses come from each row" in g.explain()


def test_empty_bad_and_huge_outputs():
    model = mlp(2, 3)
    assert exgrad.jacobians(model(torch.randn(0, 2)), model).gram().shape == (0, 0)
    outputs = model(torch.randn(4, 2))
    for bad, message in ([outputs], "is a list"), (outputs.detach(), "no graph"), (outputs * 1j, "complex"):
        with pytest.raises(exgrad.ExgradError, match=message):
            exgrad.jacobians(bad, model)
    wide = mlp(2, 300_000)
    with pytest.raises(exgrad.ExgradError, match="300,000 outputs per example"):
        exgrad.jacobians(wide(torch.randn(2, 2)), wide)
