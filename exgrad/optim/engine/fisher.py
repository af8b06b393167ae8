"""The Fisher matrix of a batch, as factored rows: F = Σ_r sign_r u_r u_rᵀ / N."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exgrad import Gradients, gauss_newton
from exgrad.errors import ExgradError
from exgrad.optim.engine.options import COUNT, SEED, shared
from exgrad.optim.engine.passes import Examples
from exgrad.optim.engine.slots import Slot

RULES = {"samples": shared(COUNT), "seed": shared(SEED)}


def count_rows(examples: Examples, options: dict[str, Any]) -> int:
    if options["fisher"] != "empirical" and not isinstance(examples.outputs, Tensor):
        raise ExgradError(
            f"fisher={options['fisher']!r} needs the model's outputs as a tensor, and got "
            f"{type(examples.outputs).__name__}: losses alone do not say where the model ends. Call "
            "backward(losses, outputs) or reduce(losses, outputs) with the logits, or return (losses, outputs) "
            "from the closure."
        )
    if options["fisher"] == "exact":
        return int(examples.outputs.numel())
    return len(examples.losses) * (options["samples"] if options["fisher"] == "sampled" else 1)


def request_rows(examples: Examples, first: Slot) -> Callable[[], tuple[Gradients, Tensor]]:
    """What gives the rows u and their signs, once the backward pass has ended."""
    options, losses = first.options, examples.losses
    count = count_rows(examples, options)
    if options["fisher"] in ("empirical", "improved"):
        g, ones = examples.ask().kept(), torch.ones(count, device=losses.device)
        return lambda: (g.result(), ones)
    # Another seed for every step, call and rank, which a resumed run finds again.
    step = first.peek("steps_taken", 0)
    seeds = np.random.SeedSequence(
        options["seed"] % 2**64, spawn_key=(step, examples.earlier, examples.ranks.rank)
    )
    curvature = gauss_newton(
        losses,
        examples.outputs,
        examples.parameters,
        samples=options["samples"] if options["fisher"] == "sampled" else None,
        seed=int(seeds.generate_state(1)[0]),
        mixing=options["mixing"],
    )
    rows, signs = curvature.columns()
    return lambda: (rows, signs.flatten())


def count_step(first: Slot) -> None:
    first.state["steps_taken"] = first.peek("steps_taken", 0) + 1


def blank_state(slot: Slot) -> dict[str, Any]:
    return {"step": 0} | ({} if slot.index else {"steps_taken": 0})
