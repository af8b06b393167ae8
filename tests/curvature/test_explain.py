"""`explain(quantity).passes`, against the passes that autograd's engine is then asked for."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._C._functorch import get_unwrapped, is_batchedtensor

import exgrad
from exgrad import checks
from exgrad.curvature import cost, gauss_newton
from tests.support.checks import any_speed, curvature
from tests.zoo import CASES

CALLS = {
    "diagonal": lambda h: h.diagonal(),
    "trace": lambda h: h.trace(),
    "fro": lambda h: h.norms(),
    "spectral": lambda h: h.norms("spectral"),
}
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
both_kinds = pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])


def batched_passes(gradient):
    return get_unwrapped(gradient).numel() // gradient.numel() if is_batchedtensor(gradient) else 1


@pytest.fixture
def runs(monkeypatch):
    """For each run of the engine that keeps its graph, the number of passes batched in it."""
    engine, found = torch.autograd.Variable._execution_engine, []

    def run_backward(outputs, seeds, keep_graph, *arguments, **keywords):
        if keep_graph:
            found.append(batched_passes(seeds[0]))
        return engine.run_backward(outputs, seeds, keep_graph, *arguments, **keywords)

    monkeypatch.setattr(
        torch.autograd.Variable,
        "_execution_engine",
        SimpleNamespace(run_backward=run_backward, is_checkpoint_valid=engine.is_checkpoint_valid),
    )
    return found


def planned_and_run(h, quantity, runs):
    """Leaves out the passes that make the plan, and the plain one that checks each batch."""
    plan = h.explain(quantity)
    runs.clear()
    h.explain(quantity)
    planning = len(runs)
    CALLS[quantity](h)
    return plan.passes, sum(runs) - 2 * planning - sum(batch > 1 for batch in runs)


@both_kinds
@pytest.mark.parametrize("quantity", ["diagonal", "trace", "fro"])
@pytest.mark.parametrize("name", ["mlp_tanh", "mlp_deep_tanh", "cnn", "norm_layer"])
def test_the_plan_is_what_runs(device, runs, name, quantity, kind):
    planned, run = planned_and_run(curvature(kind, *CASES[name].build(3, device=device)), quantity, runs)
    assert planned == run


@both_kinds
def test_explaining_runs_next_to_nothing(k, runs, kind):
    m = k.chain(nn.Linear(k.d, 300), nn.Tanh(), nn.Linear(300, 300))
    h = curvature(kind, m, (logits := m(k.vectors())).logsumexp(1).square(), logits)
    plan = h.explain("fro")
    assert sum(runs) <= 2 and plan.passes >= 300
    assert f"{plan.passes:,}  in all" in plan and 'estimate("fro"' in plan and repr(plan) == str(plan)


@pytest.mark.parametrize("quantity", ["trace", "fro", "spectral"])
@pytest.mark.parametrize("samples", [None, 7])
def test_columns_that_do_not_fit_are_counted_each_time(k, runs, monkeypatch, quantity, samples):
    monkeypatch.setattr(gauss_newton, "_KEPT_BYTES", 0)
    monkeypatch.setattr(cost, "_MOST_COLUMNS", 4)
    m = k.chain(nn.Linear(k.d, 10))
    h = exgrad.gauss_newton(k.cross_entropy(logits := m(k.vectors())), logits, m, samples=samples)
    planned, run = planned_and_run(h, quantity, runs)
    assert planned == run and (planned > (samples or 10)) == (quantity != "trace")


@both_kinds
def test_the_slow_path_is_counted(k, kind):
    m, arrivals = k.chain(nn.Linear(k.d, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, k.c)), []
    hidden = m[0](k.vectors())
    hidden.register_hook(lambda gradient: arrivals.append(batched_passes(gradient)))
    with any_speed():
        h = curvature(kind, m, k.cross_entropy(logits := m[1:](hidden)), logits)
        plan = h.explain("fro")
        h.norms()
    assert "slow path" in plan
    assert sum(arrivals) - sum(batch > 1 for batch in arrivals) == pytest.approx(plan.passes, rel=0.2)


def test_an_iteration_gets_a_typical_number(device, runs):
    h = curvature("hessians", *CASES["mlp_deep_tanh"].build(3, device=device))
    planned, run = planned_and_run(h, "spectral", runs)
    assert "roughly" in h.explain("spectral") and planned / 2 <= run <= 2 * planned


def test_a_longer_recurrence_takes_no_more_runs(k, runs, monkeypatch):
    monkeypatch.setattr(cost, "_LEAST_BYTES", 2**20)  # so that a short test reaches it
    m, counts = k.chain(nn.GRUCell(k.d, 32), nn.Linear(32, 10)), []
    for steps in (3, 30):
        hidden = None
        for x in k.randn(steps, k.n, k.d):
            hidden = m[0](x, hidden)
        h = exgrad.gauss_newton(k.cross_entropy(logits := m[1](hidden)), logits, m)
        runs.clear()
        h.trace()
        counts.append(len(runs))
    assert counts[0] == counts[1]


def test_a_deep_models_plan_fits_on_a_screen(k):
    m = k.chain(*(nn.TransformerEncoderLayer(4, 1, 4, 0.0, batch_first=True) for _ in range(3)))
    plan = exgrad.hessians(m(k.randn(2, 3, 4)).square().sum((1, 2)), m).explain("fro")
    rows = [int(line.split()[0].replace(",", "")) for line in plan.splitlines()[1:-1]]
    assert len(rows) == 13 and sum(rows[:-1]) == rows[-1] == plan.passes


@both_kinds
def test_a_call_that_cannot_fit_takes_no_pass(k, runs, monkeypatch, kind):
    m = k.chain(nn.Linear(3000, 1000))
    h = curvature(kind, m, (logits := m(k.randn(8, 3000))).logsumexp(1), logits)
    assert h.explain("diagonal").bytes >= h.explain("trace").bytes + 8 * m[0].weight.nbytes
    monkeypatch.setattr(checks, "free_memory", lambda device: 1e8)
    runs.clear()
    for call in h.diagonal, lambda: h.estimate("diagonal", probes=2), lambda: h.mean().eigenvalues(2):
        with pytest.raises(exgrad.ExgradError, match="100 MB of memory is free"):
            call()
    assert not runs


def test_an_unknown_quantity(device):
    with pytest.raises(exgrad.ExgradError, match="diagonal, trace, fro, spectral"):
        curvature("hessians", *CASES["mlp_tanh"].build(3, device=device)).explain("norms")
