"""On a torch newer than any that the tests have run on, the rules are tried on tiny tensors before they serve.

They read private attributes of autograd's nodes. A release could rename one, or keep the name and change its meaning.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.errors import SlowPathWarning, warn
from exgrad.graph import releases
from exgrad.graph.graph import Graph, forget_topologies
from exgrad.ops import OPS, Op
from exgrad.ownership.owners import ONE_EACH

_lock = threading.Lock()
_tried: set[str] = set()  # kinds of device, since each builds nodes of its own
# From inputs (3, 4, 4) and ids (3, 2) below 4, with p(*shape) for a new parameter, to outputs with a row for each of 3.
_TRIALS: list[Callable[..., Tensor]] = [
    lambda x, ids, p: F.linear(F.linear(x, p(2, 4), p(2)).relu(), p(3, 2)).log_softmax(-1),
    lambda x, ids, p: torch.baddbmm(p(4), x, p(4, 4).expand(3, 4, 4), beta=2, alpha=3) @ p(4),
    lambda x, ids, p: torch.sub(x * p(4), p(4, 1), alpha=2) / p(4).exp() + p(2).repeat(2),
    lambda x, ids, p: torch.cat([x.transpose(1, 2), x * p(4)], 1)[:, 1::2] @ p(8, 4).permute(1, 0).split(4, 1)[1],
    lambda x, ids, p: torch.stack([x[:, 0] * p(2, 4)[1], x.sum(1) * p(4, 2).mean(1)]).transpose(0, 1),
    lambda x, ids, p: F.max_pool2d(F.conv2d(x[:, None], p(2, 1, 2, 3), p(2), (1, 2), (1, 2)), 2),
    lambda x, ids, p: F.conv_transpose1d(x, p(4, 1, 2), stride=2, dilation=2, groups=2),
    lambda x, ids, p: F.embedding(ids, p(4, 2), padding_idx=1) + p(4, 2)[ids] + p(4).gather(0, ids[0]),
    lambda x, ids, p: F.embedding_bag(ids, p(4, 2), mode="mean"),
    lambda x, ids, p: (x * p(4))[ids[:, 0] % 3].index_select(0, ids[:, 0] % 3),
    lambda x, ids, p: F.rms_norm(F.layer_norm(x * p(4), (4,), p(4), p(4)), (4,), p(4)),
    lambda x, ids, p: F.group_norm(x * p(4), 2, p(4), p(4)),
    lambda x, ids, p: F.batch_norm(x * p(4), x[0, 0].clone(), x[0, 1].exp(), p(4), p(4), eps=0.5),
    lambda x, ids, p: F.instance_norm(x * p(4), weight=p(4), bias=p(4)),
    lambda x, ids, p: F.batch_norm(x * p(4), None, None, p(4), p(4), training=True),
    lambda x, ids, p: x @ torch._weight_norm(p(4, 2), p(4, 1), 0),
    lambda x, ids, p: _attention(*(x[None, :, None] * p(3, 1, 1, 1, 4))),
    lambda x, ids, p: _lstm(x, [p(4, 4), p(4, 1), p(4), p(4)]),
]  # fmt: skip


def try_rules_once(device: torch.device) -> None:
    """Drops the rules that disagree with the plain loop, and says so."""
    if releases.RELEASE <= releases.NEWEST_TRIED or device.type in _tried:
        return
    with _lock:
        dropped = (
            [] if device.type in _tried else [n for trial in _TRIALS for n in _drop_wrong(trial, device)]
        )
        _tried.add(device.type)
    if dropped:
        warn(
            f"torch {torch.__version__} is newer than any that this exgrad was tested with, and its rules for "
            f"{', '.join(dropped)} disagree with the plain loop there. Those operations now take the slow path, "
            "which is exact. Upgrade exgrad, or use an earlier torch.",
            SlowPathWarning,
        )


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=2)


def _lstm(x: Tensor, weights: list[Tensor]) -> Tensor:
    return torch.lstm(x, [x[None, :, 0, :1].clone()] * 2, weights, True, 1, 0, True, False, True)[0]


def _drop_wrong(trial: Callable[..., Tensor], device: torch.device) -> list[str]:
    parameters: list[Tensor] = []

    def parameter(*shape: int) -> Tensor:
        parameters.append(_generic(shape, len(parameters) + 1, device).requires_grad_())
        return parameters[-1]

    with torch.enable_grad():
        try:
            outputs = trial(
                _generic((3, 4, 4), 0, device),
                torch.tensor([[2, 1], [0, 3], [1, 1]], device=device),
                parameter,
            )
        except NotImplementedError:  # on this device
            return []
        losses = (outputs * _generic(outputs.shape, 9, device)).flatten(1).sum(1)
        looped = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    agrees = partial(_agrees, losses, parameters, list(map(torch.stack, zip(*looped, strict=True))))
    if agrees():
        return []
    known = {
        name: OPS[name]
        for name in sorted(Graph([losses], parameters).topology.distinct_op_types)
        if name in OPS
    }
    # Forget them all, and take back each one that does no harm. Second derivatives may need an unfused form.
    OPS.update(dict.fromkeys(known, Op()))
    for name, op in known.items():
        for OPS[name] in op, Op(unfuse=op.unfuse, pools_batch=op.pools_batch), Op():
            forget_topologies()
            if agrees():
                break
    return [name for name, op in known.items() if OPS[name] is not op]


def _agrees(losses: Tensor, parameters: list[Tensor], expected: list[Tensor]) -> bool:
    """With ``create_graph``, gradients come from the unfused forms, so those are tried too."""
    try:
        capture = Capture([losses], [ONE_EACH], len(losses), parameters)
        op_types = capture.graph.topology.distinct_op_types
        tolerance = 1e-2 if releases.may_use_tf32(losses.device, op_types) else 1e-4
        for create_graph in (False, True)[: 1 + any(OPS[op_type].unfuse for op_type in op_types)]:
            found = capture.run([torch.ones_like(losses)], Options(create_graph)).gradients
            for gradient, wanted in zip(found, expected, strict=True):
                actual = 0 if gradient is None else gradient.dense(torch.float32).reshape(wanted.shape)
                if not (actual - wanted).norm() <= tolerance * (1 + wanted.norm()):
                    return False
    except Exception:
        return False
    return True


def _generic(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    """Numbers without a pattern, which leave the random state alone."""
    return (
        (torch.arange(prod(shape), dtype=torch.float32, device=device).square() + seed + 1).sin().view(shape)
    )
