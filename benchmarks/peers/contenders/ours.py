"""exgrad, through its public names only."""

import copy
from dataclasses import replace
from functools import partial

import exgrad

from . import Call
from .autograd import PROBES, direction

Planned = partial(Call, warm_ups=1, release=exgrad.empty_cache)


def first_order(work, quantity):
    return Planned(lambda: getattr(exgrad.gradients(work.losses(), work.model), quantity)())


def clipped_sum(work):
    return Planned(lambda: exgrad.gradients(work.losses(), work.model).clip(1).sum())


def sketch(work, dim, kind):
    return Planned(lambda: exgrad.gradients(work.losses(), work.model).sketch(dim, kind=kind))


def under_cap(work, quantity, max_bytes):
    """Only the quantity is measured, on a fresh `Gradients`: it allocates its scratch and its result."""
    held = []

    def capture():
        held[:] = [exgrad.gradients(work.losses(), work.model, max_bytes=max_bytes)]

    return Planned(lambda: getattr(held[0], quantity)(), before=capture)


def hessian_diagonal(work):
    return Planned(lambda: exgrad.hessians(work.losses(), work.model).diagonal())


def hessian_norms(work):
    def run():
        outputs = work.model(work.inputs)
        h = exgrad.hessians(work.loss(outputs, work.targets), work.model)
        return h.estimate("fro", probes=PROBES, outputs=outputs).value

    return Planned(run)


def gauss_newton_norms(work):
    def run():
        outputs = work.model(work.inputs)
        return exgrad.gauss_newton(work.loss(outputs, work.targets), outputs, work.model).norms()

    return Planned(run)


def matvec(work):
    vector = direction(work.model)
    return Planned(lambda: exgrad.hessians(work.losses(), work.model).matvec(vector))


def mean_matvec(work):
    vector, operator = direction(work.model), exgrad.hessians(work.losses(), work.model).mean()
    return Planned(lambda: operator.matvec(vector))


def adagrad_step(work):
    work = replace(work, model=copy.deepcopy(work.model))
    optimizer = exgrad.optim.ExactAdaGrad(work.model.parameters(), lr=1e-6)

    def run():
        optimizer.backward(work.losses())
        optimizer.step()
        optimizer.zero_grad()

    return Planned(run)


def lazy_norm(work):
    a, b = work.inputs, work.targets
    return Planned(lambda: exgrad.einsum.lazy("ni,nj,mk,ml->kilj", a, a, b, b).norm())
