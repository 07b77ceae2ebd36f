"""Execution of long jobs: progress reporting, CPU and allocator set-up, ordered parallel map.

Threads suffice because the decoder, OpenCV and ONNX Runtime all release the GIL.
"""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Progress:
    """A progress callback that does nothing. Subclass it to show a bar or to log."""

    def start(self, task: str, total: int | None, done: int = 0) -> None:
        """Begin `task` at `done` units, ending any previous task. `total` is an estimate."""

    def advance(self, detail: str = "") -> None:
        """Record one completed unit. `detail` is a short status text."""

    def note(self, message: str) -> None:
        """Report a `message` that should stay on the screen."""


def count_usable_cpus() -> int:
    """Return the number of logical CPUs that this process may run on."""
    return os.process_cpu_count() or 1


def disable_malloc_trimming() -> None:
    """Make glibc retain freed memory, which avoids page faults on every frame's arrays."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def batch_by_weight[Item](
    items: Iterable[Item], get_weight: Callable[[Item], float]
) -> Generator[list[Item]]:
    """Yield consecutive items in batches, each ending when its total weight reaches 1.

    If `items` raises, the partial batch is yielded before the exception propagates.
    """
    batch, weight = list[Item](), 0.0
    try:
        for item in items:
            batch.append(item)
            if (weight := weight + get_weight(item)) >= 1:
                yield batch
                batch, weight = [], 0.0
    except Exception:
        yield from [batch] if batch else ()
        raise
    yield from [batch] if batch else ()


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result]:
    """Yield `function(item)` in order from `workers` threads, reading up to `2 * workers` ahead.

    If `items` raises, the pending results are yielded before the exception propagates.
    """
    if workers <= 1:
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor  # not needed at start-up

    pending: deque[Future[Result]] = deque()
    executor = ThreadPoolExecutor(workers)
    iterator, iteration_error = iter(items), None
    try:
        while True:
            try:
                item = next(iterator)
            except StopIteration:
                break
            except Exception as error:
                iteration_error = error
                break
            pending.append(executor.submit(function, item))
            while pending and (len(pending) > 2 * workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
    if iteration_error:
        raise iteration_error


def map_with_progress[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int,
    progress: Progress,
    task: str,
) -> list[Result]:
    """Return the results of `map_in_order`, reporting each to `progress` as a unit of `task`."""
    progress.start(task, len(items))
    results = []
    for result in map_in_order(function, items, workers):
        results.append(result)
        progress.advance()
    return results
