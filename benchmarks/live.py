"""Play a looped clip to `live` in real time, and show whether latency or memory drifts (Linux).

python benchmarks/live.py CLIP.mp4 [--minutes 60] [--slower 1]
"""

import argparse
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from speed import loop_clip

import polypsight

SEGMENT_COUNT = 6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--slower", type=int, default=1, help="divide the clip's frame rate")
    options = parser.parse_args()
    with av.open(options.clip) as container:
        fps = float(container.streams.video[0].average_rate) / options.slower
    rows = []

    def record_result(result):
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        rows.append((time.monotonic() - result.time, result.status == "dropped", peak_mb))

    with TemporaryDirectory() as temporary_directory:
        clip = Path(temporary_directory) / "looped.mp4"
        loop_clip(options.clip, clip, round(60 * options.minutes * fps), options.slower)
        live = polypsight.Live(
            polypsight.load(), clip, Path(temporary_directory) / "out", on_result=record_result
        )
        live.run()
    print(f"{len(rows)} frames at {fps:g} fps")
    print(f"Latency: median {live.delay(0.5)} ms, 95th percentile {live.delay(0.95)} ms")
    segments = np.array_split(np.array(rows), SEGMENT_COUNT)
    for number, (latency, dropped, peak_mb) in enumerate((segment.T for segment in segments), 1):
        drift_ms = 1000 * (np.median(latency) - np.median(segments[0][:, 0]))
        print(
            f"Segment {number}: latency {drift_ms:+.1f} ms relative to the first, "
            f"{dropped.mean():.2%} dropped, peak memory {peak_mb[-1]:.0f} MB"
        )


if __name__ == "__main__":
    main()
