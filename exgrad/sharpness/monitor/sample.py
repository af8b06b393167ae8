"""Some examples at one set of weights, and the readings that they give on their own."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.data import Ranks

_QUANTILES = {"min": 0, "q10": 0.1, "median": 0.5, "q90": 0.9, "max": 1}
_LARGEST = 3

Floats = NDArray[np.float64]


@dataclass
class Sample:
    losses: Floats
    rows: list[int] | None
    squares: Floats  # (parameter, example): squared norms
    total: dict[str, Tensor]  # Σ g_i; under FSDP2 sharded, and that of all ranks
    total_squares: Floats | None = None  # (parameter,), once the sample is whole

    @property
    def count(self) -> int:
        return len(self.losses)

    def after(self, earlier: "Sample | None") -> "Sample":
        if earlier is None:
            return self
        torch._foreach_add_(list(self.total.values()), list(earlier.total.values()))
        return self._with_examples([earlier, self])

    def joined(self, ranks: Ranks) -> "Sample":
        """The whole sample, of every rank's examples in rank order."""
        ranks.sum_(part for part in self.total.values() if not hasattr(part, "full_tensor"))
        whole = self._with_examples(ranks.gather_objects(replace(self, total={})))
        return replace(whole, total_squares=squared_norms(self.total))

    def readings(self) -> dict[str, float]:
        assert self.total_squares is not None
        squares = self.squares.sum(0)
        norms, own = np.sqrt(squares), squares.sum()
        with np.errstate(invalid="ignore"):
            pairs = norms.sum() ** 2 - own if np.count_nonzero(norms) > 1 else math.nan
            agreement = np.clip((self.total_squares.sum() - own) / pairs, -1, 1)
            quantiles = np.quantile(norms, list(_QUANTILES.values()))
        largest = np.argsort(-np.nan_to_num(norms, nan=np.inf), kind="stable")[:_LARGEST]
        readings = {
            "examples": self.count,
            "loss": self.losses.mean(),
            "agreement": agreement,
            **{f"norm/{name}": value for name, value in zip(_QUANTILES, quantiles, strict=True)},
            **{f"largest_row/{k}": self.rows[at] if self.rows else at for k, at in enumerate(largest, 1)},
        }
        return {key: float(value) for key, value in readings.items()}

    def _with_examples(self, parts: list["Sample"]) -> "Sample":
        is_numbered = all(part.rows is not None or not part.count for part in parts)
        return replace(
            self,
            losses=np.concatenate([part.losses for part in parts]),
            rows=[row for part in parts for row in part.rows or ()] if is_numbered else None,
            squares=np.concatenate([part.squares for part in parts], axis=1),
        )


def squared_norms(tree: dict[str, Tensor]) -> Floats:
    if hasattr(next(iter(tree.values())), "full_tensor"):
        squares = torch.stack([part.square().sum() for part in tree.values()]).full_tensor()  # type: ignore[attr-defined]
    else:
        # The signal is a small difference of these. A dot product rounds less than torch's `norm` does on a CPU.
        parts = [torch.dot(flat, flat) for flat in map(torch.ravel, tree.values())]
        squares = torch.stack([part.to(parts[0].device) for part in parts])
    result: Floats = squares.cpu().double().numpy()
    return result
