"""What the methods of a `Gradients` promise beyond their values on the zoo."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import (
    LargestTensor,
    any_speed,
    check_every_quantity,
    check_gradients,
    with_gradients,
)
from tests.support.oracle import assert_close, flatten, unflatten
from tests.zoo import CASES

EXACT = 1e-9
ONE_OF_EACH_KIND = [
    *("cnn", "tied_head", "position_table_embedded", "experts_chosen_by_mask"),
    *("weight_norm", "packed_unsorted_lstm", "frozen_and_unused", "batch_norm_training"),
]


def prepared(name, device, **options):
    model, losses, _ = CASES[name].build(5, device=device)
    with any_speed():
        return exgrad.gradients(losses, model, **options), flatten(oracle.loop(losses, model)), model


@pytest.fixture
def text_model(k):
    """A model and a function from a batch's shape to its losses."""
    m = k.model(
        embed=nn.Embedding(k.wide, k.d),
        positions=(40, k.d),
        conv=nn.Conv1d(k.d, k.d, 3, padding=1),
        norm=nn.LayerNorm(k.d),
        fc=nn.Linear(k.d, k.d),
        rarely=(k.d,),
    )

    def losses(n, length):
        hidden = m.embed(k.randint(k.wide, n, length)) + m.positions[:length]
        hidden = m.fc(m.norm(m.conv(hidden.mT).mT)).tanh()
        return k.cross_entropy((hidden * m.rarely if length > 10 else hidden).mean(1) @ m.embed.weight.T)

    return m, losses


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_stack_fills_the_given_buffers(device, name):
    g, flat, model = prepared(name, device)
    buffers = {name: torch.full_like(leaf, torch.nan) for name, leaf in unflatten(flat, model).items()}
    result = g.stack(out=buffers)
    assert all(result[name].data_ptr() == buffer.data_ptr() for name, buffer in buffers.items())
    assert_close(flatten(buffers), flat, EXACT)
    joined = torch.full_like(flat, torch.nan)
    g.stack(out=unflatten(joined, model))
    assert_close(joined, flat, EXACT, "buffers that are not contiguous")


@pytest.mark.parametrize("name", ["mlp_tanh", "bare_affine", "elementwise_parameters", "batch_norm_training"])
def test_results_are_the_callers_to_overwrite(device, name):
    g, flat, model = prepared(name, device)
    results = [
        g.stack(),
        g.norms(),
        g.norms(per_parameter=True),
        g.second_moment(),
        g.sum(),
        g.mean(),
        g.gram(),
    ]
    for tree in [*results, g.variance(), g.flat(), *(tree for _, tree in g.chunks(2))]:
        for leaf in oracle.leaves(tree).values():
            leaf.fill_(torch.nan)
    check_every_quantity(g, unflatten(flat, model), model, EXACT)


@pytest.mark.parametrize("size", [None, 1, 2, 5, 9])
def test_chunks_cover_the_batch_in_order_and_can_be_kept(device, size):
    g, flat, _ = prepared("cnn", device)
    pieces = list(g.chunks(size))
    assert torch.cat([torch.arange(5, device=device)[rows] for rows, _ in pieces]).tolist() == [0, 1, 2, 3, 4]
    assert all(len(flatten(tree)) <= (size or 5) for _, tree in pieces)
    assert_close(torch.cat([flatten(tree) for _, tree in pieces]), flat, EXACT)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_indexing_selects_examples(device, name):
    g, flat, model = prepared(name, device)
    mask = torch.tensor([True, False, False, True, True])
    for rows in (slice(1, 4), slice(None, None, 2), [3, 3, -1, 0], torch.tensor([4, 1]), mask):
        check_gradients(g[rows], unflatten(flat[rows], model), model, EXACT)
    assert_close(g[[4, 2, 0]][1:].flat(), flat[[2, 0]], EXACT)
    with pytest.raises((IndexError, exgrad.ExgradError)):
        g[[5]].flat()


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH_KIND if name != "batch_norm_training"])
def test_a_clipped_result_is_a_gradients_like_any_other(device, name):
    g, flat, model = prepared(name, device)
    limit = flat.norm(dim=1).median().item()
    clipped = flat * (limit / flat.norm(dim=1, keepdim=True)).clamp(max=1)
    check_every_quantity(g.clip(limit), unflatten(clipped, model), model, EXACT)
    assert_close(g.flat(), flat, EXACT, "the original")
    assert_close(g.clip(float("inf")).flat(), flat, EXACT)


def test_clipping_leaves_a_zero_gradient_at_zero(device):
    g, _, _ = prepared("example_with_zero_gradient", device)
    assert g.clip(1e-3).norms().tolist() == pytest.approx([1e-3, 1e-3, 0, 1e-3, 1e-3], abs=1e-12)


@pytest.mark.parametrize("max_dim", [None, 0, 4])
def test_outer_moments_keep_only_the_diagonal_of_long_sides(device, max_dim):
    g, flat, model = prepared("temperature_divides", device)
    for name, pair in g.outer_moments(max_dim).items():
        assert_close(tuple(pair), oracle.outer_moments(unflatten(flat, model)[name], max_dim), EXACT, name)


def test_gram_across_batches_of_different_shapes(text_model):
    model, losses = text_model
    batches = [losses(3, 1), losses(4, 5), losses(2, 40)]
    pairs = [(exgrad.gradients(batch, model), flatten(oracle.loop(batch, model))) for batch in batches]
    for g, flat in pairs:
        for other, other_flat in pairs:
            assert_close(g.gram(other), flat @ other_flat.T, EXACT)


@pytest.mark.parametrize(
    ("kind", "dim"), [("rank_one", 16), ("kronecker", 16), ("kronecker", 11), ("kronecker", 1)]
)
def test_sketch_is_one_linear_map_whatever_the_batch(text_model, kind, dim):
    model, losses = text_model
    size = sum(p.numel() for p in model.parameters())
    identity = with_gradients(unflatten(torch.eye(size).to(model.rarely), model), model)
    matrix = identity.sketch(dim, seed=7, kind=kind)
    assert_close(matrix.abs(), torch.full((size, dim), dim**-0.5).to(matrix), 1e-6)
    for shape, options in [((3, 1), {}), ((4, 5), {}), ((2, 40), {}), ((9, 12), {"max_bytes": 2**12})]:
        batch = losses(*shape)
        g = exgrad.gradients(batch, model, **options)
        expected = flatten(oracle.loop(batch, model)) @ matrix
        assert_close(g.sketch(dim, seed=7, kind=kind), expected, EXACT, str(shape))
    assert torch.equal(g.sketch(dim, kind=kind), g.sketch(dim, seed=0, kind=kind))
    assert not torch.allclose(g.sketch(dim, seed=7, kind=kind), g.sketch(dim, seed=8, kind=kind))
    assert ("left right" in g.explain("sketch", dim=dim, kind=kind)) == (kind == "kronecker")


@pytest.mark.parametrize(("kind", "dim"), [("rank_one", 32), ("kronecker", 500)])
def test_sketch_keeps_inner_products_in_expectation(k, kind, dim):
    # Two layers with equal gradients: a map that reused its random numbers for both would be biased.
    m = k.model(left=nn.Linear(k.d, k.c), right=nn.Linear(k.d, k.c), table=nn.Embedding(2, k.c))
    x = k.vectors()
    losses = k.cross_entropy(m.left(x) + m.right(x) + m.table(k.randint(2, k.n)))
    g, flat = exgrad.gradients(losses, m), flatten(oracle.loop(losses, m))
    sketches = torch.stack([g.sketch(dim, seed=seed, kind=kind) for seed in range(200)])
    estimates, exact = sketches @ sketches.mT, flat @ flat.T
    standard_error = estimates.std(0) / 200**0.5
    assert ((estimates.mean(0) - exact).abs() <= 4 * standard_error).all()
    assert standard_error.norm() < 0.06 * exact.norm()


QUANTITIES = {
    "norms": lambda g: g.norms(),
    "second_moment": lambda g: g.second_moment(),
    "variance": lambda g: g.variance(),
    "gram": lambda g: g.gram(),
    "dot": lambda g: g.dot(g.sum()),
    "sketch": lambda g: g.sketch(8),
    "clip": lambda g: g.clip(0.1).sum(),
    "outer_moments": lambda g: [side for pair in g.outer_moments().values() for side in pair],
}


@pytest.mark.parametrize("quantity", QUANTITIES)
@pytest.mark.parametrize("positions", [1, 4])
def test_max_bytes_caps_scratch_and_changes_no_value(k, quantity, positions):
    m, cap = k.chain(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), 2**18
    losses = m(k.randn(64, positions, 64)).sin().sum((1, 2))
    with LargestTensor() as largest:
        result = QUANTITIES[quantity](exgrad.gradients(losses, m, max_bytes=cap))
    assert largest.bytes <= cap  # one layer's gradients take eight times that
    assert_close(result, QUANTITIES[quantity](exgrad.gradients(losses, m)), EXACT)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_tiny_max_bytes_is_still_exact(device, name):
    g, flat, model = prepared(name, device, max_bytes=512)
    check_every_quantity(g, unflatten(flat, model), model, EXACT)


@pytest.mark.parametrize("quantity", QUANTITIES)
def test_by_default_no_quantity_forms_every_gradient(k, quantity):
    m = k.model(embed=nn.Embedding(600, 128), fc=nn.Linear(128, 600)).float()
    losses = m.fc(m.embed(k.randint(600, 512, 2))).sin().sum((1, 2))
    with LargestTensor() as largest:
        QUANTITIES[quantity](exgrad.gradients(losses, m))
    assert largest.bytes <= 512 * m.fc.weight.nbytes / 2


@pytest.mark.parametrize("quantity", ["norms", "gram", "second_moment", "stack"])
def test_explain_lists_each_parameter_with_its_costs(device, quantity):
    g, _, model = prepared("cnn", device)
    table = str(g.explain(quantity))
    assert all(name in table for name, _ in model.named_parameters())
    assert all(word in table.lower() for word in ("rule", "equation", "order", "flops", "scratch"))


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_pickled_copy_gives_the_same_answers(device, name):
    g, flat, model = prepared(name, device)
    received = pickle.loads(pickle.dumps(g))
    check_gradients(received, unflatten(flat, model), model, EXACT)
    assert_close(g[1:].gram(received), flat[1:] @ flat.T, EXACT)


def test_a_pickle_holds_factors_and_not_gradients(k):
    m = k.adopt(nn.Linear(100, 100))
    g = exgrad.gradients(m(k.randn(50, 100)).sin().sum(1), m)
    assert len(pickle.dumps(g)) < 50 * m.weight.nbytes / 10


@pytest.mark.parametrize("layer", ["linear", "sequence", "bare", "convolution"])
def test_kronecker_factors(k, layer):
    m = k.model(fc=nn.Linear(k.d, k.c), bare=(k.d, k.c), conv=nn.Conv2d(2, k.c, 2, stride=(1, 2)))
    x = {"linear": k.vectors(), "convolution": k.randn(k.n, 2, 4, 5)}.get(layer, k.sequences())
    name = {"bare": "bare", "convolution": "conv.weight"}.get(layer, "fc.weight")
    outputs = {"bare": lambda x: x @ m.bare, "convolution": m.conv}.get(layer, m.fc)(x)
    losses = outputs.sin().flatten(1).sum(1)
    if layer == "convolution":
        x, outputs = F.unfold(x, 2, stride=(1, 2)).mT, outputs.flatten(2).mT
    inputs, deltas = x.flatten(0, -2), outputs.detach().cos().flatten(0, -2)
    pair = (deltas.T @ deltas / k.n, inputs.T @ inputs / len(inputs))
    pair = pair[::-1] if layer == "bare" else pair
    g = exgrad.gradients(losses, m)
    assert_close(tuple(g.kronecker_factors()[name]), pair, EXACT)
    shortened = tuple(side.diagonal() if len(side) > k.c else side for side in pair)
    assert_close(tuple(g.kronecker_factors(max_dim=k.c)[name]), shortened, EXACT)


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("norm_layer", ["0.bias", "1.weight", "1.bias"]),
        ("tied_head", ["embed.weight", "fc.bias", "head.bias"]),
        ("batch_norm_training", ["0.weight", "0.bias", "1.weight", "1.bias", "3.bias"]),
    ],
)
def test_parameters_without_kronecker_factors_get_none(device, name, without):
    g, _, _ = prepared(name, device)
    assert [name for name, pair in g.kronecker_factors().items() if pair is None] == without
