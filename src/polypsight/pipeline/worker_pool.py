"""Process many inputs in worker processes, so that a crash or hang affects only one input.

Run as a module, this is the worker: it reads one JSON task per line from standard input, and
writes progress reports and the response as JSON lines.
"""

import faulthandler
import json
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

import cv2
from pydantic import BaseModel, TypeAdapter

from polypsight.core import errors
from polypsight.core.errors import ModelError, PolypsightError
from polypsight.core.execution import Progress, disable_malloc_trimming
from polypsight.formats.card import compute_model_fingerprint
from polypsight.formats.inputs import Input, Settings
from polypsight.formats.results import ModelRecord
from polypsight.inference.loading import load_model, select_device
from polypsight.inference.model import Model
from polypsight.pipeline.file_job import FileJob
from polypsight.pipeline.result_writer import Outcome

WATCHDOG_TIMEOUT = 300.0  # seconds without a frame, after which a worker exits
_REPORT_INTERVAL = 0.5  # seconds
_MAX_ATTEMPTS = 2  # the second resumes from the first one's checkpoint
_MEGABYTE = 10**6
_OUTCOME_ADAPTER = TypeAdapter(Outcome)
ReportCallback = Callable[[dict[str, Any]], None]


class WorkerTask(BaseModel):
    """One input and its job. The paths must be valid on the worker's machine."""

    model_directory: Path
    model_record: ModelRecord
    output_directory: Path
    settings: Settings
    threads: int
    source: Input
    watchdog_timeout: float


class WorkerPool(Protocol):
    """`size` workers, to which several threads submit tasks concurrently."""

    size: int

    def submit_task(self, task_json: str, on_report: ReportCallback) -> str | None:
        """Block until the task ends. Return its JSON response, or None if the worker died."""

    def close(self) -> None:
        """Stop every worker."""


def process_in_pool(
    inputs: Sequence[Input | Outcome],
    create_job: Callable[[Input], FileJob],
    pool: WorkerPool,
    progress: Progress,
) -> Iterator[Outcome]:
    """Yield the outcomes in the order of `inputs`, and close `pool`.

    `progress` counts megabytes, which are faster to determine than frame counts.
    """
    sources = [item for item in inputs if isinstance(item, Input)]
    aggregator = _ProgressAggregator(sources, progress)
    jobs = {source.path: create_job(source) for source in sources}

    def process_source(source: Input, predecessor: Future[Outcome] | None) -> Outcome:
        if predecessor:  # inputs with one label run in order, for deterministic directory names
            predecessor.result()
        job = jobs[source.path]
        task = WorkerTask(
            model_directory=job.model_directory.resolve(),
            model_record=job.model_record,
            output_directory=job.output_directory,
            settings=job.settings,
            threads=job.threads,
            source=source,
            watchdog_timeout=WATCHDOG_TIMEOUT,
        )
        outcome = _submit_with_retry(pool, task, partial(aggregator.handle_report, source))
        aggregator.handle_report(source, {"fraction": 1})
        return outcome

    executor = ThreadPoolExecutor(pool.size)
    futures: dict[Path, Future[Outcome]] = {}
    last_by_label: dict[str, Future[Outcome]] = {}
    try:
        with closing(pool):  # closed first, to end the tasks that the executor's threads await
            for source in sources:
                label = source.label.casefold()
                future = executor.submit(process_source, source, last_by_label.get(label))
                futures[source.path] = last_by_label[label] = future
            for item in inputs:
                yield futures[item.path].result() if isinstance(item, Input) else item
    finally:
        executor.shutdown(cancel_futures=True)


def _submit_with_retry(pool: WorkerPool, task: WorkerTask, on_report: ReportCallback) -> Outcome:
    task_json = _encode_message(task.model_dump())
    for _ in range(_MAX_ATTEMPTS):
        if response_json := pool.submit_task(task_json, on_report):
            response = json.loads(response_json)
            if "error" in response:
                raise getattr(errors, response["kind"], PolypsightError)(response["error"])
            return _OUTCOME_ADAPTER.validate_python(response["outcome"])
    path = task.source.path
    return Outcome(path, problems=[f"{path}: its decoder crashed or hung, twice"])


def _encode_message(message: dict[str, Any]) -> str:
    """Return one JSON line. Unlike pydantic's, it preserves file names with invalid Unicode."""
    return json.dumps(message, default=os.fspath) + "\n"


class _ProgressAggregator:
    """Combines the workers' reports into one progress task, in megabytes."""

    def __init__(self, sources: Sequence[Input], progress: Progress) -> None:
        self._megabytes = {source.path: _measure_megabytes(source) for source in sources}
        self._fractions = dict.fromkeys(self._megabytes, 0.0)
        self._progress, self._lock = progress, threading.Lock()
        self._unreported = 0.5  # megabytes; the offset rounds the total to the nearest
        progress.start(f"{len(sources)} inputs, MB", round(math.fsum(self._megabytes.values())))

    def handle_report(self, source: Input, report: dict[str, object]) -> None:
        with self._lock:
            if isinstance(note := report.get("note"), str):
                self._progress.note(note)
            if isinstance(fraction := report.get("fraction"), float | int):
                increase = fraction - self._fractions[source.path]
                self._unreported += increase * self._megabytes[source.path]
                self._fractions[source.path] = fraction
            while self._unreported >= 1:
                self._unreported -= 1
                self._progress.advance()


def _measure_megabytes(source: Input) -> float:
    with suppress(OSError):
        return sum(path.stat().st_size for path in source.images or [source.path]) / _MEGABYTE
    return 0


class LocalPool:
    """A `WorkerPool` with one subprocess for each submitting thread."""

    def __init__(self, size: int) -> None:
        self.size, self._is_closed, self._lock = size, False, threading.Lock()
        self._processes: dict[int, subprocess.Popen[str]] = {}

    def submit_task(self, task_json: str, on_report: ReportCallback) -> str | None:
        thread_id = threading.get_ident()
        with self._lock:
            if self._is_closed:
                return None
            if thread_id not in self._processes:
                self._processes[thread_id] = start_worker()
            process = self._processes[thread_id]
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):  # the worker died, possibly in the middle of a line
            print(task_json, end="", file=process.stdin, flush=True)
            for line in process.stdout:
                if (message := json.loads(line)).keys() & {"outcome", "error"}:
                    return line
                on_report(message)
        with self._lock:
            if self._processes.pop(thread_id, None):
                _kill_worker(process)
        return None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._processes:
                _kill_worker(self._processes.popitem()[1])


def start_worker() -> subprocess.Popen[str]:
    """Start a worker without `multiprocessing`, which would re-execute the caller's script."""
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _kill_worker(process: subprocess.Popen[str]) -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes, and waits
        pass


# The worker process


def serve_tasks() -> None:
    """Run the tasks from standard input until it is closed."""
    # Messages use a duplicate of standard output, because libraries may print to the original.
    with os.fdopen(os.dup(1), "w", buffering=1) as channel, suppress(KeyboardInterrupt):
        os.dup2(2, 1)

        def send_report(report: dict[str, Any]) -> None:
            channel.write(_encode_message(report))

        for task_json in sys.stdin:
            channel.write(run_task(task_json, send_report))


def run_task(task_json: str, on_report: ReportCallback = lambda _: None) -> str:
    """Run a `WorkerTask`. Return JSON with its `outcome`, or an `error` that affects all tasks."""
    task = WorkerTask.model_validate(json.loads(task_json))
    record, settings = task.model_record, task.settings
    try:
        model = _load_verified_model(task.model_directory, record.fingerprint, record.device)
        model = model.with_stages(model.stages.apply_overrides(settings.tta, settings.crf))
        job = FileJob(
            model, task.model_directory, record, task.output_directory, settings, task.threads
        )
        with closing(_WatchdogProgress(on_report, task.watchdog_timeout)) as progress:
            outcome = job.process_input(task.source, progress)
        return _encode_message({"outcome": _OUTCOME_ADAPTER.dump_python(outcome)})
    except PolypsightError as error:
        return _encode_message({"error": str(error), "kind": type(error).__name__})


@lru_cache(maxsize=2)  # one model for videos, and one for stills
def _load_verified_model(directory: Path, fingerprint: str, device: str) -> Model:
    cv2.setNumThreads(1)
    disable_malloc_trimming()
    if compute_model_fingerprint(directory) != fingerprint:
        raise ModelError(f"{directory}: the model on a worker has a different fingerprint")
    return load_model(directory, device=select_device(device, directory), batched=True)


class _WatchdogProgress(Progress):
    """Sends reports, and exits the process after `timeout` seconds without progress.

    The timer is `faulthandler`'s thread, which does not need the GIL.
    """

    def __init__(self, on_report: ReportCallback, timeout: float) -> None:
        self._on_report, self._timeout = on_report, timeout
        self._done_count, self._total_count, self._next_report_time = 0, 0, 0.0
        self._devnull = Path(os.devnull).open("w")  # noqa: SIM115 - closed in `close`

    def start(self, task: str, total: int | None, done: int = 0) -> None:
        self._done_count, self._total_count = done, total or 0
        self._reset_watchdog()

    def advance(self, detail: str = "") -> None:
        self._done_count += 1
        if time.monotonic() >= self._next_report_time:
            self._reset_watchdog()
            fraction = min(self._done_count / self._total_count, 1) if self._total_count else 0
            self._on_report({"fraction": fraction})

    def note(self, message: str) -> None:
        self._on_report({"note": message})

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._devnull.close()

    def _reset_watchdog(self) -> None:
        self._next_report_time = time.monotonic() + _REPORT_INTERVAL
        faulthandler.dump_traceback_later(self._timeout, file=self._devnull, exit=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the parent process has exited
        serve_tasks()
