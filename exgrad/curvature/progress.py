"""Cuts many columns into batched passes, and shows progress if they take long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from exgrad.progress import progress_bar

PATIENCE_SECONDS = 3.0
_FEW = 32  # an estimate would take as many


class Progress:
    """Use as a context around all the passes of one call, which has ``total`` columns, or an unknown number.

    Unless ``shown`` decides, the bar appears once it is clear that they take long.
    """

    def __init__(self, total: int | None, description: str = "", shown: bool | None = None) -> None:
        self._total, self._done, self._start = total, 0, time.monotonic()
        self._description = (
            description or f"Exact curvature takes {total:,} passes; estimate() takes far fewer"
        )
        self._shown = shown if description or (total or 0) > _FEW else False
        self._stack = ExitStack()
        self._advance: Callable[[int], None] | None = None

    def __enter__(self) -> "Progress":
        self.skip(0)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def over(self, columns: int, step: int) -> Iterator[range]:
        for start in range(0, columns, step):
            chunk = range(start, min(columns, start + step))
            yield chunk
            self.skip(len(chunk))

    def skip(self, columns: int) -> None:
        """Count these columns as done."""
        self._done += columns
        if self._advance is not None:
            self._advance(columns)
        elif self._takes_long() if self._shown is None else self._shown:
            self._advance = self._stack.enter_context(progress_bar(self._description, self._total))
            self._advance(self._done)

    def _takes_long(self) -> bool:
        elapsed = time.monotonic() - self._start
        remaining = elapsed * (1 if self._total is None else self._total / max(1, self._done) - 1)
        return elapsed > PATIENCE_SECONDS / 3 and remaining > PATIENCE_SECONDS
