"""Compare every quantity of a `Gradients` or a `Curvature` with dense reference values."""

import warnings
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import exgrad
from exgrad.graph.graph import forget_topologies
from tests.support import oracle
from tests.support.oracle import assert_close, flatten, unflatten


@contextmanager
def any_speed():
    with warnings.catch_warnings(action="ignore", category=exgrad.SlowPathWarning):
        yield


def noise(like, *shape, seed=0):
    """Random numbers that leave the global random state alone."""
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return values.to(like)


def count_passes(tensor):
    """A list that grows by one with each backward pass through the tensor."""
    passes = []
    tensor.register_hook(lambda grad: passes.append(None))
    return passes


class LargestTensor(TorchDispatchMode):
    """Records the size in bytes of the largest storage that any operation returns."""

    def __init__(self, ignoring=()):
        super().__init__()
        self.bytes, self.ignored = 0, {tensor.untyped_storage().data_ptr() for tensor in ignoring}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
                if leaf._is_zerotensor():  # it has no memory
                    continue
                storage = leaf.untyped_storage()
                self.bytes = max(self.bytes, 0 if storage.data_ptr() in self.ignored else storage.nbytes())
        return result


def with_gradients(stacked, wrt):
    """A `Gradients` of losses that are linear in the parameters, with exactly these gradients."""
    products = (stacked[name].detach() * p for name, p in oracle.parameters_of(wrt).items())
    return exgrad.gradients(sum(product.reshape(len(product), -1).sum(1) for product in products), wrt)


def check_gradients(g, expected, wrt, tolerance, scale=0.0):
    """The quantities that each take a different route through the terms. `wrt` is a module or a dict."""
    flat = flatten(expected)
    n, size = flat.shape
    weights, vector = noise(flat, n), noise(flat, size)
    typical = max(flat.norm().item() / n**0.5, scale)

    def compare(actual, wanted, what, scale=scale):
        assert_close(actual, wanted, tolerance, what, scale)
        for leaf in oracle.leaves(actual).values():
            assert (leaf.dtype, leaf.device, leaf.requires_grad) == (flat.dtype, flat.device, False), what

    compare(g.stack(), expected, "stack")
    compare(g.norms(), flat.norm(dim=1), "norms")
    compare(g.gram(), flat @ flat.T, "gram")
    compare(g.second_moment(), unflatten(flat.square().mean(0), wrt), "second_moment")
    compare(g.sum(weights), unflatten(weights @ flat, wrt), "weighted sum", max(scale, 0.03 * typical))
    compare(g.dot(unflatten(vector, wrt)), flat @ vector, "dot", typical)


QUANTITIES = "norms", "second_moment", "moments", "gram", "stack", "flat", "mean"


def warm_caches(losses, wrt, first=True):
    """As the `first` calls on such a graph, these fill the caches that later ones read."""
    if first:
        forget_topologies()
    for quantity in QUANTITIES:
        getattr(exgrad.gradients(losses, wrt), quantity)()


def check_each_quantity_afresh(losses, wrt, tolerance, scale=0.0):
    expected = oracle.loop(losses, wrt)
    flat = flatten(expected)
    mean, square = unflatten(flat.mean(0), wrt), unflatten(flat.square().mean(0), wrt)
    wanted = flat.norm(dim=1), square, square, flat @ flat.T, expected, flat, mean
    small = max(scale, 0.03 * flat.norm(dim=1).mean().item())
    for quantity, value in zip(QUANTITIES, wanted, strict=True):
        actual = getattr(exgrad.gradients(losses, wrt), quantity)()
        if quantity == "moments":
            assert_close(actual[0], mean, tolerance, "first of the moments", small)
            actual = actual[1]
        assert_close(actual, value, tolerance, quantity, small if quantity == "mean" else scale)


def check_every_quantity(g, expected, wrt, tolerance):
    check_gradients(g, expected, wrt, tolerance)
    flat = flatten(expected)
    n, norms, rows = len(flat), flat.norm(dim=1), [len(flat) - 1, 0]
    small = 0.03 * norms.mean().item()
    assert len(g) == n
    assert_close(g.flat(), flat, tolerance, "flat")
    assert_close(g.sum(), unflatten(flat.sum(0), wrt), tolerance, "sum", small)
    assert_close(g.mean(), unflatten(flat.mean(0), wrt), tolerance, "mean", small)
    per_parameter = {name: value.reshape(n, -1).norm(dim=1) for name, value in expected.items()}
    assert_close(g.norms(per_parameter=True), per_parameter, tolerance, "norms per parameter")

    variance = g.variance()
    assert_close(variance, unflatten(flat.var(0, correction=0), wrt), tolerance, "variance", small**2)
    assert flatten(variance, 0).min() >= 0

    pieces = list(g.chunks(n // 2 + 1))
    for where, tree in pieces:
        assert_close(flatten(tree), flat[where], tolerance, "chunks", small)
    assert sum(len(flat[where]) for where, _ in pieces) == n

    limit = norms.mean().item()
    clipped = flat * (limit / norms).clamp(max=1)[:, None]
    if not g._provenance.mixing:  # tests/capture/test_mixing.py checks where it is refused
        assert_close(g.clip(limit).flat(), clipped, tolerance, "clip")
    assert_close(g[rows].gram(g), flat[rows] @ flat.T, tolerance, "gram of some rows")

    moments = g.outer_moments(max_dim=6)
    assert list(moments) == list(expected)
    for side in (0, 1):
        wanted = {name: oracle.outer_moments(value, 6)[side] for name, value in expected.items()}
        assert_close({name: pair[side] for name, pair in moments.items()}, wanted, tolerance, "outer_moments")

    # The same gradients, held in another form, must meet the same projection and the same products.
    twin = with_gradients(expected, wrt)
    assert_close(g.sketch(5, seed=3), twin.sketch(5, seed=3), tolerance, "sketch")
    assert_close(
        g.sketch(5, kind="kronecker"), twin.sketch(5, kind="kronecker"), tolerance, "Kronecker sketch"
    )
    assert_close(g.gram(twin), flat @ flat.T, tolerance, "gram with another form")
    table = str(g.explain())
    assert all(str(name) in table for name in expected if name not in g.unused_parameters)


def curvature(kind, model, losses, outputs):
    return (
        exgrad.hessians(losses, model) if kind == "hessians" else exgrad.gauss_newton(losses, outputs, model)
    )


def dense_matrices(kind, model, losses, outputs):
    return (
        oracle.hessians(losses, model) if kind == "hessians" else oracle.gauss_newton(losses, outputs, model)
    )


def check_curvature(h, dense, wrt, tolerance):
    """The direct quantities, against (N, P, P) matrices."""
    n, size, _ = dense.shape
    typical = dense.norm().item()
    diagonal, one_each = dense.diagonal(dim1=1, dim2=2), noise(dense, n, size)
    assert_close(h.diagonal(), unflatten(diagonal, wrt), tolerance, "diagonal", 1e-3 * typical)
    assert_close(h.trace(), diagonal.sum(1), tolerance, "trace", 0.1 * typical)
    assert_close(h.norms(), dense.flatten(1).norm(dim=1), tolerance, "Frobenius norms")
    products = (dense @ one_each[:, :, None])[:, :, 0]
    assert_close(h.matvec(unflatten(one_each, wrt)), unflatten(products, wrt), tolerance, "matvec, one each")
    summed = h.weighted_matvec(unflatten(one_each, wrt))
    assert_close(summed, unflatten(products.sum(0), wrt), tolerance, "weighted_matvec")


def check_every_curvature_quantity(h, dense, wrt, tolerance, iterative_tolerance):
    check_curvature(h, dense, wrt, tolerance)
    vector, mean = noise(dense, dense.shape[1]), dense.mean(0)
    small = 1e-3 * dense.norm().item()
    blocks = {name: dense[:, span, span] for name, span in oracle.spans(wrt).items()}
    assert_close(h.matvec(unflatten(vector, wrt)), unflatten(dense @ vector, wrt), tolerance, "matvec")
    wanted = {name: block.flatten(1).norm(dim=1) for name, block in blocks.items()}
    assert_close(h.norms(per_parameter=True), wanted, tolerance, "Frobenius norms of blocks", small)
    assert_close(h.norms("spectral"), spectral_norms(dense), iterative_tolerance, "spectral norms")

    operator = h.mean()
    assert_close(
        operator.matvec(unflatten(vector, wrt)),
        unflatten(mean @ vector, wrt),
        tolerance,
        "mean product",
        small,
    )
    assert_close(operator.diagonal(), unflatten(mean.diagonal(), wrt), tolerance, "mean diagonal", small)


def spectral_norms(matrices):
    return torch.linalg.eigvalsh(matrices).abs().amax(1)
