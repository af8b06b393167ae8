"""The statistics of a batch, and how those of several `backward` calls or ranks join into one."""

import io
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from exgrad.data import Ranks
from exgrad.errors import ExgradError

Tree = dict[str, Tensor]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The precision of statistics and state: half precision would drop small terms from a long sum."""
    return torch.promote_types(dtype, torch.float32)


@dataclass
class Batch:
    """What an optimizer knows about the examples that it has seen since the last step."""

    size: int = 0
    # Means over the examples, by statistic and parameter name. What is absent counts as zero.
    means: dict[str, Tree] = field(default_factory=dict)
    # What cannot be averaged, such as factored gradients, in the order of the examples.
    pieces: list[Any] = field(default_factory=list)

    def extend(self, later: "Batch") -> None:
        """Become the batch of both sets of examples."""
        share = later.size / (self.size + later.size)
        for statistic in self.means.keys() | later.means.keys():
            ours, theirs = self.means.setdefault(statistic, {}), later.means.get(statistic, {})
            for name in ours.keys() - theirs.keys():
                ours[name].mul_(1 - share)
            for name, mean in theirs.items():
                ours[name] = ours[name].lerp_(mean, share) if name in ours else mean.mul_(share)
        self.size += later.size
        self.pieces += later.pieces

    def forget(self, name: str) -> None:
        for tree in self.means.values():
            tree.pop(name, None)

    def joined(self, ranks: Ranks, parameters: Tree) -> "Batch":
        """The batch of every rank's examples, in rank order: one gather and one flat all-reduce."""
        layout = {
            (statistic, name): (tuple(mean.shape), mean.dtype)
            for statistic, tree in self.means.items()
            for name, mean in tree.items()
        }
        shares = ranks.gather_objects((self.size, layout, _packed(self.pieces)))
        joined = Batch(sum(size for size, _, _ in shares))
        if not joined.size:
            raise ExgradError("The batch is empty on every rank, so it has no mean gradient. Skip this step.")

        # A rank lacks the statistics of a parameter that its examples did not use.
        layout = {key: form for _, theirs, _ in shares for key, form in theirs.items()}
        for (statistic, name), (shape, dtype) in layout.items():
            mean = self.means.get(statistic, {}).get(name)
            mean = parameters[name].new_zeros(shape, dtype=dtype) if mean is None else mean
            joined.means.setdefault(statistic, {})[name] = mean.mul_(self.size / joined.size)
        ranks.sum_([mean for tree in joined.means.values() for mean in tree.values()])

        joined.pieces = _unpacked([saved for _, _, saved in shares], next(iter(parameters.values())).device)
        return joined


def gather_pieces(pieces: list[Any], ranks: Ranks, device: torch.device) -> list[Any]:
    """Every rank's pieces, in rank order."""
    return pieces if ranks.size == 1 else _unpacked(ranks.gather_objects(_packed(pieces)), device)


def _packed(pieces: list[Any]) -> bytes:
    file = io.BytesIO()
    if pieces:
        torch.save(pieces, file)
    return file.getvalue()


def _unpacked(shares: list[bytes], device: torch.device) -> list[Any]:
    # A rank reads its own pieces back too, so that all compute on the same bytes and round alike.
    files = (io.BytesIO(saved) for saved in shares if saved)
    return [piece for file in files for piece in torch.load(file, map_location=device, weights_only=False)]
