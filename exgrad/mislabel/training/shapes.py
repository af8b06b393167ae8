"""The scale on which a regression's errors are of one size: that of the values, their roots or their logarithms."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import boxcox1p, inv_boxcox1p
from torch import Tensor

from exgrad.mislabel.signals import held_out

_MAX_ROWS = 5_000
_BETTER = 0.08  # in log-likelihood per row, to leave the plain values
_SPIKE_SHARE = 0.08
_SPIKE_LEAD = 3  # times as common as any other value


class Shape(NamedTuple):
    """Box and Cox's power of 1 + |y| / knee, with y's sign. A power of 0 is the logarithm."""

    power: float = 1.0
    knee: float = 1.0

    def bend(self, values: Any) -> Any:
        if self.power == 1:
            return values
        return np.sign(values) * boxcox1p(np.abs(values) / self.knee, self.power)

    def unbend(self, bent: Any) -> Any:
        return bent if self.power == 1 else np.sign(bent) * self.knee * inv_boxcox1p(np.abs(bent), self.power)

    def steps(self, values: NDArray[Any]) -> Any:
        """How much of the bent scale each value stands for, as it is rounded: counts are a whole step apart."""
        distinct = np.unique(values)
        step = np.quantile(np.diff(distinct), 0.1) if len(distinct) > 1 else 1.0
        half = np.maximum(step / 2, 1e-9 * np.abs(values))
        return self.bend(values + half) - self.bend(values - half)


def find_spike(values: NDArray[Any]) -> NDArray[Any]:
    """The rows with a value that is a case of its own, as zero is among amounts that are often zero."""
    counts = pd.Series(values).value_counts()
    is_spike = counts.iloc[0] >= max(_SPIKE_SHARE * len(values), _SPIKE_LEAD * counts.iloc[1], 5)
    return np.asarray((values == counts.index[0]) & is_spike & (len(values) - counts.iloc[0] >= 10))


def choose_shape(values: NDArray[Any], features: Tensor, seed: int) -> Shape:
    """The one under which the values are likeliest, given a held-out prediction of their ranks."""
    rows = np.random.default_rng(seed).permutation(len(values))[:_MAX_ROWS]
    values, ranks = values[rows], pd.Series(values[rows]).rank(pct=True).to_numpy()
    if len(np.unique(values)) < 3:
        return Shape()
    opinions, _ = held_out.values(features[torch.from_numpy(rows)], ranks, None, seed)
    values = values[opinions.sum(1).argsort(kind="stable")]
    low, middle = np.quantile(np.abs(values[values != 0]), [0.05, 0.5])

    def likelihood(shape: Shape) -> float:
        bent = pd.Series(shape.bend(values))
        errors = (bent - bent.rolling(max(7, len(bent) // 25), 1, center=True).median()).to_numpy()
        steps = shape.steps(values)
        scale = np.hypot(np.quantile(np.abs(errors), 0.7), steps / 3)
        # Student's t, under which wrong labels count for little.
        return float(np.mean(np.log(steps / scale) - 2.5 * np.log1p((errors / scale) ** 2 / 4)))

    bent = [Shape(0.5, low), *(Shape(0.0, knee) for knee in (middle, low, low / 20))]
    handicaps = {Shape(): 0.0} | dict.fromkeys(bent, _BETTER)
    if values.min() > 0:
        # A knee brings a value that is ten times too small near the others, so such slips would vote for one.
        handicaps[Shape(0.0, low / 1000)] = _BETTER / 2
    return max(handicaps, key=lambda shape: likelihood(shape) - handicaps[shape])
