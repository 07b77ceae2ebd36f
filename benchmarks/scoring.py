"""Time the scorer against MONAI on 1080p masks, or measure its memory and use of cores.

    python benchmarks/scoring.py
    python benchmarks/scoring.py --frames 5000 50000     (Linux and macOS)

The masks are synthetic: one lobed polyp of 120 to 700 px, and a prediction with a perturbed
boundary. One prediction in five also has a false positive.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import cv2
import numpy as np

from polypsight.core.execution import count_usable_cpus
from polypsight.metrics.segmentation import (
    DEFAULT_TOLERANCE,
    compute_confusion,
    compute_overlap_scores,
    compute_surface_scores,
)

PAIR_COUNT = 20


def draw_pair(seed, size=(1920, 1080)):
    generator, scale = np.random.default_rng(seed), size[1] / 1080
    angles = np.linspace(0, 2 * np.pi, 200)
    centre, radius = generator.uniform(0.3, 0.7, 2) * size, generator.uniform(60, 350) * scale
    lobes = 1 + 0.15 * np.sin(3 * angles + seed)
    masks = np.zeros((2, size[1], size[0]), np.uint8)
    for mask, error in zip(masks, (0.08, 0), strict=True):
        radii = radius * lobes * (1 + error * np.sin(5 * angles + generator.uniform(0, 6)))
        polygon = centre + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        cv2.fillPoly(mask, [polygon.astype(np.int32)], 255)
    if seed % 5 == 0:
        false_positive_centre = (generator.uniform(0.1, 0.9, 2) * size).astype(int).tolist()
        cv2.circle(masks[0], false_positive_centre, round(40 * scale), 255, cv2.FILLED)
    return masks


def compare_with_monai():
    import torch

    torch.jit.interface = lambda kind: kind  # MONAI 1.6 fails to import without it
    from monai import metrics

    def score_with_polypsight(predicted, truth):
        overlap_scores = compute_overlap_scores(compute_confusion(predicted, truth))
        return overlap_scores | compute_surface_scores(predicted, truth)

    def score_with_monai(predicted, truth):
        """Compute the closest equivalents. MONAI has no average Hausdorff distance."""
        masks = torch.from_numpy(predicted)[None, None], torch.from_numpy(truth)[None, None]
        counts = metrics.get_confusion_matrix(*masks)
        for name in ("precision", "recall", "accuracy"):
            metrics.compute_confusion_matrix_metric(name, counts)
        metrics.compute_iou(*masks)
        metrics.compute_average_surface_distance(*masks, include_background=True, symmetric=True)
        nsd = metrics.compute_surface_dice(*masks, [DEFAULT_TOLERANCE], include_background=True)
        return {"dice": float(metrics.compute_dice(*masks)), "nsd": float(nsd)}

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    pairs = [draw_pair(seed) > 0 for seed in range(PAIR_COUNT)]
    milliseconds, results = {}, {}
    for name, score_pair in (("polypsight", score_with_polypsight), ("MONAI", score_with_monai)):
        score_pair(*pairs[0])
        start = time.process_time()
        results[name] = [score_pair(*pair) for pair in pairs]
        milliseconds[name] = 1000 * (time.process_time() - start) / PAIR_COUNT
        print(f"{name}: {milliseconds[name]:.1f} ms of CPU a 1080p frame, on one thread")
    result_pairs = zip(*results.values(), strict=True)
    difference = max(
        abs(actual[name] - value)
        for actual, expected in result_pairs
        for name, value in expected.items()
    )
    ratio = milliseconds["MONAI"] / milliseconds["polypsight"]
    print(f"{ratio:.1f} times as fast; Dice and NSD differ by {difference:.1e} at most")


def measure_command(frame_count, size):
    """Run `evaluate` on sequences of 250 frames, and print its time, CPU use and peak memory."""
    files = [
        [cv2.imencode(".png", m)[1].tobytes() for m in draw_pair(s, size)]
        for s in range(PAIR_COUNT)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = Path(temporary_directory, "predictions"), Path(temporary_directory, "truth")
        for frame in range(frame_count):
            for directory, content in zip(directories, files[frame % PAIR_COUNT], strict=True):
                path = directory / f"seq{frame // 250}" / f"{frame}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        start = time.perf_counter()
        command = [sys.executable, "-m", "polypsight", "evaluate", *directories, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit("evaluate failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    busy_cores = (usage.ru_utime + usage.ru_stime) / seconds
    print(
        f"{frame_count} frames of {size[0]}x{size[1]}: {seconds:.0f} s, "
        f"{busy_cores:.1f} of {count_usable_cpus()} cores busy, largest process {megabytes:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, nargs="+", help="run `evaluate` on this many frames")
    parser.add_argument("--height", type=int, default=288, help="frame height, at 16:9")
    arguments = parser.parse_args()
    for count in arguments.frames or ():
        measure_command(count, (arguments.height * 16 // 9, arguments.height))
    if not arguments.frames:
        compare_with_monai()
