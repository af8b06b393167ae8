"""The δ of a fused recurrence's gates at every step, which its kernels work out but do not hand over."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence

from exgrad.einsum.memory import to_device
from exgrad.graph.nodes import Grads
from exgrad.ops.base import Table

RELU, TANH, LSTM, GRU = range(4)  # as cuDNN and MIOpen number them
_GATES = 1, 1, 4, 3
_MODULES: list[Any] = [partial(nn.RNN, nonlinearity="relu"), nn.RNN, nn.LSTM, nn.GRU]
# Of one direction: the input's, the state's, their biases, and a projection.
Weights: TypeAlias = Sequence[Tensor]
# Its weights by direction, and its first states as (direction, sequence, feature).
Layer: TypeAlias = tuple[list[Weights], list[Tensor]]
# The gates' δ, and what a weight multiplied, which is None for a bias.
Factors: TypeAlias = tuple[Tensor, Tensor | None]


class Stack(NamedTuple):
    """The layers of one node."""

    mode: int
    layers: int
    directions: Sequence[bool]  # whether each runs backwards
    weight_slots: range
    state_slots: range
    batch_first: bool
    sizes: Sequence[int]  # of a packed sequence's steps, or empty

    @property
    def has_projections(self) -> bool:
        return self._each % 2 == 1

    @property
    def _each(self) -> int:
        return len(self.weight_slots) // self.layers // len(self.directions)

    def layers_of(self, arguments: Sequence[Any]) -> Iterator[Layer]:
        states = [state for slot in self.state_slots if (state := arguments[slot]) is not None]
        states = [state.reshape(self.layers, len(self.directions), *state.shape[-2:]) for state in states]
        starts = iter(self.weight_slots[:: self._each])
        for layer in range(self.layers):
            weights: list[Weights] = [arguments[next(starts) :][: self._each] for _ in self.directions]
            yield [self._shaped(own, states[-1].shape[-1]) for own in weights], [s[layer] for s in states]

    def _shaped(self, weights: Weights, width: int) -> Weights:
        """Under autocast, cuDNN gets copies of the weights that are each one column."""
        gates = _GATES[self.mode] * width
        shapes = [(gates, -1)] * 2 + [(gates,)] * (len(weights) // 4 * 2) + [(-1, width)]
        return [weight.reshape(shape) for weight, shape in zip(weights, shapes, strict=False)]

    def sequence_of_row(self) -> Table:
        return np.concatenate([np.arange(size) for size in self.sizes])


def factors_of(
    stack: Stack, arguments: Sequence[Any], deltas: Grads, outputs: Tensor | None
) -> list[Factors]:
    """For each weight. ``outputs`` are given for a single LSTM layer on the CPU."""
    arguments = [None if argument is None else argument.detach() for argument in arguments]
    layers, inputs = list(stack.layers_of(arguments)), arguments[0]
    if outputs is not None:
        (((weights,), (hidden, cell)),) = layers
        before = _states_before(stack, outputs, hidden[0], *stack.directions)
        gates = _lstm_backward(inputs, before, weights, cell[0], deltas, *stack.directions)
        return _factors(stack, weights, inputs, before, gates)
    found = []
    reruns = _rerun(stack, inputs, layers, deltas)
    for (by_direction, states), (outputs, both) in zip(layers, reruns, strict=True):
        count = len(stack.directions)
        parts = by_direction, stack.directions, states[0], outputs.chunk(count, -1), both.chunk(count, -1)
        for weights, reverse, first, own, gates in zip(*parts, strict=True):
            found += _factors(stack, weights, inputs, _states_before(stack, own, first, reverse), gates)
        inputs = outputs
    return found


def _factors(stack: Stack, weights: Weights, inputs: Tensor, before: Tensor, gates: Tensor) -> list[Factors]:
    hidden_gates = gates
    if stack.mode == GRU:  # the reset gate scales the state's part of the candidate, which is the last third
        width = before.shape[-1]
        first, biases = [weight[:width] for weight in weights[:2]], [bias[:width] for bias in weights[2:]]
        reset = (linear(inputs, first[0], *biases[:1]) + linear(before, first[1], *biases[1:])).sigmoid()
        hidden_gates = torch.cat([gates[..., :-width], gates[..., -width:] * reset], -1)
    factors: list[Factors] = [(gates, inputs), (hidden_gates, before), (gates, None), (hidden_gates, None)]
    return factors[: len(weights)]


def _states_before(stack: Stack, outputs: Tensor, first: Tensor, reverse: bool) -> Tensor:
    """The hidden state that each step started from."""
    if not stack.sizes:
        time = int(stack.batch_first)
        parts = [first.unsqueeze(time), outputs.narrow(time, int(reverse), outputs.shape[time] - 1)]
        return torch.cat(parts[::-1] if reverse else parts, time)
    sizes, sequences = np.array([*stack.sizes, 0]), stack.sequence_of_row()
    earlier = 1 if reverse else -1  # either end then finds the size zero
    steps = np.repeat(np.arange(len(sizes)), sizes) + earlier
    rows = np.where(sequences < sizes[steps], (sizes.cumsum() - sizes)[steps], len(outputs)) + sequences
    return torch.cat([outputs, first]).index_select(0, to_device(rows, outputs.device))


def _rerun(stack: Stack, rows: Tensor, layers: list[Layer], deltas: Grads) -> list[tuple[Tensor, Tensor]]:
    """Each layer's outputs and its gates' δ, in as many launches for any number of steps.

    The fused kernel runs again, on the input's part of the gates and with an identity as the input's weight.
    """
    gates, outputs, last = [], [], []
    sizes = torch.tensor(stack.sizes, device="cpu")
    with torch.enable_grad():
        for weights, states in layers:
            gates.append(torch.cat([linear(rows, own[0], *own[2:3]) for own in weights], -1).requires_grad_())
            given = PackedSequence(gates[-1], sizes) if stack.sizes else gates[-1]
            first = tuple(states) if stack.mode == LSTM else states[0]
            result, ends = _on_gates(stack, weights).forward(given, first)
            rows = result.data if stack.sizes else result
            outputs.append(rows.detach())
            last.append(ends if stack.mode == LSTM else [ends])
        pairs = zip([rows, *map(torch.cat, zip(*last, strict=True))], deltas, strict=False)
        roots, seeds = zip(*[(root, delta) for root, delta in pairs if delta is not None], strict=True)
    return list(zip(outputs, torch.autograd.grad(roots, gates, seeds), strict=True))


def _on_gates(stack: Stack, weights: Sequence[Weights]) -> nn.Module:
    """A module, since that lays its weights out as the device's library wants them."""
    some, count = weights[0][1], len(weights)
    layer: nn.Module = _MODULES[stack.mode](
        count * len(some), some.shape[1], bias=len(weights[0]) > 2, batch_first=stack.batch_first,
        bidirectional=count > 1, device="meta", dtype=some.dtype,
    )  # fmt: skip
    targets = layer.requires_grad_(False).to_empty(device=some.device).parameters()
    for at, own in enumerate(weights):
        next(targets).zero_().diagonal(at * len(some)).fill_(1)
        next(targets).copy_(own[1])
        if len(own) > 2:
            next(targets).zero_()
            next(targets).copy_(own[3])
    return layer


def _lstm_backward(
    inputs: Tensor, before: Tensor, weights: Weights, cell: Tensor, deltas: Grads, reverse: bool
) -> Tensor:
    """A CPU has no launches to save, and the identity would double its arithmetic. So it goes back step by step."""
    inputs, before, cell, *weights = [tensor.float() for tensor in (inputs, before, cell, *weights)]
    gates = linear(inputs, weights[0], weights[2] + weights[3] if len(weights) > 2 else None)
    gates.view(-1, gates.shape[-1]).addmm_(before.flatten(0, 1), weights[1].T)
    by_sigmoid, by_tanh = torch.ops.aten.sigmoid_backward.grad_input, torch.ops.aten.tanh_backward.grad_input
    steps = []
    for step in range(len(gates))[:: -1 if reverse else 1]:
        # Each gate gives way to its slope: the new cell's by it, or the new state's by the last gate.
        enter, forget, candidate, emit = (own := gates[step]).chunk(4, 1)
        proposed = candidate.clone(memory_format=torch.contiguous_format).tanh_()
        kept = own.sigmoid_().chunk(4, 1)[1].clone()
        new_cell = (kept * cell).addcmul_(enter, proposed)
        squashed = new_cell.tanh()
        by_tanh(enter, proposed, grad_input=candidate)
        by_sigmoid(proposed, enter, grad_input=enter)
        by_sigmoid(cell, forget, grad_input=forget)
        through = by_tanh(emit, squashed, grad_input=proposed)
        by_sigmoid(squashed, emit, grad_input=emit)
        steps.append((step, own, emit, kept, through))
        cell = new_cell
    by_state, by_cell = (torch.zeros_like(cell) + (0 if d is None else d.view_as(cell)) for d in deltas[1:3])
    for step, own, emit, kept, through in reversed(steps):
        by_state += 0 if deltas[0] is None else deltas[0][step]
        own.view(len(own), 4, -1)[:, :3].mul_(by_cell.addcmul_(by_state, through)[:, None])
        emit.mul_(by_state)
        by_state, by_cell = own @ weights[1], by_cell.mul_(kept)
    return gates
