"""The arguments of `gradients` and its relatives, and the structure of their results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, check_gradients, count_passes, noise
from tests.support.oracle import assert_close, flatten
from tests.zoo import CASES

EXACT = 1e-9


@pytest.fixture
def run(device):
    return CASES["mlp_tanh"].build(5, device=device)


@pytest.mark.parametrize(
    ("choose", "kind"),
    [
        (lambda m: m, dict),
        (lambda m: m[2], dict),
        (lambda m: {"z": m[2].bias, "a": m[0].weight}, dict),
        (lambda m: [m[2].bias, m[0].weight], tuple),
        (lambda m: (m[0].weight,), tuple),
        (lambda m: m[0].weight, torch.Tensor),
    ],
    ids=["module", "submodule", "dict", "list", "tuple_of_one", "tensor"],
)
def test_results_have_the_structure_of_wrt(run, choose, kind):
    wrt = choose(run.model)
    expected = oracle.loop(run.losses, wrt)
    g = exgrad.gradients(run.losses, wrt)
    trees = [g.stack(), g.sum(), g.mean(), g.second_moment(), g.variance(), g.norms(per_parameter=True)]
    for tree in [*trees, next(iter(g.chunks()))[1], exgrad.grad(run.losses, wrt)]:
        assert isinstance(tree, kind)
        assert list(oracle.leaves(tree)) == list(expected)
    assert_close(g.stack(), expected, EXACT)
    assert_close(exgrad.grad(run.losses, wrt), expected, EXACT)
    assert_close(g.flat(), flatten(expected), EXACT)
    assert_close(g.dot(g.sum()), flatten(expected) @ flatten(expected).sum(0), EXACT)


def test_wrt_may_be_a_generator(run):
    stacked = exgrad.grad(run.losses, run.model.parameters())
    assert isinstance(stacked, tuple)
    assert_close(stacked, tuple(oracle.loop(run.losses, run.model).values()), EXACT)


def test_a_tensor_listed_twice_gets_its_gradient_twice(run):
    wrt = [run.model[0].weight] * 2
    assert_close(exgrad.grad(run.losses, wrt), oracle.loop(run.losses, wrt), EXACT)


def test_frozen_parameters_are_left_out_and_unused_ones_get_zeros(device):
    model, losses, _ = CASES["frozen_and_unused"].build(5, device=device)
    g = exgrad.gradients(losses, model)
    stacked = g.stack()
    assert list(stacked) == ["first.weight", "unused.weight", "unused.bias", "second.bias"]
    assert list(g.unused_parameters) == ["unused.weight", "unused.bias"]
    assert stacked["unused.weight"].shape == (5, 3, 2)
    assert not stacked["unused.weight"].any()
    assert list(exgrad.gradients(losses, [model.first.weight, model.unused.bias]).unused_parameters) == [1]


def test_tensors_need_not_be_leaves(k):
    m = k.model(w=(k.d, k.wide), head=nn.Linear(k.wide, k.c))
    derived, (_, half) = m.w.tanh(), m.head.weight.repeat(2, 1).chunk(2)
    x = k.vectors().requires_grad_()
    hidden = x @ derived + x @ m.w
    losses = k.cross_entropy(F.linear(hidden.sin(), half))
    for wrt in ({"derived": derived, "source": m.w}, {"half": half}, {"hidden": hidden, "x": x, "w": m.w}):
        with any_speed():
            g = exgrad.gradients(losses, wrt)
        assert "hidden" in wrt or not g.slow_parameters
        check_gradients(g, oracle.loop(losses, wrt), wrt, EXACT)


def test_losses_may_be_a_parameter_itself(k):
    m = k.model(values=(k.n,))
    with any_speed():
        assert_close(exgrad.grad(m.values, m.values), torch.eye(k.n, device=k.device), EXACT)


def test_parameters_of_two_dtypes(k):
    m = k.model(first=nn.Linear(k.d, k.d), head=nn.Linear(k.d, k.c))
    m.first.float()
    losses = k.cross_entropy(m.head(m.first(k.vectors().float()).double().tanh()))
    g, expected = exgrad.gradients(losses, m), oracle.loop(losses, m)
    assert [leaf.dtype for leaf in g.stack().values()] == [p.dtype for p in m.parameters()]
    assert_close(g.stack(), expected, 1e-4)
    assert_close(g.gram(), flatten(expected) @ flatten(expected).T, 1e-4)


@pytest.mark.parametrize("context", [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_the_callers_mode_changes_nothing(device, context):
    model, losses, _ = CASES["cnn"].build(5, torch.float32, device)
    flat = flatten(oracle.loop(losses, model))
    with context():
        g = exgrad.gradients(losses, model)
        stacked, gram = g.flat(), g.gram()
    assert_close(stacked, flat, 1e-4)
    assert_close(gram, flat @ flat.T, 1e-4)


def test_gradient_of_each_output(k):
    m = k.chain(nn.Linear(k.d, k.wide), nn.Tanh(), nn.Linear(k.wide, 1))
    outputs = m(k.vectors())
    check_gradients(exgrad.gradients(outputs, m), oracle.loop(outputs, m), m, EXACT)


def test_a_convolutions_gradients_before_averaging(k):
    conv = k.adopt(nn.Conv2d(3, 6, 5))
    losses = conv(k.randn(4, 3, 8, 8)).square().sum((1, 2, 3))
    stacked = exgrad.grad(losses, conv.weight)
    assert stacked.shape == (4, 6, 3, 5, 5)
    assert_close(stacked.mean(0), torch.autograd.grad(losses.mean(), conv.weight)[0], EXACT)


def test_there_is_no_factor_of_one_over_n(k):
    w, x = k.model(w=(k.d, 1)).w, k.vectors()
    assert_close(exgrad.grad(torch.mm(x, w), w), x[:, :, None], EXACT)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "mlp_tanh",
            "conv_2d_grouped",
            "tied_head",
            "norm_layer",
            "channels_group_norm",
            "layer_used_twice",
        ),
        *(
            "channels_batch_norm_eval",
            "positions_through_a_network",
            "sorted_and_unsorted",
            "batch_norm_training",
        ),
    ],
)
@pytest.mark.parametrize("quantity", ["flat", "norms", "gram", "variance", "clip"])
def test_create_graph_makes_results_differentiable(device, name, quantity):
    model, losses, _ = CASES[name].build(3, device=device)
    parameters = list(model.parameters())
    flat = flatten(oracle.loop(losses, model, create_graph=True))
    norms = flat.norm(dim=1)
    limit = norms.mean().item()
    with any_speed():
        g = exgrad.gradients(losses, model, create_graph=True)
    if quantity == "clip" and name == "batch_norm_training":
        pytest.skip("Its examples mix.")
    actual, expected = {
        "flat": lambda: (g.flat(), flat),
        "norms": lambda: (g.norms(), norms),
        "gram": lambda: (g.gram(), flat @ flat.T),
        "variance": lambda: (flatten(g.variance(), 0), flat.var(0, correction=0)),
        "clip": lambda: (flatten(g.clip(limit).sum(), 0), (limit / norms).clamp(max=1) @ flat),
    }[quantity]()
    weights = noise(expected, *expected.shape)
    derivatives = [
        torch.autograd.grad(value, parameters, weights, retain_graph=True, materialize_grads=True)
        for value in (actual, expected)
    ]
    assert_close(*derivatives, 1e-8)


def test_create_graph_reaches_the_inputs(k):
    m, x = k.chain(nn.Linear(k.d, k.wide), nn.Tanh(), nn.Linear(k.wide, k.c)), k.vectors().requires_grad_()
    losses = k.cross_entropy(m(x))
    actual, expected = (
        torch.autograd.grad(flatten(stacked).sin().sum(), x, retain_graph=True)
        for stacked in (exgrad.grad(losses, m, create_graph=True), oracle.loop(losses, m, True))
    )
    assert_close(actual, expected, EXACT)


def test_the_warning_names_parameter_operation_and_remedy(device):
    model, losses, _ = CASES["batch_norm_training"].build(5, device=device)
    with pytest.warns(exgrad.SlowPathWarning) as caught:
        g = exgrad.gradients(losses, model)
    message = " ".join(str(w.message) for w in caught)
    assert "0.weight" in message and "BatchNorm" in message and "split" in message
    assert caught[0].filename == __file__
    assert {"0.weight"} <= set(g.slow_parameters) <= {"0.weight", "0.bias", "1.weight", "1.bias"}
    with pytest.warns(exgrad.SlowPathWarning):
        assert list(exgrad.gradients(losses, [model[3].weight, model[0].weight]).slow_parameters) == [1]


def test_strict_raises_only_instead_of_the_slow_path(device):
    model, losses, _ = CASES["batch_norm_training"].build(33, device=device)
    passes = count_passes(losses)
    with pytest.raises(exgrad.ExgradError, match=r"0\.weight"):
        exgrad.gradients(losses, model, strict=True)
    assert len(passes) < 33
    assert_close(exgrad.grad(losses, model[3], strict=True), oracle.loop(losses, model[3]), EXACT)


@pytest.mark.parametrize("positions", [(), (3,)], ids=["vectors", "sequences"])
def test_split_gives_each_example_its_own_rows_share(k, positions):
    first = nn.Conv1d(k.d, k.wide, 1) if positions else nn.Linear(k.d, k.wide)
    m, x = k.chain(first, nn.BatchNorm1d(k.wide)), k.randn(k.n, k.d, *positions)
    weights = k.randn(k.n, k.wide, *positions)
    losses = (m(x).tanh() * weights).flatten(1).sum(1)
    passes = count_passes(losses)
    g = exgrad.gradients(losses, m, mixing="split", strict=True)
    assert len(passes) == 1 and not g.slow_parameters

    # Give every example a copy of each parameter: the summed loss's gradient by that copy is its share.
    copies = {
        name: p.detach().expand(k.n, *p.shape).clone().requires_grad_() for name, p in m.named_parameters()
    }
    weight, bias, gain, shift = (copy.view(k.n, k.wide, -1) for copy in copies.values())
    hidden = F.batch_norm(weight @ x.view(k.n, k.d, -1) + bias, None, None, training=True) * gain + shift
    shares = torch.autograd.grad((hidden.tanh() * weights.view_as(hidden)).sum(), list(copies.values()))
    check_gradients(g, dict(zip(copies, shares, strict=True)), m, EXACT)
    assert_close(g.sum(), {name: leaf.sum(0) for name, leaf in oracle.loop(losses, m).items()}, EXACT)


def test_split_changes_nothing_where_examples_do_not_mix(device):
    model, losses, _ = CASES["resnet_in_eval_mode"].build(5, device=device)
    assert_close(exgrad.grad(losses, model, mixing="split"), oracle.loop(losses, model), EXACT)


@pytest.mark.parametrize("layout", ["vectors", "sequences", "folded", "activation"])
def test_input_gradients(k, layout):
    m = k.chain(nn.Linear(k.d, k.wide), nn.Tanh(), nn.Linear(k.wide, k.c))
    x = (k.vectors() if layout == "vectors" else k.sequences()).requires_grad_()
    x = x.sin() if layout == "activation" else x
    losses = k.cross_entropy(
        k.readout(
            m(x.transpose(0, 1).flatten(0, 1)).view(k.t, k.n, -1).sum(0) if layout == "folded" else m(x)
        )
    )
    expected = oracle.loop(losses, x, create_graph=True)[0][k.arange(k.n), k.arange(k.n)]
    plain = exgrad.input_gradients(losses, x)
    assert not plain.requires_grad
    assert_close(plain, expected, EXACT)
    penalties = (exgrad.input_gradients(losses, x, create_graph=True), expected)
    assert_close(
        *(torch.autograd.grad(p.square().sum(), m[0].weight, retain_graph=True) for p in penalties), EXACT
    )


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x + 1e-7 * x.roll(1, 0),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
    ids=["mean", "faint", "batch_norm"],
)
def test_input_gradients_refuse_examples_that_mix(k, mix):
    x = k.vectors().requires_grad_()
    with pytest.raises(exgrad.ExgradError, match="mix"):
        exgrad.input_gradients(mix(x).sin().sum(1), x)


@pytest.mark.parametrize(
    ("move", "undo"),
    [(lambda x: x.T, lambda x: x.T), (lambda x: x.roll(1, 0), lambda x: x.roll(-1, 0))],
    ids=["time_major", "rolled"],
)
def test_input_gradients_never_hand_a_row_to_the_wrong_loss(k, move, undo):
    x = k.randn(k.n, k.n).requires_grad_()
    losses = move(x).sin().sum(1)
    with pytest.raises(exgrad.ExgradError, match="first axis is not theirs"):
        exgrad.input_gradients(losses, x)
    assert_close(exgrad.input_gradients(undo(move(x).sin()).sum(1), x), x.cos(), EXACT)


@pytest.mark.parametrize("name", ["cnn", "self_attention_fused", "frozen_and_unused", "batch_norm_training"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_check_passes_and_lists_every_parameter(device, name, dtype):
    model, losses, _ = CASES[name].build(5, dtype, device)
    with any_speed():
        result = exgrad.check(losses, model)
    assert result.ok
    assert all(name in str(result) for name in oracle.parameters_of(model))


def test_check_notices_a_rule_that_is_wrong(k):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, gain: x * gain)
        backward = staticmethod(lambda ctx, delta: (None, delta.sum(0)))

    exgrad.register_rule(Scale)(lambda ctx, delta: (None, 2 * delta))
    m = k.model(gain=(k.d,), head=nn.Linear(k.d, k.c))
    result = exgrad.check(k.cross_entropy(m.head(Scale.apply(k.vectors(), m.gain))), m)
    assert not result.ok and "DIFFERS" in str(result)
    assert [name for name, error in result.errors.items() if error > 0.1] == ["gain"]


def test_flat_with_many_small_matrices(k):
    """They are written in several groups, and the second use adds to the first."""
    m = k.model(w=(40, 40), bias=(40,))
    losses = (k.randn(50, 3, 40) @ m.w + m.bias).sin().sum((1, 2))
    losses = losses + (k.randn(50, 2, 40) @ m.w.T).cos().sum((1, 2))
    assert_close(exgrad.gradients(losses, m).flat(), flatten(oracle.loop(losses, m)), EXACT)
