"""Kernels that only sizes beyond the zoo's bring into play, each against the dense einsum."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import exgrad
from exgrad.einsum import onednn
from exgrad.einsum.norms import square
from exgrad.einsum.patches import Patches, Window
from exgrad.einsum.steps import Steps
from exgrad.einsum.sums import EinsumSum
from tests.einsum.test_planner import einsum
from tests.support import oracle
from tests.support.checks import check_each_quantity_afresh, check_every_quantity, noise, warm_caches

DOUBLE = torch.zeros((), dtype=torch.float64)


def kernels_of(total, max_bytes=2**28):
    ((plan, _),) = total.plans(total.budget(torch.float64, max_bytes))
    return {step.description.split(" [")[0] for step in plan.schedule.steps}


@pytest.mark.parametrize(
    ("equation", "shapes", "kernel"),
    [
        ("nab,nab->ab", [(3, 200, 170)] * 2, "accumulate"),
        ("nab,bna->ba", [(3, 200, 170), (170, 3, 200)], "accumulate"),
        ("nk,mk->nm", [(3, 4104), (5, 4104)], "split matmul"),
        ("ukn,umk->mn", [(1, 4099, 3), (1, 5, 4099)], "split matmul"),
    ],
)
def test_values_and_derivatives(equation, shapes, kernel):
    operands = [noise(DOUBLE, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    total = EinsumSum([einsum(equation, *operands)] * 2)
    assert kernel in kernels_of(EinsumSum(total.terms[:1]))
    torch.testing.assert_close(total.dense(torch.float64, 2**28), 2 * torch.einsum(equation, *operands))
    operands = [operand.requires_grad_() for operand in operands]
    results = (
        EinsumSum([einsum(equation, *operands)]).dense(torch.float64, 2**28),
        torch.einsum(equation, *operands),
    )
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), operands) for result in results))


def test_long_rows_keep_under_max_bytes_where_their_graph_is_not_wanted():
    weight, inputs = noise(DOUBLE, 40_000).requires_grad_(), noise(DOUBLE, 20, 40_000)
    g = exgrad.gradients((inputs * weight).sin().sum(1), weight, create_graph=True, max_bytes=2**20)
    with torch.no_grad():
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            moment = g.second_moment()
        torch.testing.assert_close(moment, ((inputs * weight).cos() * inputs).square().mean(0))
    assert max(event.self_cpu_memory_usage for event in profile.function_events) <= 2**20


DIRECTION = st.tuples(*(st.integers(*bounds) for bounds in [(1, 7), (1, 3), (1, 2), (0, 2), (1, 2)]))


@settings(max_examples=60)
@given(
    DIRECTION,
    DIRECTION,
    st.sampled_from(["ncijyx,ncijvu->nyxvu", "ncijyx,ncijyx->nxy", "ncijyx,mcijvu->ynvxmu"]),
)
def test_products_of_patches_from_products_of_pixels(height, width, equation):
    sizes, kernel, stride, padding, dilation = zip(height, width, strict=True)
    positions = tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in (height, width))
    assume(min(positions) > 0)
    images = [noise(DOUBLE, 2, 3, *sizes, seed=seed).requires_grad_() for seed in (0, 1)]
    patches = [Patches.of(image, Window(kernel, stride, padding, dilation), positions) for image in images]
    if (
        equation.count("yx") == 2 and "vu" not in equation
    ):  # equal positions occur only in a product with itself
        images, patches = images[:1] * 2, patches[:1] * 2
    unfolded = [F.unfold(image, kernel, dilation, padding, stride).view(patches[0].shape) for image in images]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Steps, "cheapest", lambda self, *ways: ways[-1]())
        total = EinsumSum([einsum(equation, *patches)])
        assert "sum over windows" in kernels_of(total, 2**28 + 1)
        results = total.dense(torch.float64, 2**28 + 1), torch.einsum(equation, *unfolded)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), images) for result in results))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(64, 96, 5, padding=4, dilation=2), (64, 20)),
        (lambda: nn.Conv2d(96, 128, 3, padding=1, groups=2), (96, 6, 5)),
        (lambda: nn.ConvTranspose2d(96, 64, 3, padding=1), (96, 5, 5)),
        (lambda: nn.Conv3d(48, 64, 3, padding=1), (48, 3, 3, 3)),
    ],
    ids=["dilated", "grouped", "transposed", "3d"],
)
def test_wide_convolutions_on_small_images(layer, shape, device):
    torch.manual_seed(0)
    model = layer().to(device, torch.float64)
    earlier, losses = (
        model(torch.randn(7, *shape).to(model.weight)).sin().flatten(1).sum(1) for _ in range(2)
    )
    g = exgrad.gradients(losses, model)
    assert "sum over windows" in g.explain("norms")
    check_every_quantity(g, oracle.loop(losses, model), model, 1e-9)
    warm_caches(earlier, model)
    check_each_quantity_afresh(losses, model, 1e-9)


@pytest.mark.parametrize("max_bytes", [2**21, 2**28])
def test_slices_of_unequal_size(max_bytes, device):
    torch.manual_seed(0)
    model = nn.Linear(190, 210, device=device, dtype=torch.float64)
    losses = model(torch.randn(31, 110, 190).to(model.weight)).sin().flatten(1).sum(1)
    flat = oracle.flatten(oracle.loop(losses, model))
    for _ in range(2):
        g = exgrad.gradients(losses, model, max_bytes=max_bytes)
        assert "in slices" in g.explain("second_moment")
        actual = [oracle.flatten(tree, 0) for tree in (*g.moments(), g.second_moment(), g.variance())]
        squares = flat.square().mean(0)
        torch.testing.assert_close(actual, [flat.mean(0), squares, squares, flat.var(0, correction=0)])
        torch.testing.assert_close([g.norms(), g.gram()], [flat.norm(dim=1), flat @ flat.T])


def test_pairs_of_positions_give_the_square_and_its_margin_at_once():
    delta, inputs = noise(DOUBLE, 3, 2, 4, 80).float(), noise(DOUBLE, 3, 2, 4, 90, seed=1).float()
    product = square(EinsumSum([einsum("nsto,nsti->noi", delta, inputs)]), [0], torch.float32, 2**28)
    assert product.route.paired
    squares = torch.einsum("nsto,nsti->noi", delta, inputs).square().sum((1, 2))
    uncancelled = torch.einsum("nsto,nsti->n", delta.square(), inputs.square())
    torch.testing.assert_close(product.run(), squares)
    torch.testing.assert_close(product.run_with_uncancelled(), (squares, uncancelled))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("equation", ["ik,kj->ij", "ki,kj->ij", "ik,jk->ji", "bki,bkj->bij"])
@pytest.mark.parametrize("enabled", [True, False])
def test_products_by_onednn(equation, enabled, monkeypatch):
    monkeypatch.setattr(onednn, "is_amd_with_avx512", lambda: True)
    sizes = {"b": 2, "i": 500, "k": 256, "j": 380}
    operands = [
        noise(DOUBLE, *map(sizes.get, indices), seed=seed)
        for seed, indices in enumerate(equation.split("->")[0].split(","))
    ]
    total, own_plans = EinsumSum([einsum(equation, *map(torch.Tensor.float, operands))]), 2**28 + 512
    ((plan, _),) = total.plans(total.budget(torch.float32, own_plans))
    assert "onednn matmul" in plan.describe(total.terms[0].operands)
    with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
        found = total.dense(torch.float32, own_plans)
    oracle.assert_close(found.double(), torch.einsum(equation, *operands), 1e-5)
