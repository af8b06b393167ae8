"""A progress bar on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE_SECONDS = 3.0


@contextmanager
def progress_bar(
    description: str, total: float | None = None, *, enabled: bool = True
) -> Iterator[Callable[..., None]]:
    """Show a bar that goes away when done, and yield `advance(amount=1)`.

    >>> with progress_bar("Training", total=3, enabled=False) as advance:
    ...     advance()
    """
    if not enabled:
        yield lambda amount=1: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    # In a log file a transient bar would leave only a blank line, so keep its last state there.
    with Progress(console=console, transient=console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda amount=1: bar.advance(task, amount)


@contextmanager
def patient_bar(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A `progress_bar` that appears only once it is clear that the work takes long."""
    start, done, shown = time.monotonic(), 0, None

    def advance(amount: int = 1) -> None:
        nonlocal done, shown
        done += amount
        elapsed = time.monotonic() - start
        remaining = elapsed * (1 if total is None else total / max(1, done) - 1)
        if shown:
            shown(amount)
        elif elapsed > PATIENCE_SECONDS / 3 and remaining > PATIENCE_SECONDS:
            shown = stack.enter_context(progress_bar(description, total))
            shown(done)

    with ExitStack() as stack:
        yield advance
