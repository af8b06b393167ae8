"""The fused kernels behind ``scaled_dot_product_attention``. They take no parameters, and have no second derivative."""

from __future__ import annotations

import torch
from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.graph.nodes import Node, Reader
from exgrad.ops.base import UNKNOWN, NodeInput, Unfused, Unowned, define

_MATH = "sdpa_kernel(SDPBackend.MATH)"
_KERNELS = "FlashAttentionForCpu FlashAttention EfficientAttention CudnnAttention FusedAttentionOverrideable"
ATTENTION = [f"ScaledDotProduct{kernel}" for kernel in _KERNELS.split()]


def _batch_or_head_axis(given: NodeInput, axis: int) -> int | Unowned:
    """And for the queries, their own."""
    kept = 3 if given.slot == 0 else 2
    return axis if given.output == 0 and axis < kept and len(given.shape) == 4 else UNKNOWN


def _dropout_mask(node: Node, key: Tensor) -> Tensor:
    """The kernel keeps only a seed. But the values' gradient is weightsᵀ·δ, so one-hot δs show the weights."""
    batch, heads, queries, width = shape = node.shapes[0]
    rows = torch.arange(heads // key.shape[1] * queries, device=key.device)  # that share a head of keys
    parts = []
    for start in range(0, len(rows), width):
        one_hot = rows[:, None] == torch.arange(start, start + width, device=key.device)
        delta = one_hot.to(node.dtype()).repeat(batch, key.shape[1], 1, 1).view(shape)
        with torch.no_grad():
            by_values = node.backward([delta])[2]
        if by_values is None:
            raise ExgradError(
                f"{node.name} ran with dropout, on values that need no gradient, so its mask cannot be read and it "
                f"has no second derivative. Call model.eval(), or run the forward pass under {_MATH}."
            )
        parts.append(by_values.mT != 0)
    return torch.cat(parts, 2)[:, :, : len(rows)].reshape(batch, heads, queries, -1)


def _unfused(node: Node, read: Reader) -> Unfused:
    if (dropout := node.setting("dropout_p")) and node.memo is None:
        node.memo = _dropout_mask(node, read("key"))
    masks = [read(name) for name in ("attn_mask", "attn_bias") if node.saves(name)]
    causal, scale = node.setting("is_causal"), node.setting("scale")
    from_lower_right = node.op_type == "ScaledDotProductFlashAttention"  # where it aligns its causal mask

    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        if key.shape[1] != query.shape[1]:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = scores + mask
        if causal:
            queries, keys = scores.shape[-2:]
            future = scores.new_ones(queries, keys, dtype=torch.bool)
            scores = scores.masked_fill(future.triu(1 + from_lower_right * (keys - queries)), -torch.inf)
        unseeing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(unseeing, 0).softmax(-1).masked_fill(unseeing, 0)
        return [(weights * node.memo / (1 - dropout) if dropout else weights) @ value]

    return Unfused([read("query"), read("key"), read("value"), *masks], forward)


define(ATTENTION, axis_map=_batch_or_head_axis, unfuse=_unfused, remedy=f"Run the forward pass under {_MATH}")
