"""Fused recurrences. A weight's gradient is a sum over time steps, which only the unfused form shows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from exgrad.graph.nodes import Node, Reader
from exgrad.ops.base import SHARED, UNKNOWN, NodeInput, ParameterUse, Term, Unfused, Unowned, define
from exgrad.ops.convolution import batch_axis
from exgrad.ops.unfusing import lost_dropout_mask

_RELU, _TANH, _LSTM, _GRU = range(4)  # the modes, as cuDNN numbers them
_NO_CUDNN = "torch.backends.cudnn.flags(enabled=False)"


def _sequence_batch_axis(given: NodeInput, axis: int) -> int | Unowned:
    node = given.node
    batch_first = node.op_type == "CudnnRnn" and node.setting("batch_first")
    if node.setting("batch_sizes"):
        return UNKNOWN
    if axis != (0 if batch_first and given.output == 0 else len(given.output_shape) - 2):
        return UNKNOWN
    if 0 < given.slot < len(node.inputs) - 2:  # the weights lie between the input and the two states
        return SHARED
    return 0 if batch_first and given.slot == 0 else len(given.shape) - 2


def gate_bias(use: ParameterUse) -> list[Term] | None:
    """A fused cell adds each bias to the gates that it takes three slots earlier."""
    if use.slot < 3 or use.leading:
        return None
    gates = use.node.backward(use.deltas)[use.slot - 3]
    if gates is None:  # they need no gradient, so the node left it out; it is not zero
        return None
    return [use.term(("row", "hidden"), ("gate",), (gates, ("row", "gate")))]


def _run_layer(
    mode: int,
    rows: Tensor,
    sizes: Sequence[int],
    reverse: bool,
    weights: Sequence[Tensor],
    states: list[Tensor],
) -> list[Tensor]:
    """One direction of one layer: its outputs, and its last states. ``sizes`` are a packed sequence's, or empty.

    Torch's own functions would fuse it again, unless a flag were turned off for all threads.
    """
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    if input_bias is not None and hidden_bias is not None and mode != _GRU:
        input_bias = input_bias + hidden_bias
    from_input, recurrent = linear(rows, weights[0], input_bias), weights[1].T
    steps, outputs = from_input.split(list(sizes)) if sizes else from_input.unbind(), []
    for gates in reversed(steps) if reverse else steps:
        active = [state if len(state) == len(gates) else state[: len(gates)] for state in states]
        if mode == _LSTM:
            enter, forget, candidate, emit = torch.addmm(gates, active[0], recurrent).chunk(4, 1)
            cell = forget.sigmoid() * active[1] + enter.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            new = [linear(hidden, weights[-1]) if len(weights) % 2 else hidden, cell]
        elif mode == _GRU:
            given, own = gates.chunk(3, 1), linear(active[0], weights[1], hidden_bias).chunk(3, 1)
            candidate = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
            new = [candidate + (given[1] + own[1]).sigmoid() * (active[0] - candidate)]
        else:
            new = [(torch.relu if mode == _RELU else torch.tanh)(torch.addmm(gates, active[0], recurrent))]
        outputs.append(new[0])
        pairs = zip(new, states, strict=True)
        states = [now if len(now) == len(old) else torch.cat([now, old[len(now) :]]) for now, old in pairs]
    return [(torch.cat if sizes else torch.stack)(outputs[::-1] if reverse else outputs), *states]


def _unfused_lstm_layer(node: Node, read: Reader) -> Unfused:
    reverse, weight_count = node.setting("reverse"), 4 if node.setting("has_biases") else 2

    def forward(sequence: Tensor, *rest: Tensor) -> list[Tensor]:
        output, *last = _run_layer(_LSTM, sequence, (), reverse, rest[:weight_count], list(rest[4:]))
        return [output, *map(Tensor.view, last, node.shapes[1:3])]

    names = "input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_"
    return Unfused([read(name) for name in names], forward, weights=range(1, 5))


def _unfused_stack(node: Node, read: Reader) -> Unfused:
    setting = node.setting
    if setting("dropout") and setting("train") and setting("num_layers") > 1:
        raise lost_dropout_mask(node, _NO_CUDNN)
    sizes, each, directions = setting("batch_sizes"), setting("weight_stride0"), 1 + setting("bidirectional")
    transposed = setting("batch_first") and not sizes

    def forward(sequence: Tensor, *rest: Tensor) -> list[Tensor]:
        rows, last = sequence.transpose(0, 1) if transposed else sequence, []
        for layer in range(setting("num_layers")):
            outputs = []
            for at in range(layer * directions, (layer + 1) * directions):
                weights, states = (
                    rest[at * each : (at + 1) * each],
                    [s[at] for s in rest[-2:] if s is not None],
                )
                output, *states = _run_layer(
                    setting("mode"), rows, sizes, at % directions == 1, weights, states
                )
                outputs.append(output)
                last.append(states)
            rows = torch.cat(outputs, -1)
        return [rows.transpose(0, 1) if transposed else rows, *map(torch.stack, zip(*last, strict=True))]

    inputs = [read("input"), *read("weight"), read("hx"), read("cx")]
    return Unfused(inputs, forward, weights=range(1, len(inputs) - 2))


define("MkldnnRnnLayer", axis_map=_sequence_batch_axis, unfuse=_unfused_lstm_layer)
define("CudnnRnn", axis_map=_sequence_batch_axis, unfuse=_unfused_stack, remedy=f"Run it under {_NO_CUDNN}")
define("ThnnFusedLstmCell ThnnFusedGruCell", axis_map=partial(batch_axis, batched_slots=3), rule=gate_bias)
