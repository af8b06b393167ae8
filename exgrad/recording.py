"""Writes down the torch calls that some code makes, so that a later call can make them again without that code.

Code learns of a tensor only through torch, and so everything that it learned is written down too, as a check. A replay
that passes its checks has thus done just what the code would have done. The code need not know of any of this. If it
uses a tensor or an object that came from elsewhere, such as a NumPy array, there is no recording, and the code runs on.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import is_, itemgetter
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_REGISTERS = 30_000  # with more, the arithmetic dwarfs what a replay would save
_CONSTANTS = NoneType, EllipsisType, int, float, str, torch.dtype, torch.device, torch.memory_format
_LAYOUT_QUERIES = {  # every tensor's layout is checked where it arises, or follows from those that were
    *("shape", "ndim", "dim", "size", "numel", "__len__", "nbytes", "stride", "is_contiguous"),
    *("dtype", "is_complex", "is_floating_point", "device", "is_cpu", "layout", "requires_grad"),
}
_UNFORESEEN = {
    "_base",
    "grad",
    "unique",
    "unique_consecutive",
}  # floats whose layout the arguments do not tell
_ANYTHING = object()
_has_mode = torch._C._is_torch_function_mode_enabled


def one_step(function: Function, is_fact: bool = False) -> Function:
    """Like torch's own functions, this one is called anew in every replay, and only its result is looked at."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if _has_mode() and (recorder := Recorder.watching()):
            note = recorder.note_fact if is_fact else recorder.note_call
            return recorder.look_away(recorder.run, function, arguments, keywords, note)
        return function(*arguments, **keywords)

    return cast(Function, call)


def fact(function: Function) -> Function:
    """A step whose result never changes. A replay asks once, at its first ``feed``, where a deviation wastes least."""
    return one_step(function, is_fact=True)


class Deviation(Exception):
    """The recorded code would have done something else this time."""


class Call(NamedTuple):
    function: Any
    arguments: Sequence[Any]
    keywords: tuple[str, ...]  # the names of the last arguments
    result: Any


class Step(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[int, ...]  # registers
    output: int
    spent: list[int]  # the registers that no later step reads, which must let go of their memory
    expected: Any  # the result, if that is a constant


class Recording(NamedTuple):
    """Values live in numbered *registers*, of which the caller's objects take the first."""

    constants: list[Any]  # the other registers, with None for those that steps fill
    sections: list[tuple[int, list[Step]]]  # for each ``feed``, its register and the steps that follow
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
            for function, inputs, output, spent, expected in steps:
                registers[output] = function(*map(read, inputs))
                if expected is not _ANYTHING and not _is_equal(registers[output], expected):
                    raise Deviation
                for register in spent:
                    registers[register] = None
        except RuntimeError as error:  # the code itself may know a way round it, or a better message
            raise Deviation from error

    def result(self) -> Any:
        if self._sections:
            raise Deviation
        return self._registers[self._result]


class Recorder(TorchFunctionMode):
    """Call ``feed`` before ``watch``, and again wherever more input arrives. A *spoiled* one gives no recording.

    The code may use the ``objects``, whose counterparts in a replay must have the same layouts, and instances of
    ``blank``, which a replay makes anew.
    """

    def __init__(self, objects: Sequence[object] = (), blank: tuple[type, ...] = ()) -> None:
        super().__init__()
        self.is_spoiled = not torch._C._is_torch_function_enabled()
        self._objects, self._given = objects, dict[int, int]()
        self._blank, self._made = blank, dict[object, int]()
        self._tensors = WeakIdKeyDictionary()  # weak, so that scratch memory is freed as ever
        self._registers: list[Any] = [None] * len(objects)
        self._sections: list[tuple[int, list[Step]]] = []
        self._steps: list[Step] = []  # those of the latest section
        self._facts: set[object] = set()

    @staticmethod
    def watching() -> Recorder | None:
        """The one that sees this thread's next torch call."""
        return mode if isinstance(mode := _get_current_function_mode(), Recorder) else None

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
        self._steps = []
        self._sections.append((fed := self._keep(None), self._steps))
        self._add(len, fed, expected=len(values))
        for register, item in enumerate(self._objects if len(self._sections) == 1 else ()):
            if not isinstance(item, Tensor):
                self._given[id(item)] = register
            elif (first := self._tensors.setdefault(item, register)) != register:
                self._add(is_, first, register, expected=True)
        for position, value in enumerate(values):
            self._note(itemgetter(position), [fed], value, is_foreseen=False)

    def finish(self, result: Any) -> Recording | None:
        kept = self._register_of(result)
        if self.is_spoiled:
            return None
        needed = {kept, *range(len(self._objects))}
        needed.update(register for register, constant in enumerate(self._registers) if constant is not None)
        for _, steps in reversed(self._sections):
            for step in reversed(steps):
                step.spent.extend({*step.inputs, step.output} - needed)
                needed.update(step.inputs)
        return Recording(self._registers[len(self._objects) :], self._sections, kept)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self.run(func, args, kwargs or {}, self._note_torch_call)

    def run(
        self,
        function: Any,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        note: Callable[[Call], None],
    ) -> Any:
        was_spoiled, self.is_spoiled = self.is_spoiled, True  # and it stays so after an error that is caught
        result = function(*arguments, **keywords)
        if not was_spoiled and len(self._registers) <= _MOST_REGISTERS:
            self.is_spoiled = False
            note(Call(function, [*arguments, *keywords.values()], tuple(keywords), result))
        return result

    def note_call(self, call: Call, is_foreseen: bool = False) -> None:
        function = (
            functools.partial(_with_keywords, call.function, call.keywords)
            if call.keywords
            else call.function
        )
        self._note(function, list(map(self._register_of, call.arguments)), call.result, is_foreseen)

    def note_fact(self, call: Call) -> None:
        if not _is_constant(call.result):
            self.note_call(call)
        elif (question := (call.function, call.keywords, repr(call.arguments))) not in self._facts:
            self._facts.add(question)
            later, self._steps = self._steps, self._sections[0][1]
            self.note_call(call)
            self._steps = later

    def _note_torch_call(self, call: Call) -> None:
        name = (call.function.__self__ if call.function.__name__ == "__get__" else call.function).__name__
        if name in _LAYOUT_QUERIES:
            self._register_of(call.arguments[0])
        else:
            self.is_spoiled = name == "_set_grad_enabled"  # a deviation would leave the mode changed
            self.note_call(call, _is_foreseen(name, call))

    def _leave(self) -> bool:
        if was_watching := self.watching() is self:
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

    def _note(
        self, function: Callable[..., Any], inputs: Sequence[int], value: Any, is_foreseen: bool
    ) -> None:
        """A step, and checks of all that the code can learn of its value without another."""
        if _is_constant(value):
            self._add(function, *inputs, expected=copy.copy(value))
            return
        register = self._add(function, *inputs)
        check: tuple[Any, ...]
        if isinstance(value, Tensor) and value in self._tensors:
            check = True, is_, register, self._tensors[value]
        elif isinstance(value, Tensor):
            self._tensors[value], check = register, (_layout_of(value), _layout_of, register)
            self.is_spoiled |= check[0] is None or (value.requires_grad and torch.is_grad_enabled())
        else:
            check = _length_of(value), _length_of, register
            self.is_spoiled |= check[0] is None
        if not is_foreseen:
            self._add(*check[1:], expected=check[0])
        for position, item in enumerate(value if isinstance(value, tuple | list) else ()):
            self._note(itemgetter(position), [register], item, is_foreseen)

    def _add(self, function: Callable[..., Any], *inputs: int, expected: Any = _ANYTHING) -> int:
        self._steps.append(Step(function, inputs, output := self._keep(None), [], expected))
        return output

    def _keep(self, constant: Any) -> int:
        self._registers.append(copy.copy(constant) if type(constant) is list else constant)
        return len(self._registers) - 1


def _is_equal(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and value == constant


def _is_constant(value: Any) -> bool:
    if isinstance(value, slice):
        return _is_constant((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return all(type(item) is not list and _is_constant(item) for item in value)
    return isinstance(value, _CONSTANTS)


def _is_foreseen(name: str, call: Call) -> bool:
    """Whether the result's layout follows from the arguments'. That of an index, or of what one picks, may not."""
    given, made = (
        [leaf for leaf in tree_leaves(some) if isinstance(leaf, Tensor)]
        for some in (call.arguments, call.result)
    )
    return bool(given) and name not in _UNFORESEEN and all(map(Tensor.is_floating_point, given + made))


def _layout_of(value: Any) -> tuple[Any, ...] | None:
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        return None
    return value.shape, value.stride(), value.dtype, value.device, value.requires_grad


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _gathered(kind: type, *items: Any) -> Any:
    return kind(items)


def _length_of(value: Any) -> int | None:
    return len(value) if isinstance(value, tuple | list) else None
