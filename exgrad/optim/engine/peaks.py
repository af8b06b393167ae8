"""A tensor's *peak* is the largest size of an entry. All checks of a step read peaks, in one wait for the device."""

import math

import torch
from torch import Tensor

from exgrad.checks import working_dtype
from exgrad.errors import ExgradError
from exgrad.optim.engine.slots import Tree

Peaks = dict[str, float]


def peaks(tree: Tree) -> Tree:
    """They stay on the device, in at least single precision."""
    filled = [tensor if tensor.numel() else tensor.new_zeros(()) for tensor in tree.values()]
    ends = _stacked([end for tensor in filled for end in tensor.aminmax()])
    return dict(zip(tree, ends.abs().view(-1, 2).amax(1), strict=True))


def on_host(*trees: Tree) -> list[Peaks]:
    numbers = iter(_stacked([peak for tree in trees for peak in tree.values()]).tolist())
    return [{name: next(numbers) for name in tree} for tree in trees]


def described(gradient: Tree, statistics: dict[str, Tree]) -> Tree:
    """Each tensor by the words that an error has for it."""
    tensors = {f"gradient of {name}": tensor for name, tensor in gradient.items()}
    for statistic, tree in statistics.items():
        tensors |= {f"statistic {statistic!r} of {name or 'the batch'}": mean for name, mean in tree.items()}
    return tensors


def require_finite(tensors: Tree, known: Peaks | None = None) -> None:
    """For `described` tensors. Unless their peaks are `known`, this waits for the device."""
    for subject, peak in (known or on_host(peaks(tensors))[0]).items():
        if not peak < math.sqrt(torch.finfo(working_dtype(tensors[subject].dtype)).max):
            raise ExgradError(
                f"The {subject} is not finite, or too large to square: an example holds NaN or infinity, or "
                "training has diverged. Nothing was changed. Skip this batch, or lower lr."
            )


def _stacked(numbers: list[Tensor]) -> Tensor:
    if not numbers:
        return torch.zeros(0, device="cpu")
    vector = torch.stack([number.to(numbers[0].device) for number in numbers])
    return vector.to(working_dtype(vector.dtype))
