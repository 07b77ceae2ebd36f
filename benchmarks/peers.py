"""Baselines for `speed.py`. Each runs in its own process and prints frames per second.

    python benchmarks/peers.py decode|pvt|yolo-torch|yolo-onnx|yolo-openvino CLIP

The YOLO peers need ultralytics, which is AGPL and so no dependency: see docs/performance.md.
"""

import os
import sys
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def measure_fps(frames, max_count, warmup_count=0):
    """Return the rate of up to `max_count` items of `frames`, after `warmup_count` untimed ones."""
    for _ in range(warmup_count):
        next(frames)
    start_time = time.perf_counter()
    frame_count = sum(1 for _ in zip(range(max_count), frames, strict=False))
    return frame_count / (time.perf_counter() - start_time)


def benchmark_decoding(clip):
    """Time decoding alone, on all cores, with no conversion to RGB."""
    import av

    with av.open(clip) as container:
        codec = container.streams.video[0].codec_context
        codec.thread_type, codec.thread_count = "AUTO", 0
        return measure_fps(container.decode(video=0), sys.maxsize)


def benchmark_pvt(_clip):
    """Time Polyp-PVT's backbone alone, without video decoding or the decoder network."""
    import timm
    import torch

    torch.set_num_threads(CORE_COUNT)
    encoder, image = timm.create_model("pvt_v2_b2").eval(), torch.randn(1, 3, 352, 352)
    with torch.inference_mode():
        return measure_fps((encoder.forward_features(image) for _ in range(99)), 20, warmup_count=3)


def benchmark_yolo(clip, runtime):
    """Time ultralytics' predictor on an untrained YOLO11n-seg at 320 px, excluding start-up."""
    os.chdir(Path(clip).parent)
    os.environ["YOLO_CONFIG_DIR"] = str(Path.cwd())
    import torch
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    model = YOLO("yolo11n-seg.yaml")
    if runtime != "torch":
        # The shape of a letterboxed 16:9 frame, so that no time is spent on padding.
        options = {"simplify": False} if runtime == "onnx" else {}
        model = YOLO(model.export(format=runtime, imgsz=(192, 320), **options), task="segment")
    size = 320 if runtime == "torch" else (192, 320)
    frames = model.predict(clip, imgsz=size, stream=True, verbose=False, device="cpu")
    next(frames)
    fps_values = []
    for thread_count in sorted({1, CORE_COUNT}):  # the faster is reported
        torch.set_num_threads(thread_count)
        fps_values.append(measure_fps(frames, 150, warmup_count=5))
    return max(fps_values)


if __name__ == "__main__":
    name, clip = sys.argv[1:]
    peer, _, runtime = name.partition("-")
    benchmarks = {"decode": benchmark_decoding, "pvt": benchmark_pvt}
    print(benchmark_yolo(clip, runtime) if peer == "yolo" else benchmarks[peer](clip))
