"""Nodes that only CUDA builds, played by stand-ins on the CPU. With --device cuda, the zoo meets the real ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pack_padded_sequence

from exgrad.einsum.sums import EinsumSum
from exgrad.graph.nodes import Node, SavedTensors
from exgrad.ops import OPS
from exgrad.ops.base import ParameterUse


def stand_in(op_type, **saved):
    attributes = {f"_saved_{name}": value for name, value in saved.items()}
    return Node(type("StandIn", (), {"_input_metadata": (), **attributes})(), op_type)


def unfused(node):
    return OPS[node.op_type].unfuse(node, partial(SavedTensors().read, node))


@torch.no_grad()
def summed_gradient(node, slot, parameter, delta):
    use = ParameterUse(node, slot, tuple(parameter.shape), 0, tuple(delta.shape), [delta], (), SavedTensors())
    return EinsumSum([term.einsum for term in OPS[node.op_type].rule(use)]).dense(torch.float32)


@pytest.mark.parametrize("layout", ["time_major", "batch_first", "packed"])
@pytest.mark.parametrize(
    ("mode", "make"),
    [
        (0, lambda **options: nn.RNN(3, 4, nonlinearity="relu", **options)),
        (1, lambda **options: nn.RNN(3, 4, bias=False, **options)),
        (2, lambda **options: nn.LSTM(3, 4, proj_size=2, **options)),
        (2, lambda **options: nn.LSTM(3, 4, bias=False, proj_size=2, **options)),
        (3, lambda **options: nn.GRU(3, 4, **options)),
    ],
)
def test_cudnn_recurrences_unfuse_as_their_module(mode, make, layout):
    rnn = make(num_layers=2, bidirectional=True, batch_first=layout == "batch_first").double()
    x = torch.randn(5, 5, 3).double()
    hidden, cell = (
        torch.randn(4, 5, rnn.proj_size or 4).double(),
        torch.randn(4, 5, 4).double() if mode == 2 else None,
    )
    packed = pack_padded_sequence(x, [5, 4, 4, 2, 1]) if layout == "packed" else None
    output, final = rnn(packed or x, (hidden, cell) if mode == 2 else hidden)
    node = stand_in(
        "CudnnRnn", input=packed.data if packed else x, weight=tuple(rnn.parameters()), hx=hidden, cx=cell, mode=mode,
        weight_stride0=len(rnn.all_weights[0]), num_layers=2, bidirectional=True, batch_first=rnn.batch_first,
        batch_sizes=tuple(packed.batch_sizes.tolist()) if packed else (), dropout=0.0, train=True,
    )  # fmt: skip
    again = unfused(node)
    expected = [output.data if packed else output, *(final if mode == 2 else [final])]
    torch.testing.assert_close(again.forward(*again.inputs), expected)


@pytest.mark.parametrize("training", [False, True])
def test_cudnn_batch_norm(training):
    x, delta, mean, variance = torch.randn(4, 3, 5), torch.randn(4, 3, 5), torch.randn(3), torch.rand(3) + 0.5
    weight, bias = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    output, saved_mean, scale = torch.native_batch_norm(x, weight, bias, mean, variance, training, 0.0, 0.1)
    node = stand_in(
        "CudnnBatchNorm",
        input=x,
        result1=saved_mean,
        result2=scale,
        running_mean=mean,
        running_var=variance,
        epsilon=0.1,
        training=training,
    )
    for slot, expected in enumerate(torch.autograd.grad(output, (weight, bias), delta), 1):
        torch.testing.assert_close(summed_gradient(node, slot, weight, delta), expected)


def test_fused_rms_norm():
    x, delta, weight = torch.randn(4, 3, 5), torch.randn(4, 3, 5), torch.randn(5, requires_grad=True)
    node = stand_in(
        "FusedRmsNorm", input=x, result1=(x.square().mean(2) + 0.1).rsqrt(), normalized_shape=(5,)
    )
    (expected,) = torch.autograd.grad(F.rms_norm(x, (5,), weight, 0.1), weight, delta)
    torch.testing.assert_close(summed_gradient(node, 1, weight, delta), expected)


def test_cudnn_batch_norms_derivative_unfuses_as_the_native_one():
    x, delta, weight = torch.randn(4, 3, 5), torch.randn(4, 3, 5), torch.randn(3)
    _, mean, scale = torch.native_batch_norm(x, weight, None, None, None, True, 0.0, 0.1)
    again = unfused(
        stand_in(
            "CudnnBatchNormBackward",
            input=x,
            grad_output=delta,
            weight=weight,
            save_mean=mean,
            save_var=scale,
        )
    )
    expected = torch.ops.aten.native_batch_norm_backward(
        delta, x, weight, None, None, mean, scale, True, 0.1, [True] * 3
    )
    torch.testing.assert_close(again.forward(*again.inputs), list(expected))


def test_flash_attentions_causal_mask_ends_in_the_lower_right_corner():
    query, key, value = torch.randn(2, 1, 3, 4), torch.randn(2, 1, 5, 4), torch.randn(2, 1, 5, 4)
    node = stand_in("ScaledDotProductFlashAttention", query=query, key=key, value=value, is_causal=True)
    expected = F.scaled_dot_product_attention(query, key, value, causal_lower_right(3, 5))
    again = unfused(node)
    torch.testing.assert_close(again.forward(*again.inputs), [expected])


@pytest.mark.parametrize("op_type", ["ThnnFusedLstmCell", "ThnnFusedGruCell"])
def test_a_fused_cells_bias_is_not_zero_because_its_gates_need_no_gradient(op_type):
    node = stand_in(op_type)
    type(node.grad_fn).__call__ = lambda *deltas: (None, None, None, torch.ones(8), torch.ones(8))
    use = ParameterUse(node, 3, (8,), 0, (5, 2), [torch.ones(5, 2)], (), SavedTensors())
    assert OPS[op_type].rule(use) is None  # it declines, so the loop over the node takes over
