"""Local and Ray worker pools, including inputs that crash or hang their worker."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import read_files, render_moving_frames, run_command, write_video

import polypsight

# A worker whose decoder crashes on one file, hangs on another, and crashes once on a third.
FAULTY_WORKER_SCRIPT = """
import os, time, polypsight.media.frame_reader as video
import polypsight.pipeline.worker_pool as worker_pool
read_original = video.read_video
def read_with_faults(path, threads):
    for frame in read_original(path, threads):
        is_first_try = path.stem == "once" and not path.with_suffix(".died").exists()
        if frame.index == 2 and (is_first_try or path.stem == "crash"):
            path.with_suffix(".died").touch()
            os._exit(139)
        time.sleep(1000 * (path.stem == "hang"))
        yield frame
video.read_video = read_with_faults
worker_pool.serve_tasks()
"""


def write_video_tree(directory, names, frame_count=5):
    for name in names:
        (directory / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(directory / "tree" / name, render_moving_frames(frame_count))
    return directory / "tree"


def test_pool_writes_the_same_files_as_serial_runs(detector, tmp_path):
    tree = write_video_tree(tmp_path, ["a.avi", "a.mp4", "ward/\u0416 b.mkv"])
    (tree / "empty.mp4").touch()
    process = run_command("predict", "tree", "-o", "parallel", "--threads", 4, cwd=tmp_path)
    assert process.returncode == 1
    *_, summary_line, failure_line = process.stdout.splitlines()
    assert summary_line == "3 of 4 inputs done in full."
    assert failure_line.split()[:3] == ["failed", "0", "frames"] and "empty.mp4" in failure_line
    for name in ("a.avi", "a.mp4", "empty.mp4", "ward"):
        detector.predict(tree / name, tmp_path / "serial")
    assert list(read_files(tmp_path / "serial").values()) == list(
        read_files(tmp_path / "parallel").values()
    )
    rerun = run_command("predict", "tree", "-o", "parallel", cwd=tmp_path)
    assert rerun.stdout.count("done earlier") == 3


def test_crash_or_hang_affects_only_its_input(tmp_path, monkeypatch):
    def start_worker():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", FAULTY_WORKER_SCRIPT], text=True, **pipes)

    monkeypatch.setattr("polypsight.pipeline.worker_pool.start_worker", start_worker)
    monkeypatch.setattr("polypsight.pipeline.worker_pool.WATCHDOG_TIMEOUT", 5)
    tree = write_video_tree(tmp_path, ["crash.mp4", "hang.mp4", "once.mp4", "valid.mp4"])
    crash, hang, once, valid = polypsight.load(threads=4).predict(tree, tmp_path / "out")
    assert "crashed or hung" in crash.problems[0] and "crashed or hung" in hang.problems[0]
    assert once.is_complete and valid.is_complete and (tree / "once.died").exists()
    assert polypsight.read_run(tmp_path / "out/crash").status == "partial"


@pytest.fixture
def cluster(monkeypatch):
    """The address of a cluster on loopback, and the session ID of its processes."""
    pytest.importorskip("ray", reason="needs the ray extra")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=2"]
    command += ["--node-ip-address=127.0.0.1", f"--port={port}", "--disable-usage-stats"]
    command += ["--include-dashboard=false", "--object-store-memory=100000000"]
    capture_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or Ray leaves loopback
    with subprocess.Popen(command, start_new_session=True, **capture_options) as head:
        try:
            assert any("Ray runtime started" in line for line in head.stdout)
            yield f"127.0.0.1:{port}", head.pid
        finally:
            os.killpg(head.pid, signal.SIGKILL)


def wait_for_open_file(path, session_id):
    """Wait until a process of `session_id` has `path` open, and return its PID."""
    for _ in range(3000):
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # the process has exited
                is_in_session = os.getsid(int(process.name)) == session_id
                if is_in_session and path in map(Path.readlink, process.glob("fd/*")):
                    return int(process.name)
        time.sleep(0.02)
    raise AssertionError(f"no process opened {path}")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_ray_writes_the_same_files_after_a_worker_is_killed(detector, cluster, tmp_path):
    address, session_id = cluster
    tree = write_video_tree(tmp_path, ["a.mp4", "b.mp4"], frame_count=100)
    command = [sys.executable, "-m", "polypsight", "predict", "tree", "-o", "ray", "--ray", address]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        os.kill(wait_for_open_file(tmp_path / "ray/a/frames.jsonl", session_id), signal.SIGKILL)
    assert process.returncode == 0
    detector.predict(tree, tmp_path / "local")
    assert read_files(tmp_path / "ray") == read_files(tmp_path / "local")
