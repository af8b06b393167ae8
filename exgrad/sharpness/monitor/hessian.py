"""The Hessian of a step whose batches each have their backward pass, which frees the batch's graph.

H·v is linear in v, so its derivative by v multiplies by H too. That derivative runs only through nodes that computing
H·v has made, and no other pass comes by those.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from exgrad import gradients, hessians
from exgrad.checks import require_memory

Tree = dict[str, Tensor]
Product = Callable[[Tree], Tree]  # with Σ H_i of one batch


def passing_product(losses: Tensor, parameters: Tree) -> Product:
    """It is valid until the batch's backward pass."""
    return hessians(losses.sum()[None], parameters).mean().matvec


class LastingProducts:
    """Their tensors wait on the CPU, beside one copy of the weights, so they outlive the optimizer's step too."""

    def __init__(self, model: nn.Module, batches: int) -> None:
        self._batches = batches  # still to come
        self._shared = {_address(parameter): parameter.requires_grad for parameter in model.parameters()}
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}  # with the original, to keep its address taken

    def of(self, losses: Tensor, parameters: Tree) -> Product:
        hessians(losses, parameters)  # it refuses what cannot be differentiated twice
        gradient = gradients(losses.sum()[None], parameters, create_graph=True).sum()
        zeros = {name: p.new_zeros(()).expand_as(p).requires_grad_() for name, p in parameters.items()}
        product = {}
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda packed: packed[0].to(packed[1])):
            slopes = [(g * zeros[name]).sum() for name, g in gradient.items() if g.requires_grad]
            if slopes:
                slope = torch.stack([slope.to(losses.device) for slope in slopes]).sum(0, keepdim=True)
                product = gradients(slope, parameters, create_graph=True).sum()
        own = [key for key in self._copies if key[0] not in self._shared]
        size = sum(self._copies.pop(key)[1].nbytes for key in own)
        self._batches -= 1
        remedy = "Leave out sharpness_every, and call top_eigenvalue on the step's examples."
        require_memory(self._batches * size, torch.device("cpu"), "The Hessian of the whole step", remedy)
        varying = {name: part for name, part in product.items() if part.requires_grad}
        return partial(_transposed, varying, zeros)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, torch.device]:
        tensor = tensor.detach()
        # Frozen weights stay where they are.
        if tensor.layout != torch.strided or self._shared.get(_address(tensor)) is False:
            return tensor, tensor.device
        if not tensor.any():  # as is all that depends on v
            return tensor.new_zeros(()).expand_as(tensor), tensor.device
        key = _address(tensor), tensor.dtype, tensor._version
        if key not in self._copies:  # the whole storage, which its other views then share
            whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
            self._copies[key] = tensor, whole.to("cpu", copy=True)
        view = self._copies[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view, tensor.device


def _transposed(product: Tree, by: Tree, vector: Tree) -> Tree:
    if not product:  # the losses are linear
        return {name: torch.zeros_like(part) for name, part in by.items()}
    seeds = [vector[name] for name in product]
    found = torch.autograd.grad(
        [*product.values()], [*by.values()], seeds, retain_graph=True, materialize_grads=True
    )
    return dict(zip(by, found, strict=True))


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
