"""Whatever users pass for an array, as one of NumPy."""

from typing import Any

import numpy as np
from torch import Tensor


def to_array(values: Any) -> Any:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (
            values.float() if values.is_floating_point() and values.element_size() < 4 else values
        ).numpy()
    return np.asarray(values)
