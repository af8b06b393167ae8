"""The flavour of Apple's GPUs: their own nodes for linear layers, pooling and LSTMs, and no float64."""

import torch
import torch.nn.functional as F

from tests.simulated.dispatch import aten, chooser, in_primitives, kernel, pull_back
from tests.simulated.memory import hardware
from tests.simulated.recurrent import LSTM, Stack

hardware.has_float64 = False
hardware.lacks = frozenset({"_linalg_eigh", "_linalg_svd", "linalg_qr", "geqrf", "_pdist_forward"})

kernel("linear")(F.linear)
kernel("max_pool2d")(aten.max_pool2d)


@kernel("linear_backward")
def _(inputs, delta, weight, wanted):
    rows = delta.reshape(-1, delta.shape[-1])
    gradients = delta @ weight, rows.T @ inputs.reshape(-1, inputs.shape[-1]), rows.sum(0)
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=True))


@kernel("max_pool2d_backward")
def _(delta, image, *settings):
    return pull_back(lambda image: [aten.max_pool2d(image, *settings)], [image], [delta])[0]


@kernel("_lstm_mps")
def _(inputs, states, weights, *settings):
    return *Stack(LSTM, *settings, []).run(inputs, *states, *weights), *torch.zeros(3, 1)


@kernel("lstm_mps_backward")
def _(*arguments):
    deltas, (_gates, _cells, inputs, _layers, states, weights, *settings) = arguments[:3], arguments[3:]
    gradients = pull_back(Stack(LSTM, *settings, []).run, [inputs, *states, *weights], deltas)
    return gradients[0], gradients[1:3], gradients[3:]


@chooser("lstm.input")
def _(inputs, states, *rest):
    if states[0].shape != states[1].shape:  # MPS has no projections
        return in_primitives(aten.lstm.input, inputs, states, *rest)
    return aten._lstm_mps(inputs, states, *rest)[:3]
