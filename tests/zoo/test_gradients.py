"""Every model of the zoo x every first-order quantity, against the plain loop."""

import warnings

import pytest
import torch

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, check_every_quantity, check_gradients, count_passes
from tests.zoo import CASES, Path, select

ANSWERED = select(lambda case: case.path not in (Path.ERROR, Path.RIGHT_OR_ERROR))


def on_its_path(case, run):
    with warnings.catch_warnings(record=True, action="always") as caught:
        g = exgrad.gradients(run.losses, run.model)
    warned = [str(w.message) for w in caught if issubclass(w.category, exgrad.SlowPathWarning)]
    assert bool(warned) == bool(g.slow_parameters), (warned, g.slow_parameters)
    if case.path is Path.FAST:
        assert not g.slow_parameters, warned
    if case.path is Path.WARNING:
        assert g.slow_parameters
    return g


def compare(name, check, batch_size, dtype, device, **options):
    case = CASES[name]
    run = case.build(batch_size, dtype, device, **options)
    expected = oracle.loop(run.losses, run.model)
    passes = count_passes(run.losses)
    g = on_its_path(case, run)
    tolerance = oracle.FIRST_ORDER[torch.bfloat16 if case.rounds_to is torch.bfloat16 else dtype]
    check(g, expected, run.model, tolerance)
    if case.one_pass:
        assert len(passes) == 1


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ANSWERED for dtype in CASES[name].dtypes],
    ids=lambda value: str(value).removeprefix("torch."),
)
def test_every_quantity(name, dtype, device):
    compare(name, check_every_quantity, 5, dtype, device)


@pytest.mark.parametrize("name", ANSWERED)
def test_all_sizes_equal_to_the_batch_size(name, device):
    fused_only_in_float32 = "lstm" in name
    compare(name, check_gradients, 4, CASES[name].dtypes[-fused_only_in_float32], device, coincide=True)


@pytest.mark.parametrize("name", ANSWERED)
def test_smallest_batch(name, device):
    case = CASES[name]
    model, losses, _ = case.build(case.min_batch, case.dtypes[0], device)
    flat = oracle.flatten(oracle.loop(losses, model))
    with any_speed():
        g = exgrad.gradients(losses, model)
    assert not (case.path is Path.FAST and g.slow_parameters)
    tolerance = oracle.FIRST_ORDER[torch.bfloat16 if case.rounds_to is torch.bfloat16 else flat.dtype]
    oracle.assert_close(g.flat(), flat, tolerance, "flat")
    oracle.assert_close(g.norms(), flat.norm(dim=1), tolerance, "norms")


@pytest.mark.parametrize("name", select(lambda case: case.path is Path.ERROR))
def test_refused_with_the_remedy(name, device):
    model, losses, _ = CASES[name].build(5, device=device)
    with pytest.raises(exgrad.ExgradError, match=CASES[name].message):
        exgrad.gradients(losses, model)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("name", select(lambda case: case.path is Path.RIGHT_OR_ERROR))
def test_right_or_refused_with_the_remedy(name, device):
    case = CASES[name]
    model, losses, _ = case.build(5, torch.float32, device)
    plain = case.build(5, torch.float32, device, primitive=True)
    try:
        with any_speed():
            g = exgrad.gradients(losses, model)
    except exgrad.ExgradError as error:
        assert case.message in str(error)
    else:
        check_gradients(g, oracle.loop(plain.losses, plain.model), model, 1e-4)
    losses.mean().backward()
