"""Whatever users pass for an array, as one of NumPy."""

from typing import Any

import numpy as np
from torch import Tensor

from exgrad.checks import working_dtype


def to_array(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.to(working_dtype(values.dtype)) if values.is_floating_point() else values).numpy()
