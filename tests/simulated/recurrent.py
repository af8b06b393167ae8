"""Recurrent kernels: the fused cells, and whole stacks of layers as cuDNN, MIOpen and MPS run them."""

from typing import NamedTuple

import torch

from tests.simulated.dispatch import kernel, pull_back

MODES = "rnn_relu", "rnn_tanh", "lstm", "gru"  # in cuDNN's order
LSTM = MODES.index("lstm")


class Stack(NamedTuple):
    mode: int
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool
    sizes: list  # of a packed sequence's steps

    def run(self, inputs, hidden, cell, *weights):
        """The outputs and the last states. Each run draws the same dropout masks, and nobody else can read them."""
        run, state = getattr(torch, MODES[self.mode]), hidden if cell is None else (hidden, cell)
        options = weights, self.has_biases, self.layers, self.dropout * self.train, True, self.bidirectional
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if self.sizes:
                results = run(inputs, torch.tensor(self.sizes), state, *options)
            else:
                results = run(inputs, state, *options, self.batch_first)
        return [result.contiguous() for result in results]


def _lstm_cell(gates, cell):
    enter, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(from_input, from_hidden, hidden):
    given, own = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
    return [candidate.lerp(hidden, (given[1] + own[1]).sigmoid())]


def _plus(gates, bias):
    return gates if bias is None else gates + bias


# Torch itself chooses the fused cells on this backend, as it does on CUDA.
@kernel("_thnn_fused_lstm_cell")
def _(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _plus(from_input, input_bias) + _plus(from_hidden, hidden_bias)
    return *_lstm_cell(gates, cell), gates


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _(hidden_delta, cell_delta, cell, new_cell, gates, has_bias):
    by_gates, by_cell = pull_back(_lstm_cell, [gates, cell], [hidden_delta, cell_delta])
    return by_gates, by_cell, by_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def _(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    parts = _plus(from_input, input_bias), _plus(from_hidden, hidden_bias), hidden
    return *_gru_cell(*parts), torch.cat(parts, 1)


@kernel("_thnn_fused_gru_cell_backward")
def _(delta, workspace, has_bias):
    width = delta.shape[1]
    gradients = pull_back(_gru_cell, workspace.split([3 * width, 3 * width, width], 1), [delta])
    return *gradients, *(gates.sum(0) if has_bias else None for gates in gradients[:2])
