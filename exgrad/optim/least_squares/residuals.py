"""A closure's residuals as one vector, and their Jacobian as per-example gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exgrad import Gradients, jacobians
from exgrad.eager import uncompiled
from exgrad.errors import ExgradError
from exgrad.optim.linalg.rows import Float64Space

Closure = Callable[[], Tensor | Sequence[Tensor]]


class Residuals:
    """The residuals of one step, which the closure gives anew wherever the parameters are moved to."""

    def __init__(self, closure: Closure, space: Float64Space) -> None:
        self._closure, self._space = closure, space
        self._random_states = _random_states(space.in_model.device)
        self._blocks = self._call()
        self._shapes = [block.shape for block in self._blocks]
        self.count = sum(block.numel() for block in self._blocks)

    def linearize(self) -> tuple[Tensor, list[Gradients]]:
        """r and the rows of J where the step starts. The graph is let go."""
        blocks, self._blocks = self._blocks, []
        parameters = self._space.parameters
        pieces, refusals = [], []
        with torch.enable_grad():
            for block in filter(Tensor.numel, blocks):
                try:
                    pieces.append(jacobians(block, parameters))
                except ExgradError as error:
                    # A block that no trainable parameter reaches has rows of zeros. Any other fault shows again.
                    zero = next(iter(parameters.values())).flatten()[:0].sum()
                    pieces.append(jacobians(block + zero.to(block), parameters))
                    refusals.append(error)
        if refusals and len(refusals) == len(pieces):
            raise refusals[0]
        return self._flatten(blocks), pieces

    def again(self) -> Tensor:
        """r at the present parameters, with the random numbers that the first call drew."""
        device = self._space.in_model.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.set_rng_state(self._random_states[0])
            for state in self._random_states[1:]:
                torch.get_device_module(device).set_rng_state(state, device)
            blocks = self._call()
        if (shapes := [block.shape for block in blocks]) != self._shapes:
            raise ExgradError(
                f"The closure returned the shapes {list(map(tuple, self._shapes))} and then "
                f"{list(map(tuple, shapes))}, so its values cannot be compared. Choose the points before step()."
            )
        return self._flatten(blocks)

    def _call(self) -> list[Tensor]:
        # Even a value alone needs a graph, since a residual may hold derivatives by the inputs.
        with torch.enable_grad(), uncompiled():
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
        empty = torch.empty(0, dtype=torch.float64, device=self._space.device)
        return torch.cat([empty, *(block.detach().reshape(-1).to(empty.device).double() for block in blocks)])


def _random_states(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]
