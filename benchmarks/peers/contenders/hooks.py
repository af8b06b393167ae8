"""The peers that hook modules: Opacus, BackPACK and TorchJD."""

from dataclasses import replace

import torch
from torch import nn

from . import Call
from .reductions import REDUCTIONS


def take(model, attribute):
    """Remove a peer's results from the parameters, and return them."""
    results = {}
    for name, parameter in model.named_parameters():
        results[name], parameter.grad = getattr(parameter, attribute), None
        setattr(parameter, attribute, None)
    return results


def fixed_for_opacus(work):
    from opacus.validators import ModuleValidator

    return replace(work, model=ModuleValidator.fix(work.model)) if work.is_recurrent else work


def opacus_stack(work, quantity, mode):
    from opacus.grad_sample import wrap_model

    work = fixed_for_opacus(work)
    wrapped = wrap_model(work.model, mode, loss_reduction="sum")

    def run():
        work.loss(wrapped(work.inputs), work.targets).sum().backward()
        return REDUCTIONS[quantity](take(work.model, "grad_sample"))

    return Call(run)


def opacus_norms(work, ghost):
    """Fast gradient clipping's first pass: by ghost norms, or from one layer's gradients at a time."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    work = fixed_for_opacus(work)
    wrapped = GradSampleModuleFastGradientClipping(work.model, loss_reduction="sum", use_ghost_clipping=ghost)

    def run():
        work.loss(wrapped(work.inputs), work.targets).sum().backward()
        work.model.zero_grad()
        return wrapped.get_norm_sample()

    return Call(run)


def _backpack(work, extension, finish):
    from backpack import backpack, extend, extensions

    loss = extend(nn.CrossEntropyLoss(reduction="sum"))  # second-order extensions start from this module
    model, extension = extend(work.model), getattr(extensions, extension)()

    def run():
        outputs = model(work.inputs)
        total = loss(outputs, work.targets) if outputs.ndim == 2 else work.loss(outputs, work.targets).sum()
        with backpack(extension):
            total.backward()
        return finish(take(model, extension.savefield))

    return Call(run)


def backpack(work, quantity):
    if quantity == "norms":
        return _backpack(
            work, "BatchL2Grad", lambda squares: torch.stack(list(squares.values())).sum(0).sqrt()
        )
    if quantity == "second_moment":
        count = len(work.inputs)
        return _backpack(
            work, "SumGradSquared", lambda sums: {name: t.div_(count) for name, t in sums.items()}
        )
    if quantity == "hessian_diagonal":
        return _backpack(work, "BatchDiagHessian", dict)
    return _backpack(work, "BatchGrad", REDUCTIONS[quantity])


def torchjd_gram(work):
    from torchjd.autogram import Engine

    engine = Engine(work.model, batch_dim=None if work.is_recurrent else 0)  # as its error on RNNs advises
    return Call(lambda: engine.compute_gramian(work.losses()))
