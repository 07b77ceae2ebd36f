"""Tests of the live page and its endpoints."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from review.client import Client, wait_until
from review.scenes import (
    VIEW,
    create_white_pixel_detector,
    draw_screen,
    get_drifting_box,
    write_scene,
)
from support import read_json

from polypsight.core.geometry import FieldOfView
from polypsight.core.image import RgbImage
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.pipeline.live import Live, LiveEvent
from polypsight.review.server import serve_live

RECORD_TONES_SCRIPT = """
window.tones = [];
OscillatorNode.prototype.start = function () { tones.push(this.frequency.value); };
OscillatorNode.prototype.stop = () => {};
"""


def build_result(frame, track=None, procedure=1):
    box = track and get_drifting_box(frame, {track: [frame]})
    return FrameResult(
        frame,
        time=frame / 25,
        polyps=(Polyp(box, 0.9, track=track),) if track else (),
        alerts=(track,) if track else (),
        procedure=procedure,
        size=(320, 192),
        view=FieldOfView(VIEW, Polyp(VIEW, 1).polygon),
        picture=RgbImage(draw_screen(box)),
    )


@pytest.fixture
def long_video(tmp_path):
    """A two-minute video with a polyp in every frame."""
    return write_scene(
        tmp_path / "scope.mp4", lambda index: get_drifting_box(5 + index % 10), 600, rate=5
    )


def test_page_displays_and_stops_live_run(long_video, output_directory, page):
    session = Live(create_white_pixel_detector(), long_video, output_directory)
    with serve_live(session) as url, ThreadPoolExecutor(1) as pool:
        page.goto(url)
        expect(page.locator("#warning")).to_contain_text("Waiting")
        future = pool.submit(session.run)
        try:
            expect(page.locator(".card img").first).to_be_visible()
            expect(page.locator("#stage")).to_have_attribute("data-frame", re.compile(r"\d"))
            page.get_by_role("button", name="New procedure").dblclick()
            expect(page.locator("#metadata")).to_contain_text("Procedure 2")
            page.get_by_role("button", name="Stop").dblclick()
            summary = future.result(60)
        finally:
            session.stop()
    assert read_json(summary.folder / "run.json")["cause"] == "stopped before the end of the file"
    # The page must clear the stale frame, whether or not it received the final packet.
    expect(page.locator("#stage")).to_have_attribute("data-frame", "")
    expect(page.locator("#warning")).to_be_visible()


def test_page_shows_findings_plays_tones_and_reports_signal_loss(clip, output_directory, page):
    received_results = []
    session = Live(
        create_white_pixel_detector(), clip, output_directory, on_result=received_results.append
    )
    page.add_init_script(RECORD_TONES_SCRIPT)
    canvas, titles = page.locator("#stage"), page.locator(".card h3")
    with serve_live(session) as url:
        page.goto(url)
        expect(page.locator("#warning")).to_contain_text("Waiting")
        session.on_result(build_result(0, track=1))
        expect(titles).to_have_text(["#1"])
        expect(page.locator(".card img")).to_have_js_property("naturalWidth", VIEW.width)
        assert page.evaluate("tones") == []

        page.get_by_role("button", name="Sound").click()  # enabling sound plays the alert tone once
        session.on_result(build_result(1, track=2))
        expect(titles).to_have_text(["#2", "#1"])
        session.on_event(LiveEvent("signal_lost", 1, 0.04, 1))
        expect(page.locator("#warning")).to_contain_text("Signal lost")
        expect(canvas).to_have_attribute("data-frame", "")
        assert page.evaluate("tones") == [880, 880, 330]

        session.on_event(LiveEvent("signal_back", 2, 0.08, 2))
        session.on_result(build_result(2, procedure=2))
        expect(canvas).to_have_attribute("data-frame", "2")
        expect(titles).to_have_count(0)  # a new procedure clears the findings
        expect(page.locator("#warning")).to_be_hidden()
    assert [received.frame for received in received_results] == [0, 1, 2]


def test_slow_client_gets_newest_frame_and_all_findings(clip, output_directory):
    session = Live(create_white_pixel_detector(), clip, output_directory)
    with serve_live(session) as url:
        for frame in range(8):
            session.on_result(build_result(frame, track=frame + 1))
        client = Client(url)
        (packet,) = client.send_request("/api/live/after/0").decode_packets()
        assert (packet["result"]["frame"], len(packet["findings"])) == (7, 8)
        thumbnails = [
            client.send_request(f"/api/live/picture/{track}").decode_image() for track in (1, 8)
        ]
        assert {image.shape[1::-1] for image in (packet["picture"], *thumbnails)} == {VIEW[2:]}


def test_live_command_serves_page(long_video, output_directory):
    command = [sys.executable, "-m", "polypsight", "live", long_video, "-o", output_directory]
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--page"], **pipes) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Watch at"))
            client = Client(line.split()[-1])
            wait_until(
                lambda: "result" in client.send_request("/api/live/after/0").decode_packets()[0]
            )
            assert client.send_request("/api/live/stop", "POST").status == 204
            assert "stopped before the end" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
