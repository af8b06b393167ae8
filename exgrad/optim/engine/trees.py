"""Trees: a tensor for each parameter, by name. Of a sharded parameter, the engine sees only this rank's part."""

import math

import torch
from torch import Tensor

from exgrad.errors import ExgradError

Tree = dict[str, Tensor]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The precision of statistics and state: half precision would drop small terms from a long sum."""
    return torch.promote_types(dtype, torch.float32)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's entries, as a plain dense tensor that shares their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor.to_dense()  # type: ignore[attr-defined]


def grads_of(parameters: Tree) -> Tree:
    return {name: local(p.grad) for name, p in parameters.items() if p.grad is not None}


def peaks(tree: Tree) -> dict[str, float]:
    """The largest size of an entry in each tensor. It waits for the device once."""
    filled = {name: tensor for name, tensor in tree.items() if tensor.numel()}
    ends = [end for tensor in filled.values() for end in tensor.aminmax()]
    sizes = (
        torch.stack([end.to(ends[0].device) for end in ends]).abs().view(-1, 2).amax(1).tolist()
        if ends
        else []
    )
    return dict.fromkeys(tree, 0.0) | dict(zip(filled, sizes, strict=True))


def require_finite(gradient: Tree, statistics: dict[str, Tree]) -> None:
    named = {f"gradient of {name}": tensor for name, tensor in gradient.items()}
    for statistic, tree in statistics.items():
        named |= {f"statistic {statistic!r} of {name or 'the batch'}": mean for name, mean in tree.items()}
    for subject, peak in peaks(named).items():
        if not peak < math.sqrt(torch.finfo(wide(named[subject].dtype)).max):
            raise ExgradError(
                f"The {subject} is not finite, or too large to square: an example holds NaN or infinity, or "
                "training has diverged. Nothing was changed. Skip this batch, or lower lr."
            )
