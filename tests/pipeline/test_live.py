"""Live sources: a file played in real time, and a real RTSP server on loopback."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import count

import av
import numpy as np
import pytest
from support import read_frame_records, read_json, render_moving_frames, run_command, write_video

from polypsight import InputError, Live, read_findings
from polypsight.media.capture import redact_url

PASSWORD = "s3cretW0rd"
FRAMES = render_moving_frames(50, (320, 256))
SERVER_CONFIG = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: no
hls: no
webrtc: no
srt: no
authInternalUsers:
- {{user: scope, pass: {password}, permissions: [{{action: publish}}, {{action: read}}]}}
paths:
  all_others:
"""


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not shutil.which("mediamtx"):
        pytest.skip("needs mediamtx, an RTSP server (conda-forge has it)")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    directory = tmp_path_factory.mktemp("server")
    (directory / "server.yml").write_text(SERVER_CONFIG.format(port=port, password=PASSWORD))
    with subprocess.Popen(["mediamtx", "server.yml"], cwd=directory) as server:
        try:
            wait_until(lambda: is_listening(port), 20)
            yield f"rtsp://scope:{PASSWORD}@127.0.0.1:{port}/view"
        finally:
            server.kill()


@contextmanager
def publish_stream(address):
    """Publish `FRAMES` in a loop at 25 fps."""
    started, stop_requested = threading.Event(), threading.Event()

    def send_frames():
        with av.open(address, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
            stream = output.add_stream(
                "libx264", 25, {"preset": "ultrafast", "tune": "zerolatency", "g": "10"}
            )
            stream.codec_context.width, stream.codec_context.height = 320, 256
            for index in count():
                frame = av.VideoFrame.from_ndarray(FRAMES[index % len(FRAMES)], "rgb24")
                frame.pts = index
                output.mux(stream.encode(frame))
                started.set()
                if stop_requested.wait(0.04):
                    return

    sender = threading.Thread(target=send_frames)
    sender.start()
    try:
        assert started.wait(20)
        yield
    finally:
        stop_requested.set()
        sender.join()


def test_slow_callback_gets_the_newest_frame_and_drops_are_counted(detector, tmp_path):
    events = []

    def delay_callback(result):
        time.sleep(0.15 * (result.status == "ok"))

    path = write_video(tmp_path / "a.mp4", FRAMES)
    outcome = Live(detector, path, tmp_path, on_event=events.append, on_result=delay_callback).run()
    records = read_frame_records(outcome.folder)
    assert [record["frame"] for record in records] == list(range(50))
    assert records[-1]["status"] == "ok"
    assert (
        outcome.counts.by_status["dropped"]
        == sum(record["status"] == "dropped" for record in records)
        > 25
    )
    assert outcome.is_complete
    assert [(event.event, event.track) for event in events] == [("alert", 1)]
    assert [finding.track for finding in read_findings(outcome.folder)] == [1]


def test_emits_freeze_and_procedure_events(detector, tmp_path):
    events = []

    def handle_event(event):
        events.append(event.event)
        if event.event == "signal_frozen":
            live.new_procedure()

    path = write_video(tmp_path / "a.mp4", [FRAMES[0]] * 16 + [np.roll(FRAMES[0], 9, 1)], rate=5)
    live = Live(detector, path, tmp_path, on_event=handle_event)
    findings = read_findings(live.run().folder)
    assert events == ["alert", "signal_frozen", "procedure", "alert", "signal_back"]
    assert [finding.procedure for finding in findings] == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_reconnects_after_signal_loss_without_leaking_the_password(address, tmp_path):
    def read_events():
        return [
            json.loads(text)["event"] for text in (tmp_path / "stdout").read_text().splitlines()
        ]

    command = [sys.executable, "-m", "polypsight", "live", address, "-o", tmp_path / "out"]
    with (tmp_path / "stdout").open("w") as stdout, (tmp_path / "stderr").open("w") as stderr:
        with publish_stream(address):
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )
            wait_until(lambda: list(tmp_path.glob("out/*/findings/1.jpg")))  # while it still runs
        try:
            wait_until(lambda: "signal_lost" in read_events())
            with publish_stream(address):
                wait_until(lambda: "signal_back" in read_events())
                process.send_signal(signal.SIGINT)
                assert process.wait(30) == 1
        finally:
            process.kill()
    (directory,) = (tmp_path / "out").iterdir()
    assert read_json(directory / "run.json")["cause"] == "the signal was lost 1 time"
    assert "SIGNAL LOST" in (tmp_path / "stderr").read_text()
    gaps = np.diff([record["time"] for record in read_frame_records(directory)])
    assert gaps.min() > 0
    assert gaps.max() > 1.4
    for path in tmp_path.rglob("*"):
        assert PASSWORD.encode() not in bytes(path) + (path.read_bytes() if path.is_file() else b"")


@pytest.mark.parametrize("command", ["live", "predict"])
def test_rejected_login_error_omits_the_password(address, tmp_path, command):
    process = run_command(
        command, address.replace("scope:", "other:"), "-o", tmp_path, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 1
    assert "cannot be opened" in process.stderr
    assert PASSWORD not in process.stdout + process.stderr


@pytest.mark.parametrize("source", ["/dev/video-that-is-absent", "absent.mp4", "ftp://127.0.0.1/a"])
def test_missing_source_raises_input_error(detector, tmp_path, source):
    with pytest.raises(InputError, match=source[:9]):
        Live(detector, source, tmp_path).run()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("RTSP://user:p@ss/w#rd@camera:554/a", "rtsp://camera:554"),
        ("rtsp://camera/user=a&password=b", "rtsp://camera"),
        ("rtsp://camera/a?password=b@c", "rtsp://stream"),
        ("rtsp://[::1]:8554", "rtsp://[::1]:8554"),
        ("rtsp://user:password", "rtsp://stream"),
    ],
)
def test_displayed_address_omits_credentials(source, expected_name):
    assert redact_url(source) == expected_name
