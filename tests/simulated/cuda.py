"""CUDA's flavour: cuDNN's layers, fused attention, TF32 and atomic adds. With `hardware.is_rocm`, MIOpen's layers."""

from functools import partial

import torch
import torch.nn.functional as F

from tests.simulated import attention  # noqa: F401  (importing registers the kernels)
from tests.simulated.dispatch import aten, chooser, in_primitives, kernel, pull_back
from tests.simulated.memory import hardware
from tests.simulated.recurrent import LSTM, MODES, Stack

hardware.has_tf32 = hardware.adds_atomically = True


def _stack(mode, each, layers, batch_first, dropout, train, bidirectional, sizes, dropout_state):
    return Stack(mode, each >= 4, layers, dropout, train, bidirectional, batch_first, sizes)


@kernel("miopen_rnn")
def _rnn(inputs, weights, each, hidden, cell, mode, width, *settings):
    results = _stack(mode, each, *settings).run(inputs, hidden, cell, *weights)
    no_cell = [inputs.new_empty(0)] * (cell is None)
    return *results, *no_cell, torch.zeros(1, dtype=torch.uint8), inputs.new_zeros(1)


@kernel("miopen_rnn_backward")
def _rnn_backward(inputs, weights, each, flat, hidden, cell, output, *rest, library="miopen"):
    deltas, (mode, _width, *settings, _reserve, _wanted) = rest[:3], rest[3:]
    stack = _stack(mode, each, *settings)
    if not stack.train:
        raise RuntimeError(f"{library} RNN backward can only be called in training mode")
    gradients = pull_back(stack.run, [inputs, hidden, cell, *weights], deltas)
    return *gradients[:3], gradients[3:]


def _as_matrices(weights, each, mode, width):
    """cuDNN reads the weights' memory, whatever their shapes."""
    gates = (1, 1, 4, 3)[mode] * width
    shapes = ([(gates, -1)] * 2 + [(gates,)] * 2 * (each >= 4) + [(-1, width)])[:each]
    return [weight.view(shapes[at % each]) for at, weight in enumerate(weights)]


@kernel("_cudnn_rnn")
def _(inputs, weights, each, flat, hidden, cell, mode, width, projected_width, *settings):
    return _rnn(inputs, _as_matrices(weights, each, mode, width), each, hidden, cell, mode, width, *settings)


@kernel("_cudnn_rnn_backward")
def _(inputs, weights, each, *rest):
    matrices = _as_matrices(weights, each, *rest[7:9])
    # Without the projected width.
    *others, by_weights = _rnn_backward(inputs, matrices, each, *rest[:9], *rest[10:], library="cudnn")
    return *others, [gradient.view_as(weight) for gradient, weight in zip(by_weights, weights, strict=True)]


def _cudnn_rnn(inputs, weights, each, hidden, cell, *settings):
    """Autocast copies each weight into a column of float16, whichever type it was asked for."""
    if torch.is_autocast_enabled("sim"):
        inputs, hidden, cell = (None if part is None else part.half() for part in (inputs, hidden, cell))
        weights = [inputs.new_empty(weight.numel(), 1).copy_(weight.view(-1, 1)) for weight in weights]
    return aten._cudnn_rnn(inputs, weights, each, None, hidden, cell, *settings)


def _choose_rnn(mode, operation, *arguments):
    if operation._overloadname == "data":
        inputs, sizes, state, weights, _, layers, dropout, train, bidirectional = arguments
        batch_first, sizes = False, sizes.tolist()
    else:
        inputs, state, weights, _, layers, dropout, train, bidirectional, batch_first = arguments
        sizes = []
    hidden, cell = state if mode == LSTM else (state, None)
    width = (hidden if cell is None else cell).shape[2]
    projected_width, each = hidden.shape[2] % width, len(weights) // len(hidden)
    if not torch.backends.cudnn.enabled or (hardware.is_rocm and projected_width):
        return in_primitives(operation, *arguments)
    settings = layers, batch_first, dropout, train, bidirectional, sizes, None
    if hardware.is_rocm:
        results = aten.miopen_rnn(inputs, weights, each, hidden, cell, mode, width, *settings)
    else:
        results = _cudnn_rnn(inputs, weights, each, hidden, cell, mode, width, projected_width, *settings)
    return results[: 3 if mode == LSTM else 2]


for _mode, _name in enumerate(MODES):
    for _overload in ("input", "data"):
        chooser(f"{_name}.{_overload}")(partial(_choose_rnn, _mode, getattr(getattr(aten, _name), _overload)))


@kernel("_cudnn_ctc_loss")
def _(steps, targets, lengths, target_lengths, blank, deterministic, zero_infinity):
    """It returns its gradient too, for the node to save."""

    def losses(steps):
        return [F.ctc_loss(steps, targets, lengths, target_lengths, blank, "none", zero_infinity)]

    return *losses(steps.detach()), *pull_back(losses, [steps], [1])


@chooser("ctc_loss.IntList")
def _(steps, targets, lengths, target_lengths, blank=0, reduction=1, zero_infinity=False):
    """cuDNN takes targets in int32, one after another."""
    arguments = steps, targets, lengths, target_lengths, blank
    if torch.backends.cudnn.enabled and targets.dtype == torch.int32 and targets.ndim == 1 and reduction == 0:
        return aten._cudnn_ctc_loss(*arguments, True, zero_infinity)[0]
    return in_primitives(aten.ctc_loss.IntList, *arguments, reduction, zero_infinity)


kernel("miopen_batch_norm")(torch.native_batch_norm)


@kernel("cudnn_batch_norm")
def _(*arguments):
    return *torch.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
@kernel("miopen_batch_norm_backward")
def _(inputs, delta, weight, running_mean, running_var, mean, scale, eps, reserve=None):
    statistics = running_mean, running_var, mean, scale
    return aten.native_batch_norm_backward(delta, inputs, weight, *statistics, True, eps, [True] * 3)


@chooser("batch_norm")
def _(inputs, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    run = aten.native_batch_norm
    if cudnn_enabled and weight is not None and bias is not None and inputs.ndim >= 3:
        run = aten.miopen_batch_norm if hardware.is_rocm else aten.cudnn_batch_norm
        inputs, weight, bias = inputs.contiguous(), weight.contiguous(), bias.contiguous()
    return run(inputs, weight, bias, mean, variance, training, momentum, eps)[0]


@kernel("_fused_rms_norm")
def _(inputs, shape, weight, eps):
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    mean_square = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(inputs.dtype), scale


@kernel("_fused_rms_norm_backward")
def _(delta, inputs, shape, scale, weight, wanted):
    unit, weighted = inputs * scale, delta * (1 if weight is None else weight)
    along = (weighted * unit).mean(tuple(range(-len(shape), 0)), keepdim=True)
    by_weight = None if weight is None else (delta * unit).sum_to_size(shape).to(weight.dtype)
    return ((weighted - unit * along) * scale).to(inputs.dtype), by_weight


@chooser("rms_norm")
def _(inputs, shape, weight=None, eps=None):
    return aten._fused_rms_norm(inputs, shape, weight, eps)[0]
