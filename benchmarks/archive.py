"""Stress-test `predict` at the scale of an archive, for docs/archives.md (Linux).

python benchmarks/archive.py CLIP.mp4 [long] [kills] [disk] [damaged] [ray]

`disk` needs `--small-disk DIRECTORY`, on a file system of a few dozen MB, which it fills.
`ray` needs `--ray ADDRESS`, a cluster on this machine's cores.
"""

import argparse
import filecmp
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import cv2
from speed import loop_clip, measure_predict

from polypsight.media.frame_reader import read_video
from polypsight.media.video_writer import VideoWriter

# The command line, with a checkpoint interval so short that some kills interrupt a write.
FREQUENT_CHECKPOINT_SCRIPT = """
import polypsight.cli.app, polypsight.pipeline.file_job
polypsight.pipeline.file_job.CHECKPOINT_INTERVAL = 0.05
polypsight.cli.app.main()
"""


def run_predict(source, output_directory, *flags, timeout=None):
    arguments = ["predict", source, "-o", output_directory, *flags]
    command = [sys.executable, "-c", FREQUENT_CHECKPOINT_SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def write_looped_clip(source, path, frame_count):
    path.parent.mkdir(exist_ok=True)
    loop_clip(str(source), str(path), frame_count)
    return path


def write_small_clip(clip, path, frame_count):
    """Write `frame_count` frames to `path`, looping the first 250 of `clip` at 640x360."""
    writer = VideoWriter(resized_path := path.with_name("small.mp4"))
    for frame in islice(read_video(clip), 250):
        writer.write(cv2.resize(frame.picture.get_rgb(), (640, 360)), frame.time)
    writer.close()
    return write_looped_clip(resized_path, path, frame_count)


def compare_results(first, second):
    """Summarise how two result directories differ.

    Hidden files are ignored, and so is run.json, which holds a relative path to the input.
    """
    paths = {path.relative_to(root) for root in (first, second) for path in root.rglob("[!.]*.*")}
    identical, *others = filecmp.cmpfiles(first, second, paths - {Path("run.json")}, shallow=False)
    return f"{len(identical)} files identical, {sum(map(len, others))} not"


def benchmark_long_recording(options, directory):
    with av.open(options.clip) as container:
        fps = container.streams.video[0].average_rate
    for minutes in (options.minutes / 10, options.minutes):
        frame_count = round(60 * minutes * fps)
        source = write_looped_clip(options.clip, directory / "long.mp4", frame_count)
        seconds, peak_mb = measure_predict(source)
        print(f"{minutes:g} minutes: {frame_count / seconds:.1f} fps, {peak_mb:.0f} MB", flush=True)


def check_resume_after_kills(options, directory):
    """Kill each run after a random timeout. Compare every completed run, then start a new one."""
    source = write_small_clip(options.clip, directory / "a.mp4", 500)
    start_time = time.perf_counter()
    run_predict(source, directory / "reference", "--masks")
    duration, rng, kill_count = time.perf_counter() - start_time, random.Random(0), 0
    while kill_count < options.kills:
        while True:
            timeout = rng.uniform(0.05, 0.45) * duration if kill_count < options.kills else None
            with suppress(subprocess.TimeoutExpired):  # `subprocess.run` kills the child
                run_predict(source, directory / "killed", "--masks", timeout=timeout)
                break
            kill_count += 1
        summary = compare_results(directory / "reference/a", directory / "killed/a")
        print(f"After {kill_count} kills in total: {summary}", flush=True)
        shutil.rmtree(directory / "killed")


def check_resume_after_full_disk(options, directory):
    source = write_small_clip(options.clip, directory / "a.mp4", 250)
    run_predict(source, directory / "reference", "--masks")
    output_size = sum(path.stat().st_size for path in (directory / "reference").rglob("*"))
    for fraction in (0.05, 0.4, 0.9):
        with TemporaryDirectory(dir=options.small_disk) as name:
            filler, output_directory = Path(name) / "filler", Path(name) / "out"
            filler.write_bytes(bytes(shutil.disk_usage(name).free - round(fraction * output_size)))
            failed_run = run_predict(source, output_directory, "--masks")
            filler.unlink()
            run_predict(source, output_directory, "--masks")
            summary = compare_results(directory / "reference/a", output_directory / "a")
            print(f"Exit {failed_run.returncode}: {failed_run.stderr.strip()}")
            print(f"After freeing space: {summary}", flush=True)


def check_corrupt_inputs(options, directory):
    valid = write_small_clip(options.clip, directory / "valid.mp4", 10).read_bytes()
    middle = len(valid) // 2
    overwritten = valid[:middle] + bytes(999) + valid[middle + 999 :]
    corruptions = [b"", b"not a video", valid[:middle], overwritten]
    (input_directory := directory / "inputs").mkdir()
    for index in range(200):
        is_valid = index % 10
        content = valid if is_valid else corruptions[index // 10 % len(corruptions)]
        (input_directory / f"{index}-{'valid' if is_valid else 'corrupt'}.mp4").write_bytes(content)
    process = run_predict(input_directory, directory / "out")
    lines = process.stdout.splitlines()
    summary, *errors = dropwhile(lambda line: "inputs done" not in line, lines)
    corrupt_count = sum("-corrupt" in line for line in errors)
    print(
        f"{summary} Reported {len(errors)}, of which {corrupt_count} were corrupt. "
        f"Exit {process.returncode}."
    )


def benchmark_ray(options, directory):
    clip_count, frame_count = 4, 500
    for index in range(clip_count):
        write_looped_clip(options.clip, directory / f"inputs/{index}.mp4", frame_count)
    for flags in 2 * ([], ["--ray", options.ray]):
        seconds, _ = measure_predict(directory / "inputs", *flags)
        fps = clip_count * frame_count / seconds
        print(f"{'Ray' if flags else 'Local'}: {fps:.1f} fps", flush=True)


SCENARIOS = {
    "long": benchmark_long_recording,
    "kills": check_resume_after_kills,
    "disk": check_resume_after_full_disk,
    "damaged": check_corrupt_inputs,
    "ray": benchmark_ray,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--ray")
    options = parser.parse_args()
    if "disk" in options.scenarios and not options.small_disk:
        parser.error("disk requires --small-disk")
    if "ray" in options.scenarios and not options.ray:
        parser.error("ray requires --ray")
    for name in options.scenarios:
        with TemporaryDirectory() as temporary_directory:
            SCENARIOS[name](options, Path(temporary_directory))


if __name__ == "__main__":
    main()
