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
    fits = multiple.isfinite() and is_rounding_error(gradient - multiple * total, gradient, eps)
    return multiple if fits else None


def noise_like(vector: Tensor) -> Tensor:
    """The same normal draws at each call, on each device."""
    return torch.randn(len(vector), generator=torch.Generator().manual_seed(0), device="cpu").to(vector)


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
