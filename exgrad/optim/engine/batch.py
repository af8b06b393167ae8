"""Some examples, their statistics, and how those of several calls or ranks join into the statistics of one batch."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.checks import describe
from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.training.step_losses import gradients_under

Tree = dict[str, Tensor]
GRADIENT = "mean_gradient"  # the statistic that goes to `.grad`
_WHOLE = ""  # in place of a parameter's name, for a statistic of all parameters


def wide(dtype: torch.dtype) -> torch.dtype:
    """The precision of statistics and state: half precision would drop small terms from a long sum."""
    return torch.promote_types(dtype, torch.float32)


class Examples(NamedTuple):
    """What one call of `backward` or `reduce` was given, with the caller's loss scale if float16 needs it."""

    losses: Tensor
    outputs: Tensor | None
    parameters: Tree
    scale: Tensor | None = None

    @property
    def is_empty(self) -> bool:
        return isinstance(self.losses, Tensor) and self.losses.shape[:1] == (0,)

    def gradients(self, mixing: str) -> Gradients:
        return gradients_under(self.scale, self.losses, self.parameters, mixing=mixing)

    def mean_gradient(self, create_graph: bool = False) -> Tree:
        """The ordinary gradient of the mean loss, with the checks that `gradients` makes of its input."""
        losses = self.losses
        if isinstance(losses, Tensor) and losses.is_floating_point() and losses.shape[1:] in ((), (1,)):
            with torch.enable_grad():
                losses = losses.mean().reshape(1) if losses.ndim else losses
        g = gradients_under(self.scale, losses, self.parameters, create_graph=create_graph)
        return used(g.sum(), g)


@dataclass
class Batch:
    """The statistics of the `size` examples since the last step. `batch[name]` is one of them."""

    size: int = 0
    # Means over the examples, by statistic and parameter name. What is absent counts as zero.
    means: dict[str, Tree] = field(default_factory=dict)
    # What cannot be averaged, such as factored gradients, in the order of the examples.
    pieces: dict[str, list[Any]] = field(default_factory=dict)
    # The parameters that some example used.
    names: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, statistics: Any, g: Gradients) -> "Batch":
        """From what an optimizer's `statistics(g)` returned."""
        if not isinstance(statistics, Mapping):
            raise ExgradError(
                f"statistics() returned {describe(statistics)}, which names no statistic. Return a dict, such as "
                "{'square': g.second_moment()}."
            )
        batch = cls(len(g))
        for name, value in statistics.items():
            tree = {_WHOLE: value} if isinstance(value, Tensor) else value
            if isinstance(value, Gradients):
                batch.pieces[name] = [value]
            elif isinstance(tree, Mapping) and all(isinstance(mean, Tensor) for mean in tree.values()):
                batch.means[name] = used(tree, g)
            else:
                raise ExgradError(
                    f"The statistic {name!r} is {describe(value)} that cannot be averaged. Return a dict with one "
                    "tensor for each parameter, one tensor, or a Gradients. Pairs go under two names."
                )
        # The gradient is scaled and clipped in place, which must leave the other statistics alone.
        taken = set(map(id, batch.means.get(GRADIENT, {}).values()))
        for tree in (tree for name, tree in batch.means.items() if name != GRADIENT):
            tree.update({name: mean.clone() for name, mean in tree.items() if id(mean) in taken})
        return batch

    def __getitem__(self, statistic: str) -> Any:
        if statistic in self.pieces:
            return self.pieces[statistic]
        return self.means[statistic].get(_WHOLE, self.means[statistic])

    def __add__(self, later: "Batch") -> "Batch":
        """The batch of both sets of examples."""
        both = Batch(self.size + later.size, names=self.names | later.names)
        share = later.size / max(both.size, 1)
        for statistic in self.means | later.means:
            ours, theirs = self.means.get(statistic, {}), later.means.get(statistic, {})
            tree = both.means[statistic] = {
                n: mean * (1 - share) for n, mean in ours.items() if n not in theirs
            }
            tree |= {
                n: ours[n].lerp(mean, share) if n in ours else mean * share for n, mean in theirs.items()
            }
        for statistic in self.pieces | later.pieces:
            both.pieces[statistic] = self.pieces.get(statistic, []) + later.pieces.get(statistic, [])
        return both

    def forget(self, name: str) -> None:
        self.names.discard(name)
        for tree in self.means.values():
            tree.pop(name, None)

    def joined(self, ranks: Ranks, parameters: Tree) -> "Batch":
        """The batch of every rank's examples, in rank order: one gather and one flat all-reduce."""
        layout = {
            (statistic, name): (tuple(mean.shape), mean.dtype)
            for statistic, tree in self.means.items()
            for name, mean in tree.items()
        }
        packed = {statistic: _packed(pieces) for statistic, pieces in self.pieces.items()}
        sizes, names, layouts, packs = zip(
            *ranks.gather_objects((self.size, self.names, layout, packed)), strict=True
        )
        joined, first = Batch(sum(sizes), names=set().union(*names)), next(iter(parameters.values()))
        if not joined.size:
            raise ExgradError("The batch is empty on every rank, so it has no mean gradient. Skip this step.")

        # A rank lacks the statistics of a parameter that its examples did not use.
        layout = {key: form for theirs in layouts for key, form in theirs.items()}
        for (statistic, name), (shape, dtype) in layout.items():
            mean = self.means.get(statistic, {}).get(name)
            mean = parameters.get(name, first).new_zeros(shape, dtype=dtype) if mean is None else mean
            joined.means.setdefault(statistic, {})[name] = mean * (self.size / joined.size)
        ranks.sum_([mean for tree in joined.means.values() for mean in tree.values()])

        for statistic in dict.fromkeys(statistic for pack in packs for statistic in pack):
            joined.pieces[statistic] = _unpacked([pack.get(statistic, b"") for pack in packs], first.device)
        return joined


def used(tree: Any, g: Gradients) -> Tree:
    """`tree` in the precision of statistics, without the parameters that the losses do not depend on."""
    unused = set(g.unused_parameters)
    return {name: value.to(wide(value.dtype)) for name, value in tree.items() if name not in unused}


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
