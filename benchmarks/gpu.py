"""Time prediction on a GPU, and compare its maps with the CPU's, for docs/performance.md.

python benchmarks/gpu.py CLIP.mp4 [--model fast]...
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from speed import loop_clip, measure_predict

import polypsight
from polypsight.core.execution import map_in_order
from polypsight.core.frame import Frame
from polypsight.core.geometry import Box, FieldOfView
from polypsight.core.image import RgbImage
from polypsight.field_of_view.detection import detect_field_of_view
from polypsight.inference.loading import load_model
from polypsight.inference.model import Stages
from polypsight.media.frame_reader import read_video

THREADS, SECONDS = 3, 2


def measure_throughput(model, frames):
    """Return frames per second, from decoded pixels in host memory to maps in host memory."""
    batch = list(islice(cycle(frames), model.batch_size))
    run_batch = partial(model.run_network, memory=None, required_output="probability")

    def measure_rate(batch_count):
        started = time.perf_counter()
        frame_count = sum(map(len, map_in_order(run_batch, [batch] * batch_count, THREADS)))
        return frame_count / (time.perf_counter() - started)

    measure_rate(2 * THREADS)  # warm-up, which allocates memory
    return measure_rate(round(SECONDS * measure_rate(2 * THREADS) / len(batch)))


def predict_masks(model, frames):
    outputs = model.run_network(frames, None, "probability")
    return np.array([output.arrays["probability"] > 0.5 for output in outputs])


def benchmark_model(name, clip):
    detector = polypsight.load(name, device="cuda")
    gpu_model = load_model(detector.folder, device="cuda", batched=True).with_stages(Stages())
    cpu_model = load_model(detector.folder, threads=detector.threads).with_stages(Stages())
    decoded = islice(read_video(clip), 0, 250, 8)
    planar = [replace(frame, view=detect_field_of_view(frame.picture)) for frame in decoded]
    view = FieldOfView(Box(0, 0, 720, 576), ())
    rgb = [
        Frame(0, RgbImage(frame.picture.crop(frame.view.box, view.box[2:])), view=view)
        for frame in planar
    ]
    for layout, frames in (("the clip's own planes", planar), ("720x576 RGB", rgb)):
        rate = measure_throughput(gpu_model, frames)
        print(f"{name}, decoded frames, {layout}: {rate:.0f} fps", flush=True)
    differs = predict_masks(gpu_model, planar[::4]) != predict_masks(cpu_model, planar[::4])
    print(f"{name}: {differs.mean():.3%} of pixels differ from the CPU's")
    stream, latencies = detector.stream(), []
    for frame in rgb * 3:
        started = time.perf_counter()
        stream.push(frame.picture.pixels)
        latencies.append(1000 * (time.perf_counter() - started))
    print(f"{name}, a pushed frame: median {statistics.median(latencies):.1f} ms", flush=True)


def benchmark_predict_command(name, clip, frame_count, recording_count):
    with TemporaryDirectory() as directory:
        paths = [str(Path(directory) / f"{number}.mp4") for number in range(recording_count)]
        for path in paths:
            loop_clip(str(clip), path, frame_count)
        for inputs in (paths[:1], paths):
            seconds, _ = measure_predict(*inputs, "--model", name, "--device", "cuda")
            rate = len(inputs) * frame_count / seconds
            print(
                f"{name}, predict, {len(inputs)} x {frame_count} frames: {rate:.0f} fps", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--model", action="append")
    parser.add_argument("--frames", type=int, default=3000, help="0 skips the whole command")
    parser.add_argument("--recordings", type=int, default=8)
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    for name in options.model or ("fast", "accurate"):
        benchmark_model(name, options.clip)
        if options.frames:
            benchmark_predict_command(name, options.clip, options.frames, options.recordings)
