"""From the examples' squared norms and the sum of their gradients to readings."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_QUANTILES = {"min": 0, "q10": 0.1, "median": 0.5, "q90": 0.9, "max": 1}
_LARGEST = 3

Floats = NDArray[np.float64]


class Sample(NamedTuple):
    """Some examples at one set of weights."""

    rows: NDArray[Any]
    losses: Floats
    squares: Floats  # (parameter, example): ‖g_i‖²
    total: dict[str, Tensor]  # Σ g_i
    total_squares: Floats  # (parameter,): ‖Σ g_i‖²

    def readings(self) -> dict[str, float]:
        squares = self.squares.sum(0)
        norms, own = np.sqrt(squares), squares.sum()
        with np.errstate(invalid="ignore"):
            pairs = norms.sum() ** 2 - own if np.count_nonzero(norms) > 1 else math.nan
            agreement = np.clip((self.total_squares.sum() - own) / pairs, -1, 1)
            quantiles = np.quantile(norms, list(_QUANTILES.values()))
        largest = np.argsort(-np.nan_to_num(norms, nan=np.inf), kind="stable")[:_LARGEST]
        readings = {
            "examples": len(norms),
            "loss": self.losses.mean(),
            "agreement": agreement,
            **{f"norm/{name}": value for name, value in zip(_QUANTILES, quantiles, strict=True)},
            **{f"largest_row/{k}": self.rows[at] for k, at in enumerate(largest, 1)},
        }
        return {key: float(value) for key, value in readings.items()}


class RunningNoise:
    """Running, unbiased estimates of each parameter's noise tr Cov(g) and signal ‖E g‖².

    For n independent examples at the same weights, the mean of ⟨g_i, g_j⟩ over all pairs i ≠ j estimates the signal,
    and the mean of ‖g_i‖² the sum of both. So samples are pooled for as long as the weights stand still, which gives
    far more pairs, and the pools' estimates are averaged with the weights n − 1.
    """

    def __init__(self, horizon: int) -> None:
        self._horizon = horizon
        self._names: list[str] = []
        # Noise and signal, summed over the earlier pools with fading weights.
        self._earlier = np.zeros((2, 0))
        self._weight = 0.0
        self._start_pool([])

    def _start_pool(self, weights: list[float]) -> None:
        self._weights = weights  # their norms
        self._count = 0
        self._total: dict[str, Tensor] = {}  # Σ g_i
        self._squares: Floats = np.zeros(len(self._names))  # Σ ‖g_i‖², for each parameter
        self._total_squares: Floats = np.zeros(len(self._names))  # ‖Σ g_i‖², likewise

    def add(self, sample: Sample) -> None:
        """It was taken at the weights of the last ``move_to``."""
        if not (np.isfinite(sample.squares).all() and np.isfinite(sample.total_squares).all()):
            return
        if list(sample.total) != self._names:  # other parameters are trainable now
            self._names = list(sample.total)
            self._earlier, self._weight = np.zeros((2, len(self._names))), 0.0
            self._start_pool(self._weights)
        fading = math.exp(-len(sample.losses) / self._horizon)
        self._earlier, self._weight = self._earlier * fading, self._weight * fading
        for name, total in self._total.items():
            sample.total[name] += total.to(sample.total[name])
        self._total_squares = squared_norms(sample.total) if self._total else sample.total_squares
        self._total, self._squares = sample.total, self._squares + sample.squares.sum(1)
        self._count += len(sample.losses)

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

    def _sums(self) -> tuple[Floats, float]:
        if (n := self._count) < 2:
            return self._earlier, self._weight
        noise = np.maximum(self._squares - self._total_squares / n, 0)
        signal = (self._total_squares - self._squares) / n
        return self._earlier + np.stack([noise, signal]), self._weight + n - 1


def squared_norms(tree: dict[str, Tensor]) -> Floats:
    if hasattr(next(iter(tree.values())), "full_tensor"):
        squares = torch.stack([part.square().sum() for part in tree.values()]).full_tensor()  # type: ignore[attr-defined]
    else:
        # The signal is a small difference of these. A dot product rounds less than torch's `norm` does on a CPU.
        parts = [torch.dot(flat, flat) for flat in map(torch.ravel, tree.values())]
        squares = torch.stack([part.to(parts[0].device) for part in parts])
    result: Floats = squares.cpu().double().numpy()
    return result


def _noise_scale(noise: float, signal: float) -> float:
    return float(noise / signal) if signal > 0 else math.inf if noise > 0 else math.nan
