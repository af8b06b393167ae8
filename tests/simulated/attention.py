"""CUDA's three attention kernels, and torch's choice among them, which `sdpa_kernel` steers as usual."""

from functools import partial

import torch
from torch.backends import cuda

from tests.simulated.dispatch import aten, chooser, kernel, pull_back, shuffled

_KEYS_IN_A_BLOCK = 2


def _attend(query, key, value, bias, seed, dropout, causal, scale, lower_right=False):
    """FlashAttention aligns its causal mask to the lower right, and the others to the upper left."""
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    groups = query.shape[1] // key.shape[1]
    key, value = (side.to(wide).repeat_interleave(groups, 1) for side in (key, value))
    query = query.to(wide) * (query.shape[-1] ** -0.5 if scale is None else scale)
    # Autograd sums the blocks' parts of the query's gradient in the order that they were made in.
    blocks = dict.fromkeys(range(0, key.shape[2], _KEYS_IN_A_BLOCK))
    for start in shuffled(list(blocks)):
        blocks[start] = query @ key[:, :, start : start + _KEYS_IN_A_BLOCK].mT
    scores = torch.cat(list(blocks.values()), -1) + (0 if bias is None else bias)
    if causal:
        queries, keys = scores.shape[-2:]
        future = torch.ones(queries, keys, dtype=torch.bool).triu(1 + lower_right * (keys - queries))
        scores = scores.masked_fill(future, -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return [(torch._safe_softmax(scores, -1) * (draws >= dropout) / (1 - dropout) @ value).to(dtype)]


def _forward(query, key, value, bias, *settings):
    """The output in the kernels' layout, a stand-in for the statistics, and the seed of the dropout mask."""
    seed = torch.randint(2**31, ())
    (output,) = _attend(query, key, value, bias, seed, *settings)
    return output.transpose(1, 2).contiguous().transpose(1, 2), torch.zeros(query.shape[:3]), seed


def _backward(delta, inputs, *settings):
    return tuple(pull_back(lambda *inputs: _attend(*inputs, *settings), inputs, [delta]))


@kernel("_scaled_dot_product_efficient_attention")
def _(query, key, value, bias, keep_statistics, dropout=0.0, causal=False, *, scale=None):
    return *_forward(query, key, value, bias, dropout, causal, scale), torch.tensor(0)


@kernel("_scaled_dot_product_efficient_attention_backward")
def _(delta, query, key, value, bias, out, sums, seed, offset, dropout, wanted, causal=False, *, scale=None):
    *gradients, by_bias = _backward(delta, [query, key, value, bias], seed, dropout, causal, scale)
    return *gradients, by_bias if wanted[3] else None


@kernel("_scaled_dot_product_flash_attention")
def _(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, sums, seed = _forward(query, key, value, None, dropout, causal, scale, True)
    return output, sums, None, None, query.shape[2], key.shape[2], seed, torch.empty(0), torch.empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def _(delta, query, key, value, *saved, scale=None):
    *_, dropout, causal, seed, _ = saved
    return _backward(delta, [query, key, value, None], seed, dropout, causal, scale, True)[:3]


@kernel("_scaled_dot_product_cudnn_attention")
def _(query, key, value, bias, keep_statistics, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, sums, seed = _forward(query, key, value, bias, dropout, causal, scale)
    return output, sums, None, None, query.shape[2], key.shape[2], seed, torch.tensor(0), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _(delta, query, key, value, output, sums, seed, offset, bias, *saved, scale=None):
    return _backward(delta, [query, key, value, bias], seed, *saved[-2:], scale)[:3]


@chooser("scaled_dot_product_attention")
def _(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    run = partial(aten._scaled_dot_product_attention_math, enable_gqa=enable_gqa)
    arguments = mask, dropout, causal
    if query.ndim == 4 and query.dtype != torch.float64 and len(query) == len(key):
        is_half, mask = query.dtype.itemsize == 2, mask if mask is None else mask.expand(*query.shape[:3], -1)
        if is_half and cuda.flash_sdp_enabled() and mask is None:
            if not causal or query.shape[2] == key.shape[2]:
                run, arguments = aten._scaled_dot_product_flash_attention, (dropout, causal)
        elif cuda.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1]:
            run, arguments = aten._scaled_dot_product_efficient_attention, (mask, True, dropout, causal)
        elif is_half and cuda.cudnn_sdp_enabled() and not (mask is not None and mask.requires_grad):
            run, arguments = aten._scaled_dot_product_cudnn_attention, (mask, True, dropout, causal)
    return run(query, key, value, *arguments, scale=scale)[0]
