"""One model of the tests' zoo on a device, against plain autograd loops."""

import warnings
from contextlib import contextmanager

import torch

import exgrad
from tests.support import oracle
from tests.support.checks import noise
from tests.support.oracle import assert_close, flatten, unflatten
from tests.zoo import Path

BATCH = 4


@contextmanager
def without_tf32():
    """So that rounding hides no small mistake."""
    backends = torch.backends.cudnn, torch.backends.cuda.matmul
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


def compare(case, device):
    """Raises AssertionError for a wrong result. Returns what was refused or needlessly slow, as a list of remarks."""
    remarks = []
    with without_tf32(), warnings.catch_warnings(action="ignore"):
        run = case.build(BATCH, torch.float32, device)
        tolerance = oracle.FIRST_ORDER[case.rounds_to if case.rounds_to is torch.bfloat16 else torch.float32]
        try:
            g = exgrad.gradients(run.losses, run.model)
        except exgrad.ExgradError as error:
            return [] if case.path in (Path.ERROR, Path.RIGHT_OR_ERROR) else [f"refused: {error}"]
        assert case.path is not Path.ERROR, "it should have been refused"
        if case.path is Path.FAST and g.slow_parameters:
            remarks.append(f"slow: {', '.join(g.slow_parameters)}")
        _compare_gradients(g, run, tolerance)
        if case.curvature:
            try:
                _compare_hessians(run, case.build(BATCH, torch.float32, primitive=True), tolerance)
            except exgrad.ExgradError as error:
                remarks += [] if "hessians" in case.may_refuse else [f"no Hessians: {error}"]
    return remarks


def _compare_gradients(g, run, tolerance):
    flat = flatten(oracle.loop(run.losses, run.model)).cpu()
    norms = flat.norm(dim=1)
    limit = norms.median().item()
    clipped = (limit / norms).clamp(max=1) @ flat
    assert_close(g.stack(), unflatten(flat, run.model), tolerance, "stack")
    assert_close(g.norms(), norms, tolerance, "norms")
    assert_close(g.gram(), flat @ flat.T, tolerance, "gram")
    assert_close(g.second_moment(), unflatten(flat.square().mean(0), run.model), tolerance, "second_moment")
    if not g._provenance.mixing:
        assert_close(
            g.clip(limit).sum(), unflatten(clipped, run.model), tolerance, "clipped sum", 0.03 * limit
        )


def _compare_hessians(run, primitive, tolerance):
    """Against the CPU, since torch cannot differentiate every device's kernels twice. Its dropout masks may differ."""
    parameters = oracle.parameters_of(primitive.model)
    vector = noise(primitive.losses.float(), sum(p.numel() for p in parameters.values()))
    products = exgrad.hessians(run.losses, run.model).matvec(
        unflatten(vector.to(run.losses.device), parameters)
    )
    if torch.allclose(run.losses.cpu(), primitive.losses, rtol=tolerance, atol=tolerance):
        slopes = flatten(oracle.loop(primitive.losses, parameters, create_graph=True)) @ vector
        if slopes.requires_grad:
            assert_close(products, oracle.loop(slopes, parameters), 3 * tolerance, "Hessian products")
