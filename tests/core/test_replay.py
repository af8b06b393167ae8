"""When a call is replayed, and that nothing but its speed shows it. test_repeated_calls.py has the late changes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

import exgrad
from exgrad.capture import Capture
from exgrad.einsum.product import Product
from exgrad.graph.graph import forget_topologies
from exgrad.ops.base import OPS, Op, define
from exgrad.ops.elementwise import broadcast, broadcast_axis
from exgrad.recording import Recorder
from tests import oracle
from tests.core.checks import QUANTITIES, any_speed, check_each_quantity_afresh, count_passes, warm_caches
from tests.core.test_repeated_calls import small_network
from tests.core.test_threads import lines_run, modes


@pytest.fixture
def work(monkeypatch, k):
    """Lists what exgrad's own code does: "capture", "recorded capture" or "product"."""
    done, run, make = [], Capture.run, Product.__init__
    weight = k.randn(2).requires_grad_()
    exgrad.gradients(weight.exp(), weight)  # the first call on a device also tries the rules
    forget_topologies()
    monkeypatch.setattr(
        Capture,
        "run",
        lambda *a: done.append("recorded capture" if Recorder.watching() else "capture") or run(*a),
    )
    monkeypatch.setattr(Product, "__init__", lambda *a, **kw: done.append("product") or make(*a, **kw))
    return done


@pytest.mark.parametrize("quantity", [*QUANTITIES, "variance", "sum"])
def test_the_second_call_is_a_replay_with_the_same_bits(quantity, work, k):
    model = small_network(k)
    early, late = (k.cross_entropy(model(k.sequences())) for _ in range(2))
    getattr(exgrad.gradients(early, model), quantity)()
    assert "recorded capture" in work
    work.clear()
    replayed = getattr(exgrad.gradients(late, model), quantity)()
    assert work == []
    forget_topologies()
    torch.testing.assert_close(replayed, getattr(exgrad.gradients(late, model), quantity)(), rtol=0, atol=0)


def test_replayed_norms_serve_later_quantities(work, k):
    model = small_network(k)
    losses = k.cross_entropy(model(k.sequences()))
    warm_caches(losses, model)
    work.clear()
    (g := exgrad.gradients(losses, model)).norms()
    clipped = g.clip(0.01)
    assert work == []
    torch.testing.assert_close(clipped.norms(), torch.full_like(losses, 0.01))


def test_other_shapes_are_recorded_only_once_they_come_back(work, k):
    model = small_network(k)
    for count in [5, *range(6, 12), *[12] * 8, 5]:
        exgrad.gradients(model(k.randn(count, k.t, k.d)).square().sum(1), model)
    assert work == ["recorded capture", *["capture"] * 11, "recorded capture"]


def test_calls_that_keep_deviating_are_seldom_recorded(work, k):
    model = k.model(w=(4, 4), b=(4,))
    for step in range(40):
        losses = torch.addmm(model.b, k.vectors(), model.w, alpha=step + 2).sin().sum(1)
        passes = count_passes(losses)
        found = exgrad.grad(losses, model)
        assert len(passes) == 1  # a setting is checked before the pass
        oracle.assert_close(found, oracle.loop(losses, model), 1e-9)
    assert work.count("recorded capture") == 3


@pytest.mark.parametrize("quantity", QUANTITIES)
@pytest.mark.parametrize("alphas", [(3, 1, 3), (1, 3, 1), (1, 1, 3)])
def test_deltas_that_are_one_tensor_in_some_calls_only(quantity, alphas, k):
    """With alpha=1, the sum hands both layers the very same δ. The first call records no quantity."""
    model = k.model(w=(4, 6), v=(4, 6))
    forget_topologies()
    for step, alpha in enumerate(alphas):
        x = k.vectors()
        losses = torch.add(x @ model.w, x @ model.v, alpha=alpha).tanh().sum(1)
        g = exgrad.gradients(losses, model)
        if step:
            with torch.autograd.set_detect_anomaly(True):
                expected = getattr(exgrad.gradients(losses, model), quantity)()
            torch.testing.assert_close(getattr(g, quantity)(), expected)


def test_slices_of_other_arrays_are_replayed_too(work, k):
    model = k.chain(nn.Linear(k.d, k.c))
    for rows in (100, 50, 5):
        exgrad.gradients(model(k.randn(rows, k.d)[:5]).sin().sum(1), model)
    assert work == ["recorded capture"]


def test_anomaly_mode_runs_the_ordinary_code_alone(work, k):
    model = small_network(k)
    with torch.autograd.set_detect_anomaly(True):
        for _ in range(2):
            exgrad.gradients(k.cross_entropy(model(k.sequences())), model)
    assert work == ["capture"] * 2


def test_a_rule_that_is_defined_anew_takes_effect(monkeypatch, k):
    model = k.model(b=(4,))
    losses = (k.vectors() + model.b).sin().sum(1)
    before = exgrad.grad(losses, model.b)
    warm_caches(losses, model.b)
    monkeypatch.setitem(OPS, "Add", OPS["Add"])
    define("Add", rule=lambda use: broadcast(replace(use, deltas=[2 * use.delta])))
    torch.testing.assert_close(exgrad.grad(losses, model.b), 2 * before)
    forget_topologies()


def test_a_hook_that_a_hook_adds_is_applied(k):
    model = k.model(w=(4, 4), b=(4,))
    hidden = torch.addmm(model.b, k.vectors(), model.w)
    losses = hidden.sin().sum(1)
    expected = {name: 2 * value for name, value in oracle.loop(losses, model).items()}
    warm_caches(losses, model)

    def add_hook(_):
        hidden.grad_fn.register_hook(lambda results, _: tuple(r if r is None else 2 * r for r in results))
        handle.remove()

    handle = losses.register_hook(add_hook)
    with any_speed():
        oracle.assert_close(exgrad.grad(losses, model), expected, 1e-9)


def test_a_rule_that_reads_autograds_node_itself_is_not_replayed(monkeypatch, k):
    def rule(use):
        use.deltas = [use.delta * use.node.grad_fn._saved_alpha]
        return broadcast(use)

    model = k.model(b=(4,))
    early, late = (torch.add(k.vectors(), model.b, alpha=alpha).sin().sum(1) for alpha in (2, 3))
    monkeypatch.setitem(OPS, "Add", Op(rule=rule, axis_map=broadcast_axis))
    warm_caches(early, model)
    check_each_quantity_afresh(late, model, 1e-9)
    forget_topologies()


def test_threads_share_recordings_and_one_result(k):
    model = small_network(k)
    losses = k.cross_entropy(model(k.sequences()))
    flat = oracle.flatten(oracle.loop(losses, model))
    forget_topologies()
    shared = exgrad.gradients(losses, model)

    def call(number):
        g = shared if number % 3 == 0 else exgrad.gradients(losses, model)
        return g.norms().square() if number % 2 else g.gram().diagonal()

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(call, range(24)):
            torch.testing.assert_close(found, flat.square().sum(1))


@pytest.mark.parametrize("recorded", [False, True])
def test_an_interrupt_leaves_no_recorder_and_no_half_of_a_recording(recorded):
    layer = nn.Linear(1, 2, bias=False)
    losses = layer(torch.randn(2, 1)).exp().sum(1)
    expected = oracle.flatten(oracle.loop(losses, layer)).norm(dim=1)

    def call():
        return exgrad.gradients(losses, layer).norms()

    def start():
        forget_topologies()
        if recorded:
            call()

    call(), start()
    before = modes()
    for line in range(1, lines := lines_run(call), 1 if recorded else 13):
        start()
        lines_run(call, line)
        assert modes() == before, line
        torch.testing.assert_close(call(), expected)
    assert lines > 200
