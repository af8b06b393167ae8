"""`estimate("diagonal")` and `estimate("trace")`, against dense Hessians."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import exgrad
from exgrad.curvature import propagation
from exgrad.curvature.estimate import _blended
from tests.support import oracle
from tests.support.checks import any_speed, curvature, dense_matrices
from tests.support.oracle import assert_close, flatten
from tests.zoo import CASES, select

STANDING_IN = [
    *(
        "mlp_deep_tanh",
        "cnn",
        "tied_head",
        "norm_layer",
        "self_attention_fused",
        "rows_permuted",
        "time_major",
    ),
    *("frozen_and_unused", "attention_with_examples_packed_in_one_sequence"),
]


def check_unbiased(h, truth, probes):
    value, stderr = map(flatten, h.estimate("diagonal", probes=probes))
    misses = (value - truth).abs() - 1e-7 * truth.abs().max()
    assert (misses <= 6 * stderr).all()
    assert (value - truth).norm() <= 3 * stderr.norm() + 1e-7 * truth.norm()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in STANDING_IN))
        for name in select(lambda case: case.curvature and "hessians" not in case.may_refuse)
        if CASES[name].dtypes[0] == torch.float64 and not CASES[name].rounds_to
    ],
)
def test_it_is_unbiased_on_the_zoo(device, name):
    with any_speed():
        h = curvature("hessians", *CASES[name].build(2, device=device))
        check_unbiased(h, flatten(h.diagonal()), 48)


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


def with_reversed_gradient(x):
    x.register_hook(lambda gradient: -2 * gradient)
    return x


# Each stands between two layers, and gets the first of them too.
TWISTS = {
    "written-out GELU": lambda h, layer: written_out_gelu(h),
    "written-out RMS norm": lambda h, layer: h * (h.square().mean(1, keepdim=True) + 1e-3).rsqrt(),
    "a gate": lambda h, layer: F.silu(h) * h.flip(1),
    "a square as a product": lambda h, layer: h * h,
    "softmax": lambda h, layer: h.softmax(1) * 3,
    "group norm": lambda h, layer: F.group_norm(h[:, :, None] * h.new_tensor([1, -2, 4]), 1).sum(2),
    "no closed form": lambda h, layer: h.cumprod(1),
    "a reused layer": lambda h, layer: layer(h.tanh()),
    "a reused layer and a curved bias": lambda h, layer: layer(h.tanh()) * layer.bias.exp(),
    "a hook": lambda h, layer: with_reversed_gradient(h.sin()).tanh(),
    "examples mix": lambda h, layer: F.batch_norm(h, None, None, training=True),
}


@pytest.mark.parametrize("twist", TWISTS)
def test_each_kind_of_node_is_unbiased(k, twist):
    """With enough probes that a missing or doubled summand shows. The first closed forms are then exact."""
    m = k.chain(nn.Linear(k.d, k.d), nn.Linear(k.d, k.c))
    losses = k.cross_entropy(m[1](TWISTS[twist](m[0](k.randn(k.n, k.d)), m[0])))
    truth = oracle.hessians(losses, m).diagonal(dim1=1, dim2=2)
    with any_speed():
        h = exgrad.hessians(losses, m)
        assert_close(flatten(h.diagonal()), truth, 1e-8)
        check_unbiased(h, truth, 48 if "bias" in twist else 256)


@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm([2, 4]), nn.GroupNorm(2, 2), nn.InstanceNorm1d(2, affine=True)],
    ids=["layer", "group", "instance"],
)
def test_the_norms_closed_form_is_exact(k, norm):
    m = k.chain(nn.Linear(k.d, 8), nn.Unflatten(1, (2, 4)), norm, nn.Flatten(), nn.Linear(8, k.c))
    nn.init.normal_(norm.weight)
    losses = k.cross_entropy(m(k.vectors()))
    value, stderr = map(flatten, exgrad.hessians(losses, m).estimate("diagonal", probes=16))
    assert_close(value, oracle.hessians(losses, m).diagonal(dim1=1, dim2=2), 1e-8)
    assert stderr.max() < 1e-12


@pytest.mark.parametrize(
    "middle", [nn.LayerNorm(8), nn.Softmax(1), nn.Tanh()], ids=["norm", "softmax", "tanh"]
)
def test_sampled_closed_forms_are_unbiased(k, middle):
    m = k.chain(nn.Linear(k.d, 8), middle, nn.Linear(8, 300))
    h = exgrad.hessians(k.cross_entropy(m(k.vectors())), m[0])
    check_unbiased(h, flatten(h.diagonal()), 128)


def test_curved_parameters_are_unbiased(k):
    m = k.chain(weight_norm(nn.Linear(k.d, k.d)), nn.Tanh(), nn.Linear(k.d, k.c))
    h = exgrad.hessians(k.cross_entropy(m(k.vectors())) + m[2].weight.pow(4).sum(), m)
    check_unbiased(h, flatten(h.diagonal()), 48)


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
@pytest.mark.parametrize("what", ["diagonal", "trace", "traces", "fro"])
def test_error_bars_cover_the_truth(k, kind, what):
    m = k.chain(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 34))
    logits = m(k.randn(12, 2))
    h = curvature(kind, m, logits.logsumexp(1) - logits[:, 0] + logits.log_softmax(1)[:, 1] * 2, logits)
    options = {"per_parameter": True} if what == "traces" else {}
    exact = {"diagonal": h.diagonal, "fro": h.norms}.get(what, h.trace)
    estimates = [h.estimate(what.rstrip("s"), probes=16, seed=seed, **options) for seed in range(8)]
    values, errors = (torch.stack([flatten(e[field]) for e in estimates]) for field in (0, 1))
    misses = values - flatten(exact(**options))
    assert (misses.abs() <= 2 * errors).double().mean() > (0.85 if what == "fro" else 0.9)
    assert 0.7 < errors.norm() / misses.norm() < 1.5
    assert torch.equal(flatten(h.estimate(what.rstrip("s"), probes=16, **options).value), values[0])


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
@pytest.mark.parametrize("name", ["mlp_deep_tanh", "tied_head", "frozen_and_unused"])
def test_traces_and_the_mean_are_sums_of_the_diagonal(device, kind, name):
    run = CASES[name].build(3, device=device)
    h, diagonal = curvature(kind, *run), dense_matrices(kind, *run).diagonal(dim1=1, dim2=2)
    traces = {key: diagonal[:, span].sum(1) for key, span in oracle.spans(run.model).items()}
    assert_close(h.trace(per_parameter=True), traces, 1e-8)
    estimate = h.estimate("diagonal", probes=2, outputs=run.outputs).value
    sums = {key: value.reshape(3, -1).sum(1) for key, value in estimate.items()}
    assert_close(h.estimate("trace", probes=2, per_parameter=True).value, sums, 1e-8)
    assert_close(h.estimate("trace", probes=2).value, sum(sums.values()), 1e-8)
    assert_close(h.mean().diagonal(probes=2), {key: value.mean(0) for key, value in estimate.items()}, 1e-8)
    assert h.estimate("trace", probes=1).stderr.isinf().all()


def test_a_deep_models_traces_lean_on_the_quieter_estimate(k, monkeypatch):
    """A function and its inverse have curvatures that cancel, and noise that does not."""
    m = k.chain(nn.Linear(k.d, 40), nn.Linear(40, k.c))
    hidden = m[0](k.randn(24, k.d))
    for _ in range(2):
        hidden = (5 * hidden.exp().flip(1)).log().flip(1)
    h = exgrad.hessians(k.cross_entropy(m[1](hidden)), m)
    truth, alone = (
        flatten(t)
        for t in (h.trace(per_parameter=True), h.estimate("trace", probes=16, per_parameter=True).value)
    )
    monkeypatch.setattr(propagation, "_FEW_SUMMANDS", 3)
    value, stderr = map(flatten, h.estimate("trace", probes=16, per_parameter=True))
    assert (value - truth).norm() < (alone - truth).norm()
    assert_close(value[:, 2:], truth[:, 2:], 1e-8)  # the head's were exact, and stay so
    assert ((value - truth).abs() <= 2 * stderr)[:, :2].double().mean() > 0.85


def test_blending_two_estimates_adds_no_bias():
    """Skewed draws that come out small also scatter little, so a weight that saw its own probe would favour them."""
    first, second = torch.randn(2, 50_000, 1, 4, generator=torch.Generator().manual_seed(0)).square()
    assert _blended(first, second).mean().item() == pytest.approx(1, abs=0.02)


def test_the_blocks_between_two_factors_add_no_noise(k):
    """A low-rank adapter starts with one factor at zero. They are then all that the other's rows hold."""
    m = k.chain(nn.Linear(k.d, 2, bias=False), nn.Linear(2, 40, bias=False))
    nn.init.zeros_(m[1].weight)
    h = exgrad.hessians(k.cross_entropy((m(k.vectors()) + k.randn(k.n, 40)).tanh()), m)
    value, stderr = h.estimate("diagonal", probes=4)
    assert not value["0.weight"].any() and not stderr["0.weight"].any() and value["1.weight"].all()


def test_the_error_is_far_below_hutchinsons(k):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    m = k.chain(nn.Linear(k.d, 8), block, nn.Linear(8, k.c))
    h = exgrad.hessians(k.cross_entropy(m(k.randn(2, 4, k.d)).mean(1)), m)
    truth = flatten(h.diagonal())
    hutchinson = (
        (h.estimate("fro", probes=4).value.square().sum() - truth.square().sum()) / 16
    ).sqrt()  # its expected error
    assert (flatten(h.estimate("diagonal", probes=16).value) - truth).norm() < hutchinson / 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_broken_example_stays_in_its_row(k, dtype):
    m, x = k.chain(nn.Linear(k.d, 3), nn.LayerNorm(3), nn.Linear(3, k.c)).to(dtype), k.vectors().to(dtype)
    x[2, 0] = torch.nan
    h = exgrad.hessians(k.cross_entropy(written_out_gelu(m(x))), m)
    assert h.estimate("trace", probes=8).value.isnan().tolist() == [False, False, True, False, False]
    assert h.estimate("diagonal", probes=2).value["0.bias"].dtype == dtype


def test_only_traces_come_by_parameter(k):
    m = k.chain(nn.Linear(k.d, k.c))
    with pytest.raises(exgrad.ExgradError, match="per_parameter"):
        exgrad.hessians(k.cross_entropy(m(k.vectors())), m).estimate("fro", probes=2, per_parameter=True)
