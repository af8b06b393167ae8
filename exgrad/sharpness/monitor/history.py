"""All readings so far, at eight bytes each."""

import math
from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd


class ReadingsTable:
    def __init__(self, state: Mapping[str, Tensor] | None = None) -> None:
        columns = state or {"step": torch.ones(0)}
        self._columns = {key: array("d", column.tolist()) for key, column in columns.items()}

    def append(self, readings: Mapping[str, float]) -> None:
        length = len(self._columns["step"])
        self._columns |= {
            key: array("d", [math.nan]) * length for key in readings if key not in self._columns
        }
        for key, column in self._columns.items():
            column.append(readings.get(key, math.nan))

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {key: np.array(column) for key, column in self._columns.items()}
        return pd.DataFrame(columns).astype({"step": int})

    def state_dict(self) -> dict[str, Tensor]:
        return {key: torch.from_numpy(np.array(column)) for key, column in self._columns.items()}
