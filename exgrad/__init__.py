"""Exact per-example gradients and curvature for unmodified PyTorch models."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from exgrad import einsum, losses
from exgrad.curvature.curvature import Curvature
from exgrad.curvature.entry import gauss_newton, hessians
from exgrad.einsum.memory import empty_cache
from exgrad.errors import ConvergenceWarning, ExgradError, SlowPathWarning
from exgrad.first_order.against_loop import check
from exgrad.first_order.directional import directional
from exgrad.first_order.entry import grad, gradients, input_gradients
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.jacobians import jacobians
from exgrad.ops.custom import register_rule
from exgrad.streaming.stream import Stream, stream

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "Curvature",
    "ExgradError",
    "Gradients",
    "SlowPathWarning",
    "Stream",
    "check",
    "directional",
    "einsum",
    "empty_cache",
    "gauss_newton",
    "grad",
    "gradients",
    "hessians",
    "input_gradients",
    "jacobians",
    "losses",
    "register_rule",
    "stream",
]

if not TYPE_CHECKING:  # type checkers find the submodules themselves, and should not accept every name

    def __getattr__(name: str) -> ModuleType:
        """The research modules load on first use, so that importing exgrad stays light."""
        if name in ("cluster", "influence", "mislabel", "optim", "sharpness", "store"):
            return importlib.import_module(f"exgrad.{name}")
        raise AttributeError(f"module 'exgrad' has no attribute {name!r}")
