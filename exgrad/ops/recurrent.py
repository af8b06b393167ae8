"""Fused recurrences: oneDNN's LSTM layer, whole stacks on cuDNN, MIOpen and MPS, and CUDA's cells.

A weight's gradient is a sum over the time steps of its gates' δ times what it multiplied. ``gates.py`` finds those.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from exgrad.errors import ExgradError
from exgrad.graph.nodes import Node, Reader, Shape
from exgrad.ops.base import SHARED, UNKNOWN, NodeInput, ParameterUse, Table, Term, Unfused, Unowned, define
from exgrad.ops.convolution import batch_axis
from exgrad.ops.gates import GRU, LSTM, RELU, Stack, Weights, factors_of
from exgrad.ops.tables import NOBODY, along, collapse, gathered_from

_ONE_BY_ONE = "Use one module for each layer, with nn.Dropout between them"


def _stack_of(node: Node) -> Stack:
    setting, count = node.setting, len(node.inputs)
    if node.op_type == "MkldnnRnnLayer":  # always time-major, and with slots for biases even without them
        weights = range(1, 5 if setting("has_biases") else 3)
        return Stack(LSTM, 1, (setting("reverse"),), weights, range(5, 7), False, ())
    is_mps = node.op_type == "LstmMps"  # it takes the states before the weights
    weights = range(3, count) if is_mps else range(1, count - 2)
    states = range(1, 3) if is_mps else range(count - 2, count)
    sizes, directions = setting("batch_sizes", ()), (False, True)[: 1 + setting("bidirectional")]
    batch_first = setting("batch_first") and not sizes
    return Stack(
        setting("mode", LSTM), setting("num_layers"), directions, weights, states, batch_first, sizes
    )


def _arguments(node: Node, read: Reader) -> list[Tensor | None]:
    """By slot."""
    if node.op_type == "MkldnnRnnLayer":
        return list(map(read, ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")))
    if node.op_type == "LstmMps":
        return [read("input"), *read("hx"), *read("params")]
    return [read("input"), *read("weight"), read("hx"), read("cx")]


def _has_dropout(node: Node) -> bool:
    return bool(node.setting("dropout") and node.setting("train") and node.setting("num_layers") > 1)


def _batch_axis(stack: Stack, is_sequence: bool, rank: int) -> int | None:
    """Of the steps' inputs or outputs, or else of the states. The rows of a packed sequence have none."""
    return None if is_sequence and stack.sizes else 0 if is_sequence and stack.batch_first else rank - 2


def _sequence_batch_axis(given: NodeInput, axis: int) -> int | Unowned:
    stack = _stack_of(given.node)
    if axis != _batch_axis(stack, given.output == 0, len(given.output_shape)):
        return UNKNOWN
    if given.slot and given.slot not in stack.state_slots:
        return SHARED
    found = _batch_axis(stack, given.slot == 0, len(given.shape))
    return UNKNOWN if found is None else found


def _owners_by_sequence(node: Node, tables: Mapping[int, Table], slot: int, shape: Shape) -> Table | None:
    """A recurrence mixes all of one sequence, and nothing else."""
    stack, by_output = _stack_of(node), []
    for output, table in tables.items():
        axis = _batch_axis(stack, output == 0, table.ndim)
        if axis is None:
            by_sequence = stack.sizes[0], node.shapes[0][1]
            found = gathered_from(table, [stack.sequence_of_row()[:, None], 1], by_sequence)
            if isinstance(found, Unowned):
                return None
            table, axis = found, 0
        if (own := collapse(table, tuple([other for other in range(table.ndim) if other != axis]))) is None:
            return None
        by_output.append(own.reshape(-1))
    if (owners := collapse(np.stack(np.broadcast_arrays(*by_output, NOBODY)), 0)) is None:
        return None
    axis = _batch_axis(stack, slot == 0, len(shape))
    if axis is None and owners.size > 1:
        owners = owners[0, stack.sequence_of_row()]
    return along(owners, axis or 0, len(shape))


def _owners_of_input(given: NodeInput, table: Table, read: Reader) -> Table | Unowned:
    if given.slot and given.slot not in _stack_of(given.node).state_slots:
        return SHARED
    found = _owners_by_sequence(given.node, {given.output: table}, given.slot, given.shape)
    return UNKNOWN if found is None else found


def _owners_of_steps(node: Node, tables: Mapping[int, Table]) -> Table | None:
    return _owners_by_sequence(node, tables, 0, node.shapes[0])


def recurrence(use: ParameterUse) -> list[Term] | None:
    """What it declines is read off the unfused form, step by step."""
    node, stack = use.node, _stack_of(use.node)
    if use.slot not in stack.weight_slots or use.leading or torch.is_grad_enabled():
        return None
    if stack.has_projections or _has_dropout(node):
        return None
    if node.memo is None or node.memo[0] is not use.deltas:
        outputs = use.saved("result0") if node.op_type == "MkldnnRnnLayer" else None
        arguments = _arguments(node, use.saved)
        node.memo = use.deltas, factors_of(stack, arguments, tuple(use.deltas), outputs)
    gates, multiplied = node.memo[1][use.slot - stack.weight_slots.start]
    rows = ("row",) if stack.sizes else ("row", "step") if stack.batch_first else ("step", "row")
    factors = [(gates, (*rows, "gate"))] + ([] if multiplied is None else [(multiplied, (*rows, "in"))])
    return [use.term((*rows, "hidden"), ("gate", "in")[: len(factors)], *factors)]


def gate_bias(use: ParameterUse) -> list[Term] | None:
    """A fused cell adds each bias to the gates that it takes three slots earlier."""
    if use.slot < 3 or use.leading:
        return None
    gates = use.node.backward(use.deltas)[use.slot - 3]
    if gates is None:  # they need no gradient, so the node left it out; it is not zero
        return None
    return [use.term(("row", "hidden"), ("gate",), (gates, ("row", "gate")))]


def _run_layer(
    stack: Stack, rows: Tensor, reverse: bool, weights: Weights, states: list[Tensor]
) -> list[Tensor]:
    """One direction of one layer: its outputs, and its last states.

    Torch's own functions would fuse it again, unless a flag were turned off for all threads.
    """
    mode, sizes = stack.mode, stack.sizes
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    if input_bias is not None and hidden_bias is not None and mode != GRU:
        input_bias = input_bias + hidden_bias
    from_input, recurrent = linear(rows, weights[0], input_bias), weights[1].T
    steps, outputs = from_input.split(list(sizes)) if sizes else from_input.unbind(), []
    for gates in reversed(steps) if reverse else steps:
        active = [state if len(state) == len(gates) else state[: len(gates)] for state in states]
        if mode == LSTM:
            enter, forget, candidate, emit = torch.addmm(gates, active[0], recurrent).chunk(4, 1)
            cell = forget.sigmoid() * active[1] + enter.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            new = [linear(hidden, weights[-1]) if stack.has_projections else hidden, cell]
        elif mode == GRU:
            given, own = gates.chunk(3, 1), linear(active[0], weights[1], hidden_bias).chunk(3, 1)
            candidate = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
            new = [candidate + (given[1] + own[1]).sigmoid() * (active[0] - candidate)]
        else:
            new = [(torch.relu if mode == RELU else torch.tanh)(torch.addmm(gates, active[0], recurrent))]
        outputs.append(new[0])
        pairs = zip(new, states, strict=True)
        states = [now if len(now) == len(old) else torch.cat([now, old[len(now) :]]) for now, old in pairs]
    return [(torch.cat if sizes else torch.stack)(outputs[::-1] if reverse else outputs), *states]


def _unfused(node: Node, read: Reader) -> Unfused:
    if _has_dropout(node):
        raise ExgradError(
            f"{node.name} ran with dropout between its layers, whose masks it does not show, so it has no second "
            f"derivative. {_ONE_BY_ONE}."
        )
    stack = _stack_of(node)

    def forward(*arguments: Tensor) -> list[Tensor]:
        rows, last = arguments[0].transpose(0, 1) if stack.batch_first else arguments[0], []
        for weights, states in stack.layers_of(arguments):
            outputs = []
            for at, reverse in enumerate(stack.directions):
                output, *ends = _run_layer(stack, rows, reverse, weights[at], [state[at] for state in states])
                outputs.append(output)
                last.append(ends)
            rows = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        ends = [torch.stack(parts).view(*node.shapes[1][:-1], -1) for parts in zip(*last, strict=True)]
        return [rows.transpose(0, 1) if stack.batch_first else rows, *ends]

    return Unfused(_arguments(node, read), forward, weights=stack.weight_slots)


_STACKS = "MkldnnRnnLayer CudnnRnn MiopenRnn LstmMps"
define(_STACKS, axis_map=_sequence_batch_axis, owner_map=_owners_of_input, first_owners=_owners_of_steps)
define(_STACKS, rule=recurrence, unfuse=_unfused, remedy=_ONE_BY_ONE)
define("ThnnFusedLstmCell ThnnFusedGruCell", axis_map=partial(batch_axis, batched_slots=3), rule=gate_bias)
