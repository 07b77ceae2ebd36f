"""Time `predict` against its baselines, in one run on an otherwise idle machine (Linux or macOS).

python benchmarks/speed.py CLIP.mp4 IMAGE.jpg [--peers PYTHON_WITH_ULTRALYTICS]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import av

import polypsight
from polypsight.media.frame_reader import read_video

PEERS_SCRIPT = Path(__file__).with_name("peers.py")
ACCURATE_FRAME_COUNT = 150


def loop_clip(source, target, frame_count, slowdown=1):
    """Remux `source` repeatedly into `target`, with timestamps multiplied by `slowdown`."""
    with av.open(target, "w") as output:
        stream, written_count, offset = None, 0, 0
        while written_count < frame_count:
            with av.open(source) as original:
                stream = stream or output.add_stream_from_template(original.streams.video[0])
                packets = (packet for packet in original.demux(video=0) if packet.size)
                for packet in itertools.islice(packets, frame_count - written_count):
                    packet.pts = (packet.pts + offset) * slowdown
                    packet.dts = (packet.dts + offset) * slowdown
                    packet.stream, written_count = stream, written_count + 1
                    output.mux(packet)
                offset += original.streams.video[0].duration


def measure_predict(*arguments):
    """Run `predict` with `arguments`. Return seconds from launch to exit, and peak RSS in MB."""
    with TemporaryDirectory() as output_directory:
        command = [
            sys.executable,
            "-m",
            "polypsight",
            "predict",
            *arguments,
            "-o",
            output_directory,
        ]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"failed with wait status {status}: {command}")
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure_peer_fps(python, name, clip):
    """Run the baseline `name` of peers.py on `clip`, under the interpreter `python`."""
    process = subprocess.run([python, PEERS_SCRIPT, name, clip], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{name} failed:\n{process.stderr}")
    return float(process.stdout.split()[-1])


def benchmark_api(clip, image):
    """Print the Python API's throughput on `clip`, and its latency on a frame and on `image`."""
    detector = polypsight.load("fast")
    start_time = time.perf_counter()
    frame_count = sum(1 for _ in detector.video(clip))
    print(f"API, video: {frame_count / (time.perf_counter() - start_time):.0f} fps")
    stream, latencies_ms = detector.stream(), []
    for frame in itertools.islice(read_video(Path(clip)), 250):
        pixels, start_time = frame.picture.get_rgb(), time.perf_counter()
        stream.push(pixels, frame.time)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    median, p95 = statistics.median(latencies_ms), statistics.quantiles(latencies_ms, n=20)[-1]
    print(f"API, pushed frame: median {median:.1f} ms, 95th percentile {p95:.1f} ms")
    start_time = time.perf_counter()
    for _ in range(50):
        detector(image)
    print(f"API, one image from its file: {20 * (time.perf_counter() - start_time):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip")
    parser.add_argument("image")
    parser.add_argument("--frames", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peers", help="a Python interpreter with ultralytics and openvino")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        clip = str(Path(temporary_directory) / "looped.mp4")
        loop_clip(options.clip, clip, options.frames)
        peers = [(sys.executable, "decode"), (sys.executable, "pvt")]
        if options.peers:
            peers += [(options.peers, f"yolo-{name}") for name in ("torch", "onnx", "openvino")]
        short_clip, fps_by_name = str(Path(temporary_directory) / "short.mp4"), defaultdict(list)
        loop_clip(options.clip, short_clip, ACCURATE_FRAME_COUNT)
        # Interleave the runs and compare their maxima, since a shared machine's speed varies.
        for _ in range(options.rounds):
            seconds, peak_mb = measure_predict(clip)
            fps_by_name["predict"].append(options.frames / seconds)
            seconds, _ = measure_predict(short_clip, "--model", "accurate")
            fps_by_name["accurate"].append(ACCURATE_FRAME_COUNT / seconds)
            for python, name in peers:
                fps_by_name[name].append(measure_peer_fps(python, name, clip))
        for name, fps in fps_by_name.items():
            ratio = max(fps_by_name["predict"]) / max(fps)
            print(f"{name}: {min(fps):.1f} to {max(fps):.1f} fps; predict is {ratio:.2f} times it")
        print(f"predict: {peak_mb:.0f} MB")
        for flag in ("--overlay", "--masks", "--no-temporal"):
            seconds, peak_mb = measure_predict(clip, flag)
            print(f"predict {flag}: {options.frames / seconds:.0f} fps, {peak_mb:.0f} MB")
        seconds = statistics.median(
            measure_predict(options.image, "--model", "fast")[0] for _ in range(5)
        )
        print(f"predict, one image: {seconds:.2f} s")
        benchmark_api(clip, options.image)


if __name__ == "__main__":
    main()
