"""An inverse or a root magnifies rounding error. Tell that error from signal, and say when it spoils a step."""

import torch
from torch import Tensor

from exgrad.errors import warn

TOLERANCE = 0.01
FLOAT64_EPS = torch.finfo(torch.float64).eps


def share(part: Tensor, whole: Tensor) -> float:
    size = whole.norm().item()
    return float(part.norm().item() / size) if size else 0.0


def is_rounding_error(part: Tensor, gradient: Tensor, eps: float) -> bool:
    """Whether summing a gradient at the precision `eps` can explain this part of it."""
    return share(part, gradient) <= 30 * eps


def multiple_of(total: Tensor, gradient: Tensor, eps: float) -> Tensor | None:
    """The c with gradient = c · total but for rounding, if there is one. Clipping by norm only changes c."""
    multiple = (total @ gradient) / (total @ total)
    return (
        multiple
        if multiple.isfinite() and is_rounding_error(gradient - multiple * total, gradient, eps)
        else None
    )


def overall_error(results: list[tuple[Tensor, Tensor]]) -> float:
    """The relative error of a step, from each parameter's direction and the norm of its error."""
    if not results:
        return 0.0
    sizes = [
        torch.stack([error.float().to(step.device), step.norm().float()]).to(results[0][0].device)
        for step, error in results
    ]
    return share(*torch.stack(sizes, dim=1))


def warn_if_inaccurate(error: float, option: str) -> None:
    """`error` estimates a step's relative error, and `option` is the hyper-parameter that bounds the inverse."""
    if error > 0.75 * TOLERANCE:  # the estimates can fall a little short
        # The text holds no figure of this step, so that Python shows it once and not at every step.
        warn(
            f"Rounding error may have changed this step by about {TOLERANCE:.0%} or more: the preconditioner spans "
            "more orders of magnitude than the model's precision holds. Standardize the inputs and targets, raise "
            f"{option}, or train in float64 with model.double().",
            RuntimeWarning,
        )
