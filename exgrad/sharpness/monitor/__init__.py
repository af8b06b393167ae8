"""Per-example statistics of a training run, as it goes."""

from exgrad.sharpness.monitor.monitor import Monitor

__all__ = ["Monitor"]
