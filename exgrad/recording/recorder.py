"""Watches code run, and writes down its torch calls with a check on everything that the code looked at.

Recorded code may depend on tensors, on the results of ``atomic`` functions, and on whatever its caller keys the
recording by. A tensor or an object from anywhere else spoils the recording, and never the result.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from exgrad.recording.program import Program, Source

_MOST_LINES = 20_000  # with more, compiling them takes long, and the arithmetic dwarfs what they would save
_QUERIES = {
    *("shape", "ndim", "dim", "size", "numel", "__len__", "stride", "is_contiguous"),
    *("dtype", "is_complex", "device", "is_cpu", "layout", "requires_grad"),
}
_VIEWS = {  # these return a view wherever they share memory with their argument, whatever its values
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "movedim", "transpose", "mT", "diagonal", "narrow", "unfold", "__getitem__"),
}
_CONVERSIONS = {"to", "contiguous", "long", "float"}  # these return their argument if it is as wanted already
_CONSTANTS = type(None) | type(...) | int | float | str | slice | torch.dtype | torch.device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Active(threading.local):
    recorder: Recorder | None = None


_active = _Active()


class _Unrecordable(Exception):
    pass


class _Root(NamedTuple):
    """A tensor that the program holds in a variable. Its views are made where they are used, in one step each."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    line: int  # left empty, unless the code turns out to rely on this layout


def atomic(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For what a recorder cannot see into. It is called again in every run, and its result is checked."""

    @functools.wraps(function)
    def noted(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        recorder = _active.recorder
        if recorder is None:
            return function(*args, **keywords)
        result: Result = recorder.call(function, args, keywords)
        return result

    return noted


def spoil() -> None:
    """Called by code whose effect no recording can hold."""
    if _active.recorder is not None:
        _active.recorder.spoil()


class Recorder(TorchFunctionMode):
    """Records what runs within ``with recorder:``, which may be entered many times."""

    def __init__(self) -> None:
        super().__init__()
        self._source: Source | None = Source()
        self._tensors: dict[int, tuple[weakref.ref[Tensor], _Root]] = {}
        self._objects: dict[int, tuple[object, str]] = {}

    def __enter__(self) -> Recorder:
        _active.recorder = self
        super().__enter__()  # type: ignore[no-untyped-call]
        # With modes disabled it would see no call, and record that as the program.
        if not torch._C._is_torch_function_mode_enabled():
            self.spoil()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _active.recorder = None

    def spoil(self) -> None:
        self._source = None

    def refer(self, objects: Sequence[object]) -> None:
        """The program is next sent a sequence like this, of arguments for ``atomic`` functions."""
        if source := self._source:
            name = source.variable()
            source.add(f"{name} = yield")
            self._objects |= {id(item): (item, f"{name}[{at}]") for at, item in enumerate(objects)}

    def take(self, inputs: Result) -> Result:
        """The program is next sent a value like this. The code to be recorded must use what is returned."""
        inputs = self._distinct(inputs, set())
        self._write(lambda source: self._bind(source, "yield", inputs, foreign=True))
        return inputs

    def finish(self, result: Any) -> Program | None:
        """The program, which yields this result after its last input; None if the recording was spoiled."""
        self._write(lambda source: source.add(f"yield {self._spell(source, result, rely=True)}"))
        return None if self._source is None else self._source.compile()

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self.__exit__(None, None, None)
        try:
            result = self._distinct(function(*args, **keywords), set())
            self._write(lambda s: self._bind(s, self._invocation(s, function, args, keywords), result, True))
        finally:
            self.__enter__()
        return result

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self._write(lambda source: self._note(source, func, args, kwargs or {}, result))
        return result

    def _write(self, write: Callable[[Source], object]) -> None:
        try:
            if self._source is not None:
                write(self._source)
                if len(self._source.lines) > _MOST_LINES:
                    self.spoil()
        except _Unrecordable:
            self.spoil()

    def _note(
        self, source: Source, function: Any, args: Sequence[Any], keywords: Mapping[str, Any], result: Any
    ) -> None:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        others = [*args[1:], *keywords.values()]
        if name in _QUERIES:
            self._rely(source, self._root(args[0]))
        elif name in _CONVERSIONS and result is args[0] and not _has_tensor(others):
            self._rely(source, self._root(result))
        elif name in _VIEWS and _is_view(result, args[0]) and (name == "view_as" or not _has_tensor(others)):
            for tensor in others if name == "view_as" else ():
                self._rely(source, self._root(tensor))
            self._know(result, self._rely(source, self._root(args[0])))
        elif isinstance(result, Tensor) and self._is_known(result):  # written in place
            if (name.endswith("_") and not name.endswith("__")) or result is keywords.get("out"):
                source.add(self._invocation(source, function, args, keywords))
            else:
                raise _Unrecordable
        else:
            self._bind(source, self._invocation(source, function, args, keywords), result, foreign=False)

    def _invocation(
        self, source: Source, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> str:
        arguments = [self._spell(source, value) for value in args]
        arguments += [f"{key}={self._spell(source, value)}" for key, value in keywords.items()]
        return f"{source.constant(function)}({', '.join(arguments)})"

    def _spell(self, source: Source, value: Any, rely: bool = False) -> str:
        """The program's expression for a value."""
        if isinstance(value, Tensor):
            root = self._rely(source, self._root(value)) if rely else self._root(value)
            shape, stride, shift = tuple(value.shape), value.stride(), value.storage_offset() - root.offset
            if (shape, stride, shift) == (root.shape, root.stride, 0):
                return root.name
            self._rely(source, root)
            offset = f", {root.name}.storage_offset() + {shift}" if shift else ""
            return f"{root.name}.as_strided({shape}, {stride}{offset})"
        if id(value) in self._objects:
            return self._objects[id(value)][1]
        if isinstance(value, tuple | list):
            items = "".join(f"{self._spell(source, item, rely)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            pairs = (f"{self._spell(source, key)}: {self._spell(source, value[key], rely)}" for key in value)
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, _CONSTANTS) and not _has_tensor([value]):
            return source.constant(value)
        raise _Unrecordable

    def _bind(self, source: Source, expression: str, value: Any, foreign: bool) -> None:
        """Give a new value a variable. The program checks that it is like this one, or equal if it is no tensor."""
        name, constant = source.variable(), source.constant
        source.add(f"{name} = {expression}")
        if isinstance(value, Tensor):
            if type(value) is not Tensor or value.layout != torch.strided or value.requires_grad:
                raise _Unrecordable
            if value.is_nested or self._is_known(value):
                raise _Unrecordable
            if foreign:
                source.add(
                    source.check(
                        f"type({name}) is not {constant(Tensor)} or {name}.layout is not {constant(torch.strided)}"
                        f" or {name}.requires_grad or {name}.device != {constant(value.device)}"
                    )
                )
            root = _Root(
                name, value.shape, value.stride(), int(value.storage_offset()), value.dtype, source.add()
            )
            self._know(value, self._rely(source, root) if foreign else root)
        elif isinstance(value, tuple | list):
            if foreign:
                source.add(
                    source.check(f"not isinstance({name}, (tuple, list)) or len({name}) != {len(value)}")
                )
            for position, item in enumerate(value):
                self._bind(source, f"{name}[{position}]", item, foreign)
        elif isinstance(value, _CONSTANTS):
            source.add(
                source.check(f"type({name}) is not {constant(type(value))} or {name} != {constant(value)}")
            )
        else:
            raise _Unrecordable

    def _distinct(self, value: Any, seen: set[int]) -> Any:
        """Tensors are told apart by identity, but two inputs that are one object now may be two in a later run."""
        if isinstance(value, Tensor):
            twice = id(value) in seen or self._is_known(value)
            seen.add(id(value))
            return value.view_as(value) if twice and self._source and value.layout == torch.strided else value
        if type(value) in (tuple, list):
            return type(value)([self._distinct(item, seen) for item in value])
        return value

    @staticmethod
    def _rely(source: Source, root: _Root) -> _Root:
        if not source.lines[root.line]:
            source.lines[root.line] = source.check(
                f"{root.name}.shape != {tuple(root.shape)} or {root.name}.stride() != {root.stride}"
                f" or {root.name}.dtype is not {source.constant(root.dtype)}"
            )
        return root

    def _know(self, tensor: Tensor, root: _Root) -> None:
        """Weakly, so that scratch memory is freed as ever."""
        self._tensors[id(tensor)] = weakref.ref(tensor), root

    def _is_known(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)][0]() is tensor

    def _root(self, tensor: Tensor) -> _Root:
        if not self._is_known(tensor):
            raise _Unrecordable
        return self._tensors[id(tensor)][1]


def _is_view(result: Any, tensor: Tensor) -> bool:
    alike = isinstance(result, Tensor) and result.dtype == tensor.dtype
    return alike and torch._C._is_alias_of(result, tensor)  # type: ignore[attr-defined]


def _has_tensor(values: Sequence[Any]) -> bool:
    return any(
        isinstance(value, Tensor)
        or (isinstance(value, tuple | list) and _has_tensor(value))
        or (isinstance(value, slice) and _has_tensor([value.start, value.stop, value.step]))
        for value in values
    )
