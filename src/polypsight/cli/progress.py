"""Progress on standard error: a bar in a terminal, and periodic lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from polypsight.core.execution import Progress

if TYPE_CHECKING:
    import rich.progress

_LOG_INTERVAL = 30.0  # seconds


class ConsoleProgress(Progress):
    """A context manager, which clears the bar on exit."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._task, self._completed = "", 0
        self._total: int | None = None
        self._log_time = time.monotonic()
        self._start_time, self._initial_count = self._log_time, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear_bar()

    def start(self, task: str, total: int | None, done: int = 0) -> None:
        self._clear_bar()
        self._task, self._total, self._completed = task, total, done
        self._start_time, self._initial_count = time.monotonic(), done
        if sys.stderr.isatty() and total != 1:
            self._bar = _create_bar()
            self._bar.add_task(task, total=total, completed=done, detail="")
            self._bar.start()

    def advance(self, detail: str = "") -> None:
        self._completed += 1
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._completed, detail=detail)
        elif time.monotonic() - self._log_time > _LOG_INTERVAL:
            self._log_time = time.monotonic()
            line = f"{self._task}: {self._completed} of {self._total or '?'} {detail}".rstrip()
            step_time = (self._log_time - self._start_time) / (
                self._completed - self._initial_count
            )
            eta = step_time * ((self._total or 0) - self._completed)
            self.note(f"{line}, about {timedelta(seconds=round(eta))} left" if eta > 0 else line)

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    @contextmanager
    def pause_bar(self) -> Iterator[None]:
        """Hide the bar while the block prints to standard output."""
        if self._bar:
            self._bar.stop()
        yield
        if self._bar:
            self._bar.start()

    def _clear_bar(self) -> None:
        """Remove the bar from the terminal."""
        if self._bar:
            self._bar.stop()
            self._bar = None


def _create_bar() -> rich.progress.Progress:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    )
