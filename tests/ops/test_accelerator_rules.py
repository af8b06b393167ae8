"""Nodes that only CUDA builds, played by stand-ins on the CPU. The zoo meets the real ones in tests/devices."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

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


@pytest.mark.parametrize("rows", [(), (4,), (4, 4)])
@pytest.mark.parametrize("slot", [0, 1])
def test_apples_linear_layer_declines_a_vector_as_its_weight(rows, slot):
    x, weight = torch.randn(*rows, 4), torch.randn(4)
    node, shape = stand_in("Linear", input=x, weight=weight), tuple((x, weight)[slot].shape)
    use = ParameterUse(node, slot, shape, 0, rows, [torch.ones(rows)], (), SavedTensors())
    assert OPS["Linear"].rule(use) is None
