"""A straight-line program: a generator that is sent its inputs, and checks all that its recording relied on."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

Run: TypeAlias = Generator[Any, Any, None]
Program: TypeAlias = Callable[[], Run]
_VARIABLE = re.compile(r"\bv\d+\b")


class Deviation(Exception):
    """This call differs from the recorded one, and has to take the ordinary path."""


class Source:
    """The text of a program. It holds only names made here; every value is passed in as a constant."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, Any] = {"Deviation": Deviation}
        self._variables = 0

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def add(self, line: str = "") -> int:
        self.lines.append(line)
        return len(self.lines) - 1

    @staticmethod
    def check(difference: str) -> str:
        return f"if {difference}: raise Deviation"

    def compile(self) -> Program:
        """Each variable is dropped after its last use, so the program holds no more memory than the code did."""
        body, live = [], set[str]()
        for line in filter(None, reversed(self.lines)):
            if last := set(_VARIABLE.findall(line)) - live:
                body.append(f"del {', '.join(last)}")
                live |= last
            body.append(line)
        namespace = dict(self._constants)
        text = "\n    ".join(["def program():", *reversed(body)])
        exec(compile(text, "<exgrad recording>", "exec"), namespace)
        program: Program = namespace["program"]
        return program
