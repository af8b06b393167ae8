"""The fused kernels behind ``scaled_dot_product_attention``. They take no parameters, and have no second derivative."""

from __future__ import annotations

import torch
from torch import Tensor

from exgrad.graph.nodes import Node, Reader
from exgrad.ops.base import UNKNOWN, NodeInput, Unfused, Unowned, define
from exgrad.ops.unfusing import lost_dropout_mask

_MATH = "sdpa_kernel(SDPBackend.MATH)"
ATTENTION = [
    f"ScaledDotProduct{kernel}"
    for kernel in (
        "FlashAttentionForCpu",
        "FlashAttention",
        "EfficientAttention",
        "CudnnAttention",
        "FusedAttentionOverrideable",
    )
]


def _batch_or_head_axis(given: NodeInput, axis: int) -> int | Unowned:
    return axis if given.output == 0 and axis < 2 and len(given.shape) == 4 else UNKNOWN


def _unfused(node: Node, read: Reader) -> Unfused:
    if node.setting("dropout_p"):
        raise lost_dropout_mask(node, _MATH)
    masks = [read(name) for name in ("attn_mask", "attn_bias") if node.saves(name)]
    causal, scale = node.setting("is_causal"), node.setting("scale")
    from_lower_right = (
        node.op_type == "ScaledDotProductFlashAttention"
    )  # where CUDA's kernel aligns its causal mask

    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        if key.shape[1] != query.shape[1]:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = scores + mask
        if causal:
            queries, keys = scores.shape[-2:]
            future = scores.new_ones(queries, keys, dtype=torch.bool).triu(
                1 + from_lower_right * (keys - queries)
            )
            scores = scores.masked_fill(future, -torch.inf)
        unseeing = scores.isneginf().all(-1, keepdim=True)
        return [scores.masked_fill(unseeing, 0).softmax(-1).masked_fill(unseeing, 0) @ value]

    return Unfused([read("query"), read("key"), read("value"), *masks], forward)


define(ATTENTION, axis_map=_batch_or_head_axis, unfuse=_unfused, remedy=f"Run the forward pass under {_MATH}")
