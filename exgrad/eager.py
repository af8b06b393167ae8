"""Keeps ``torch.compile`` out of exgrad's own code, which plans from live graphs and cannot be traced."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
