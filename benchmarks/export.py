"""Time `report` and `export`, by command and from Python, on 4 seconds and on an hour.

python benchmarks/export.py [--cpu] [--jobs report coco ...] [--keep DIRECTORY]

The hour is 900 repeats of the synthetic clip, of which 30 keep its polyp as a finding.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import av

import polypsight
from polypsight.exports.export import export_results
from polypsight.formats.documents import write_document
from polypsight.formats.results import FRAMES_NAME, RUN_NAME, serialise_frame, write_findings
from polypsight.media.filesystem import hash_file
from polypsight.media.synthetic import generate_synthetic_frames
from polypsight.media.video_writer import VideoWriter
from polypsight.reports.procedure import write_reports
from polypsight.tracking.findings import FindingAggregator

CLIP_FRAME_COUNT, FPS, REPEAT_COUNT, FINDING_COUNT = 100, 25, 900, 30
# Each job's format, and whether it writes images.
JOBS = {
    "report": ("", True),
    "coco-labels": ("coco", False),
    "cvat-labels": ("cvat-seg", False),
    "mot": ("mot", False),
    "coco": ("coco", True),
    "dataset": ("dataset", True),
    "clips": ("clips", True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--keep", type=Path, help="a directory that caches the inputs")
    options = parser.parse_args()
    read_clock = (lambda: sum(os.times()[:4])) if options.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = options.keep or Path(temporary_directory)
        if not (root / "hour" / RUN_NAME).exists():
            write_hour_results(root, write_short_results(root))
        print(f"{'seconds':<12}{'100 frames':>20}{'90,000 frames':>20}")
        print(" " * 12 + f"{'command':>10}{'Python':>10}" * 2)
        for job in options.jobs:
            print(f"{job:<12}", end="")
            for name in ("short", "hour"):
                for run_job in (run_command, call_api):
                    with tempfile.TemporaryDirectory() as job_directory:
                        start_time = read_clock()
                        run_job(root / name, Path(job_directory) / "out", *JOBS[job])
                        print(f"{read_clock() - start_time:>10.2f}", end="", flush=True)
            print()


def run_command(results: Path, output_directory: Path, format_name: str, images: bool) -> None:
    export = ["export", "-f", format_name, "--images" if images else "--no-images"]
    command = [sys.executable, "-m", "polypsight", *(export if format_name else ["report"])]
    subprocess.run([*command, results, "-o", output_directory], check=True, capture_output=True)


def call_api(results: Path, output_directory: Path, format_name: str, images: bool) -> None:
    if format_name:
        errors = export_results([results], output_directory, format_name, images=images).problems
    else:
        errors = write_reports([results], output_directory).problems
    assert not errors, errors


def write_short_results(root: Path) -> Path:
    root.mkdir(exist_ok=True)
    writer = VideoWriter(root / "short.mp4")
    for index, (image, _) in enumerate(generate_synthetic_frames(CLIP_FRAME_COUNT, 0)):
        writer.write(image, index / FPS)
    writer.close()
    polypsight.load().predict([root / "short.mp4"], root)
    return root / "short"


def write_hour_results(root: Path, short_results: Path) -> None:
    """Saves no best-frame images, so the report must decode them from the recording."""
    video, result_directory, log = root / "hour.mp4", root / "hour", FindingAggregator()
    repeat_video(short_results.with_suffix(".mp4"), video)
    result_directory.mkdir()
    results = list(polypsight.read_frames(short_results))
    with (result_directory / FRAMES_NAME).open("w") as file:
        for frame in range(CLIP_FRAME_COUNT * REPEAT_COUNT):
            repeat_index, index = divmod(frame, CLIP_FRAME_COUNT)
            track, phase = divmod(repeat_index, REPEAT_COUNT // FINDING_COUNT)
            visible_polyps = results[index].polyps[:1] if phase == 15 else ()
            polyps = tuple(
                replace(polyp, track=track + 1, possibly_same_as=()) for polyp in visible_polyps
            )
            position = {"frame": frame, "time": round(frame / FPS, 6)}
            result = replace(results[index], polyps=polyps, alerts=(), **position)
            log.add(result)
            file.write(serialise_frame(result))
    write_findings(result_directory, log.findings.values())
    run = polypsight.read_run(short_results)
    run.input.path, run.input.fingerprint = f"../{video.name}", hash_file(video)
    run.counts.frames = CLIP_FRAME_COUNT * REPEAT_COUNT
    write_document(result_directory / RUN_NAME, run)


def repeat_video(source: Path, target: Path) -> None:
    with av.open(target, "w") as output:
        for repeat_index in range(REPEAT_COUNT):
            with av.open(source) as clip:
                if not repeat_index:
                    stream = output.add_stream_from_template(clip.streams.video[0])
                for packet in (packet for packet in clip.demux() if packet.size):
                    packet.pts += int(repeat_index * CLIP_FRAME_COUNT / FPS / packet.time_base)
                    packet.dts, packet.stream = packet.pts, stream
                    output.mux(packet)


if __name__ == "__main__":
    main()
