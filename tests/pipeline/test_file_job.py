"""An interrupted or killed run resumes to the same files as an uninterrupted run."""

import errno
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import read_files, read_json, render_screens, write_video

import polypsight
from polypsight import Progress, Settings
from polypsight.core.errors import OutputError
from polypsight.pipeline.result_writer import FrameRecordSink

ALL_OUTPUTS = {"masks": True, "probabilities": True, "overlay": True}
FRAME_COUNT = 40
# The polyp appears, three frames are black, and the polyp reappears.
SCREENS = [screen[::2, ::2] for screen, _ in render_screens(FRAME_COUNT)]
SCREENS[21:24] = [np.zeros_like(SCREENS[0])] * 3
FREQUENT_CHECKPOINT_SCRIPT = """
import sys, polypsight, polypsight.pipeline.file_job as file_job
file_job.CHECKPOINT_INTERVAL = 0.02
detector = polypsight.load(threads=2)
detector.warm_up()
print(flush=True)
detector.predict(*sys.argv[1:], polypsight.Settings(masks=True, probabilities=True, overlay=True))
"""


class InterruptingProgress(Progress):
    def __init__(self, frame_count):
        self.remaining_count = frame_count

    def advance(self, detail=""):
        self.remaining_count -= 1
        if not self.remaining_count:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr("polypsight.pipeline.file_job.CHECKPOINT_INTERVAL", 0)


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "clip.mkv", SCREENS, gop_size=10)


def run_until_interrupted(detector, path, output_directory, settings, frame_count):
    with pytest.raises(KeyboardInterrupt):
        detector.predict(path, output_directory, settings, InterruptingProgress(frame_count))


@pytest.mark.parametrize("kind", ["video", "damaged", "sequence", "stills", "stateful"])
def test_interrupted_run_resumes_to_identical_files(detector, clip, tmp_path, kind):
    path, settings = clip, Settings(**ALL_OUTPUTS, sequence=kind == "sequence")
    if kind == "damaged":
        data = bytearray(clip.read_bytes())
        data[len(data) // 3 : len(data) // 3 + 300] = bytes(300)
        clip.write_bytes(data)
        detector = polypsight.load(threads=1)  # threaded error concealment is not deterministic
    elif kind == "stateful":
        polypsight.make_ensemble(["fast"], tmp_path / "model", kalman=True)
        detector = polypsight.load(tmp_path / "model", threads=2)
    elif kind != "video":
        (path := tmp_path / "clip").mkdir()
        for index, screen in enumerate(SCREENS):
            Image.fromarray(screen).save(path / f"{index}.jpg")
        (path / "3.jpg").write_text("not an image")
    (uninterrupted,) = detector.predict(path, tmp_path / "uninterrupted", settings)
    for frame_count in (17, 23, 27):
        run_until_interrupted(detector, path, tmp_path / "interrupted", settings, frame_count)
    (resumed,) = detector.predict(path, tmp_path / "interrupted", settings)
    assert resumed.kept == 27 and resumed.counts.with_polyps > 10
    assert resumed.problems == uninterrupted.problems
    assert read_files(resumed.folder) == read_files(uninterrupted.folder)


def test_randomly_killed_run_resumes_to_identical_files(detector, clip, tmp_path):
    (uninterrupted,) = detector.predict(clip, tmp_path / "uninterrupted", Settings(**ALL_OUTPUTS))
    rng = random.Random(0)
    for _ in range(4):
        command = [sys.executable, "-c", FREQUENT_CHECKPOINT_SCRIPT, clip, tmp_path / "killed"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            time.sleep(rng.uniform(0.1, 0.5) * uninterrupted.seconds)
            process.kill()
    (resumed,) = detector.predict(clip, tmp_path / "killed", Settings(**ALL_OUTPUTS))
    assert read_files(resumed.folder) == read_files(uninterrupted.folder)


def test_full_disk_is_reported_and_the_run_resumes(detector, clip, tmp_path, monkeypatch):
    def write_until_full(self, result, line):
        self._file.write(line if result.frame < 25 else line[:30])
        if result.frame == 25:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OutputError, match="No space left"):
        patch.setattr(FrameRecordSink, "write", write_until_full)
        detector.predict(clip, tmp_path / "full")
    assert read_json(tmp_path / "full/clip/run.json")["status"] == "partial"
    resumed, uninterrupted = (
        detector.predict(clip, tmp_path / name)[0] for name in ("full", "reference")
    )
    assert resumed.kept == 25
    assert read_files(resumed.folder) == read_files(uninterrupted.folder)


@pytest.mark.parametrize("change", ["setting", "model", "input", "checkpoint", "lines", "masks"])
def test_run_restarts_after_any_change(detector, clip, tmp_path, change):
    settings, directory = Settings(masks=True), tmp_path / "out/clip"
    run_until_interrupted(detector, clip, directory.parent, settings, 20)
    if change == "setting":
        settings = Settings(masks=True, temporal=False)
    elif change == "model":
        detector = polypsight.load(threads=2, sensitivity=0.6)
    elif change == "input":
        write_video(clip, SCREENS[::-1])
    elif change == "masks":
        shutil.rmtree(directory / "masks")
    else:
        path = directory / {"checkpoint": ".checkpoint", "lines": "frames.jsonl"}[change]
        path.write_bytes(path.read_bytes()[:2000])
    rerun, fresh = (detector.predict(clip, tmp_path / name, settings)[0] for name in ("out", "new"))
    assert rerun.kept == 0
    assert read_files(rerun.folder) == read_files(fresh.folder)


def test_completed_input_is_skipped_unless_a_file_is_missing(detector, clip, tmp_path):
    first, second = (detector.predict(clip, tmp_path, Settings(overlay=True))[0] for _ in "12")
    assert (first.kept, second.kept, second.counts) == (0, FRAME_COUNT, first.counts)
    Path(first.folder / "overlay.mp4").unlink()
    assert detector.predict(clip, tmp_path, Settings(overlay=True))[0].kept == 0
    assert (first.folder / "overlay.mp4").exists()


def test_concurrent_runs_process_an_input_once(detector, clip, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        outcomes = list(executor.map(lambda _: detector.predict(clip, tmp_path / "out")[0], "12"))
    assert sorted(outcome.kept for outcome in outcomes) == [0, FRAME_COUNT]
    assert read_files(tmp_path / "out") == read_files(
        detector.predict(clip, tmp_path / "one")[0].folder.parent
    )
