"""A closure's residuals as one vector, and their Jacobian as per-example gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad import Gradients, gradients
from exgrad.errors import ExgradError, SlowPathWarning, warn
from exgrad.optim.linalg.rows import Columns

Closure = Callable[[], Tensor | Sequence[Tensor]]

_MOST_FLATTENED_COMPONENTS = 12


class Layout(NamedTuple):
    """How a block of residuals splits into components, each with one residual per point.

    Two residuals of one point pass through the same rows of every layer, so one backward pass cannot tell their
    gradients apart. Each component takes a pass of its own.
    """

    shape: tuple[int, ...]
    component_axes: tuple[int, ...]

    @property
    def passes(self) -> int:
        return math.prod(self.shape[axis] for axis in self.component_axes)

    def arrange(self, block: Tensor) -> Tensor:
        """The block with its components first."""
        return block.reshape(self.shape).movedim(self.component_axes, tuple(range(len(self.component_axes))))

    def components(self, block: Tensor) -> Iterator[Tensor]:
        arranged = self.arrange(block)
        for index in product(*map(range, arranged.shape[: len(self.component_axes)])):
            yield arranged[index].reshape(-1)


# By a block's position, its last shape and the layout that suited it.
Layouts = dict[int, tuple[torch.Size, Layout]]


class Residuals:
    """The residuals of one step, which the closure gives anew wherever the parameters are moved to."""

    def __init__(self, closure: Closure, columns: Columns, layouts: Layouts) -> None:
        self._closure, self._columns, self._layouts = closure, columns, layouts
        self._random_states = _random_states(columns.model_device)
        self._blocks = self._call()
        self._shapes = [block.shape for block in self._blocks]
        self.count = sum(block.numel() for block in self._blocks)

    def linearize(self) -> tuple[Tensor, list[Gradients]]:
        """r and the rows of J where the step starts. The graph is let go."""
        blocks, self._blocks = self._blocks, []
        pieces, refusals = [], []
        with torch.enable_grad():
            for position, block in enumerate(blocks):
                try:
                    pieces += self._differentiate(position, block) if block.numel() else []
                except ExgradError as error:
                    # A block that no trainable parameter reaches has rows of zeros. Any other fault shows again.
                    zero = next(iter(self._columns.parameters.values())).flatten()[:0].sum()
                    pieces += self._differentiate(position, block + zero.to(block))
                    refusals.append(error)
        if refusals and len(refusals) == sum(block.numel() > 0 for block in blocks):
            raise refusals[0]
        return self._flatten(blocks), pieces

    def again(self) -> Tensor:
        """r at the present parameters, with the random numbers that the first call drew."""
        device = self._columns.model_device
        later = _random_states(device)
        _set_random_states(device, self._random_states)
        try:
            blocks = self._call()
        finally:
            _set_random_states(device, later)
        if (shapes := [block.shape for block in blocks]) != self._shapes:
            raise ExgradError(
                f"The closure returned the shapes {list(map(tuple, self._shapes))} and then "
                f"{list(map(tuple, shapes))}, so its values cannot be compared. Choose the points before step()."
            )
        return self._flatten(blocks)

    def _call(self) -> list[Tensor]:
        # Even a value alone needs a graph, since a residual may hold derivatives by the inputs.
        with torch.enable_grad():
            result = self._closure()
        blocks: list[Any] = list(result) if isinstance(result, list | tuple) else [result]
        for block in blocks:
            if not (isinstance(block, Tensor) and block.is_floating_point()):
                found = f"a {block.dtype} tensor" if isinstance(block, Tensor) else type(block).__name__
                raise ExgradError(
                    f"The closure returned {found}, where the residuals belong. Return a real floating-point tensor "
                    "or a list of them, neither squared nor summed; for complex ones, torch.view_as_real(r)."
                )
        return blocks

    def _flatten(self, blocks: list[Tensor]) -> Tensor:
        empty = torch.empty(0, dtype=torch.float64, device=self._columns.device)
        parts = [
            self._layouts[at][1].arrange(block.detach()) for at, block in enumerate(blocks) if block.numel()
        ]
        return torch.cat([empty, *(part.reshape(-1).to(empty.device).double() for part in parts)])

    def _differentiate(self, position: int, block: Tensor) -> list[Gradients]:
        parameters = self._columns.parameters
        if position not in self._layouts or self._layouts[position][0] != block.shape:
            candidates = _candidates(block)
            for layout in candidates:
                with suppress(ExgradError):  # any other fault shows again below
                    pieces = [gradients(part, parameters, strict=True) for part in layout.components(block)]
                    self._layouts[position] = block.shape, layout
                    return pieces
            pieces = [gradients(part, parameters) for part in candidates[0].components(block)]
            warn(
                f"Block {position} of the residuals, of shape {tuple(block.shape)}, needs a backward pass per "
                "residual. If it joins several equations at the same points, return them as a list instead.",
                SlowPathWarning,
            )
            self._layouts[position] = block.shape, candidates[0]
            return pieces
        return [gradients(part, parameters) for part in self._layouts[position][1].components(block)]


def _candidates(block: Tensor) -> list[Layout]:
    """The layouts that a block may have, those with the fewest passes first. Only the graph tells which is right."""
    shape = tuple(size for size in block.shape if size > 1) or (1,)
    layouts = [
        Layout(shape, axes) for count in range(len(shape)) for axes in combinations(range(len(shape)), count)
    ]
    if len(shape) == 1:  # perhaps a flattened matrix, or equations joined end to end
        for components in range(2, _MOST_FLATTENED_COMPONENTS + 1):
            if not shape[0] % components:
                points = shape[0] // components
                layouts += [Layout((points, components), (1,)), Layout((components, points), (0,))]
    return sorted(layouts, key=lambda layout: layout.passes)


def _random_states(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def _set_random_states(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)
