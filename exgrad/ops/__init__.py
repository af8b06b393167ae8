"""One file for each family of operations, with all that exgrad knows of it. ``base.Op`` lists what that can be."""

import importlib
import pkgutil

from exgrad.ops.base import OPS, Op

__all__ = ["OPS", "Op"]

for _family in pkgutil.iter_modules(__path__):  # importing a family defines its operations
    importlib.import_module(f"{__name__}.{_family.name}")
