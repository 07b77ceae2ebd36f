"""The Dice change and the cost of TTA and the CRF, as Markdown tables.

    python benchmarks/stages.py gain DATA [--model fast] [--split test] [--every N]
    python benchmarks/stages.py oracle DATA [--model fast] [--split test] [--frames 24]

`gain` runs the network once per frame, and every variant reuses its outputs. `oracle` needs
pydensecrf. Times are CPU time on one thread.
"""

import argparse
import sys
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from statistics import fmean
from time import process_time

import numpy as np

import polypsight
from polypsight.core.frame import Frame
from polypsight.core.geometry import resize_antialiased
from polypsight.datasets.loading import load_samples
from polypsight.datasets.reading import read_picture
from polypsight.evaluation.aggregation import find_video_datasets
from polypsight.inference.crf import CRF_FORMS, DEFAULT_CRF_FORM, compute_marginals
from polypsight.inference.loading import load_model
from polypsight.inference.model import Stages
from polypsight.metrics.bootstrap import assign_cluster_ids, bootstrap_means, compute_interval
from polypsight.metrics.segmentation import compute_dice
from polypsight.pipeline.frame_processor import FrameProcessor
from polypsight.training.examples import SampleReader

VARIANTS = [
    Stages(),
    Stages(tta=True),
    *(Stages(crf=form) for form in CRF_FORMS),
    Stages(True, DEFAULT_CRF_FORM),
]
VARIANT_NAMES = [stages.suffix.strip() or "Plain" for stages in VARIANTS]


def time_call(function, *arguments):
    started = process_time()
    return function(*arguments), process_time() - started


class CachingBackend:
    """Serves every variant from the latest TTA batch, and times the real `backend`."""

    batch_size, is_gpu = 1, False

    def __init__(self, backend):
        self.backend, self.path = backend, backend.path
        self.views = self.outputs = None
        self.seconds = defaultdict(list)  # by batch size

    def __call__(self, images, memory=None):
        if self.views is None or not np.array_equal(images[0], self.views[0]):
            assert len(images) == 3, "a variant with TTA must come first"
            self.views, (self.outputs, seconds) = images, time_call(self.backend, images)
            self.seconds[3].append(seconds)
        return {name: batch[: len(images)] for name, batch in self.outputs.items()}

    def time_single_view(self):
        self.seconds[1].append(time_call(self.backend, self.views[:1])[1])


def measure_variants(detector, samples, is_video):
    """Return the (frames, variants) Dice scores, and each variant's seconds per frame."""
    model, labels = load_model(detector.folder), SampleReader(samples, None)
    model.backend(np.zeros((1, *[model.card.preprocessing.side] * 2, 3), np.uint8))  # warm-up
    backend = model.backend = CachingBackend(model.backend)
    scores, seconds = [], np.zeros(len(VARIANTS))
    order = sorted(range(len(VARIANTS)), key=lambda index: not VARIANTS[index].tta)
    for _, sequence in groupby(samples, lambda sample: sample.sequence):
        processors = [
            FrameProcessor(model.with_stages(stages), detector.threshold, is_video)
            for stages in VARIANTS
        ]
        for frame_index, sample in enumerate(sequence):
            picture, truth = labels.read(sample)
            row = np.zeros(len(VARIANTS))
            for index in order:
                result, elapsed = time_call(
                    processors[index].process_frame, Frame(frame_index, picture)
                )
                row[index], seconds[index] = (
                    compute_dice(result.mask(), truth),
                    seconds[index] + elapsed,
                )
            if len(scores) % 10 == 0:
                backend.time_single_view()
            scores.append(row)
    seconds[order[0]] -= sum(backend.seconds[3])
    network_seconds = [fmean(backend.seconds[3 if stages.tta else 1]) for stages in VARIANTS]
    return np.array(scores), seconds / len(samples) + network_seconds


def report_gain(detector, samples, stride):
    gains, costs, means = [], [], []
    videos = find_video_datasets(samples) if stride == 1 else set()
    for dataset in dict.fromkeys(sample.dataset for sample in samples):
        subset = [sample for sample in samples if sample.dataset == dataset]
        subset = sorted(subset, key=lambda sample: (sample.sequence, sample.order or 0))[::stride]
        scores, seconds = measure_variants(detector, subset, dataset in videos)
        changes = scores[:, 1:] - scores[:, :1]
        units = assign_cluster_ids(sample.sequence or sample.path for sample in subset)
        cells = map(
            format_change, changes.mean(axis=0), bootstrap_means(changes, units).T, strict=False
        )
        name = dataset + " (video)" * (dataset in videos)
        gains.append([name, len(subset), f"{scores[:, 0].mean():.3f}", *cells])
        costs.append([name, *(f"{1000 * value:.0f}" for value in seconds)])
        means.append([scores[:, 0].mean(), *changes.mean(axis=0)])
    plain, *changes = np.mean(means, axis=0)
    gains.append(["Mean of the sets", "", f"{plain:.3f}", *(f"{value:+.4f}" for value in changes)])
    print_table(["Dice", "Frames", *VARIANT_NAMES], gains)
    print_table(["Milliseconds a frame", *VARIANT_NAMES], costs)


def format_change(change, resampled):
    bounds = compute_interval(resampled)
    return f"{change:+.3f}" + (" ({:+.3f} to {:+.3f})".format(*bounds) if bounds else "")


def compare_with_oracle(detector, samples, frame_count):
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from crf_oracle import compute_pooled_iou, compute_reference_marginals

    detector, real_cases = detector.with_stages(tta=False, crf=False), []
    for index in np.random.default_rng(0).permutation(len(samples)):
        result = detector(image := read_picture(samples[index]))
        if result.polyps and (grey := result.probability_map()).max() > 127:
            real_cases.append((image, grey / np.float32(255)))
        if len(real_cases) == frame_count:
            break
    rows = []
    for size, subset in ((256, 256), real_cases), ((1920, 1080), real_cases[::4]):
        cases = [[resize_antialiased(array, size) for array in case] for case in subset]
        for form, crf in CRF_FORMS.items():
            compute_marginals(crf, *cases[0])  # loads SciPy
            actual, actual_times = zip(
                *(time_call(compute_marginals, crf, *case) for case in cases), strict=True
            )
            reference, reference_times = zip(
                *(time_call(compute_reference_marginals, crf, *case) for case in cases), strict=True
            )
            worst = min(
                compute_pooled_iou([a], [b]) for a, b in zip(actual, reference, strict=True)
            )
            ious = (
                compute_pooled_iou(actual, reference),
                worst,
                compute_pooled_iou([case[1] for case in cases], reference),
            )
            rows.append(
                [form, "{}x{}".format(*size), len(cases), *(f"{iou:.2%}" for iou in ious)]
                + [f"{1000 * fmean(value):.1f}" for value in (actual_times, reference_times)]
                + [f"{sum(reference_times) / sum(actual_times):.0f}"]
            )
    headings = ["Form", "Size", "Maps", "Agreement", "Worst map", "With no CRF"]
    print_table([*headings, "Ours, ms", "pydensecrf, ms", "Times as fast"], rows)


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["gain", "oracle"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="fast")
    parser.add_argument("--split", default="test")
    parser.add_argument("--every", type=int, default=1, help="gain: each Nth frame, as stills")
    parser.add_argument("--frames", type=int, default=24, help="oracle: a quarter as many at 1080p")
    options = parser.parse_args()
    split_samples = [
        sample for sample in load_samples(options.data) if sample.split == options.split
    ]
    if not split_samples:
        parser.error(f"{options.data} has no {options.split} frames")
    loaded_detector = polypsight.load(options.model, threads=1)
    loaded_detector.warm_up()
    if options.job == "gain":
        report_gain(loaded_detector, split_samples, options.every)
    else:
        compare_with_oracle(loaded_detector, split_samples, options.frames)
