"""Running, unbiased estimates of each parameter's noise tr Cov(g) and signal ‖E g‖².

For n independent examples at the same weights, the mean of ⟨g_i, g_j⟩ over all pairs i ≠ j estimates the signal, and
the mean of ‖g_i‖² the sum of both. So samples are pooled for as long as the weights stand still, which gives far more
pairs, and the pools' estimates are averaged with the weights n − 1.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor

from exgrad.sharpness.monitor.sample import Floats, Sample, squared_norms


class RunningNoise:
    # The open pool: its weights' fingerprint, its size, Σ g_i, and for each parameter Σ ‖g_i‖² and ‖Σ g_i‖².
    _weights: list[float]
    _count: int
    _total: dict[str, Tensor]
    _squares: Floats
    _total_squares: Floats

    def __init__(self, horizon: int) -> None:
        self._horizon = horizon
        self._names: list[str] = []
        # Noise and signal, summed over the earlier pools with fading weights.
        self._earlier = np.zeros((2, 0))
        self._weight = 0.0
        self._start_pool([])

    def add(self, sample: Sample) -> None:
        """It was taken at the weights of the last ``move_to``."""
        assert sample.total_squares is not None
        if not (np.isfinite(sample.squares).all() and np.isfinite(sample.total_squares).all()):
            return
        if list(sample.total) != self._names:  # other parameters are trainable now
            self._names = list(sample.total)
            self._earlier, self._weight = np.zeros((2, len(self._names))), 0.0
            self._start_pool(self._weights)
        fading = math.exp(-sample.count / self._horizon)
        self._earlier, self._weight = self._earlier * fading, self._weight * fading
        for name, total in self._total.items():
            sample.total[name] += total.to(sample.total[name])
        self._total_squares = squared_norms(sample.total) if self._total else sample.total_squares
        self._total, self._squares = sample.total, self._squares + sample.squares.sum(1)
        self._count += sample.count

    def move_to(self, weights: list[float]) -> None:
        """Close the pool, unless it is at these weights."""
        if weights != self._weights:
            self._earlier, self._weight = self._sums()
            self._start_pool(weights)

    def readings(self, batch_size: int) -> dict[str, float]:
        sums, weight = self._sums()
        noise, signal = sums.sum(1) / weight if weight else (math.nan, math.nan)
        by_layer: dict[str, Floats] = defaultdict(lambda: np.zeros(2))
        for name, pair in zip(self._names, sums.T, strict=True):
            by_layer[name.rpartition(".")[0] or name] += pair
        scale = _noise_scale(noise, signal)
        return {
            "noise_scale": scale,
            "noise": float(noise),
            "signal": float(signal),
            "snr": batch_size / scale if scale else math.inf,
            **{f"noise_scale/{layer}": _noise_scale(*pair) for layer, pair in by_layer.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": list(self._names),
            "earlier": self._earlier.tolist(),
            "weight": self._weight,
            "weights": self._weights,
            "count": self._count,
            "squares": self._squares.tolist(),
            "total": dict(self._total),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names = list(state["names"])
        self._earlier, self._weight = np.array(state["earlier"]), state["weight"]
        self._start_pool(state["weights"])
        if state["count"]:
            self._count, self._squares = state["count"], np.array(state["squares"])
            self._total = dict(state["total"])
            self._total_squares = squared_norms(self._total)

    def _start_pool(self, weights: list[float]) -> None:
        self._weights, self._count = weights, 0
        self._squares = self._total_squares = np.zeros(len(self._names))
        self._total = {}

    def _sums(self) -> tuple[Floats, float]:
        if (n := self._count) < 2:
            return self._earlier, self._weight
        noise = np.maximum(self._squares - self._total_squares / n, 0)
        signal = (self._total_squares - self._squares) / n
        return self._earlier + np.stack([noise, signal]), self._weight + n - 1


def _noise_scale(noise: float, signal: float) -> float:
    return float(noise / signal) if signal > 0 else math.inf if noise > 0 else math.nan
