"""Time the review page in Chromium, on an hour of 1080p H.264 with 90,000 frames of results.

    python benchmarks/review.py [--key-every FRAMES] [--from RECORDING]

Ten seconds are encoded at 4 Mbit/s and repeated, which takes 1.8 GB of temporary space. They come
from the synthetic clip with added noise, or from a recording. Results are synthetic: 120 findings
that cover a fifth of the frames, and a suppressed candidate in a quarter of them.
"""

import argparse
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import cv2
import numpy as np
from playwright.sync_api import sync_playwright

from polypsight.core.frame import Quality
from polypsight.core.geometry import Box, resize_antialiased
from polypsight.core.image import RgbImage
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.field_of_view.detection import detect_field_of_view
from polypsight.formats.inputs import Settings, find_inputs
from polypsight.formats.results import ModelRecord
from polypsight.media.frame_reader import read_video
from polypsight.media.synthetic import generate_synthetic_frames
from polypsight.pipeline.output_directories import create_result_directory
from polypsight.pipeline.result_writer import ResultWriter

FRAME_COUNT, FPS, LOOP_FRAME_COUNT, SIZE = 90_000, 25, 250, (1920, 1080)
SEEK_COUNT = 30
# Milliseconds from a click or a key, or else from the start of loading, until a frame is rendered.
TIMER_SCRIPT = """
let startTime = 0;
window.latencies = [];
for (const type of ["pointerdown", "keydown"]) {
  addEventListener(type, () => (startTime = performance.now()), true);
}
new MutationObserver(([{ target }]) => {
  if (!target.dataset.frame) return;
  requestAnimationFrame(() => latencies.push(performance.now() - startTime));
}).observe(document, { subtree: true, attributeFilter: ["data-frame"] });
"""


def generate_frames(recording):
    if recording:
        images = (frame.picture.get_rgb() for frame in read_video(recording))
        yield from (
            resize_antialiased(pixels, SIZE) for pixels in islice(cycle(images), LOOP_FRAME_COUNT)
        )
        return
    noise = np.random.default_rng(0).integers(
        0, 12, (SIZE[1] + LOOP_FRAME_COUNT, SIZE[0], 3), np.uint8
    )
    for index, (pixels, _) in enumerate(generate_synthetic_frames(LOOP_FRAME_COUNT)):
        yield cv2.subtract(
            resize_antialiased(pixels, SIZE), noise[7 * index % LOOP_FRAME_COUNT :][: SIZE[1]]
        )


def write_hour_video(path, recording, keyframe_interval):
    options = {
        "preset": "superfast",
        "x264-params": f"keyint={keyframe_interval}:scenecut=0:bitrate=4000",
    }
    with av.open(str(loop_path := path.with_name("loop.mp4")), "w") as container:
        stream = container.add_stream("libx264", FPS, options)
        stream.width, stream.height = SIZE
        for pixels in generate_frames(recording):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    with av.open(str(loop_path)) as loop, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(loop.streams.video[0])
        for start in range(0, FRAME_COUNT, LOOP_FRAME_COUNT):
            loop.seek(0)
            for packet in filter(lambda packet: packet.size, loop.demux()):
                shift = round(start / FPS / packet.time_base)
                packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                packet.stream = stream
                container.mux(packet)


def write_results(path, output_directory):
    source, image = find_inputs(path)[0], RgbImage(next(read_video(path)).picture.get_rgb())
    field_of_view, model = (
        detect_field_of_view(image),
        ModelRecord(name="synthetic", fingerprint=""),
    )
    polygon = cv2.ellipse2Poly((1260, 540), (170, 140), 0, 0, 360, 6)
    box = Box(*cv2.boundingRect(polygon))
    result_directory = create_result_directory(output_directory, source)
    writer = ResultWriter(result_directory, source, source.compute_fingerprint(), model, Settings())
    with writer.open_sinks(1):
        for index in range(FRAME_COUNT):
            result = FrameResult(
                index, time=index / FPS, size=SIZE, view=field_of_view, picture=image
            )
            result.quality = Quality.BLURRED if index % 90 < 9 else Quality.USABLE
            result.clarity = 0.5
            track, phase = index // 750 + 1, index % 750
            if 300 <= phase < 450:
                score = 0.95 if phase == 300 + 37 * track % 150 else 0.9
                result.polyps = (Polyp(box, score, polygon, track, None, 0.7),)
            if index % 40 < 10:
                result.candidates = (Polyp(box, 0.2, polygon, reason="low_score"),)
            writer.write(*writer.render(result))
    writer.finish(None)


@contextmanager
def run_server(output_directory):
    command = [sys.executable, "-m", "polypsight", "review", str(output_directory)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process.stdout.readline().decode().strip()
        finally:
            process.terminate()


def measure_latency(page, action, *arguments):
    page.evaluate("latencies.length = 0")
    action(*arguments)
    page.wait_for_function("() => latencies.length", polling=50, timeout=120_000)
    return page.evaluate("latencies[0]")


def measure_interactions(page, address):
    page.add_init_script(TIMER_SCRIPT)
    page.goto(address)
    link = page.get_by_role("link", name="hour.mp4")
    link.hover()  # the list reads no frames, so the server's cache is still cold
    yield "First open, to cards and picture", [measure_latency(page, link.click)]
    timeline, rng = page.locator("#track").bounding_box(), random.Random(0)
    x_positions = [timeline["x"] + x for x in rng.sample(range(int(timeline["width"])), SEEK_COUNT)]
    y = timeline["y"] + 9
    latencies = [measure_latency(page, page.mouse.click, x, y) for x in x_positions]
    yield "Click on the timeline", latencies
    cards = [page.locator(".card img").nth(index) for index in rng.sample(range(60), SEEK_COUNT)]
    measure_latency(page, page.mouse.click, timeline["x"] + 3, y)  # to the first page of cards
    yield "Click on a card", [measure_latency(page, card.click) for card in cards]
    latencies = []
    for _ in range(SEEK_COUNT // 2):
        time.sleep(0.5)  # the user inspects the finding
        latencies.append(measure_latency(page, page.keyboard.press, "a"))
    yield "Accept, to the next finding", latencies
    yield "Reload", [measure_latency(page, page.reload)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--key-every", type=int, default=25, help="frames between key frames")
    parser.add_argument("--from", dest="recording", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        video = Path(temporary_directory) / "hour.mp4"
        output_directory = video.with_name("out")
        write_hour_video(video, arguments.recording, arguments.key_every)
        write_results(video, output_directory)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 700})
        with run_server(output_directory) as address:
            for name, latencies in measure_interactions(page, address):
                median, worst = np.median(latencies), max(latencies)
                print(f"{name:34} median {median:5.0f} ms, worst {worst:5.0f} ms")
        page.close()


if __name__ == "__main__":
    main()
