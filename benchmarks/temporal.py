"""Compare temporal smoothing and tracking variants, on validation data only.

    python benchmarks/temporal.py DATA [--model fast] [--learned] [name=value,name=value ...]

Each further argument is a set of `TrackingSettings` overrides. The model runs once per frame, and
every variant reuses its outputs.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np
from clips import generate_camera_clip

import polypsight
from polypsight.core.frame import Frame, ModelOutput
from polypsight.core.geometry import Box, FieldOfView
from polypsight.core.image import RgbImage
from polypsight.core.polyp import rasterise_polyps
from polypsight.datasets.loading import load_samples
from polypsight.field_of_view.detection import stabilise_field_of_view
from polypsight.field_of_view.quality import assess_quality
from polypsight.inference.loading import load_model
from polypsight.inference.postprocessing import extract_detections
from polypsight.metrics.segmentation import compute_dice
from polypsight.metrics.video import (
    VideoFrame,
    compute_video_scores,
    count_video_events,
    link_polyps,
)
from polypsight.tracking.settings import TrackingSettings
from polypsight.tracking.smoothing import Smoother
from polypsight.tracking.tracker import Tracker
from polypsight.training.examples import SampleReader


class LabelledOutput(NamedTuple):
    """One frame's model output and ground truth."""

    time: float | None
    output: ModelOutput
    clarity: float
    mask: np.ndarray
    boxes: np.ndarray


def predict_clip(model, frames, is_cropped=False):
    """Return a `LabelledOutput` for each (time, image, mask) of `frames`."""
    clip, view_state = [], None
    for time, image, mask in frames:
        picture = RgbImage(image)
        if is_cropped:
            view = FieldOfView(Box(0, 0, *picture.size), ())
        else:
            view, view_state = stabilise_field_of_view(view_state, picture)
        output, _ = model.predict(Frame(0, picture, view=view))
        if not model.stages.crf:
            output = replace(output, image=None)  # saves memory: only the CRF reads it
        stats = cv2.connectedComponentsWithStats((mask > 127).view(np.uint8))[2][1:]
        boxes = stats[stats[:, 4] > 100, :4].astype(float)
        clip.append(LabelledOutput(time, output, assess_quality(output.grey)[1], mask > 127, boxes))
    return clip


def collect_clips(model, data_directory, split, clip_count=16):
    """Return real sequences, and synthetic clips with and without polyps, by group name."""
    samples = [sample for sample in load_samples(data_directory) if sample.split == split]
    labels, groups = SampleReader(samples, None), defaultdict(list)

    def read_sample(sample):
        picture, mask = labels.read(sample)
        return picture.pixels, mask

    sequences = groupby(samples, lambda sample: (sample.dataset, sample.sequence))
    for (dataset, sequence), members in sequences:
        if dataset == "PolypGen" or sequence == "seq17_neg":
            ordered = sorted(members, key=lambda sample: sample.order)
            clip = predict_clip(model, ((None, *read_sample(sample)) for sample in ordered))
            groups["real" if dataset == "PolypGen" else "real, no polyp"].append(clip)
    stills = [sample for sample in samples if not sample.sequence]
    negatives = [sample for sample in samples if sample.label == "empty"]
    selected = stills[:: len(stills) // clip_count] + negatives[:: 2 * len(negatives) // clip_count]
    for rate, subset in ((25, selected), (60, selected[::3])):
        for seed, sample in enumerate(subset):
            frames = generate_camera_clip(*read_sample(sample), rate, seed)
            groups[f"{rate} fps clips"].append(predict_clip(model, frames, is_cropped=True))
    return groups


def detect_polyps(clip, config, threshold):
    """Yield the polyps of each frame of `clip`, processed independently."""
    for frame in clip:
        candidates, _ = extract_detections(frame.output.probability, frame.output, config)
        yield [polyp for polyp in candidates if polyp.score >= threshold]


def track_polyps(clip, config, threshold, settings):
    """Yield the polyps of each frame of `clip`, smoothed and tracked under `settings`."""
    smoother, tracker = Smoother(settings), Tracker(threshold, settings)
    for time, output, clarity, *_ in clip:
        smoothed = smoother.update(output, time, clarity, tracker.has_tracks)
        candidates, _ = extract_detections(smoothed.probability, output, config)
        yield tracker.update(candidates, output, smoothed, clarity).polyps


def find_first_hit(clip, predictions):
    """Return the index of the first frame with a true positive in `predictions`, or None."""
    for index, (frame, polyps) in enumerate(zip(clip, predictions, strict=True)):
        if any(frame.mask[polyp.box.slices].mean() > 0.2 for polyp in polyps):
            return index
    return None


def report_variant(name, settings, groups, config, threshold):
    """Print the scores of each of `groups`. If `settings` is None, frames are independent."""
    print(name)
    for group, clips in groups.items():
        counts, dice_scores, delays = [], [], []
        for clip in clips:
            baseline = list(detect_polyps(clip, config, threshold))
            predictions = baseline
            if settings:
                predictions = list(track_polyps(clip, config, threshold, settings))
            identities = link_polyps([frame.boxes for frame in clip])
            frames = []
            for frame, polyps, true_ids in zip(clip, predictions, identities, strict=True):
                mask = rasterise_polyps(polyps, frame.mask.shape[::-1]) > 0
                dice_scores.append(compute_dice(mask, frame.mask))
                boxes = np.array([polyp.box for polyp in polyps], float).reshape(-1, 4)
                track_ids = [polyp.track for polyp in polyps]
                frames.append(VideoFrame(frame.boxes, true_ids, boxes, track_ids, frame.time))
            all_track_ids = {polyp.track for polyps in predictions for polyp in polyps}
            counts.append(count_video_events(frames, all_track_ids if settings else None))
            first_hits = find_first_hit(clip, predictions), find_first_hit(clip, baseline)
            if None not in first_hits:
                delays.append(first_hits[0] - first_hits[1])
        scores = compute_video_scores(counts)
        scores |= {"dice": fmean(dice_scores), "delay": np.median(delays or [0]), "group": group}
        scores["true_findings"] = sum(count.true_findings or 0 for count in counts)
        print(
            "  {group:15} Dice {dice:.3f}, empty alerted {empty_frames_alerted:.3f}, flickers "
            "{flickers}, false alerts {false_alerts}, id switches {id_switches}, findings "
            "{true_findings} + {false_findings} false, added delay {delay:.0f}".format(**scores)
        )


def parse_settings(text):
    pairs = (pair.split("=") for pair in text.split(","))
    return TrackingSettings(**{name: float(value) for name, value in pairs})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", default="fast")
    parser.add_argument("--learned", action="store_true", help="also train a learned memory")
    options = parser.parse_intermixed_args()
    detector = polypsight.load(options.model, threads=1)
    model = load_model(detector.folder, device=detector.device)
    inputs = collect_clips(model, options.data, "val"), model.postprocessing, detector.threshold
    report_variant("frame by frame", None, *inputs)
    report_variant("tracks without fusion", TrackingSettings(smoothing_time_constant=1e-9), *inputs)
    report_variant("default", TrackingSettings(), *inputs)
    for text in options.overrides:
        report_variant(text, parse_settings(text), *inputs)
    if options.learned:
        from temporal_learned import use_learned_smoothing

        with use_learned_smoothing(collect_clips(model, options.data, "train")):
            report_variant("learned memory", TrackingSettings(), *inputs)


if __name__ == "__main__":
    main()
