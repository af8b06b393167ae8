"""Unevaluated einsums with named indices, and the planner that orders, slices and runs them."""

from exgrad.einsum.public import Lazy, lazy

__all__ = ["Lazy", "lazy"]
