"""From losses to each parameter's per-example gradients, as unevaluated einsums."""

from exgrad.capture.capture import Capture, Captured
from exgrad.capture.reading import Options

__all__ = ["Capture", "Captured", "Options"]
