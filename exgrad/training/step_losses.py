"""The losses of a training step: what their graph holds, and their gradients under a loss scale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.first_order.arguments import check_losses
from exgrad.first_order.entry import gradients
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Wrt, resolve
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF
from exgrad.graph.side_effects import retained_in


class Survey(NamedTuple):
    used: dict[str, Tensor]  # the parameters that the losses reach
    feeds_others: bool  # an ordinary backward pass would do more than add to their .grad
    has_float16: bool


def survey(losses: Tensor, parameters: Mapping[str, Tensor]) -> Survey:
    """It also refuses whatever ``gradients`` would refuse at a glance."""
    check_losses(losses)
    _, tensors = resolve(parameters)
    graph = Graph([losses], tensors)
    leaves = [node.grad_fn.variable for node in graph.all_nodes((LEAF,))]
    used = {
        name: p for (name, p), link in zip(parameters.items(), graph.topology.targets, strict=True) if link
    }
    if not used:
        raise ExgradError(
            "None of the parameters is in the losses' graph: they came from another model, or the "
            "parameters were replaced by flat or sharded ones, as FSDP and DeepSpeed do. Pass the very tensors "
            "that the forward pass uses, whole, alone or under DistributedDataParallel."
        )
    # With a static graph, DistributedDataParallel starts to synchronise only when a pass runs its sink.
    is_static = any(n.name == "_DDPSink" and n.grad_fn.ddp_weakref().static_graph for n in graph.custom)
    return Survey(
        used,
        len(leaves) > len(used) or is_static or bool(retained_in(graph)),
        any(node.dtype() == torch.float16 for node in graph.nodes),
    )


def gradients_under(scale: Tensor | None, losses: Tensor, wrt: Wrt, **options: Any) -> Gradients:
    """``gradients(losses, wrt)``, from a pass with the range of ``(scale * losses.mean()).backward()``.

    A loss scaler chooses ``scale`` so that float16 does not underflow there. The result is unscaled.
    """
    if scale is None:
        return gradients(losses, wrt, **options)
    seed = scale.masked_fill(scale == 0, 1) / len(losses)
    with torch.enable_grad():
        seeded = losses * seed
    return unscaled(gradients(seeded, wrt, **options), seed)


def unscaled(g: Gradients, seed: Tensor) -> Gradients:
    weights = seed.to(torch.promote_types(seed.dtype, torch.float32)).reciprocal().repeat(len(g))
    return g._derive(lambda array: array.scaled(weights), len(g))
