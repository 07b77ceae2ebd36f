"""Predict and score the validation frames, during training and after the export, by one rule."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import torch
from accelerate import Accelerator

from polypsight.core.execution import Progress, map_with_progress
from polypsight.core.frame import SCENES
from polypsight.core.geometry import Box, ImageArray
from polypsight.core.polyp import Polyp, rasterise_polyps
from polypsight.datasets.sample import Sample
from polypsight.formats.card import SceneScore, Score
from polypsight.formats.recipe import Export, Recipe
from polypsight.inference.boxes import apply_nms
from polypsight.inference.model import Model, predict_still
from polypsight.inference.postprocessing import blur_probability, extract_instances
from polypsight.media.images import read_image
from polypsight.metrics.bootstrap import assign_cluster_ids, bootstrap_means, compute_interval
from polypsight.metrics.probability_maps import compute_auc
from polypsight.networks.layers import Outputs
from polypsight.networks.wrapper import NetworkWrapper, compute_probability
from polypsight.training.examples import POLYP, PackedExample, SampleReader
from polypsight.training.sampling import FrameLabels

MIN_CASE_COUNT = 20  # of each class; with fewer, a fitted setting would be noise
_DEFAULT_THRESHOLD = 0.5
_SCORE_STEP = 1e-4  # scores have four decimals
_BATCH_SIZES = {"cpu": 8, "cuda": 64}


@dataclass(frozen=True)
class ValidationRecord:
    """One frame's result. `candidates` has rows of score, area and area on a polyp, best first."""

    dataset: str
    true_area: int  # pixels
    candidates: np.ndarray
    sequence: str = ""
    true_fraction: float = 0.0  # of the field of view
    type_estimates: tuple[tuple[float, bool], ...] = ()  # each with whether it is neoplastic
    scene_logits: Mapping[str, float] = field(default_factory=dict)

    @property
    def top_score(self) -> float:
        """The best candidate's score, or 0 without a candidate."""
        return float(self.candidates[:, 0].max(initial=0))

    def compute_dice(self, threshold: float) -> float:
        """Return the Dice of the candidates from `threshold` up, or 1 if both masks are empty."""
        _, area, overlap = self.candidates[self.candidates[:, 0] >= threshold].sum(axis=0)
        return float(2 * overlap / (area + self.true_area)) if area + self.true_area else 1.0


Records = Sequence[ValidationRecord]


def predict_samples(
    model: Model,
    samples: Sequence[Sample],
    reader: SampleReader,
    worker_count: int,
    progress: Progress,
    has_types: Callable[[str], bool] = lambda dataset: False,
) -> list[ValidationRecord]:
    """Run an exported `model` on each sample as a still, and measure it at the mask's size."""

    def predict_sample(sample: Sample) -> ValidationRecord:
        image, mask = reader.read(sample)
        output, candidates = predict_still(model, image)
        rows = _measure_candidates(candidates if output.is_endoscopy else (), mask)
        area = cv2.countNonZero(mask)
        types = (
            tuple(_match_type_estimates(sample, candidates)) if has_types(sample.dataset) else ()
        )
        fraction = area / output.box.area
        return ValidationRecord(
            sample.dataset, area, rows, sample.sequence, fraction, types, output.scenes
        )

    return map_with_progress(predict_sample, samples, worker_count, progress, "Scoring")


def validate_network(
    model: NetworkWrapper,
    examples: Sequence[PackedExample],
    datasets: Sequence[str],
    recipe: Recipe,
    accelerator: Accelerator,
) -> tuple[float, dict[str, float]]:
    """Return the score that checkpoints are chosen by, and the metrics to log.

    `datasets` names each example's dataset. The score is the one that `choose_threshold`
    maximises, at that threshold.
    """
    records = list(_predict_examples(model, examples, datasets, recipe, accelerator))
    pairs = list(zip(records, examples, strict=True))
    masked = [record for record, example in pairs if example.has_mask and not example.is_outside]
    threshold = choose_threshold(masked, recipe.export)
    dice = compute_dataset_dice(masked, threshold, _has_operating_point(masked, recipe.export))
    metrics = {f"dice/{dataset}": value for dataset, value in dice.items()}
    if negatives := _select_negatives(masked):
        metrics["false_positive_rate"] = _compute_marked_fraction(negatives, threshold)
    if positives := [record for record, example in pairs if example.labels.get("polyp")]:
        metrics["sensitivity"] = _compute_marked_fraction(positives, threshold)
    for score in score_scenes(records, [example.labels for example in examples]):
        metrics[f"auc/{score.scene}"] = score.auc
    return fmean(dice.values()), metrics


def choose_threshold(
    records: Records, export: Export, default: float = _DEFAULT_THRESHOLD
) -> float:
    """Return `export.threshold`, or else the threshold with the best mean Dice over datasets.

    With `export.false_positive_rate`, it is the one with the best polyp Dice within that rate.
    Returns `default` if polyp frames or polyp-free ones are too few to choose by.
    """
    if export.threshold is not None:
        return export.threshold
    if not _has_both_classes(records):
        return default
    thresholds = np.arange(5, 96, 2.5) / 100
    if export.false_positive_rate is not None:
        lowest = _find_lowest_threshold(_select_negatives(records), export.false_positive_rate)
        allowed = [max(lowest, thresholds[0]), *thresholds[thresholds > lowest]]
        return float(
            max(
                allowed[::-1],
                key=lambda value: fmean(compute_dataset_dice(records, value, True).values()),
            )
        )
    curve = [fmean(compute_dataset_dice(records, value).values()) for value in thresholds]
    # The middle of a plateau generalises to new data; a spike does not.
    smoothed = np.convolve(np.pad(curve, 4, "edge"), np.hanning(9), "valid")
    return float(thresholds[smoothed.argmax()])


def compute_dataset_dice(
    records: Records, threshold: float, polyps_only: bool = False
) -> dict[str, float]:
    """Return each dataset's mean Dice, over its polyp frames alone if `polyps_only`."""
    groups = group_by_dataset([record for record in records if record.true_area or not polyps_only])
    return {
        name: fmean(record.compute_dice(threshold) for record in group)
        for name, group in groups.items()
    }


def group_by_dataset(records: Records) -> dict[str, list[ValidationRecord]]:
    """Return the records of each dataset."""
    groups = defaultdict(list)
    for record in records:
        groups[record.dataset].append(record)
    return groups


def score_datasets(records: Records, threshold: float) -> list[Score]:
    """Return each dataset's scores at `threshold`, with intervals that resample sequences."""
    scores = []
    for dataset, group in group_by_dataset(records).items():
        units = assign_cluster_ids(record.sequence or index for index, record in enumerate(group))
        dice = np.array([record.compute_dice(threshold) for record in group])
        has_polyp = np.array([record.true_area > 0 for record in group])
        bounds = compute_interval(bootstrap_means(dice[:, None], units)[:, 0])
        scores.append(
            Score(
                dataset=dataset,
                split="val",
                frames=len(group),
                dice=round(fmean(dice), 4),
                interval=bounds and (round(bounds[0], 4), round(bounds[1], 4)),
                polyp_dice=round(fmean(dice[has_polyp]), 4) if has_polyp.any() else None,
                false_alarms=None if has_polyp.all() else round(1 - fmean(dice[~has_polyp]), 4),
            )
        )
    return scores


def score_scenes(records: Records, labels: Sequence[FrameLabels]) -> list[SceneScore]:
    """Return the AUC of each scene output that has both positive and negative `labels`."""
    scores = []
    for scene in SCENES:
        logits = defaultdict(list)
        for record, frame_labels in zip(records, labels, strict=True):
            if scene in record.scene_logits:
                logits[frame_labels.get(scene)].append(record.scene_logits[scene])
        if (positives := logits[True]) and (negatives := logits[False]):
            auc = round(compute_auc(positives, negatives), 4)
            scores.append(
                SceneScore(scene=scene, positives=len(positives), negatives=len(negatives), auc=auc)
            )
    return scores


@torch.no_grad()
def _predict_examples(
    model: NetworkWrapper,
    examples: Sequence[PackedExample],
    datasets: Sequence[str],
    recipe: Recipe,
    accelerator: Accelerator,
) -> Iterator[ValidationRecord]:
    for indices in batched(
        range(len(examples)), _BATCH_SIZES[accelerator.device.type], strict=False
    ):
        batch = [examples[index].unpack() for index in indices]
        images = torch.from_numpy(np.stack([example.image for example in batch]))
        with accelerator.autocast():
            outputs = model(images.to(accelerator.device))
        scene_rows = (
            outputs["scene_logits"].tolist() if "scene_logits" in outputs else [()] * len(batch)
        )
        candidate_lists = _extract_candidates(outputs, recipe)
        for index, example, candidates, logits in zip(
            indices, batch, candidate_lists, scene_rows, strict=True
        ):
            mask = cv2.inRange(example.target[..., POLYP], (128,), (255,))
            rows, scenes = (
                _measure_candidates(candidates, mask),
                dict(zip(SCENES, logits, strict=False)),
            )
            yield ValidationRecord(
                datasets[index], cv2.countNonZero(mask), rows, scene_logits=scenes
            )


def _extract_candidates(outputs: Outputs, recipe: Recipe) -> Iterator[Sequence[Polyp]]:
    """Yield each image's candidates, by the post-processing that prediction uses."""
    size, rule = recipe.input.side, recipe.export.outline
    if recipe.boxes:
        for boxes in outputs["boxes"].float().cpu().numpy():
            kept = apply_nms(boxes, recipe.boxes.overlap, recipe.boxes.merge == "soft-nms")
            yield [
                Polyp(Box.from_edges(*np.rint(size * row[:4].clip(0, 1))), row[4]) for row in kept
            ]
    else:
        for probability in compute_probability(outputs).cpu().numpy():
            yield extract_instances(
                blur_probability(probability, rule), Box(0, 0, size, size), rule
            )


def _measure_candidates(candidates: Sequence[Polyp], mask: ImageArray) -> np.ndarray:
    """Return rows of score, area and area on a polyp. A pixel counts for its best candidate."""
    rows, covered = [], np.zeros_like(mask)
    for candidate in candidates:
        region = rasterise_polyps([candidate], (mask.shape[1], mask.shape[0])) & ~covered
        rows.append((candidate.score, *map(np.count_nonzero, (region, region & mask))))
        covered |= region
    return np.array(rows).reshape(-1, 3)


def _match_type_estimates(
    sample: Sample, candidates: Sequence[Polyp]
) -> Iterator[tuple[float, bool]]:
    if isinstance(sample.mask, Path):
        colours = read_image(sample.mask)
        for candidate in candidates:
            red, green, *_ = cv2.mean(colours, rasterise_polyps([candidate], colours.shape[1::-1]))
            if candidate.neoplastic is not None and abs(red - green) > 127:
                yield candidate.neoplastic, red > green


def _has_both_classes(records: Records) -> bool:
    empty_count = sum(record.true_area == 0 for record in records)
    return min(empty_count, len(records) - empty_count) >= MIN_CASE_COUNT


def _has_operating_point(records: Records, export: Export) -> bool:
    return (
        export.threshold is None
        and export.false_positive_rate is not None
        and _has_both_classes(records)
    )


def _select_negatives(records: Records) -> list[ValidationRecord]:
    """Return the frames of the polyp-free datasets, or every empty frame if those are too few.

    The empty frames of a polyp sequence often show the polyp's edge, so they are a last resort.
    """
    polyp_datasets = {record.dataset for record in records if record.true_area}
    negatives = [record for record in records if record.dataset not in polyp_datasets]
    if len(negatives) >= MIN_CASE_COUNT:
        return negatives
    return [record for record in records if not record.true_area]


def _compute_marked_fraction(records: Records, threshold: float) -> float:
    """Return the fraction of frames that show a polyp, each dataset weighing the same."""
    groups = group_by_dataset(records).values()
    return fmean(fmean(record.top_score >= threshold for record in group) for group in groups)


def _find_lowest_threshold(negatives: Records, max_rate: float) -> float:
    thresholds = sorted({round(record.top_score + _SCORE_STEP, 4) for record in negatives})
    index = bisect_left(
        thresholds, True, key=lambda value: _compute_marked_fraction(negatives, value) <= max_rate
    )
    return min(thresholds[index], 1.0)
