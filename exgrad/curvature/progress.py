"""Cuts many columns into batched passes, and shows progress if they take long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from exgrad.progress import progress_bar

PATIENCE_SECONDS = 3.0
_FEW = 32  # an estimate would take as many


class Progress:
    """Use as a context around all the passes of one exact call, which has ``total`` columns."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._start = total, 0, time.monotonic()
        self._stack = ExitStack()
        self._advance: Callable[[int], None] | None = None

    def __enter__(self) -> "Progress":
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
        elapsed = time.monotonic() - self._start
        remaining = elapsed * (self._total - self._done) / max(1, self._done)
        if self._advance is not None:
            self._advance(columns)
        elif self._total > _FEW and elapsed > PATIENCE_SECONDS / 3 and remaining > PATIENCE_SECONDS:
            description = f"Exact curvature takes {self._total:,} passes; estimate() takes far fewer"
            self._advance = self._stack.enter_context(progress_bar(description, self._total))
            self._advance(self._done)
