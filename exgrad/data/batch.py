"""A batch, and the nests of tensors that it is made of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from exgrad.errors import ExgradError

Pair = tuple[Any, Any]
_ANSWER_SPAN = "start_positions", "end_positions"  # the targets of Hugging Face's question answering


class Batch(NamedTuple):
    """Some examples. `rows` holds their positions in the whole data set, and stays on the CPU."""

    inputs: Any
    targets: Any
    rows: Tensor


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to whatever is not a dict, tuple or list."""
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple | list) and not isinstance(nest, PackedSequence):
        mapped = [map_leaves(function, item) for item in nest]
        return type(nest)(*mapped) if hasattr(nest, "_fields") else type(nest)(mapped)
    return function(nest)


def leaves(nest: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return iter(found)


def to_device(nest: Any, device: torch.device, float_dtype: torch.dtype) -> Any:
    """Move tensors as they are. NumPy arrays become tensors, in the model's precision if they hold floats."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            dtype = float_dtype if leaf.dtype.kind == "f" else None
            return torch.from_numpy(leaf.copy()).to(device, dtype)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, nest)


def as_arrays(inputs: Any, targets: Any) -> Pair:
    """A pair that can be sliced by row: pandas objects and a list of labels become NumPy arrays."""
    if isinstance(targets, list) and all(isinstance(target, int | float | np.number) for target in targets):
        targets = np.asarray(targets)

    def convert(leaf: Any) -> Any:
        return leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf

    return map_leaves(convert, inputs), map_leaves(convert, targets)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def count_rows(nest: Any) -> int:
    """The length of the first axis, which all tensors must share."""
    lengths = [len(leaf) for leaf in leaves(nest) if _has_rows(leaf)]
    if len(set(lengths)) != 1:
        found = f"have lengths {lengths}" if lengths else "hold no tensor"
        raise ExgradError(
            f"The inputs and targets {found}, so the examples cannot be told apart. "
            "Pass tensors that each have one row per example along the first axis."
        )
    return lengths[0]


def take_rows(nest: Any, rows: NDArray[np.int64]) -> Any:
    return map_leaves(lambda leaf: leaf[rows] if _has_rows(leaf) else leaf, nest)


def split_collated(collated: Any) -> Pair:
    """Inputs and targets of what a loader yields: the targets come last, or under the key "labels"."""
    if isinstance(collated, Mapping):
        key = next((key for key in ("labels", "label") if key in collated), None)
        keywords = {name: value for name, value in collated.items() if name != key}
        if key is None and keywords.keys() >= set(_ANSWER_SPAN):
            return keywords, tuple(keywords[name] for name in _ANSWER_SPAN)
        return keywords, collated.get(key)
    if not isinstance(collated, tuple | list):
        return collated, None
    if len(collated) == 1:
        return collated[0], None
    *inputs, targets = collated
    return (inputs[0] if len(inputs) == 1 else tuple(inputs)), targets
