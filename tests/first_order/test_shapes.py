"""Layers of random shapes, sizes of one included, against the plain loop."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import check_every_quantity
from tests.zoo.registry import Kit

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)
sizes = st.integers(1, 5)
dtypes = st.sampled_from([torch.float64, torch.float32])


def compare(make, n, dtype, device):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        k = Kit(n, dtype, device)
        model, hidden = make(k)
        losses = k.cross_entropy(k.readout(hidden.tanh()))
    g = exgrad.gradients(losses, model, strict=True)
    check_every_quantity(g, oracle.loop(losses, model), model, oracle.FIRST_ORDER[dtype])


@seeded
@given(
    n=sizes,
    dtype=dtypes,
    middle=st.lists(sizes, max_size=3),
    widths=st.tuples(sizes, sizes, sizes),
    axis=st.integers(0, 3),
    bias=st.booleans(),
)
def test_linear(device, n, dtype, middle, widths, axis, bias):
    axis = min(axis, len(middle))

    def make(k):
        m = k.chain(nn.Linear(*widths[:2], bias), nn.Tanh(), nn.Linear(*widths[1:]))
        return m, m(k.randn(*middle[:axis], n, *middle[axis:], widths[0])).movedim(axis, 0)

    compare(make, n, dtype, device)


@settings(seeded, max_examples=50)
@given(n=sizes, dtype=dtypes, dims=st.integers(1, 3), transposed=st.booleans(), data=st.data())
def test_convolution(device, n, dtype, dims, transposed, data):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    groups, inputs, outputs = data.draw(st.tuples(*[st.integers(1, 3)] * 3))
    kernel, stride, dilation, padding = per_axis(1, 3), per_axis(1, 3), per_axis(1, 2), per_axis(0, 2)
    extent = [
        d * (size - 1) + 1 + extra for d, size, extra in zip(dilation, kernel, per_axis(0, 3), strict=True)
    ]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [extra % s for extra, s in zip(per_axis(0, 2), stride, strict=True)]
        assume(all(size > 2 * p for size, p in zip(extent, padding, strict=True)))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")

    def make(k):
        m = k.adopt(kind(groups * inputs, groups * outputs, kernel, **options))
        return m, m(k.randn(n, groups * inputs, *extent) / 3)

    compare(make, n, dtype, device)


@seeded
@given(
    n=sizes,
    dtype=dtypes,
    words=st.integers(2, 9),
    width=sizes,
    shape=st.lists(sizes, max_size=2),
    tied=st.booleans(),
)
def test_embedding(device, n, dtype, words, width, shape, tied):
    def make(k):
        m = k.adopt(nn.Embedding(words, width))
        hidden = m(k.randint(words, n, *shape))
        return m, hidden.tanh() @ m.weight.T if tied else hidden

    compare(make, n, dtype, device)


@seeded
@given(
    n=sizes,
    dtype=dtypes,
    axes=st.lists(st.tuples(sizes, st.booleans()), max_size=3),
    dropped=st.integers(0, 4),
)
def test_broadcast_parameters(device, n, dtype, axes, dropped):
    shape = (1, *(size if kept else 1 for size, kept in axes))[dropped:]

    def make(k):
        m = k.model(gain=shape, shift=shape)
        return m, k.randn(n, *(size for size, _ in axes)) * m.gain + m.shift

    compare(make, n, dtype, device)


@seeded
@given(n=sizes, dtype=dtypes, groups=st.integers(1, 3), each=st.integers(1, 3), length=st.integers(3, 5))
def test_norm_layers(device, n, dtype, groups, each, length):
    def make(k):
        channels = groups * each
        m = k.chain(nn.GroupNorm(groups, channels), nn.BatchNorm1d(channels).eval(), nn.LayerNorm(length))
        return m, m[2](m[1](m[0](k.randn(n, channels, length)).sin()) + k.randn(n, channels, length))

    compare(make, n, dtype, device)


@pytest.mark.parametrize(("n", "length"), [(1, 1), (1, 3), (3, 1)])
def test_a_fused_lstm_on_one_example_or_one_step(n, length, device):
    def make(k):
        m = k.adopt(nn.LSTM(2, 3))
        return m, m(k.randn(length, n, 2))[0].transpose(0, 1)

    compare(make, n, torch.float32, device)


@settings(seeded, max_examples=10)
@given(
    n=sizes,
    dtype=dtypes,
    length=sizes,
    widths=st.tuples(sizes, sizes),
    both=st.booleans(),
    bias=st.booleans(),
)
def test_lstm(device, n, dtype, length, widths, both, bias):
    def make(k):
        m = k.adopt(nn.LSTM(*widths, bias=bias, bidirectional=both))
        return m, m(k.randn(length, n, widths[0]))[0].transpose(0, 1)

    compare(make, n, dtype, device)
