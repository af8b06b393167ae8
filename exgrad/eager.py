"""Keeps ``torch.compile`` out of exgrad's own code, which cannot be traced, and out of the models that it runs."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like ``torch.compiler.disable``, but without importing the compiler for those who never use it."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        run = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return run(*args, **keywords)

    return call


def uncompiled() -> AbstractContextManager[Any]:
    """Within it, compiled code runs as plain Python, so that its graph shows every layer and not one opaque node."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
