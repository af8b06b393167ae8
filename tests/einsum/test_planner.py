import pytest
import torch
import torch.nn.functional as F

from exgrad.einsum import lazy
from exgrad.einsum.cost import Budget
from exgrad.einsum.expression import Einsum
from exgrad.einsum.norms import square
from exgrad.einsum.one_hot import OneHot
from exgrad.einsum.patches import Patches, Window
from exgrad.einsum.plan import add_up, plan_for
from exgrad.einsum.reshaping import common_shape, reshape
from exgrad.einsum.sums import EinsumSum
from tests.support.checks import LargestTensor

CPU = torch.device("cpu")


def einsum(equation, *operands):
    inputs, output = equation.split("->")
    return Einsum(operands, tuple(map(tuple, inputs.split(","))), tuple(output))


def layer(length, width=64):
    return EinsumSum([einsum("nto,nti->noi", torch.randn(8, length, width), torch.randn(8, length, width))])


def test_route_flips_as_sequences_grow():
    routes = [square(layer(length), [0], torch.float32, 2**28).route.factored for length in (1, 4, 64, 512)]
    assert routes == [True, True, False, False]


def test_plans_are_cached_by_rounded_shape_and_layout():
    def plan(term):
        return plan_for(term, Budget(torch.float32, CPU))

    plans = [plan(layer(length).terms[0]) for length in (17, 24, 25, 2, 1)]
    assert plans[0] is plans[1] and len(set(plans)) == 4
    assert plan(layer(17).terms[0].map(lambda tensor: tensor.mT.contiguous().mT)) is not plans[0]


def test_equal_steps_run_once():
    a, b = torch.randn(50, 4), torch.randn(50, 4)
    budget = Budget(torch.float32, CPU, 2**28)
    twice = plan_for(einsum("ni,nj,mi,mj->", a, b, a, b), budget)
    apart = plan_for(einsum("ni,nj,mi,mj->", a, b, a.clone(), b.clone()), budget)
    assert (len(twice.schedule.steps), len(apart.schedule.steps)) == (2, 3)
    torch.testing.assert_close(add_up([(twice, (a, b, a, b))]), (a.T @ b).square().sum())


@pytest.mark.parametrize("length", [97, 128])
@pytest.mark.parametrize("max_bytes", [2**12, 2**15])
def test_slices_keep_under_max_bytes(max_bytes, length):
    delta, inputs = layer(length).terms[0].operands
    with LargestTensor(ignoring=[delta, inputs]) as largest:
        norms = lazy("nto,nti->noi", delta, inputs, max_bytes=max_bytes).norm("n")
    assert 0 < largest.bytes <= max_bytes
    torch.testing.assert_close(norms, (delta.mT @ inputs).flatten(1).norm(dim=1), rtol=1e-5, atol=0)


def test_squares_of_long_rows_keep_under_max_bytes():
    rows = torch.randn(32, 20_000)
    with LargestTensor(ignoring=[rows]) as largest:
        norms = lazy("ni->ni", rows, max_bytes=2**19).norm("n")
    assert 0 < largest.bytes <= 2**19
    torch.testing.assert_close(norms, rows.double().norm(dim=1).float())


def test_explain_counts_the_arithmetic_of_the_exact_sizes():
    assert (
        f"dense: {2 * 5 * 17 * 33:.3g} FLOPs"
        in lazy("ij,jk", torch.ones(5, 17), torch.ones(17, 33)).explain()
    )


@pytest.mark.parametrize("max_bytes", [200, 2**28])
@pytest.mark.parametrize(
    "equation",
    [
        "ntv,ntd->nvd",
        "ntv,ntd->dv",
        "ntv,vd,ntd->n",
        "ntv,ntd,muv,mud->nm",
        "ntv,ntd,nuv,nud->vd",
        "ntv,ntd,nuw,nud->vw",
        "ntv,ntd->nd",
        "ntv,ntd,nv->vd",
    ],
)
def test_one_hot_rows_act_as_their_dense_form(equation, max_bytes):
    sizes = {"n": 3, "m": 2, "t": 4, "u": 5, "v": 6, "w": 6, "d": 7}
    operands, dense = [], []
    for indices in equation.split("->")[0].split(","):
        shape = [sizes[index] for index in indices]
        if len(indices) == 3 and indices[-1] in "vw":
            ids = torch.randint(-1, 6, shape[:-1])
            operands.append(OneHot(ids, 6))
            dense.append(F.one_hot(ids + 1, 7)[..., 1:].double())
        else:
            operands.append(torch.randn(shape).double())
            dense.append(operands[-1])
    result = EinsumSum([einsum(equation, *operands)]).dense(torch.float64, max_bytes)
    torch.testing.assert_close(result, torch.einsum(equation, *dense))


@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize("output", ["nocij", "ocij", "ncij"])
def test_patches_act_as_their_unfolded_form(channels, output):
    image, delta = torch.randn(3, channels, 9, 8), torch.randn(3, channels, 5, 6)
    patches = Patches.of(image, Window((3, 2), (2, 1), (1, 0), (1, 2)), (5, 6))
    unfolded = F.unfold(image, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1)).view(patches.shape)
    equation = f"noyx,ncijyx->{output}"
    for max_bytes in (2**12, 2**28):
        result = EinsumSum([einsum(equation, delta, patches)]).dense(torch.float32, max_bytes)
        torch.testing.assert_close(result, torch.einsum(equation, delta, unfolded), rtol=1e-4, atol=1e-4)


def test_a_cut_of_patches_does_not_take_the_plan_of_the_whole():
    """Seven positions of eight round to the same size, and the whole needs no unfolding."""
    image, delta = torch.randn(3, 2, 8).double(), torch.randn(3, 4, 8).double()
    whole = einsum("nox,ncix->oci", delta, Patches.of(image, Window((3,), (1,), (1,), (1,)), (8,)))
    unfolded = einsum("nox,ncix->oci", delta, F.pad(image, (1, 1)).unfold(2, 8, 1))
    for index, start, length in [("x", 0, 8), ("i", 1, 2), ("x", 1, 7)]:
        terms = whole, unfolded
        if length < whole.size(index):
            terms = [term.narrow(index, start, length) for term in terms]
        expected = torch.einsum("nox,ncix->oci", *terms[1].operands)
        torch.testing.assert_close(EinsumSum(terms[:1]).dense(torch.float64), expected)


def test_reshaping_splits_indices_or_materializes_slices():
    assert common_shape((4, 6), (2, 12), (24, 1)) == (2, 2, 6)
    assert common_shape((4, 6), (6, 4)) is None
    total = EinsumSum([einsum("no,ni->noi", torch.randn(3, 4), torch.randn(3, 6))])
    dense = total.dense(torch.float32, 2**28)
    for shape in [(2, 2, 1, 6), (6, 4), (24,)]:
        torch.testing.assert_close(
            EinsumSum([reshape(total.terms[0], 1, shape)]).dense(torch.float32, 64), dense.view(3, *shape)
        )


@pytest.mark.parametrize("batch", [1, 3])
def test_large_products_of_strided_operands_add_up(batch):
    left, right = torch.randn(batch, 300, 260), torch.randn(batch, 300, 520)[:, :, ::2]
    total = EinsumSum([einsum("nto,nti->noi", left, right)] * 2)
    expected = left.double().mT @ right.double()
    for terms in (1, 2):
        result = EinsumSum(total.terms[:terms]).dense(torch.float32, 2**28)
        torch.testing.assert_close(result.double(), terms * expected, rtol=1e-4, atol=1e-3)
