"""Score predictions against the ground truth, and build the content of `scores.json`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polypsight.core.execution import Progress
from polypsight.core.version import VERSION
from polypsight.datasets.loading import load_ground_truth
from polypsight.evaluation.aggregation import Grouping, ScoredFrames, summarise_videos
from polypsight.evaluation.cases import draw_cases
from polypsight.evaluation.predictions import PredictionSet, read_predictions
from polypsight.evaluation.protocols import PathLike, ScoringOptions
from polypsight.evaluation.scoring import METRICS
from polypsight.evaluation.selection import select_frames
from polypsight.metrics.probability_maps import compute_roc_auc, compute_roc_curve

SCORES_VERSION = 1


class Scores(dict[str, Any]):
    """The content of `scores.json`, with each method's `scored` frames for the report."""

    def __init__(
        self, kind: str, content: Mapping[str, Any], scored: Mapping[str, ScoredFrames]
    ) -> None:
        header = {"format_version": SCORES_VERSION, "software": f"polypsight {VERSION}"}
        super().__init__(header, kind=kind, **content)
        self.scored = scored

    def frame_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row of `frames.csv` per method and frame. An inapplicable metric is None."""
        for method, scored in self.scored.items():
            for index, (task, values) in enumerate(zip(scored.tasks, scored.values, strict=True)):
                sample, sequence_key = task.sample, scored.get_sequence_key(index)
                yield {
                    "format_version": SCORES_VERSION,
                    "protocol": scored.options.protocol,
                    "method": method,
                    "dataset": sample.dataset,
                    "split": sample.split,
                    "centre": sample.centre,
                    "sequence": sequence_key[1] if sequence_key else "",
                    "frame": sample.path.name,
                    "missing": int(task.is_missing),
                } | {
                    name: None if np.isnan(value) else value
                    for name, value in zip(METRICS, values.tolist(), strict=True)
                }

    def cases(self) -> Iterator[dict[str, Any]]:
        """Yield the result of `draw_cases` for each method."""
        for method, scored in self.scored.items():
            yield from ({"method": method} | case for case in draw_cases(scored))


def evaluate(
    predictions: PathLike, truth: PathLike, *, progress: Progress | None = None, **options: Any
) -> Scores:
    """Score `predictions` (result directories, masks or box files) against the dataset `truth`.

    `options` are the fields of `ScoringOptions`.
    """
    name = Path(predictions).resolve().name
    scored, descriptions = score_methods(
        {name: predictions}, truth, ScoringOptions(**options), progress or Progress()
    )
    return Scores("evaluation", descriptions[name], scored)


def score_methods(
    paths: Mapping[str, PathLike], truth: PathLike, options: ScoringOptions, progress: Progress
) -> tuple[dict[str, ScoredFrames], dict[str, dict[str, Any]]]:
    """Score the methods at `paths` on the same frames. Return frames and descriptions by name."""
    methods = [read_predictions(Path(path)) for path in paths.values()]
    selection = select_frames(load_ground_truth(Path(truth)), methods, options)
    grouping = Grouping(selection.samples, options)
    all_scored, descriptions = {}, {}
    for index, (name, method) in enumerate(zip(paths, methods, strict=True)):
        progress.start(name, len(selection.samples))
        scored = all_scored[name] = ScoredFrames(
            selection.samples,
            selection.predictions[index],
            options,
            progress,
            method.has_masks,
            none_is_empty=method.omits_empty_frames or options.missing == "empty",
        )
        descriptions[name] = {
            "name": name,
            "protocol": describe_protocol(options),
            "predictions": method.format_name,
            "truth": describe_truth(scored),
            "missing": selection.missing_counts[index],
            **describe_frames(scored),
            "video": summarise_videos(scored),
            "breakdowns": grouping.compute_breakdowns(scored),
            "generalisation": grouping.compute_generalisation(scored),
            "notes": [*selection.notes[index], *_generate_notes(scored, method), *grouping.notes],
        }
    return all_scored, descriptions


def describe_protocol(options: ScoringOptions) -> dict[str, Any]:
    """Return the `protocol` object of `scores.json`."""
    protocol = options.protocol_config
    return {
        "name": protocol.name,
        "description": protocol.description,
        "iou": protocol.iou,
        "nsd_tolerance": options.tolerance,
        "size_sides": list(protocol.size_thresholds),
        "seed": options.seed,
    }


def describe_truth(scored: ScoredFrames) -> list[dict[str, Any]]:
    """Return the frame count and label format of each dataset split in `scored`."""
    mask_datasets = {sample.dataset for sample in scored.samples if sample.label == "mask"}
    box_datasets = {sample.dataset for sample in scored.samples if sample.boxes}
    rows = []
    for (dataset, split), count in Counter((s.dataset, s.split) for s in scored.samples).items():
        formats = [f"{scored.encodings[dataset].kind} masks"] if dataset in mask_datasets else []
        labels = " and ".join(formats + ["boxes"] * (dataset in box_datasets)) or "polyp-free"
        rows.append({"dataset": dataset, "split": split, "frames": count, "labels": labels})
    return rows


def describe_frames(scored: ScoredFrames) -> dict[str, Any]:
    """Return the summary of all frames in `scored`, with the pooled metrics and curves."""
    summary, totals = scored.summarise_frames(scored.indices), scored.scores
    curves: dict[str, Any] = {"roc": None, "precision_recall": None}
    if scored.has_masks:
        mask_count = np.count_nonzero(~np.isnan(scored.get_metric("dice")))
        summary["segmentation"]["max_e_measure"] = float(totals.e_measures.max() / mask_count)
        summary["segmentation"]["roc_auc"] = compute_roc_auc(totals.histogram)
    if roc := compute_roc_curve(totals.histogram):
        fpr, tpr = np.unique(np.round(roc, 6), axis=1).tolist()
        curves["roc"] = {"false_positive_rate": fpr, "true_positive_rate": tpr}
    if summary["polyp_frames"]:
        curves["precision_recall"] = scored.rank_boxes(scored.indices).compute_curves()
    return summary | {"resized": sum(frame.is_resized for frame in totals.frames), "curves": curves}


def _generate_notes(scored: ScoredFrames, method: PredictionSet) -> Iterator[str]:
    """Yield the caveats that apply to the scores."""
    if resized := [index for index, frame in enumerate(scored.scores.frames) if frame.is_resized]:
        yield (
            f"{len(resized)} predictions differ in size from their truth, and were resized to it; "
            f"the first is {scored.samples[resized[0]].path.name}."
        )
    if not method.has_scores:
        yield "The predictions carry no confidences, so AP ranks all boxes alike, in frame order."
    if method.omits_empty_frames:
        yield "A COCO result list names only frames with boxes, so the others show no polyp."
    if scored.has_masks and (box_only := int(np.isnan(scored.get_metric("dice")).sum())):
        yield f"{box_only} frames are labelled with boxes alone, and count only for detection."
    results = [frame for frame in method.frames if frame.result and not frame.is_missing]
    if scored.has_masks and any(frame.grey is None for frame in results):
        yield "ROC-AUC uses each outline's score; predict --probabilities gives the full curve."
    formats = [method.format_name, *(encoding.kind for encoding in scored.encodings.values())]
    has_low_values = any("JPEG" in name or "grey" in name for name in formats)
    if scored.options.protocol_config.threshold == 0 and has_low_values:
        yield "This protocol counts JPEG noise and faint greys as polyp, and these files have some."
    if train_count := sum(sample.split == "train" for sample in scored.samples):
        yield f"{train_count} of the frames are training frames; --split test leaves them out."
