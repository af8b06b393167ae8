"""The Fisher matrix of a batch, as factored rows: F = Σ_r sign_r u_r u_rᵀ / N."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exgrad import Gradients, gauss_newton
from exgrad.errors import ExgradError
from exgrad.optim.engine.examples import ReducedExamples
from exgrad.optim.engine.slots import Slot


def count_rows(examples: ReducedExamples, options: dict[str, Any]) -> int:
    if options["fisher"] != "empirical" and not isinstance(examples.outputs, Tensor):
        raise ExgradError(
            f"fisher={options['fisher']!r} needs the model's outputs as a tensor, and got "
            f"{type(examples.outputs).__name__}: losses alone do not say where the model ends. Call "
            "backward(losses, outputs) or reduce(losses, outputs) with the logits, or return (losses, outputs) "
            "from the closure."
        )
    if options["fisher"] == "exact":
        return int(examples.outputs.numel())
    return examples.size * (options["samples"] if options["fisher"] == "sampled" else 1)


def request_rows(examples: ReducedExamples, first: Slot) -> tuple[Callable[[], Gradients], Tensor]:
    """What gives the rows u once the backward pass has ended, and their signs."""
    options, count = first.options, count_rows(examples, first.options)
    if options["fisher"] in ("empirical", "improved"):
        return examples.gradients(), torch.ones(count, device=examples.losses.device)
    # Another seed for every step, call and rank, which a resumed run finds again.
    place = first.peek("steps_taken", 0), examples.earlier, examples.ranks.rank
    seed = np.random.SeedSequence(options["seed"] % 2**64, spawn_key=place).generate_state(1).item()
    samples = options["samples"] if options["fisher"] == "sampled" else None
    losses, outputs, mixing = examples.losses, examples.outputs, options["mixing"]
    fisher = gauss_newton(losses, outputs, examples.parameters, samples=samples, seed=seed, mixing=mixing)
    rows, signs = fisher.columns()
    return lambda: rows, signs.flatten()


def blank_counts(slot: Slot) -> dict[str, Any]:
    return {"step": 0} | ({} if slot.index else {"steps_taken": 0})
