"""What exgrad relies on among torch's private parts. A failure here means that a release has moved one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from exgrad.graph.calls import no_side_effects
from exgrad.graph.nodes import LEAF, Node, SavedTensors, op_type_of, torch_edge_of
from exgrad.graph.passes import differentiate, post_hooks
from exgrad.graph.releases import RELEASE
from exgrad.ops import OPS
from exgrad.ops.attention import ATTENTION
from exgrad.ops.convolution import SPATIAL

NODE_TYPES = {}
for _name in dir(torch._C._functions):
    NODE_TYPES.setdefault(_name.rstrip("0123456789").removesuffix("Backward"), []).append(_name)

NOT_YET = {
    name for name, release in {"FusedRmsNorm": (2, 9), "MiopenCtcLoss": (2, 11)}.items() if release > RELEASE
}


def node_of(grad_fn):
    return Node(grad_fn, op_type_of(grad_fn))


def test_every_known_operation_is_a_node_of_torch():
    generated = {name + suffix for name in SPATIAL for suffix in ("", "Backward")}
    assert set(OPS) - generated - {"CopyBackwards", "CopySlices", "custom"} - set(NODE_TYPES) <= NOT_YET


@pytest.mark.parametrize(
    ("kind", "saved"),
    [
        ("CudnnBatchNorm", "input result1 result2 running_mean running_var epsilon training"),
        ("MiopenBatchNorm", "input result1 result2 running_mean running_var epsilon training"),
        ("BatchNormWithUpdate", "input result1 result2"),
        ("BatchNormNoUpdate", "input running_mean running_var eps"),
        ("CudnnBatchNormBackward", "input grad_output weight save_mean save_var"),
        ("FusedRmsNorm", "input result1 normalized_shape"),
        (
            "CudnnRnn",
            "input weight weight_stride0 hx cx mode num_layers batch_first batch_sizes bidirectional",
        ),
        *((kind, "query key value dropout_p is_causal scale") for kind in ATTENTION),
    ],
)
def test_accelerator_nodes_save_what_their_rules_read(kind, saved):
    if kind in NOT_YET:
        pytest.skip("this release has no such node")
    node_type = getattr(torch._C._functions, f"{kind}Backward0")
    assert [name for name in saved.split() if not hasattr(node_type, f"_saved_{name}")] == []


def test_names_shapes_settings_and_saved_tensors():
    x, weight = torch.randn(2, 3), torch.randn(4, 3, requires_grad=True)
    product = F.linear(x, weight)
    softmax = node_of(product.softmax(-1).grad_fn)
    assert (softmax.op_type, softmax.setting("dim")) == ("Softmax", -1)
    assert (softmax.shapes, softmax.dtype()) == (((2, 4),), torch.float32)
    assert softmax.inputs == (torch_edge_of(product),)
    assert torch.equal(SavedTensors().read(node_of(product.grad_fn), "self"), x)
    assert op_type_of(torch_edge_of(weight)[0]) == LEAF


def test_the_engine_stops_at_an_edge():
    weight = torch.randn(3, requires_grad=True)
    hidden = weight * 2
    hidden.grad_fn.register_hook(lambda *_: pytest.fail("the weight's gradient was computed"))
    (delta,) = no_side_effects(differentiate)([hidden * 3], [torch.ones(3)], [torch_edge_of(hidden)])
    assert delta.tolist() == [3, 3, 3]


def test_freed_tensors_and_hooks_show():
    loss = torch.randn(3, requires_grad=True).sin()
    node, hooks = node_of(loss.grad_fn), no_side_effects(post_hooks)
    assert node.holds_saved_tensors() and not hooks(node)
    loss.grad_fn.register_hook(hook := lambda *_: None)
    loss.sum().backward()
    assert not node.holds_saved_tensors() and hooks(node) == [hook]


def test_a_checkpoint_is_recomputed_once_for_all_reads():
    calls = []
    outer = checkpoint(
        lambda x: calls.append(1) or x.sin().cos(), torch.randn(3, requires_grad=True), use_reentrant=False
    )
    saved, inner = SavedTensors(), node_of(outer.grad_fn.next_functions[0][0])
    for node in (node_of(outer.grad_fn), inner, inner):
        saved.read(node, "self")
    assert len(calls) == 2
