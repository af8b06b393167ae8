"""Later calls reuse the analysis and the plans of earlier ones, at any size. They must hold nothing else of them."""

import gc
import weakref
from contextlib import nullcontext

import opt_einsum
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import (
    QUANTITIES,
    any_speed,
    check_each_quantity_afresh,
    check_gradients,
    warm_caches,
)
from tests.zoo import CASES, Path, select


@pytest.mark.parametrize("name", select(lambda case: case.path in (Path.FAST, Path.ANY)))
@pytest.mark.one_in(3)
def test_new_values_and_sizes_in_a_known_graph(name, device):
    """In the earlier batch all sizes coincide. The later two share their plans."""
    case = CASES[name]
    dtype = case.dtypes[-1]
    earlier, run = case.build(4, dtype, device, coincide=True), case.build(5, dtype, device, seed=1)
    with any_speed():
        warm_caches(earlier.losses, earlier.model)
        similar = case.build(6, dtype, device)
        warm_caches(similar.losses, similar.model, first=False)
        tolerance = oracle.FIRST_ORDER[torch.bfloat16 if case.rounds_to is torch.bfloat16 else dtype]
        check_each_quantity_afresh(run.losses, run.model, tolerance)


@pytest.mark.parametrize("name", select(lambda case: case.path in (Path.FAST, Path.ANY)))
@pytest.mark.one_in(3)
def test_new_values_in_known_shapes(name, device):
    case = CASES[name]
    dtype = case.dtypes[-1]
    earlier, run = (case.build(5, dtype, device, seed=seed) for seed in (0, 1))
    with any_speed():
        warm_caches(earlier.losses, earlier.model)
        tolerance = oracle.FIRST_ORDER[torch.bfloat16 if case.rounds_to is torch.bfloat16 else dtype]
        check_each_quantity_afresh(run.losses, run.model, tolerance)


def small_network(k):
    layers = (
        nn.Conv1d(k.t, 4, 2),
        nn.GroupNorm(2, 4),
        nn.Linear(3, 8),
        nn.LayerNorm(8),
        nn.GELU(),
        nn.Flatten(),
    )
    return k.chain(*layers, nn.Linear(32, k.c))


@pytest.mark.parametrize("quantity", QUANTITIES)
def test_no_digit_depends_on_the_calls_before(quantity, k):
    model, inputs = small_network(k), k.randn(11, k.t, k.d)

    def compute(rows, max_bytes):
        g = exgrad.gradients(model(inputs[:rows]).square().sum(1), model, max_bytes=max_bytes)
        return getattr(g, quantity)()

    first = compute(11, 2**20 + 1)
    compute(9, 2**20 + 2)  # under another budget, a batch of another size comes first
    for later in [compute(11, max_bytes) for max_bytes in (2**20 + 1, 2**20 + 2) * 4]:
        torch.testing.assert_close(later, first, rtol=0, atol=0)


def test_a_batch_of_a_similar_size_and_length_needs_no_search_for_an_order(k, monkeypatch):
    model = k.chain(nn.Linear(k.d, 40), nn.Tanh(), nn.Linear(40, 40))
    searches, search = [], opt_einsum.paths.auto
    monkeypatch.setattr(opt_einsum.paths, "auto", lambda *a, **kw: searches.append(a) or search(*a, **kw))

    def searches_for(count, length):
        losses = model(k.randn(count, length, k.d)).sin().sum((1, 2))
        searches.clear()
        clipped = exgrad.gradients(losses, model, max_bytes=2**20 + 3).clip(1).sum()
        flat = oracle.flatten(oracle.loop(losses, model))
        torch.testing.assert_close(oracle.flatten(clipped, 0), (1 / flat.norm(dim=1)).clamp(max=1) @ flat)
        return len(searches)

    assert searches_for(13, 17) > 0
    assert [searches_for(*sizes) for sizes in [(14, 18), (16, 24), (15, 23)]] == [0, 0, 0]


@pytest.mark.parametrize("shapes", [[(4, 1), (4, 4), (4, 3), (1, 4)], [(1, 4), (3, 4), (4, 4), (4, 1)]])
def test_sizes_of_one_and_sizes_that_coincide_decide_anew(shapes, k):
    """The same operations, while the parameter is by turns shared, a row per example, and broadcast along rows."""
    for rows, columns in shapes:
        weight, inputs = k.randn(rows, columns).requires_grad_(), k.randn(4 if rows == 1 else rows, 1)
        losses = (inputs * weight).sin().sum(1)
        check_each_quantity_afresh(losses, {"weight": weight}, 1e-9)


def test_clipping_and_weights_at_every_step(k):
    model = small_network(k)
    for step in range(3):
        losses, weights = (
            k.cross_entropy(model(k.sequences())),
            k.randn(k.n).requires_grad_(step == 2),
        )
        flat, g = oracle.flatten(oracle.loop(losses, model)), exgrad.gradients(losses, model)
        limit = flat.norm(dim=1).median().item()
        clipped = flat * (limit / flat.norm(dim=1)).clamp(max=1)[:, None]
        weighted = oracle.flatten(g.clip(limit).sum(weights), 0)
        torch.testing.assert_close(oracle.flatten(g.clip(limit).mean(), 0), clipped.mean(0))
        torch.testing.assert_close(weighted, weights @ clipped)
    torch.testing.assert_close(torch.autograd.grad(weighted.sum(), weights)[0], clipped.sum(1))


def transposed(tensor):
    return tensor.mT.contiguous().mT


CHANGES = {
    "alpha": lambda m, x, late: torch.addmm(m.b, x, m.w, alpha=3.0 if late else 2.0),
    "which scalar is a fraction": lambda m, x, late: torch.addmm(m.b, x, m.w, **{"alpha" if late else "beta": 2.0}),
    "slope": lambda m, x, late: F.leaky_relu(x @ F.leaky_relu(m.w, 0.3 if late else 0.1)) + m.b,
    "factor": lambda m, x, late: x @ (m.w * (3 if late else 2)) + m.b / (5 if late else 2),
    "slice": lambda m, x, late: x @ (m.w[:, 1:] if late else m.w[:, :-1]) + m.b[1:],
    "layout of the input": lambda m, x, late: torch.addmm(m.b, transposed(x) if late else x, m.w),
    "which weight": lambda m, x, late: torch.tanh(x @ (m.w if late else m.v)) @ (m.v if late else m.w),
    "shared input": lambda m, x, late: x @ m.w + (x.flip(1) if late else x) @ m.v,
    "axis of the softmax": lambda m, x, late: (x @ m.w).softmax(0 if late else 1),
    "precision": lambda m, x, late: x.float() @ m.w.float() if late else x @ m.w.clone(),
    "epsilon": lambda m, x, late: F.batch_norm(x, x.new_zeros(4), x.new_ones(4), m.b, eps=0.5 if late else 0.1),
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
def test_a_late_change_is_noticed(change, k):
    model = k.model(w=(4, 4), v=(4, 4), b=(4,))
    early, late = (CHANGES[change](model, k.vectors(), late).sin().sum(1) for late in (False, True))
    with any_speed():
        warm_caches(early, model)
        check_each_quantity_afresh(late, model, 1e-5)


@pytest.mark.parametrize("hooked", ["activation", "view of a weight"])
def test_a_late_hook_is_applied(hooked, k):
    model = k.model(w=(16,), v=(4, 4))
    weight = model.w.view(4, 4)
    hidden = k.vectors() @ weight
    losses = (hidden.tanh() @ model.v).square().sum(1)
    warm_caches(losses, model)
    (hidden if hooked == "activation" else weight).register_hook(lambda grad: transposed(3 * grad))
    check_each_quantity_afresh(losses, model, 1e-9)


def test_a_hook_may_overwrite_the_seed(k):
    model = k.model(b=(2,))
    early, late = (torch.add(k.randn(3, 2), model.b, alpha=alpha).sum(1) for alpha in (0.5, 0.25))
    warm_caches(early, model)
    late.register_hook(lambda grad: grad.mul_(3))
    torch.testing.assert_close(exgrad.grad(late, model.b), torch.full_like(k.randn(3, 2), 0.75))


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "no torch functions": torch._C.DisableTorchFunction,
    "no oneDNN": lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
}


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("step", range(2))
def test_one_call_in_another_context(context, step, device):
    torch.manual_seed(0)
    layer = nn.Linear(512, 512, bias=False, device=device)  # its stack is large enough for reused memory
    own_plans = 2**27 + 100 * step + list(CONTEXTS).index(context)
    for now in range(3):
        losses = layer(torch.randn(5, 512, device=device)).sin().sum(1)
        with CONTEXTS[context]() if now == step else nullcontext():
            flat = exgrad.gradients(losses, layer, max_bytes=own_plans).flat()
        oracle.assert_close(flat, oracle.flatten(oracle.loop(losses, layer)), 1e-5)


class Marked(torch.Tensor):
    pass


ODD_DELTAS = {
    "zero": lambda hidden: torch.sgn(hidden),
    "expanded": lambda hidden: hidden,
    "subclass": lambda hidden: hidden * torch.ones_like(hidden).as_subclass(Marked),
    "negated view": lambda hidden: torch.complex(hidden, hidden).conj().imag,
}


@pytest.mark.parametrize("delta", ODD_DELTAS)
def test_odd_deltas(delta, k):
    model = k.chain(nn.Linear(k.d, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    early, late = (ODD_DELTAS[delta](model(k.sequences())).sum((1, 2)) for _ in range(2))
    with any_speed():
        warm_caches(early, model)
        check_each_quantity_afresh(late, model, 1e-9, scale=1e-6)


def test_other_names_and_unused_parameters_on_a_known_graph(k):
    model = k.chain(nn.Linear(k.d, k.c))
    losses, (weight, bias) = k.cross_entropy(model(k.vectors())), model.parameters()
    warm_caches(losses, {"w": weight, "b": bias, "spare": k.randn(2).requires_grad_()})
    spare = k.randn(3, 3).requires_grad_()
    for wrt in (
        {"x": weight, "y": bias, "z": spare},
        {"w": bias, "b": weight, "spare": spare},
        {0: weight, 1: weight},
    ):
        check_each_quantity_afresh(losses, wrt, 1e-9)


def test_shares_and_gradients_of_one_graph_are_kept_apart(k):
    model = k.chain(nn.Linear(k.d, 4), nn.BatchNorm1d(4), nn.Linear(4, k.c))
    losses = k.cross_entropy(model(k.vectors()))
    first, *_, last = [exgrad.grad(losses, model, mixing="split") for _ in range(3)]
    torch.testing.assert_close(last, first, rtol=0, atol=0)
    with pytest.warns(exgrad.SlowPathWarning):
        oracle.assert_close(exgrad.grad(losses, model), oracle.loop(losses, model), 1e-9)


def test_gradients_that_cancel_only_later_keep_their_digits(device):
    torch.manual_seed(0)
    layer, signs = nn.Linear(64, 64, bias=False, device=device), torch.tensor([1.0, -1.0], device=device)
    x, target = torch.randn(3, 2, 64, device=device), torch.randn(64, device=device)

    def losses_of(x):
        return layer(x) @ target @ signs

    warm_caches(losses_of(x), layer)
    x[1, 1] = x[1, 0] * 1.001
    expected = (x[:, 0].double() - x[:, 1].double()).norm(dim=1) * target.double().norm()
    torch.testing.assert_close(
        exgrad.gradients(losses_of(x), layer).norms().double(), expected, rtol=1e-3, atol=0
    )


def test_results_outlive_later_calls_and_steps(k):
    model = small_network(k)
    warm_caches(k.cross_entropy(model(k.sequences())), model)
    losses = k.cross_entropy(model(k.sequences()))
    expected, g = oracle.loop(losses, model), exgrad.gradients(losses, model)
    stack = g.stack()
    losses.mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    warm_caches(k.cross_entropy(model(k.sequences())), model, first=False)
    oracle.assert_close(stack, expected, 1e-9)
    check_gradients(g, expected, model, 1e-9)


def test_errors_are_explained_as_in_a_first_call(k):
    model, inputs = k.chain(nn.Linear(k.d, k.d), nn.Tanh(), nn.Linear(k.d, k.c)), k.vectors()
    losses = k.cross_entropy(model(inputs))
    warm_caches(losses, model)
    g = exgrad.gradients(losses, model)
    inputs += 1
    for call in (g.norms, lambda: exgrad.gradients(losses, model)):
        with pytest.raises(exgrad.ExgradError, match="changed in place"):
            call()
    losses = k.cross_entropy(model(inputs))
    losses.sum().backward()
    with pytest.raises(exgrad.ExgradError, match="freed by backward"):
        exgrad.gradients(losses, model)


def test_the_caches_keep_no_model_and_no_data(k):
    model, inputs = k.chain(nn.Linear(k.d, 11), nn.LayerNorm(11), nn.Linear(11, k.c)), k.vectors()
    warm_caches(k.cross_entropy(model(inputs)), model)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (inputs, *model.parameters())]
    del model, inputs
    gc.collect()
    assert not any(storage() is not None for storage in storages)
