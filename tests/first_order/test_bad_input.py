"""Bad input gets an ExgradError that says what to do, and loses nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, check_gradients
from tests.support.oracle import assert_close, flatten
from tests.zoo import CASES

ENTRY_POINTS = {
    "gradients": lambda losses, outputs, wrt: exgrad.gradients(losses, wrt),
    "grad": lambda losses, outputs, wrt: exgrad.grad(losses, wrt),
    "check": lambda losses, outputs, wrt: exgrad.check(losses, wrt),
    "hessians": lambda losses, outputs, wrt: exgrad.hessians(losses, wrt),
    "gauss_newton": lambda losses, outputs, wrt: exgrad.gauss_newton(losses, outputs, wrt),
}


@pytest.fixture(params=ENTRY_POINTS)
def call(request):
    return ENTRY_POINTS[request.param]


@pytest.fixture
def run(device):
    return CASES["mlp_tanh"].build(5, device=device)


def test_the_error_is_a_value_error():
    assert issubclass(exgrad.ExgradError, ValueError)


@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (lambda run: (run.losses.mean(), run.model), "reduction=.none."),
        (lambda run: (run.outputs, run.model), r"(?s)\(5, 3\).*(sum|mean|[Rr]educe)"),
        (lambda run: (run.losses[None], run.model), r"\(1, 5\)"),
        (lambda run: (run.losses.detach(), run.model), "no_grad|detach"),
        (lambda run: (run.losses.tolist(), run.model), "[Tt]ensor"),
        (lambda run: (run.losses * 1j, run.model), "complex"),
        (lambda run: (run.losses, nn.ReLU()), "trainable"),
        (lambda run: (run.losses, []), "trainable|empty"),
        (lambda run: (run.losses, nn.Linear(2, 2).requires_grad_(False)), "trainable"),
        (lambda run: (run.losses, run.model[0].weight.detach()), "trainable|requires?.grad"),
        (lambda run: (run.losses, nn.Linear(2, 2)), "graph"),
        (lambda run: (run.losses, "0.weight"), "wrt"),
        (lambda run: (run.losses, None), "wrt"),
        (lambda run: (run.losses, run.model.named_parameters()), "wrt"),
    ],
    ids=[
        *("scalar", "per_token", "row", "detached", "list", "complex_losses", "no_parameters"),
        *("empty_wrt", "all_frozen", "detached_wrt", "another_model", "a_name", "none", "name_tensor_pairs"),
    ],
)
def test_bad_losses_or_wrt(run, call, spoil, pattern):
    expected = {name: leaf.mean(0) for name, leaf in oracle.loop(run.losses, run.model).items()}
    losses, wrt = spoil(run)
    with pytest.raises(exgrad.ExgradError, match=pattern):
        call(losses, run.outputs, wrt)
    run.losses.mean().backward()
    assert_close({name: p.grad for name, p in run.model.named_parameters()}, expected, 1e-9)


def test_curvature_of_an_empty_batch(run):
    with pytest.raises(exgrad.ExgradError, match="empty"):
        exgrad.hessians(run.losses[:0], run.model)
    with pytest.raises(exgrad.ExgradError, match="empty"):
        exgrad.gauss_newton(run.losses[:0], run.outputs, run.model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_losses_computed_without_a_graph(k, call, mode):
    m = k.chain(nn.Linear(k.d, k.c))
    with mode():
        logits = m(k.vectors())
        losses = k.cross_entropy(logits)
    with pytest.raises(exgrad.ExgradError, match="no_grad"):
        call(losses, logits, m)


@pytest.mark.parametrize("name", ["mlp_tanh", "cnn", "recurrent_lstm_time_major", "batch_norm_training"])
def test_a_graph_that_backward_has_freed(device, call, name):
    model, losses, outputs = CASES[name].build(5, torch.float32, device)
    losses.mean().backward()
    before = [p.grad.clone() for p in model.parameters()]
    with pytest.raises(exgrad.ExgradError, match="backward"):
        call(losses, outputs, model)
    torch.testing.assert_close([p.grad for p in model.parameters()], before, rtol=0, atol=0)


def test_complex_parameters(k, call):
    w = torch.ones(k.d, k.c, dtype=torch.complex128, device=k.device, requires_grad=True)
    logits = (k.vectors().to(w.dtype) @ w).abs()
    with pytest.raises(exgrad.ExgradError, match="complex"):
        call(k.cross_entropy(logits), logits, w)


def test_real_parameters_in_a_complex_computation(k):
    m = k.model(fc=nn.Linear(k.d, k.d), spectrum=(k.d // 2 + 1, 2), w=(k.d, k.c))
    hidden = torch.fft.irfft(torch.fft.rfft(m.fc(k.vectors())) * torch.view_as_complex(m.spectrum))
    losses = k.cross_entropy(((hidden + 0.5j) @ torch.complex(m.w, m.w.sin())).abs())
    with any_speed():
        check_gradients(exgrad.gradients(losses, m), oracle.loop(losses, m), m, 1e-9)


def test_a_weight_changed_before_the_call(run, call):
    with torch.no_grad():
        run.model[2].weight.add_(1)
    with pytest.raises(exgrad.ExgradError, match=r"in.place"):
        call(run.losses, run.outputs, run.model)


@pytest.mark.parametrize("changed", ["images", "ids", "hidden", "scale"])
@pytest.mark.parametrize("quantity", ["flat", "norms", "gram"])
@pytest.mark.parametrize("derive", [lambda g: g, lambda g: g[:].clip(1e9)], ids=["itself", "derived"])
def test_a_tensor_changed_in_place_after_the_call(k, changed, quantity, derive):
    m = k.model(conv=nn.Conv1d(2, k.d, 3), embed=nn.Embedding(9, k.d), gain=(k.d,), head=nn.Linear(k.d, k.c))
    images, ids, scale = k.randn(k.n, 2, 3), k.randint(8, k.n), k.vectors()
    hidden = m.conv(images)[:, :, 0] + m.embed(ids) + m.gain * scale
    losses = k.cross_entropy(m.head(hidden))
    flat, g = flatten(oracle.loop(losses, m)), derive(exgrad.gradients(losses, m))
    with torch.no_grad():
        {"images": images, "ids": ids, "hidden": hidden, "scale": scale}[changed].add_(1)
    try:
        result = getattr(g, quantity)()
    except exgrad.ExgradError as error:
        assert "place" in str(error)
    else:
        assert_close(result, {"flat": flat, "norms": flat.norm(dim=1), "gram": flat @ flat.T}[quantity], 1e-9)


WRONG_TREES = {
    "missing_key": lambda tree: dict(list(tree.items())[1:]),
    "extra_key": lambda tree: {**tree, "other": tree["0.bias"]},
    "transposed": lambda tree: {**tree, "0.weight": tree["0.weight"].mT},
    "broadcastable": lambda tree: {**tree, "0.bias": tree["0.bias"][..., :1]},
    "not_a_tensor": lambda tree: {**tree, "0.bias": None},
    "one_tensor": lambda tree: tree["0.weight"],
}


@pytest.mark.parametrize("spoil", WRONG_TREES.values(), ids=WRONG_TREES)
def test_a_tree_of_the_wrong_structure_or_shape(run, spoil):
    g = exgrad.gradients(run.losses, run.model)
    with pytest.raises(exgrad.ExgradError):
        g.dot(spoil(g.mean()))
    buffers = {name: torch.zeros_like(leaf) for name, leaf in g.stack().items()}
    with pytest.raises(exgrad.ExgradError):
        g.stack(out=spoil(buffers))
    assert not flatten(buffers).any()


@pytest.mark.parametrize("spoil", WRONG_TREES.values(), ids=WRONG_TREES)
def test_curvature_products_with_a_wrong_tree(run, spoil):
    h, stacked = exgrad.hessians(run.losses, run.model), oracle.loop(run.losses, run.model)
    one = {name: leaf[0] for name, leaf in stacked.items()}
    for product, tree in [
        (h.matvec, one),
        (h.matvec, stacked),
        (h.weighted_matvec, stacked),
        (h.mean().matvec, one),
    ]:
        with pytest.raises(exgrad.ExgradError):
            product(spoil(tree))


def test_a_dict_in_another_order_is_matched_by_name(run):
    g = exgrad.gradients(run.losses, run.model)
    assert_close(g.dot(dict(reversed(g.sum().items()))), g.gram().sum(1), 1e-9)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda g, run: exgrad.gradients(run.losses, run.model, mixing="approximate"),
        lambda g, run: exgrad.gradients(run.losses, run.model, max_bytes=0),
        lambda g, run: g.sum(run.losses.new_ones(4)),
        lambda g, run: g.sum(run.losses.new_ones(1)),
        lambda g, run: g.clip(-1.0),
        lambda g, run: g.clip(float("nan")),
        lambda g, run: g.sketch(0),
        lambda g, run: list(g.chunks(0)),
        lambda g, run: g.explain("everything"),
        lambda g, run: g.gram(exgrad.gradients(run.losses, run.model[0])),
        lambda g, run: g.gram(g.flat()),
        lambda g, run: exgrad.input_gradients(run.losses, run.losses.new_ones(5, 4)),
        lambda g, run: exgrad.input_gradients(run.losses, run.losses.new_ones(5, 4).requires_grad_()),
        lambda g, run: exgrad.input_gradients(run.losses, run.model[0].weight),
        lambda g, run: exgrad.input_gradients(run.losses.sum(), run.outputs),
    ],
    ids=[
        *(
            "mixing",
            "max_bytes",
            "too_few_weights",
            "one_weight",
            "negative_clip",
            "nan_clip",
            "sketch",
            "chunks",
        ),
        *(
            "explain",
            "gram_of_other_parameters",
            "gram_of_a_tensor",
            "input_without_grad",
            "input_not_in_graph",
        ),
        *("input_of_another_length", "input_of_a_scalar_loss"),
    ],
)
def test_bad_arguments(run, misuse):
    g = exgrad.gradients(run.losses, run.model)
    with pytest.raises(exgrad.ExgradError):
        misuse(g, run)


@pytest.mark.parametrize("dense", ["stack", "flat"])
def test_a_dense_result_larger_than_memory(device, dense):
    table = torch.zeros(2**22, 2, device=device, requires_grad=True)
    g = exgrad.gradients(F.embedding(torch.arange(2**18, device=device), table).sum(1), table)
    with pytest.raises(exgrad.ExgradError, match=r"(?s)\d ?[GT]i?B.*chunks\("):
        getattr(g, dense)()
    assert g[:2].norms().tolist() == pytest.approx([2**0.5] * 2)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "make",
    [
        lambda: [nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 2)],
        lambda: [nn.Conv1d(6, 4, 2), nn.GroupNorm(2, 4), nn.Conv1d(4, 2, 2), nn.BatchNorm1d(2).eval()],
        lambda: [nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)],
        lambda: [shared := nn.Linear(4, 4), nn.GELU(), shared],
    ],
    ids=["mlp", "cnn", "transformer", "tied"],
)
def test_a_non_finite_example_stays_in_its_row(k, make, poison):
    m, x, weights = k.chain(*make()), k.sequences(), k.randn(k.n)
    x[2, 1, 0] = poison
    good = [0, 1, 3, 4]

    def losses(rows):
        return m(x[rows]).sin().flatten(1).sum(1) * weights[rows]

    alone = torch.cat([flatten(oracle.loop(losses([row]), m)) for row in good])
    g = exgrad.gradients(losses(slice(None)), m)
    assert not g.norms()[2].isfinite()
    assert_close(g.flat()[good], alone, 1e-9, "flat")
    assert_close(g.norms()[good], alone.norm(dim=1), 1e-9, "norms")
    assert_close(g.gram()[good][:, good], alone @ alone.T, 1e-9, "gram")
    assert_close(g.dot(oracle.unflatten(alone[0], m))[good], alone @ alone[0], 1e-9, "dot")
    assert_close(g.sketch(4)[good], g[good].sketch(4), 1e-9, "sketch")
    assert_close(g.clip(1e-3).norms()[good], alone.norm(dim=1).clamp(max=1e-3), 1e-9, "clip")
    check_gradients(g[good], oracle.unflatten(alone, m), m, 1e-9)
