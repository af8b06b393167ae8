"""When to record, and when to stop trusting a recording."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from exgrad.recording.program import Deviation, Program, Run
from exgrad.recording.recorder import Recorder

Notes = TypeVar("Notes")
Result = TypeVar("Result")
_BACK_OFF = 8


class Memo(Generic[Notes]):
    """The recording of one piece of code for one key, with its caller's notes on it."""

    def __init__(self, wait: int = 1) -> None:
        """``wait`` ordinary calls come first. One is enough to keep planning out of the recorder's sight."""
        self._recorded: tuple[Program, Notes] | None = None
        self._wait = wait
        self._calls = 0

    def start(self) -> tuple[Run, Notes] | None:
        """A run of the program that waits for its first input, if there is a program."""
        self._calls += 1
        if (recorded := self._recorded) is None:
            return None
        run = recorded[0]()
        next(run)
        return run, recorded[1]

    @property
    def is_due(self) -> bool:
        return self._recorded is None and self._calls > self._wait

    def keep(self, program: Program | None, notes: Notes) -> None:
        self._calls = 0
        if program is None:
            self._wait *= _BACK_OFF
        else:
            self._recorded = program, notes

    def drop(self) -> None:
        """After a deviation. The fewer calls the program served, the longer until another is recorded."""
        self._recorded, self._wait, self._calls = None, max(1, self._wait * _BACK_OFF - self._calls), 0

    def call(
        self: Memo[None], function: Callable[[list[Tensor]], Result], inputs: Sequence[Tensor]
    ) -> Result:
        """``function(inputs)``. After a ``Deviation``, it is as if the function had been stopped halfway."""
        if started := self.start():
            try:
                result: Any = started[0].send(inputs)
            except Deviation:
                self.drop()
                raise
        elif self.is_due:
            recorder = Recorder()
            taken = recorder.take(list(inputs))
            with recorder:
                result = function(taken)
            self.keep(recorder.finish(result), None)
        else:
            result = function(list(inputs))
        return result  # type: ignore[no-any-return]
