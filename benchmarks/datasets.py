"""Time reading a 1080p mask and listing a large dataset.

python benchmarks/datasets.py [--frames 50000] [--cpu]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from polypsight.datasets.loading import load_samples
from polypsight.datasets.manifest import write_manifest
from polypsight.datasets.masks import detect_encoding, read_mask
from polypsight.media.images import write_image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=50_000)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter

    def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
        start = clock()
        for _ in range(repeat_count):
            function()
        return (clock() - start) / repeat_count

    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        grey = cv2.circle(np.zeros((1080, 1920), np.uint8), (900, 500), 250, (255,), cv2.FILLED)
        red = np.dstack([grey, grey * 0, grey * 0])
        masks = {"0-255.png": grey, "0-1.png": grey // 255, "red.png": red, "grey.jpg": grey}
        for name, pixels in masks.items():
            write_image(root / name, pixels)
            read_once = partial(read_mask, root / name, detect_encoding([root / name]))
            print(f"1080p mask, {name}: {1000 * measure_seconds(read_once, 20):.1f} ms")
        # Listing decodes no image, so empty files are sufficient.
        for frame in range(options.frames):
            for kind in ("images", "masks"):
                directory = root / "set" / kind / f"video{frame // 50}"
                directory.mkdir(parents=True, exist_ok=True)
                (directory / f"{frame % 50}.png").touch()
        samples = []
        seconds = measure_seconds(lambda: samples.extend(load_samples(root / "set")))
        print(f"{len(samples)} frames in directories: {seconds:.1f} s")
        write_manifest(root / "list.csv", samples)
        seconds = measure_seconds(lambda: load_samples(root / "list.csv"))
        print(f"{len(samples)} frames in a manifest: {seconds:.1f} s")


if __name__ == "__main__":
    main()
