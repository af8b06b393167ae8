"""Single operations on a tensor of shape (3, 3, 3, 3), where any axis could be taken for the examples'."""

import torch
import torch.nn.functional as F

from tests.support.checks import noise


def other(x, *shape):
    return noise(x, *(shape or x.shape), seed=7)


def ids(x, *values):
    return torch.tensor(values, device=x.device)


def scrambled(x):
    return other(x).argsort(-1)


def in_place(x, change):
    copy = x.clone()
    change(copy)
    return copy


ALONG_AN_AXIS = {
    "softmax": lambda x, d: x.softmax(d),
    "log_softmax": lambda x, d: x.log_softmax(d),
    "cumsum": lambda x, d: x.cumsum(d),
    "cumprod": lambda x, d: x.cumprod(d),
    "logcumsumexp": lambda x, d: x.logcumsumexp(d),
    "split": lambda x, d: torch.cat(x.split([1, 2], d)[::-1], d),
    "chunk": lambda x, d: x.chunk(2, d)[1],
    "gather": lambda x, d: x.gather(d, scrambled(x)),
    "index_select": lambda x, d: x.index_select(d, ids(x, 2, 0, 2)),
    "topk": lambda x, d: x.topk(3, d)[0],
    "sort": lambda x, d: x.sort(d)[0],
    "glu": lambda x, d: F.glu(torch.cat([x, x.flip(d)], d), d),
    "scatter_add": lambda x, d: x.scatter_add(d, scrambled(x), 2 * x),
    "index_add": lambda x, d: x.index_add(d, ids(x, 2, 0, 2), 2 * x),
    "index_copy": lambda x, d: x.index_copy(d, ids(x, 2, 0, 1), 2 * x),
    "flip": lambda x, d: x.flip(d),
    "roll": lambda x, d: x.roll(1, d),
    "sum": lambda x, d: x.sum(d),
    "mean_kept": lambda x, d: x.mean(d, keepdim=True),
    "amax": lambda x, d: x.amax((d, 2)),
    "max": lambda x, d: x.max(d)[0],
    "logsumexp": lambda x, d: x.logsumexp(d),
    "prod": lambda x, d: x.prod(d),
    "std": lambda x, d: x.std(d),
    "var_mean": lambda x, d: sum(torch.var_mean(x, d)),
    "norm": lambda x, d: x.norm(dim=d),
    "normalize": lambda x, d: F.normalize(x, dim=d),
    "median": lambda x, d: x.median(d)[0],
    "select": lambda x, d: x.select(d, -1),
    "unbind": lambda x, d: torch.stack(x.unbind(d), 1),
    "stack": lambda x, d: torch.stack([x, 2 * x, x * x], d),
    "unfold": lambda x, d: x.unfold(d, 3, 1),
    "windows": lambda x, d: x.unfold(d, 1, 1),
    "narrow": lambda x, d: x.narrow(d, -2, 2),
    "diagonal": lambda x, d: x.diagonal(0, d, 2),
    "repeat_interleave": lambda x, d: x.repeat_interleave(2, d),
    "movedim": lambda x, d: x.movedim(d, 2),
}

WHOLE = {
    "roll_flat": lambda x: x.roll(1),
    "shift_by_padding": lambda x: F.pad(x, (1, -1, 0, 0, -1, 1)),
    "reflect": lambda x: F.pad(x, (1, -1, 1, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 1, 0, 0, 1, -1), "replicate"),
    "max_pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "max_pool3d": lambda x: F.max_pool3d(x, 3, 1, 1),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 3, 1, 1),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x[0], (3, 2)),
    "bicubic": lambda x: F.interpolate(x, (3, 5), mode="bicubic"),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 3),
    "im2col": lambda x: F.unfold(x, 2),
    "grid_sample": lambda x: F.grid_sample(x, other(x, 3, 3, 3, 2).tanh(), align_corners=True),
    "repeat": lambda x: x[:1].repeat(3, 1, 1, 2),
    "tril": lambda x: x.tril(),
    "index_adjacent": lambda x: x[:, ids(x, 2, 0, 2), ids(x, 1, 1, 0)],
    "index_apart": lambda x: x[:, ids(x, 2, 0, 2), :, ids(x, 1, 1, -1)],
    "index_grid": lambda x: x[:, ids(x, 2, 0, 2)[:, None], ids(x, 1, 1, 0)],
    "index_mask": lambda x: x[:, torch.eye(3, dtype=torch.bool, device=x.device)],
    "index_put": lambda x: x.index_put((ids(x, 2, 0),), 2 * x[:2]),
    "strided": lambda x: x[:, ::2, -2:],
    "assign": lambda x: in_place(x, lambda copy: copy[:, 1].copy_(x[0])),
    "silu_in_place": lambda x: F.silu(x.clone(), inplace=True),
    "elu_in_place": lambda x: F.elu(x.clone(), inplace=True),
    "pow_in_place": lambda x: x.clone().pow_(3),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "mish": F.mish,
    "logsigmoid": F.logsigmoid,
    "softsign": F.softsign,
    "root_of_clamp": lambda x: x.clamp(min=0).sqrt(),
    "root_of_relu": lambda x: x.relu().sqrt(),
    "where": lambda x: torch.where(other(x) > 0, x, x[0]),
    "fill_with_tensor": lambda x: x.masked_fill(other(x) > 0, x[0, 0, 0, 0]),
    "lerp": lambda x: torch.lerp(x, x[0], x[:, :1]),
    "addcdiv": lambda x: torch.addcdiv(x, x[0], 3 + x[:, :1].tanh(), value=2),
    "self_quotient": lambda x: x / (3 + x.tanh()),
    "remainder": lambda x: x % 0.7,
    "complex_magnitude": lambda x: (x * (1 + 2j) + other(x) * 1j).abs(),
    "fft": lambda x: torch.fft.rfft(x, 4).abs(),
    "layer_norm": lambda x: F.layer_norm(x, (3, 3), x[0, 0], x[1, 1]),
    "rms_norm": lambda x: F.rms_norm(x, (3,), x[0, 0, 0]),
    "group_norm": lambda x: F.group_norm(x, 1),
    "instance_norm": F.instance_norm,
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "frozen_batch_norm": lambda x: F.batch_norm(x, other(x, 3), other(x, 3).exp(), x[0, 0, 0]),
    "convolution": lambda x: F.conv2d(x, other(x), padding=1),
    "own_kernel": lambda x: F.conv2d(x, x, padding=1),
    "as_kernel": lambda x: F.conv2d(other(x), x, padding=1),
    "as_transposed_kernel": lambda x: F.conv_transpose2d(other(x), x, padding=1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(-1), 2 * x, is_causal=True),
    "attention_bias": lambda x: F.scaled_dot_product_attention(other(x), other(x), other(x), x[0]),
    "matmul": lambda x: x @ x.mT,
    "baddbmm": lambda x: torch.baddbmm(x[0], x[1], x[2], beta=0.5, alpha=2),
    "addbmm": lambda x: torch.addbmm(x[0, 0], x[1], other(x)[2], beta=0.5, alpha=2),
    "addr": lambda x: torch.addr(x[0, 0], x[1, 1, 1], x[2, 2, 2], beta=0.5, alpha=2),
    "bilinear": lambda x: F.bilinear(x[0], other(x)[0], x[1]),
    "cdist": lambda x: torch.cdist(x, other(x)),
    "solve": lambda x: torch.linalg.solve(x @ x.mT + torch.eye(3).to(x), other(x)),
    "nll": lambda x: F.nll_loss(x, scrambled(x)[..., 0], other(x, 3).exp(), reduction="none"),
    "soft_labels": lambda x: F.cross_entropy(x, other(x).softmax(1), reduction="none", label_smoothing=0.1),
    "huber": lambda x: F.huber_loss(x, other(x), reduction="none"),
    "mse_as_target": lambda x: F.mse_loss(other(x), x, reduction="none"),
    "mse_mean": lambda x: x + F.mse_loss(x, other(x)),
    "bce": lambda x: F.binary_cross_entropy(x.sigmoid(), other(x).sigmoid(), reduction="none"),
    "bce_weighted": lambda x: F.binary_cross_entropy_with_logits(
        x, other(x).sigmoid(), other(x, 3).exp(), reduction="none", pos_weight=other(x, 3, 1).exp()
    ),
    "soft_margin": lambda x: F.soft_margin_loss(x, other(x).sign(), reduction="none"),
    "kl_div": lambda x: F.kl_div(x.log_softmax(-1), x.softmax(1), reduction="none"),
    "multi_margin": lambda x: F.multi_margin_loss(x[0, 0], ids(x, 2, 0, 2), p=2, reduction="none"),
    "cosine": lambda x: F.cosine_similarity(x, other(x)),
}

OPERATIONS = WHOLE | {
    f"{name}({dim})": lambda x, operation=operation, dim=dim: operation(x, dim)
    for name, operation in ALONG_AN_AXIS.items()
    for dim in (0, -3, -1)
}
