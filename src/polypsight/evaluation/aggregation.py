"""Aggregate one method's per-frame scores: overall, by group, and by video sequence."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from polypsight.core.errors import InputError, format_unknown_name
from polypsight.core.execution import Progress
from polypsight.core.geometry import compute_box_areas
from polypsight.datasets.masks import encodings_of
from polypsight.datasets.metadata import load_catalogue
from polypsight.datasets.pairing import pair_names
from polypsight.datasets.sample import Sample
from polypsight.evaluation.predictions import Prediction
from polypsight.evaluation.protocols import PathLike, ScoringOptions
from polypsight.evaluation.scoring import (
    BOX_METRICS,
    MASK_METRICS,
    METRICS,
    FrameTask,
    score_frames,
)
from polypsight.evaluation.selection import get_column_values, read_frame_names
from polypsight.formats.tables import normalise_column_name
from polypsight.media.filesystem import get_natural_sort_key
from polypsight.metrics import Float64Array, bootstrap, video
from polypsight.metrics.detection import SIZE_BINS, RankedBoxes
from polypsight.metrics.ranking import compute_mean_deviation

Groups = dict[str, list[int]]  # frame indices by group name
_DEFAULT_BREAKDOWNS = ("dataset", "split", "centre")
_GAP_METRICS = ("dice", "polyp_dice", "false_alarms", "jaccard", "f2", "precision", "recall", "ap")
_MIN_VIDEO_FRAMES = 5


class ScoredFrames:
    """One method's scores for `samples`, computed on construction. `predictions` may be lazy.

    A prediction of None is missing, unless `none_is_empty`.
    """

    def __init__(
        self,
        samples: list[Sample],
        predictions: Iterable[Prediction | None],
        options: ScoringOptions,
        progress: Progress,
        has_masks: bool = True,
        none_is_empty: bool = False,
    ) -> None:
        self.samples, self.options = samples, options
        self.encodings = encodings_of(samples)
        self.tasks: list[FrameTask] = []
        tasks = self._generate_tasks(predictions, has_masks, none_is_empty)
        self.scores = score_frames(tasks, len(samples), options, progress)
        self.values = np.array([frame.values for frame in self.scores.frames])
        self.has_masks = bool(np.isfinite(self.get_metric("dice")).any())
        self.indices = range(len(samples))
        if options.protocol_config.normalises_hausdorff_by_max and self.has_masks:
            distances = self.get_metric("hausdorff")
            self.get_metric("normalised_hausdorff")[:] = distances / (np.nanmax(distances) or 1)

    def get_metric(self, name: str) -> Float64Array:
        """Return the (frames,) values of the metric `name`; NaN where it does not apply."""
        return self.values[:, METRICS.index(name)]

    def get_sequence_key(self, index: int) -> tuple[str, str] | None:
        """Return a frame's (dataset, sequence). The sequence defaults to the predicted video."""
        sequence = self.samples[index].sequence or self.tasks[index].video_name
        return (self.samples[index].dataset, sequence) if sequence else None

    def get_cluster_ids(self, indices: Sequence[int]) -> bootstrap.ClusterIds:
        """Return the bootstrap clusters of the frames at `indices`: one per sequence or still."""
        keys = (self.get_sequence_key(index) or index for index in indices)
        return bootstrap.assign_cluster_ids(keys)

    def rank_boxes(self, indices: Sequence[int]) -> RankedBoxes:
        return RankedBoxes([self.scores.frames[index].matches for index in indices])

    def bootstrap_metrics(
        self, indices: Sequence[int], seed: int, cluster_ids: bootstrap.ClusterIds | None = None
    ) -> dict[str, Float64Array]:
        """Return each metric's mean, and `ap`, in each resample of the frames at `indices`."""
        cluster_ids = self.get_cluster_ids(indices) if cluster_ids is None else cluster_ids
        means = bootstrap.bootstrap_means(self.values[list(indices)], cluster_ids, seed)
        aps = np.full(len(means), np.nan)
        if cluster_ids.any():
            compute_ap, worker_count = (
                self.rank_boxes(indices).compute_ap,
                self.options.worker_count,
            )
            aps = bootstrap.bootstrap_statistic(compute_ap, cluster_ids, seed, worker_count)
        return dict(zip(METRICS, means.T, strict=True)) | {"ap": aps}

    def summarise_frames(
        self, indices: Sequence[int], resampled: dict[str, Float64Array] | None = None
    ) -> dict[str, Any]:
        """Return means, standard deviations and 95% intervals over the frames at `indices`."""
        resampled = resampled or self.bootstrap_metrics(indices, self.options.seed)
        intervals = {name: bootstrap.compute_interval(values) for name, values in resampled.items()}
        means: dict[str, float | None] = dict.fromkeys(METRICS)
        spread: dict[str, Any] = {"ap": {"sd": None, "interval": intervals["ap"]}}
        for name, values in zip(METRICS, self.values[list(indices)].T, strict=True):
            valid = values[~np.isnan(values)]
            if len(valid):
                means[name] = float(valid.mean())
                standard_deviation = float(valid.std(ddof=1)) if len(valid) > 1 else None
                spread[name] = {"sd": standard_deviation, "interval": intervals[name]}
        positive_count = sum(len(self.scores.frames[index].true_boxes) > 0 for index in indices)
        ap_scores = self.rank_boxes(indices).compute_ap_scores()
        has_masks = means["dice"] is not None
        return {
            "frames": len(indices),
            "polyp_frames": positive_count,
            "empty_frames": len(indices) - positive_count,
            "resampled_units": int(self.get_cluster_ids(indices).max()) + 1,
            "segmentation": {name: means[name] for name in MASK_METRICS} if has_masks else None,
            "detection": ap_scores | {name: means[name] for name in BOX_METRICS},
            "spread": spread,
        }

    def _generate_tasks(
        self, predictions: Iterable[Prediction | None], has_masks: bool, none_is_empty: bool
    ) -> Iterator[FrameTask]:
        # In a box-only dataset, Dice would cover only the empty frames, and be inflated.
        box_datasets = {sample.dataset for sample in self.samples if sample.label == "boxes"}
        box_datasets -= {sample.dataset for sample in self.samples if sample.label == "mask"}
        for sample, prediction in zip(self.samples, predictions, strict=True):
            is_missing = prediction.is_missing if prediction else not none_is_empty
            has_true_mask = sample.label != "boxes" and sample.dataset not in box_datasets
            encoding = self.encodings[sample.dataset]
            task = FrameTask(sample, encoding, prediction, is_missing, has_masks and has_true_mask)
            yield task
            if prediction and prediction.result and prediction.result.probability:
                result = replace(prediction.result, picture=None, probability=None)
                task = replace(task, prediction=replace(prediction, result=result))
            self.tasks.append(task)


def flatten_means(summary: dict[str, Any]) -> dict[str, float]:
    """Return the segmentation and detection scores of `summary` that are not None."""
    means = (summary["segmentation"] or {}) | summary["detection"]
    return {name: value for name, value in means.items() if value is not None}


class Grouping:
    """The groups that `options` requests. Built before scoring, so that a bad name fails early."""

    def __init__(self, samples: list[Sample], options: ScoringOptions) -> None:
        self.notes: list[str] = []
        self._requested_columns = [normalise_column_name(heading) for heading in options.by]
        columns = dict.fromkeys([*_DEFAULT_BREAKDOWNS, *self._requested_columns])
        self._groups = {name: _group_by_column(samples, name) for name in columns if name != "size"}
        if options.lists:
            self._groups["list"] = dict(self._read_list(samples, path) for path in options.lists)
        self._seen_unseen = _split_unseen(samples, options.unseen) if options.unseen else None

    def compute_breakdowns(self, scored: ScoredFrames) -> dict[str, list[dict[str, Any]]]:
        """Summarise each group. A breakdown with one group is omitted unless it was requested."""
        return {
            column: [{"group": name} | scored.summarise_frames(groups[name]) for name in groups]
            for column, groups in (self._groups | {"size": _group_by_size(scored)}).items()
            if len(groups) > 1 or column in (*self._requested_columns, "list")
        }

    def compute_generalisation(self, scored: ScoredFrames) -> dict[str, Any] | None:
        """Summarise the seen and the unseen frames, and the gap: seen minus unseen."""
        if self._seen_unseen is None:
            return None
        seeded_groups = enumerate(self._seen_unseen, scored.options.seed)
        resampled = [scored.bootstrap_metrics(indices, seed) for seed, indices in seeded_groups]
        seen, unseen = map(scored.summarise_frames, self._seen_unseen, resampled, strict=True)
        seen_means, unseen_means = flatten_means(seen), flatten_means(unseen)
        gaps = {
            name: {
                "difference": seen_means[name] - unseen_means[name],
                "interval": bootstrap.compute_interval(resampled[0][name] - resampled[1][name]),
            }
            for name in _GAP_METRICS
            if name in seen_means and name in unseen_means
        }
        return {
            "unseen_names": list(scored.options.unseen),
            "seen": seen,
            "unseen": unseen,
            "gap": gaps,
            "deviation": compute_mean_deviation(seen_means, unseen_means)
            if "dice" in gaps
            else None,
        }

    def _read_list(self, samples: list[Sample], argument: PathLike) -> tuple[str, list[int]]:
        """Return the group name and frame indices for `FILE` or `DATASET=FILE`."""
        path, dataset = Path(argument), ""
        if not path.exists() and "=" in os.fspath(argument):
            dataset, _, file_name = os.fspath(argument).partition("=")
            path = Path(file_name)
        candidates = [
            i for i, s in enumerate(samples) if dataset.lower() in ("", s.dataset.lower())
        ]
        if not candidates:
            raise InputError(format_unknown_name("dataset", dataset, {s.dataset for s in samples}))
        names = read_frame_names(path)
        try:
            matches = pair_names(names, [samples[index].path for index in candidates])
        except InputError as error:
            hint = f"Or name the dataset of its frames: --list DATASET={path}"
            raise InputError(f"{path}: {error}\n{hint}") from error
        indices = sorted(candidates[match] for match in matches if match is not None)
        if not indices:
            raise InputError(f"{path}: names none of the scored frames")
        datasets = ", ".join(dict.fromkeys(samples[index].dataset for index in indices))
        self.notes.append(
            f"{len(indices)} of the {len(names)} names in {path.name} are scored, in {datasets}."
        )
        return path.stem, indices


def _group_by_column(samples: list[Sample], column: str) -> Groups:
    values = get_column_values(samples, column)
    if column == "sequence":  # two datasets may each have a seq1
        keys = {(sample.dataset, sample.sequence) for sample in samples if sample.sequence}
        if len(keys) > len({sequence for _, sequence in keys}):
            values = [s.sequence and f"{s.dataset}/{s.sequence}" for s in samples]
    groups: Groups = defaultdict(list)
    display_names: dict[str, str] = {}
    for index, value in enumerate(values):
        groups[display_names.setdefault(value.casefold(), value) or "(not given)"].append(index)
    return {name: groups[name] for name in sorted(groups, key=get_natural_sort_key)}


def _group_by_size(scored: ScoredFrames) -> Groups:
    """Group frames by the area of their largest true box, in the size bins of AP."""
    groups: Groups = {name: [] for name in (*SIZE_BINS, "no polyp")}
    thresholds = scored.options.protocol_config.size_thresholds
    for index, frame in enumerate(scored.scores.frames):
        name = "no polyp"
        if len(frame.true_boxes):
            area = compute_box_areas(frame.true_boxes).max()
            name = SIZE_BINS[sum(int(area >= threshold**2) for threshold in thresholds)]
        groups[name].append(index)
    return {name: indices for name, indices in groups.items() if indices}


def _split_unseen(samples: list[Sample], names: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the indices outside, then inside, the centres and datasets in `names`."""
    valid_names = {name for sample in samples for name in (sample.centre, sample.dataset) if name}
    unseen = {name.casefold() for name in names}
    if unknown := unseen - {name.casefold() for name in valid_names}:
        raise InputError(format_unknown_name("centre or dataset", min(unknown), valid_names))
    groups: tuple[list[int], list[int]] = [], []
    for index, sample in enumerate(samples):
        groups[bool(unseen & {sample.centre.casefold(), sample.dataset.casefold()})].append(index)
    if not groups[0]:
        raise InputError("--unseen covers every scored frame, which leaves none to compare with")
    return groups


def summarise_videos(scored: ScoredFrames) -> dict[str, Any] | None:
    """Return the video metrics, pooled and `by_sequence`, or None if all frames are stills."""
    sequences: dict[tuple[str, str], list[int]] = defaultdict(list)
    video_datasets = find_video_datasets(scored.samples)
    for index, task in enumerate(scored.tasks):
        key = scored.get_sequence_key(index)
        if key and (key[0] in video_datasets or task.video_name):
            sequences[key].append(index)
    if not sequences:
        return None
    counts = {key: _count_sequence_events(scored, indices) for key, indices in sequences.items()}
    by_sequence = [
        {"dataset": dataset, "sequence": sequence} | video.compute_video_scores([sequence_counts])
        for (dataset, sequence), sequence_counts in counts.items()
    ]
    return video.compute_video_scores(list(counts.values())) | {"by_sequence": by_sequence}


def find_video_datasets(samples: Sequence[Sample]) -> set[str]:
    """Return the datasets whose sequences are continuous video, not stills sampled from it."""
    frame_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        if sample.sequence:
            frame_counts[sample.dataset][sample.sequence] += 1
    return {
        dataset
        for dataset, counts in frame_counts.items()
        if median(counts.values()) >= _MIN_VIDEO_FRAMES
        and not any(re.search(pattern, dataset, re.I) for pattern in load_catalogue()["numbered"])
    }


def _count_sequence_events(scored: ScoredFrames, indices: list[int]) -> video.VideoCounts:
    indices = sorted(indices, key=lambda index: _get_frame_order(scored.tasks[index]))
    tasks = [scored.tasks[index] for index in indices]
    scores = [scored.scores.frames[index] for index in indices]
    label_ids = [[box.track for box in task.sample.boxes or () if box.track] for task in tasks]
    true_boxes = [score.true_boxes for score in scores]
    has_label_ids = sum(map(len, label_ids)) == sum(map(len, true_boxes))
    polyp_ids = label_ids if has_label_ids else video.link_polyps(true_boxes)
    results = [task.prediction.result if task.prediction else None for task in tasks]
    times = [result.time if result else None for result in results]
    if (frame_rate := scored.options.frame_rate) and not any(times):
        times = [index / frame_rate for index in range(len(tasks))]
    frames = []
    for index, (task, result) in enumerate(zip(tasks, results, strict=True)):
        displayed = scores[index].displayed_boxes
        track_ids = [polyp.track for polyp in result.polyps] if result else [None] * len(displayed)
        truth = true_boxes[index], polyp_ids[index]
        frames.append(video.VideoFrame(*truth, displayed, track_ids, times[index], task.is_missing))
    return video.count_video_events(frames, _get_finding_ids(tasks, frames))


def _get_frame_order(task: FrameTask) -> int:
    if task.sample.order is not None:
        return task.sample.order
    return task.prediction.result.frame if task.prediction and task.prediction.result else 0


def _get_finding_ids(tasks: list[FrameTask], frames: list[video.VideoFrame]) -> set[int] | None:
    """Return the track ids that are findings; without `findings.json`, every track id."""
    recordings = {task.prediction.recording for task in tasks if task.prediction}
    displayed_ids = [track_id for frame in frames for track_id in frame.track_ids]
    if len(recordings) != 1 or None in displayed_ids:  # ids of separate runs are not comparable
        return None
    track_ids = {track_id for track_id in displayed_ids if track_id is not None}
    recording = recordings.pop()
    if recording is None or recording.finding_tracks is None:
        return track_ids or None
    # A finding that occurs only in unlabelled frames is neither a true nor a false positive.
    return track_ids & recording.finding_tracks
