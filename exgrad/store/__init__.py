"""The gradients of a whole data set, as sketches that are computed once and serve many tools."""

from exgrad.store.gradient_store import GradientStore

__all__ = ["GradientStore"]
