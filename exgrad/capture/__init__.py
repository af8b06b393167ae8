"""From losses to each parameter's per-example gradients, as unevaluated einsums."""

from exgrad.capture.capture import Capture
from exgrad.capture.reading import Captured, Options

__all__ = ["Capture", "Captured", "Options"]
