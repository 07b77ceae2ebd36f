"""Files dropped on the page: each is uploaded into the results' root and queued for analysis."""

import filecmp
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from polypsight.core.errors import InputError, LimitError, PolypsightError, format_error
from polypsight.core.execution import Progress
from polypsight.core.limits import MAX_UPLOAD_BYTES
from polypsight.formats.inputs import Settings
from polypsight.pipeline.result_writer import convert_write_errors

if TYPE_CHECKING:
    from polypsight.pipeline.detector import Detector

_UPLOAD_DIRECTORY = "dropped"
_RESERVED_BYTES = 200 * 2**20  # disk space left free for the results
_MAX_STEM_BYTES = 200
_FORBIDDEN_CHARACTERS = re.compile(r'[\x00-\x1f<>:"/\\|?*]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class Job(Progress):
    """One analysis. `state` goes from `waiting` through `running` to `done` or `failed`."""

    def __init__(self, path: Path) -> None:
        self.id, self.path = uuid.uuid4().hex, path
        self.state, self.done = "waiting", 0
        self.total: int | None = None
        self.result_directory: Path | None = None
        self.error: str | None = None
        self.is_cancelled = False

    def start(self, task: str, total: int | None, done: int = 0) -> None:
        self.total, self.done = total, done

    def advance(self, detail: str = "") -> None:
        self.done += 1
        self.raise_if_cancelled()

    def raise_if_cancelled(self) -> None:
        """Raise an `InputError`, which the pipeline records as the cause of a partial run."""
        if self.is_cancelled:
            raise InputError(f"{self.path}: stopped before the end")


class JobQueue:
    """Runs one job at a time, with results under `root`. The first job calls `load_detector`."""

    def __init__(self, root: Path, load_detector: Callable[[], Detector]) -> None:
        self._root, self._load_detector = root, cache(load_detector)
        self._executor = ThreadPoolExecutor(1)
        self.jobs: dict[str, Job] = {}

    @contextmanager
    def receive_upload(self, name: str, size: int) -> Iterator[BinaryIO]:
        """Yield a new file for `size` bytes. On exit it is queued if complete, else deleted."""
        if size > MAX_UPLOAD_BYTES:
            raise LimitError(f"{name}: larger than the limit of {MAX_UPLOAD_BYTES // 2**30} GB")
        with convert_write_errors(self._root):
            if size + _RESERVED_BYTES > shutil.disk_usage(self._root).free:
                raise LimitError(f"{name}: too little disk space to copy; use polypsight predict")
            path, file = self._create_file(_sanitise_file_name(name))
            try:
                with file:
                    yield file
                if path.stat().st_size != size:
                    raise InputError(f"{name}: the upload is incomplete")
            except BaseException:
                path.unlink()
                raise
        job = Job(path)
        self.jobs[job.id] = job
        self._executor.submit(self._run_job, job)

    def dismiss_job(self, job_id: str) -> None:
        """Cancel the job `job_id`, or remove it from `jobs` if it has finished."""
        if job := self.jobs.get(job_id):
            job.is_cancelled = True
            if job.state in ("done", "failed"):
                self.jobs.pop(job_id, None)

    def close(self) -> None:
        """Cancel all jobs. A running one stops at its next frame, with status `partial`."""
        for job in list(self.jobs.values()):
            job.is_cancelled = True
        self._executor.shutdown()

    def _iter_upload_directories(self) -> Iterator[Path]:
        """Yield the upload directory, then numbered subdirectories for names that are in use."""
        yield (directory := self._root / _UPLOAD_DIRECTORY)
        yield from (path for number in count(2) if not (path := directory / str(number)).is_file())

    def _create_file(self, name: str) -> tuple[Path, BinaryIO]:
        for directory in self._iter_upload_directories():
            directory.mkdir(parents=True, exist_ok=True)
            if not (path := directory / name).is_dir():
                with suppress(FileExistsError):
                    return path, path.open("xb")
        raise AssertionError("the iterator of directories is infinite")

    def _deduplicate_upload(self, path: Path) -> Path:
        """Replace `path` by an identical earlier upload, so that its decisions still apply."""
        for directory in self._iter_upload_directories():
            earlier_path = directory / path.name
            if earlier_path == path:
                break
            if earlier_path.is_file() and filecmp.cmp(earlier_path, path, shallow=False):
                path.unlink()
                return earlier_path
        return path

    def _run_job(self, job: Job) -> None:
        job.state, errors = "running", []
        try:
            if job.is_cancelled:
                job.path.unlink()
            job.raise_if_cancelled()
            job.path = self._deduplicate_upload(job.path)
            for outcome in self._load_detector().outcomes([job.path], self._root, Settings(), job):
                job.result_directory = outcome.folder if outcome.counts.frames else None
                errors += outcome.problems
        except PolypsightError as error:
            errors.append(str(error))
        except Exception as error:  # the executor would discard it, so report it to the page
            errors.append(f"the analysis failed: {format_error(error)}")
        job.error = errors[0].removeprefix(f"{job.path}: ") if errors else None
        job.state = "failed" if errors else "done"


def _sanitise_file_name(name: str) -> str:
    """Return a form of `name` that is valid on every file system and allows no path traversal."""
    path = Path(_FORBIDDEN_CHARACTERS.sub("_", name).strip(". ") or "recording")
    suffix = path.suffix if len(path.suffix) < 10 else ""
    stem = path.name.removesuffix(suffix).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return ("_" if _WINDOWS_DEVICE.match(stem) else "") + stem + suffix
