"""The monitor's readings against a plain loop over the examples, and a run with it against one without."""

import copy
import gc
import io
import json
import math
import pickle
import random
import warnings
import weakref
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

from exgrad import ExgradError, SlowPathWarning
from exgrad.optim import ExactAdaGrad
from exgrad.sharpness import Monitor, gradient_noise_scale
from tests.optim.problems import assert_same, batches, forward, network, part, weights
from tests.support import oracle
from tests.zoo import CASES, select
from tests.zoo.registry import Path

DATA = batches(5, 8)


def losses_of(model, batch):
    return forward(model, batch)[0]


def unbiased(g):
    """Noise and signal of the rows of g."""
    gram, n = g @ g.T, len(g)
    return g.var(0).sum().item(), ((gram.sum() - gram.trace()) / (n * (n - 1))).item()


def ratio(noise, signal):
    return noise / signal if signal > 0 else math.inf


def expected_readings(losses, wrt, rows=None):
    g = oracle.flatten(oracle.loop(losses, wrt)).double()
    norms, others = g.norm(dim=1), ~torch.eye(len(g), dtype=torch.bool)
    noise, signal = unbiased(g)
    largest = norms.argsort(descending=True)[:3].tolist()
    return {
        "examples": len(g),
        "loss": losses.mean().item(),
        "noise": noise,
        "signal": signal,
        "noise_scale": ratio(noise, signal),
        "snr": len(g) / ratio(noise, signal),
        "agreement": ((g @ g.T)[others].sum() / torch.outer(norms, norms)[others].sum()).item(),
        **{
            f"norm/{k}": norms.quantile(q).item()
            for k, q in {"min": 0, "q10": 0.1, "median": 0.5, "max": 1}.items()
        },
        **{f"largest_row/{k}": rows[at] if rows else at for k, at in enumerate(largest, 1)},
    }


def assert_holds(readings, expected, rel=1e-9):
    assert {key: readings[key] for key in expected} == approx(expected, rel=rel)


def forgetful(model, **options):
    return Monitor(model, horizon=1, **options)


def count_passes(tensor):
    passes = []
    tensor.register_hook(lambda _: passes.append(1))
    return passes


def test_readings_and_their_running_averages():
    model = network()
    monitor = Monitor(model, horizon=20)
    optimizer, sums, weight = torch.optim.SGD(model.parameters(), 0.3), {}, 0
    for step, size in enumerate([8, 3, 7, 5]):
        losses, rows = losses_of(model, part(DATA[step], slice(size))), list(range(100, 100 + size))
        expected, g = expected_readings(losses, model, rows), oracle.loop(losses, model)
        fading = math.exp(-size / 20)
        weight = fading * weight + size - 1
        for prefix in ("", "0", "1", "3"):
            chosen = oracle.flatten({name: g[name] for name in g if name.startswith(prefix)})
            sums[prefix] = fading * sums.get(prefix, 0) + (size - 1) * np.array(unbiased(chosen))
            expected[f"noise_scale/{prefix}".rstrip("/")] = ratio(*sums[prefix])
        expected["noise"], expected["signal"] = sums[""] / weight
        expected["snr"] = size / expected["noise_scale"]
        readings = monitor.observe(losses, torch.tensor(rows))
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_holds(readings, expected | {"step": step})
        assert {type(value) for value in readings.values()} == {float}
        assert monitor.history().iloc[-1].to_dict() == readings


@pytest.mark.parametrize("size", [1, 8, 256])
def test_the_noise_scale_does_not_depend_on_the_batch_size(size):
    model, data = network(), batches(1, 64 if size == 1 else 512)[0]
    monitor = Monitor(model)
    for batch in zip(*(tensor.split(size) for tensor in data), strict=True):
        readings = monitor.observe(losses := losses_of(model, batch))
        losses.mean().backward()
    assert readings["noise_scale"] == approx(gradient_noise_scale(model, data, unbiased=True), rel=1e-9)


@pytest.mark.filterwarnings("error:The monitor")
@pytest.mark.parametrize("name", select(lambda c: c.path is Path.FAST and torch.float64 in c.dtypes)[::12])
def test_models_of_the_zoo_are_read_within_backward(name):
    (model, losses, _), (twin, plain, _) = CASES[name].build(3), CASES[name].build(3)
    expected = expected_readings(plain, twin)
    readings = forgetful(model).observe(losses)
    for either in (losses, plain):
        (-3 * either.mean()).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    tolerance = 0.05 if CASES[name].rounds_to else 1e-7
    assert_holds(readings, {key: expected[key] for key in ("noise", "norm/min", "norm/max")}, tolerance)


def weighted(model, losses, outputs):
    (losses * torch.arange(len(losses))).sum().backward()


def weighted_in_place(model, losses, outputs):
    losses *= torch.arange(len(losses))
    losses.sum().backward()


def after_other_passes(model, losses, outputs):
    torch.autograd.grad(losses[0], outputs, retain_graph=True)
    losses.sum().backward()


def with_a_hook(model, losses, outputs):
    with model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)):
        losses.mean().backward()


HABITS = {
    "scaled": lambda _, losses, outputs: (losses.sum() * 1e4).backward(),
    "weighted": weighted,
    "weighted in place": weighted_in_place,
    "times zero": lambda _, losses, outputs: (losses.sum() * 0).backward(),
    "a penalty": lambda model, losses, _: (losses.mean() + model[0].weight.square().sum()).backward(),
    "a second head": lambda _, losses, outputs: torch.autograd.backward(
        [losses.sum(), outputs.square().sum()]
    ),
    "autograd.grad": lambda model, losses, _: torch.autograd.grad(losses.mean(), [*model.parameters()]),
    "some inputs": lambda model, losses, _: losses.mean().backward(inputs=[model[3].bias]),
    "after other passes": after_other_passes,
    "a hook": with_a_hook,
    "another loss": lambda _, losses, outputs: outputs.square().mean().backward(),
    "no pass": lambda *_: None,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_whatever_follows_a_plain_step(habit):
    model = network()
    monitor = forgetful(model)
    for batch, finish in zip(DATA, [HABITS["scaled"], habit, habit, HABITS["scaled"], habit], strict=True):
        losses, outputs = forward(model, batch)
        expected, readings = expected_readings(losses, model), monitor.observe(losses)
        finish(model, losses, outputs)
        assert_holds(readings, expected, 0.02)  # a horizon of 1 leaves e^−8 of the last step
        assert readings["agreement"] == approx(expected["agreement"], rel=1e-9)
        model[3].bias.data += 0.01


def test_only_readings_that_are_wanted_early_take_a_pass():
    model = network()
    monitor, counts = Monitor(model), []
    for batch, is_early in zip(DATA, [False, False, True, False], strict=False):
        losses, outputs = forward(model, batch)
        passes, readings = count_passes(outputs), monitor.observe(losses)
        assert readings and (not is_early or readings["noise"] > 0)
        losses.mean().backward()
        assert readings["noise"] > 0
        counts.append(len(passes))
    assert counts == [1, 1, 2, 1]


@pytest.mark.parametrize(
    "read",
    [
        dict,
        copy.copy,
        copy.deepcopy,
        lambda r: {**r},
        lambda r: {} | r,
        lambda r: (lambda **keywords: keywords)(**r),
        lambda r: json.loads(json.dumps(r)),
        lambda r: pickle.loads(pickle.dumps(r)),
        lambda r: pd.DataFrame([r]).iloc[0].to_dict(),
    ],
)
def test_a_logger_may_read_in_any_way_before_backward(read):
    model = network()
    monitor = Monitor(model)
    for batch in DATA[:2]:
        seen = read(monitor.observe(losses := losses_of(model, batch)))
        losses.mean().backward()
    assert type(seen) is dict and seen == monitor.history().iloc[-1].to_dict()


def stochastic_run(observed, kind, **options):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Tanh(), nn.Linear(6, 3)
    model = nn.Sequential(*layers)
    optimizer = (
        ExactAdaGrad(model.parameters(), mixing="split")
        if kind == "exact"
        else torch.optim.Adam(model.parameters())
    )
    monitor = Monitor(model, optimizer=optimizer, **options)
    scaler = torch.amp.GradScaler("cpu", 2.0**18, enabled=kind == "float16")
    call = partial(checkpoint, model, use_reentrant=False) if kind == "checkpoint" else model
    for _ in range(6):
        with torch.autocast("cpu", torch.float16, enabled=kind == "float16"):
            losses = losses_of(call, (torch.randn(8, 4), torch.randint(3, (8,))))
            if observed:
                monitor.observe(losses)
        scaler.scale(optimizer.reduce(losses) if kind == "exact" else losses.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert not observed or monitor.history()["noise"][1:].notna().all()  # the scaler skips the first step
    return model.state_dict(), torch.rand(1), np.random.rand(), random.random(), scaler.get_scale()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["plain", "exact", "float16", "checkpoint"])
def test_it_changes_no_bit_of_the_run(kind):
    assert_same(stochastic_run(True, kind, sharpness_every=3), stochastic_run(False, kind))


def test_float16_does_not_underflow():
    model = network(torch.float32)
    monitor = forgetful(model)
    for batch in batches(2, 8, torch.float32):
        expected = expected_readings(1e-7 * losses_of(model, batch), model)["norm/median"]
        with torch.autocast("cpu", torch.float16):
            readings = monitor.observe(losses := 1e-7 * losses_of(model, batch))
        (losses.mean() * 2**24).backward()
        assert readings["norm/median"] == approx(expected, rel=0.02, abs=0)


def test_every_and_accumulation():
    model = network()
    monitor = forgetful(model, every=2, accumulation=3)
    for step, batch in enumerate(DATA):
        expected, found = expected_readings(losses_of(model, batch), model), []
        for rows in (slice(1), slice(1, 5), slice(5, 8)):
            with torch.no_grad():
                assert monitor.observe(losses_of(model, batch)) == {}
            found.append(monitor.observe(losses := losses_of(model, part(batch, rows))))
            (losses.sum() / 8).backward()
        assert list(map(bool, found)) == [False, False, step % 2 == 0]
        if found[-1]:
            assert_holds(found[-1], expected, 0.02)
        model[3].bias.data += 0.01
    assert monitor.history()["step"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("layers", [nn.LayerNorm, "1", ["1.weight", "1.bias"]])
def test_layers(layers):
    model = network()
    monitor = forgetful(model, layers=layers)
    for batch in DATA[:2]:
        expected = expected_readings(losses := losses_of(model, batch), model[1])
        readings = monitor.observe(losses)
        losses.mean().backward()
        assert_holds(readings, expected, 0.02)
        assert [key for key in readings if key.startswith("noise_scale/")] == ["noise_scale/1"]
        model[3].bias.data += 0.01


def test_layers_that_are_unfrozen_on_the_way():
    model = network()
    monitor = Monitor(model)
    for batch, is_trainable in zip(DATA, [False, True], strict=False):
        model[0].requires_grad_(is_trainable)
        assert_holds(monitor.observe(losses := losses_of(model, batch)), expected_readings(losses, model))
    assert monitor.history()["noise_scale/0"].isna().tolist() == [True, False]


def test_exact_mixing_takes_the_slow_path_at_every_step():
    model = network()
    model[1] = nn.BatchNorm1d(5).double()
    monitor = forgetful(model, mixing="exact")
    for batch in DATA[:2]:
        expected = expected_readings(losses := losses_of(model, batch), model)
        with pytest.warns(SlowPathWarning):
            readings = monitor.observe(losses)
            losses.mean().backward()
        assert readings["agreement"] == approx(expected["agreement"])


@pytest.mark.filterwarnings("error")
def test_a_bad_example_is_named_and_kept_out_of_the_averages():
    model = network()
    monitor = Monitor(model, sharpness_every=1)
    spoiled = DATA[1][0].clone().index_fill_(0, torch.tensor(5), math.nan), DATA[1][1]
    found = []
    for batch in (DATA[0], spoiled, part(DATA[0], slice(0)), DATA[2]):
        found.append(monitor.observe(losses := losses_of(model, batch)))
        losses.sum().backward()
    assert found[1]["largest_row/1"] == 5 and math.isnan(found[1]["norm/max"])
    assert found[1]["noise"] == found[0]["noise"] and found[2] == {"step": 2, "examples": 0}
    assert found[3]["noise"] > 0 and found[3]["sharpness"] > 0


def test_it_keeps_no_graph():
    model = network()
    monitor = Monitor(model)
    for batch in DATA[:3]:
        inputs = batch[0].clone()
        alive, losses = weakref.ref(inputs.untyped_storage()), losses_of(model, (inputs, batch[1]))
        gc.disable()
        try:
            monitor.observe(losses)
            losses.mean().backward()
            del inputs, losses
            assert alive() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("lr", [0, 0.1])
def test_it_resumes(lr):
    def run(interrupted):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        monitor = (build := partial(Monitor, model, every=2, sharpness_every=3, optimizer=optimizer))()
        for batch in DATA * 2:
            monitor.observe(losses := losses_of(model, batch))
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if interrupted:
                torch.save(monitor.state_dict(), file := io.BytesIO())
                (monitor := build()).load_state_dict(
                    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                )
        return monitor.history()

    pd.testing.assert_frame_equal(run(True), run(False), rtol=1e-9)


@pytest.mark.parametrize("steps", [1, 5])
def test_the_panel_shows_the_history(steps, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    from matplotlib import pyplot

    model = nn.Sequential()
    model.add_module("$a_^$", network())
    monitor = Monitor(model, sharpness_every=2 if steps > 1 else None)
    for batch in DATA[:steps]:
        monitor.observe(losses_of(model, batch))
    with warnings.catch_warnings(action="error"):
        (figure := monitor.plot()).savefig(io.BytesIO(), dpi=30)
    pyplot.close(figure)
    for ax, key in ((0, "loss"), (5, "sharpness" if steps > 1 else "snr")):
        assert figure.axes[ax].lines[0].get_ydata().tolist() == monitor.history()[key].dropna().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"accumulation": 1.5},
        {"horizon": 0},
        {"sharpness_every": 0},
        {"optimizer": 0.1},
        {"mixing": ""},
        {"layers": "7"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ExgradError, match=next(iter(options))):
        Monitor(network(), **options)


def test_bad_calls_are_refused_and_do_not_count():
    model = network()
    monitor = Monitor(model)
    before, losses = weights(model), losses_of(model, DATA[0])
    state = monitor.state_dict()
    for call, message in [
        (monitor.plot, "nothing to plot"),
        (partial(monitor.observe, losses.mean()), "reduction='none'"),
        (partial(monitor.observe, losses.detach()), "no graph"),
        (partial(monitor.observe, losses_of(network(), DATA[0])), "another model"),
        (partial(monitor.observe, losses, range(7)), "rows"),
        (partial(monitor.observe, losses, torch.rand(8)), "rows"),
        (partial(monitor.load_state_dict, model.state_dict()), "not the state of a Monitor"),
        (partial(monitor.load_state_dict, state | {"format_version": 2}), "newer release"),
        (partial(Monitor(model, layers="1").load_state_dict, state), "other parameters"),
    ]:
        with pytest.raises(ExgradError, match=message):
            call()
    assert monitor.history().empty and monitor.observe(losses)["step"] == 0
    assert_same(weights(model), before)
