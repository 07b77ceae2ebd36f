"""Time every feature, by command and from Python, at a base size and at ten times that size.

python benchmarks/everything.py CLIP.mp4 DATASET [--only JOB...] [--scale 1]

DATASET provides the stills and their masks. A command is timed from launch to exit, and a call with
its libraries already imported.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

import cv2
from speed import loop_clip

import polypsight
from polypsight.datasets.audit import audit_dataset
from polypsight.datasets.loading import load_samples
from polypsight.media.frame_reader import read_video
from polypsight.media.video_writer import VideoWriter
from polypsight.review.server import serve_review
from polypsight.training.options import TrainingOptions
from polypsight.training.run import train

COMMAND = (sys.executable, "-m", "polypsight")
SIZE_432P, SIZE_4K = (768, 432), (3840, 2160)


@dataclass
class Inputs:
    """Benchmark inputs, created in `directory` on first use, outside the timed section."""

    clip: Path
    dataset: Path
    directory: Path

    @cached_property
    def samples(self):
        return [sample for sample in load_samples(self.dataset) if isinstance(sample.mask, Path)]

    def get_video(self, frame_count, size=None):
        source = self.directory / "{}x{}.mp4".format(*size) if size else self.clip
        if not source.exists():
            writer = VideoWriter(source)
            for frame in islice(read_video(self.clip), 30):
                writer.write(cv2.resize(frame.picture.get_rgb(), size), frame.time)
            writer.close()
        if not (path := self.directory / f"{source.stem}-{frame_count}.mp4").exists():
            loop_clip(str(source), str(path), frame_count)
        return path

    def get_dataset(self, count):
        if not (root := self.directory / f"labelled-{count}").exists():
            for index, sample in enumerate(islice(cycle(self.samples), count)):
                for name, source in (("images", sample.image), ("masks", sample.mask)):
                    (root / name).mkdir(parents=True, exist_ok=True)
                    shutil.copy(source, root / name / f"{index}{source.suffix}")
        return root

    def get_stills(self, count):
        return self.get_dataset(count) / "images"

    def get_results(self, source):
        output_directory = self.directory / f"results-{source.parent.name}-{source.stem}"
        return polypsight.load("fast").predict(source, output_directory)[0].folder


def run_command(*arguments):
    process = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{arguments[0]} failed: {process.stderr}")


def prepare_predict(source, output_directory, model="fast", stage=None, output_option=None):
    def call_api():
        detector = polypsight.load(model, **{stage: True} if stage else {})
        settings = polypsight.Settings(**{output_option: True} if output_option else {})
        assert detector.predict(source, output_directory, settings)[0].is_complete

    flags = [f"--{name}" for name in (stage, output_option) if name]
    arguments = "predict", source, "-o", output_directory, "--model", model, *flags
    return partial(run_command, *arguments), call_api


def prepare_evaluate(inputs, count, _output_directory):
    paths = inputs.get_results(inputs.get_stills(count)), inputs.get_dataset(count)
    return partial(run_command, "evaluate", *paths), partial(polypsight.evaluate, *paths)


def prepare_data_check(inputs, count, _output_directory):
    root = inputs.get_dataset(count)
    call_api = partial(audit_dataset, root, polypsight.Progress())
    return partial(run_command, "data", "check", root), call_api


def prepare_export(inputs, frame_count, output_directory):
    results = inputs.get_results(inputs.get_video(frame_count))
    return (
        partial(run_command, "export", results, "-f", "coco", "--images", "-o", output_directory),
        partial(polypsight.export_results, [results], output_directory, "coco", images=True),
    )


def prepare_review(inputs, frame_count, _output_directory):
    """Both callables return once a recording's findings and last frame have been fetched."""
    root = inputs.get_results(inputs.get_video(frame_count)).parent

    def load_page(address):
        def fetch_path(path):
            return build_opener(ProxyHandler({})).open(address + path).read()

        recordings = json.loads(fetch_path("api/recordings"))["recordings"]
        prefix = f"api/recordings/{recordings[0]['id']}"
        last_frame_path = f"{prefix}/frames?start={frame_count - 1}&count=1"
        for path in ("", prefix, f"{prefix}/timeline", last_frame_path):
            fetch_path(path)

    def launch_server():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen([*COMMAND, "review", root], **pipes) as server:
            try:
                load_page(server.stdout.readline().strip())
            finally:
                server.kill()

    def call_api():
        with serve_review(root, polypsight.load) as address:
            load_page(address)

    return launch_server, call_api


def prepare_train(inputs, step_count, output_directory):
    dataset, options = inputs.get_dataset(60), TrainingOptions(start="fast", steps=step_count)
    arguments = "train", dataset, "--from", "fast", "--steps", step_count, "-o", output_directory
    return partial(run_command, *arguments), partial(train, [dataset], output_directory, options)


def prepare_stills(inputs, count, output_directory):
    return prepare_predict(inputs.get_stills(count), output_directory)


def make_video_job(size=None, **options):
    return lambda inputs, frame_count, output_directory: prepare_predict(
        inputs.get_video(frame_count, size), output_directory, **options
    )


# Each job's base size (frames or training steps), and a function of (inputs, size,
# output_directory) that returns two callables: the command, and the equivalent API call.
JOBS = {
    "start-up": (1, prepare_stills),
    "stills": (50, prepare_stills),
    "432p": (100, make_video_job(SIZE_432P)),
    "1080p": (100, make_video_job()),
    "4K": (30, make_video_job(SIZE_4K)),
    "masks": (50, make_video_job(output_option="masks")),
    "overlay": (50, make_video_job(output_option="overlay")),
    "tta": (25, make_video_job(stage="tta")),
    "crf": (25, make_video_job(stage="crf")),
    "accurate": (10, make_video_job(model="accurate")),
    "evaluate": (50, prepare_evaluate),
    "data-check": (50, prepare_data_check),
    "export": (100, prepare_export),
    "page": (100, prepare_review),
    "train": (3, prepare_train),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    options = parser.parse_args()
    print("| Seconds for | Size | Command | Python | Ten times: command | Python |")
    with TemporaryDirectory() as temporary_directory:
        inputs = Inputs(options.clip, options.dataset, Path(temporary_directory))
        output_directory = inputs.directory / "out"
        for name in options.only:
            base_size, prepare_job = JOBS[name]
            size, cells = max(1, round(options.scale * base_size)), []
            for count in (size, 10 * size):
                for run_job in prepare_job(inputs, count, output_directory):
                    start_time = time.perf_counter()
                    run_job()
                    cells.append(f"{time.perf_counter() - start_time:.2f}")
                    shutil.rmtree(output_directory, ignore_errors=True)
            print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
