"""The norms and the sum of one batch's gradients, for an onlooker of a training step.

A pass of our own costs most of a step, whereas the step's ``backward()`` has every δ and the sum already. So a watch
waits for that, if the last watch saw one that would have served. It falls back on its own pass while the graph stands.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from exgrad.capture import Capture
from exgrad.capture.listener import Listener
from exgrad.eager import eager
from exgrad.einsum.cost import DEFAULT_MAX_BYTES, working_dtype
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import capture_of, check_losses
from exgrad.first_order.entry import as_gradients
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import resolve
from exgrad.graph.calls import current
from exgrad.graph.nodes import Grads
from exgrad.training import running_pass
from exgrad.training.step_losses import gradients_under, survey

_LOSS_SCALES = 2.0**16, 2.0**8, 1.0  # for our own pass in float16: the first that does not overflow


class Summary(NamedTuple):
    losses: Tensor
    norms: Tensor  # (parameter, example)
    total: dict[str, Tensor]  # Σ g_i, in tensors of its own with at least single precision


class Watch:
    def __init__(
        self,
        losses: Tensor,
        parameters: dict[str, Tensor],
        mixing: Literal["exact", "split"],
        last: "Watch | None",
    ) -> None:
        self._parameters, self._mixing = parameters, mixing
        self._outcome: Summary | ExgradError | None = None
        self._capture: Capture | None = None
        self._stop_listening: Callable[[], None] | None = None
        self._saw_plain_pass = self.is_waiting = False
        self._cannot_listen: bool = last is not None and last._cannot_listen
        if isinstance(losses, Tensor) and losses.shape[:1] == (0,):
            self._outcome = Summary(
                losses.detach().flatten(), torch.zeros(len(parameters), 0), self._with_zeros({})
            )
            return
        check_losses(losses)
        self._losses = losses.clone()  # the caller may go on to weight them in place
        if last is not None and last._saw_plain_pass and not self._cannot_listen:
            self._capture = capture_of(losses, list(parameters.values()), mixing == "split")
            self.is_waiting = True
        else:
            self._finish(self._by_own_pass())
        if losses.grad_fn is not None:
            # Weak, since Python cannot collect a circle that leads through a node.
            at_root = partial(_call_if_alive, weakref.WeakMethod(self._at_root), losses.output_nr)
            losses.grad_fn.register_prehook(at_root)

    def take(self) -> Summary:
        """It can be taken once."""
        self._attempt(self._by_own_pass)
        outcome, self._outcome = self._outcome, ExgradError("The gradients have been taken already.")
        if isinstance(outcome, Summary):
            return outcome
        raise ExgradError(f"Its gradients did not come with backward(), as the last batch's did. {outcome}")

    @eager
    def _at_root(self, output: int, seeds: Grads) -> None:
        """A pass is about to enter the graph."""
        seed = seeds[output]
        if seed is None or current.call is not None:  # exgrad's own passes keep the graph
            return
        is_plain = running_pass.is_whole() and self._is_plain(seed, seeds)
        self._saw_plain_pass |= is_plain
        if is_plain:
            self._attempt(self._listen, seed, seeds)
        elif running_pass.is_whole() or not running_pass.keeps_graph():
            self._attempt(self._by_own_pass)

    def _is_plain(self, seed: Tensor, seeds: Grads) -> bool:
        """Whether the pass is that of a multiple of the losses' sum, and whatever else it does keeps off our graph."""
        if sum(other is not None for other in seeds) > 1 or any(
            p._backward_hooks for p in self._parameters.values()
        ):
            return False
        root = torch._C._current_autograd_node()
        around = running_pass.bypassing(lambda node: node is root)
        if around is None or not around.isdisjoint(running_pass.below([root])):
            return False
        least, most = torch.stack(torch.aminmax(seed)).tolist()
        return bool(least == most and 0 < abs(most) < torch.inf)

    def _listen(self, seed: Tensor, seeds: Grads) -> None:
        assert self._capture is not None
        capture, scale, total = self._capture, seed.flatten()[0].item(), dict[str, Tensor]()
        # A lone example's gradient is the sum.
        listener = Listener(capture, [seed]) if len(seed) > 1 else None

        def keep(name: str, gradients: Grads) -> None:
            if (gradient := gradients[0]) is not None:
                total[name] = gradient.to_dense().to(working_dtype(gradient.dtype)) / scale

        def summarize() -> Summary:
            if listener is None:
                return self._summary(None, self._with_zeros(total))
            if (captured := listener.result()) is None:
                raise ExgradError("They need a pass of their own.")
            g = as_gradients(resolve(self._parameters)[0], capture, captured, DEFAULT_MAX_BYTES)
            return self._summary(g, self._with_zeros(total), abs(scale))

        steps = [] if listener is None else listener.steps()
        steps += [(get_gradient_edge(p).node, partial(keep, name)) for name, p in self._parameters.items()]
        self._stop_listening = running_pass.before_nodes(
            [(node, partial(self._attempt, step)) for node, step in steps], seeds
        )
        running_pass.when_finished(partial(self._attempt, summarize))

    def _attempt(self, work: Callable[..., Summary | None], *arguments: Any) -> None:
        """A refusal must not break the pass that we are in."""
        if self._outcome is not None:
            return
        try:
            if (summary := work(*arguments)) is not None:
                self._finish(summary)
        except ExgradError as error:
            self._cannot_listen = True
            self._finish(error.with_traceback(None))

    def _finish(self, outcome: Summary | ExgradError) -> None:
        """And let go of the graph."""
        if self._stop_listening is not None:
            self._stop_listening()
        self._outcome, self._losses = outcome, self._losses.detach()
        self._capture = self._stop_listening = None

    def _by_own_pass(self) -> Summary:
        has_float16 = survey(self._losses, self._parameters).has_float16
        for scale in _LOSS_SCALES if has_float16 else (None,):
            factor = None if scale is None else torch.tensor(scale, device=self._losses.device)
            g = gradients_under(factor, self._losses, self._parameters, mixing=self._mixing)
            total = {name: part.to(working_dtype(part.dtype)) for name, part in g.sum().items()}
            summary = self._summary(g, total)
            self._cannot_listen |= bool(g.slow_parameters)
            if scale is None or summary.norms.isfinite().all():
                break
        return summary

    def _summary(self, g: Gradients | None, total: dict[str, Tensor], scale: float = 1.0) -> Summary:
        norms = (
            [t.norm()[None] for t in total.values()] if g is None else g.norms(per_parameter=True).values()
        )
        table = torch.stack([part.to(self._losses.device) for part in norms])
        return Summary(self._losses.detach().flatten(), table.to(working_dtype(table.dtype)) / scale, total)

    def _with_zeros(self, total: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: total[name] if name in total else torch.zeros_like(p, dtype=working_dtype(p.dtype))
            for name, p in self._parameters.items()
        }


def _call_if_alive(method: "weakref.WeakMethod[Any]", *arguments: Any) -> None:
    if (alive := method()) is not None:
        alive(*arguments)
