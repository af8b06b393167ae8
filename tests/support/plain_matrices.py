"""Dense matrices from plain passes only: torch batches some derivatives wrongly, such as cdist's."""

import torch

from tests.support import oracle


def jacobian(values, wrt):
    return oracle.flatten(oracle.loop(values, wrt))


def hessians(losses, wrt):
    gradients = oracle.flatten(oracle.loop(losses, wrt, create_graph=True))
    return jacobian(gradients, wrt).view(len(losses), gradients.shape[1], -1)


def gauss_newton(losses, outputs, wrt):
    pushed = jacobian(outputs, wrt)
    return pushed.T @ hessians(losses, outputs) @ pushed


def score(outputs):
    """One smooth loss for each row, to which every entry matters."""
    return (outputs * torch.randn_like(outputs)).tanh().reshape(len(outputs), -1).sum(1)
