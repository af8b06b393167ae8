"""Writes down the torch calls that some code makes, so that a later call can make them again without that code.

Code learns of a tensor only through torch, and so everything that it learned is written down too, as a check. A replay
that passes its checks has thus done just what the code would have done. The code need not know of any of this. If it
uses a tensor or an object that came from elsewhere, such as a NumPy array, there is no recording, and the code runs on.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_REGISTERS = 30_000  # with more, the arithmetic dwarfs what a replay would save
_CONSTANT = type(None) | type(...) | int | float | str | torch.dtype | torch.device | torch.layout | torch.memory_format
_LAYOUT_QUERIES = {  # one check of the layout answers them all
    *("shape", "ndim", "dim", "size", "numel", "__len__", "nbytes", "stride", "is_contiguous"),
    *("dtype", "is_complex", "is_floating_point", "device", "is_cpu", "layout", "requires_grad"),
}
_has_mode = torch._C._is_torch_function_mode_enabled


def one_step(function: Function) -> Function:
    """Like torch's own functions, this one is called anew in every replay, and only its result is looked at."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if _has_mode() and isinstance(recorder := _get_current_function_mode(), Recorder):
            return recorder.look_away(recorder.run_step, function, arguments, {}, True)
        return function(*arguments)

    return cast(Function, call)


class Deviation(Exception):
    """The recorded code would have done something else this time."""


class Step(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[int, ...]  # registers
    output: int
    spent: list[int]  # the registers that no later step reads, which must let go of their memory


class Recording(NamedTuple):
    constants: list[Any]  # the registers that follow the caller's objects, with None for those yet to be filled
    sections: list[tuple[int, list[Step]]]  # the register for a value that is fed in, and the steps that follow
    result: int


class Replay:
    def __init__(self, recording: Recording, objects: Sequence[object] = ()) -> None:
        self._registers, self._result = [*objects, *recording.constants], recording.result
        self._sections = recording.sections[::-1]

    def feed(self, *values: Any) -> None:
        if not self._sections:
            raise Deviation
        registers, read = self._registers, self._registers.__getitem__
        fed, steps = self._sections.pop()
        registers[fed] = values
        try:
            for function, inputs, output, spent in steps:
                registers[output] = function(*map(read, inputs))
                for register in spent:
                    registers[register] = None
        except RuntimeError as error:  # the code itself may know a way round it, or a better message
            raise Deviation from error

    def result(self) -> Any:
        if self._sections:
            raise Deviation
        return self._registers[self._result]


class Recorder(TorchFunctionMode):
    """Call ``feed`` before ``watch``, and again wherever more input arrives.

    ``one_step`` functions may be passed the ``objects``, and instances of ``blank``, which a replay makes anew.
    """

    def __init__(self, objects: Sequence[object] = (), blank: tuple[type, ...] = ()) -> None:
        super().__init__()
        self.is_spoiled = not torch._C._is_torch_function_enabled()
        self._objects, self._given = objects, {id(item): register for register, item in enumerate(objects)}
        self._blank, self._made = blank, dict[object, int]()
        self._tensors = WeakIdKeyDictionary()  # weak, so that scratch memory is freed as ever
        self._registers: list[Any] = [None] * len(objects)
        self._sections: list[tuple[int, list[Step]]] = []
        self._checked: set[object] = set()

    @property
    def is_watching(self) -> bool:
        return _get_current_function_mode() is self

    def watch(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            torch._C._push_on_torch_function_stack(self)
            result = function(*arguments)
            self._leave()
            return result
        except BaseException:
            self.is_spoiled = True
            self._leave()
            raise

    def look_away(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Within ``watch``, for work that the caller of a replay will do itself."""
        was_watching = self._leave()
        try:
            return function(*arguments)
        finally:
            if was_watching:
                torch._C._push_on_torch_function_stack(self)

    def feed(self, *values: Any) -> None:
        self._sections.append((fed := self._keep(None), []))
        self._bind(fed, values, is_foreign=True)

    def finish(self, result: Any) -> Recording | None:
        kept = self._register_of(result)
        if self.is_spoiled:
            return None
        needed = {kept}
        for _, steps in reversed(self._sections):
            for step in reversed(steps):
                step.spent.extend({*step.inputs, step.output} - needed)
                needed.update(step.inputs)
        return Recording(self._registers[len(self._objects) :], self._sections, kept)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self.run_step(func, args, kwargs or {}, func.__name__ == "__get__")

    def run_step(
        self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], is_foreign: bool
    ) -> Any:
        """A *foreign* result is one whose layout does not follow from those of the arguments."""
        was_spoiled, self.is_spoiled = self.is_spoiled, True  # and it stays so after an error that is caught
        result = function(*arguments, **keywords)
        if was_spoiled or len(self._registers) > _MOST_REGISTERS or function is torch._C._set_grad_enabled:
            return result
        self.is_spoiled = False
        if (function.__self__ if function.__name__ == "__get__" else function).__name__ in _LAYOUT_QUERIES and isinstance(arguments[0], Tensor):
            self._check_layout(arguments[0])
            return result
        values = [*arguments, *keywords.values()]
        if keywords:
            function = functools.partial(_with_keywords, function, tuple(keywords))
        given = [self._given.get(id(value), repr(value) if _is_constant(value) else None) for value in values]
        is_fact = None not in given and result is not None and _is_constant(result)  # as a node's setting is
        if not (is_fact and (function, *given) in self._checked):
            self._checked.update([(function, *given)] if is_fact else ())
            self._bind(self._add(function, *map(self._register_of, values)), result, is_foreign)
        return result

    def _leave(self) -> bool:
        if was_watching := self.is_watching:
            torch._C._pop_torch_function_stack()
        return was_watching

    def _register_of(self, value: Any) -> int:
        if isinstance(value, Tensor) and value in self._tensors:
            return cast(int, self._tensors[value])
        if _is_constant(value):
            return self._keep(value)
        if type(value) in (tuple, list):
            return self._add(_gathered, self._keep(type(value)), *map(self._register_of, value))
        if type(value) is dict:
            return self._add(dict, self._register_of(list(value.items())))
        if isinstance(value, self._blank):
            self._made[value] = self._made.get(value) or self._add(type(value))
            return self._made[value]
        self.is_spoiled |= id(value) not in self._given
        return self._given.get(id(value), 0)

    def _bind(self, register: int, value: Any, is_foreign: bool) -> None:
        """Check all that the code can learn of a value without asking torch."""
        if isinstance(value, Tensor) and value in self._tensors:
            self._add(_expect_same, register, self._tensors[value])
        elif isinstance(value, Tensor):
            self._tensors[value] = register
            self.is_spoiled |= value.requires_grad and torch.is_grad_enabled()  # a replay may have another mode
            if is_foreign:
                self._check_layout(value)
        elif _is_constant(value):
            self._add(_expect, register, self._keep(value))
        elif isinstance(value, tuple | list):
            self._add(_expect_length, register, self._keep(len(value)))
            for position, item in enumerate(value):
                self._bind(self._add(itemgetter(position), register), item, is_foreign)
        else:
            self.is_spoiled = True

    def _check_layout(self, tensor: Tensor) -> None:
        if (register := self._register_of(tensor)) not in self._checked:
            self._checked.add(register)
            self.is_spoiled |= (layout := _layout_of(tensor)) is None
            self._add(_expect_layout, register, self._keep(layout))

    def _add(self, function: Callable[..., Any], *inputs: int) -> int:
        self._sections[-1][1].append(Step(function, inputs, output := self._keep(None), []))
        return output

    def _keep(self, constant: Any) -> int:
        self._registers.append(copy.copy(constant) if type(constant) is list else constant)
        return len(self._registers) - 1


def _is_constant(value: Any) -> bool:
    if isinstance(value, slice):
        return _is_constant((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return all(type(item) is not list and _is_constant(item) for item in value)
    return isinstance(value, _CONSTANT)


def _layout_of(value: Any) -> tuple[Any, ...] | None:
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        return None
    return value.shape, value.stride(), value.dtype, value.device, value.requires_grad


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _gathered(kind: type, *items: Any) -> Any:
    return kind(items)


def _expect(value: Any, expected: Any) -> None:
    if type(value) is not type(expected) or value != expected:
        raise Deviation


def _expect_same(value: Any, expected: Tensor) -> None:
    if value is not expected:
        raise Deviation


def _expect_length(value: Any, length: int) -> None:
    if not isinstance(value, tuple | list) or len(value) != length:
        raise Deviation


def _expect_layout(value: Any, layout: tuple[Any, ...]) -> None:
    if _layout_of(value) != layout:
        raise Deviation
