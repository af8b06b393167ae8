"""Labels as the detector's model learns them, and the user's own predictions in the same terms."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.findings import Findings, some
from exgrad.mislabel.labels import Labels
from exgrad.mislabel.signals.values import Grain
from exgrad.mislabel.training.shapes import Shape, choose_shape, find_spike

_SUREST = 1e-4  # forests and neighbours give chances of exactly zero


class Targets(NamedTuple):
    labels: Labels
    values: Tensor
    shape: Shape = Shape()  # for regression, `values` are the bent labels less `centre`, in units of `scale`
    centre: float = 0.0
    scale: float = 1.0
    grain: Grain | None = None

    @classmethod
    def of(cls, labels: Labels, features: Tensor, seed: int) -> "Targets":
        if labels.task != "regression":
            return cls(labels, torch.from_numpy(labels.values))
        spike = find_spike(labels.values)
        shape = choose_shape(labels.values[~spike], features[torch.from_numpy(~spike)], seed)
        bent = shape.bend(labels.values)
        low, centre, high = np.quantile(bent[~spike], [0.1, 0.5, 0.9])
        scale = float((high - low) / 2.56 or np.abs(bent - centre).max() / 3)
        values = torch.from_numpy(((bent - centre) / scale).clip(-1e9, 1e9)).float()[:, None]
        grain = Grain(shape.steps(labels.values) / scale, spike)
        return cls(labels, values, shape, float(centre), scale, grain)

    def restore(self, findings: Findings) -> None:
        """Bring a regression's findings back to the user's units, with no more digits than the labels have."""
        if self.labels.task != "regression":
            return
        given = self.labels.values
        bent = findings.suggested.astype(np.float64) * self.scale + self.centre
        if self.shape.power != 1:
            bent = bent.clip(*self.shape.bend(np.array([given.min(), given.max()])))
            kind = "square roots" if self.shape.power else "logarithms"
            findings.notes.append(f"Large labels scatter more, so their {kind} were judged.")
        small = self.scale if self.shape.power == 1 else np.quantile(np.abs(given[given != 0]), 0.05)
        finest = 3 - int(np.floor(np.log10(small)))
        digits = next((d for d in range(finest) if np.allclose(given, given.round(d), 1e-9, 0)), finest)
        findings.labels = given
        findings.suggested = self.shape.unbend(bent).round(digits) + 0.0
        findings.margins = findings.margins.astype(np.float64) * self.scale

    def read_predictions(self, predictions: Any) -> Tensor:
        """Logits `(N, classes)`, or for regression a column like `values`."""
        task, names, size = self.labels.task, self.labels.names, len(self.values)
        if isinstance(predictions, pd.DataFrame) and names:
            named = predictions.rename(columns=lambda name: str(name).strip())
            predictions = named[names] if set(names) <= set(named.columns) else predictions
        try:
            array = to_array(predictions).astype(np.float64)
        except (ValueError, TypeError) as error:
            raise ExgradError(
                f"The probabilities are not all numbers ({error}). Leave other columns out."
            ) from error
        array = array[:, None] if array.ndim == 1 else array
        if task == "classification" and len(names) == 2 and array.shape == (size, 1):
            array = np.column_stack([1 - array, array])
        if array.shape != (size, len(names) or 1) or not np.isfinite(array).all():
            columns = f"a column for each of {some(names)}, in this order or so named"
            raise ExgradError(
                f"The probabilities have shape {array.shape}, or are not all finite. Pass {size:,} rows with "
                f"{columns if names else 'the predicted value'}."
            )
        if task == "regression":
            return torch.from_numpy((self.shape.bend(array) - self.centre) / self.scale)
        unnormalised = task == "classification" and np.abs(array.sum(1) - 1).max() > 0.05
        if unnormalised or array.min() < 0 or array.max() > 1 + 1e-6:
            raise ExgradError(
                "The probabilities are not between 0 and 1, or those of a row's classes do not add up to 1. If "
                "they are logits, apply softmax (for multilabel, sigmoid) first."
            )
        chances = torch.from_numpy(array)
        return chances.logit(_SUREST) if task == "multilabel" else chances.clamp_min(_SUREST).log()
