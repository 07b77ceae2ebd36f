"""Calibrate a model's scores on its validation records, and describe its errors for the card."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from polypsight.core.geometry import FloatArray, Mask
from polypsight.core.probability import compute_neg_log_complement, logit
from polypsight.datasets.sample import Sample
from polypsight.formats.card import Calibration, Reliability
from polypsight.inference.postprocessing import apply_calibration
from polypsight.training.validation import (
    MIN_CASE_COUNT,
    Records,
    ValidationRecord,
    group_by_dataset,
)

SMALL_POLYP_FRACTION = 0.025  # of the field of view's area
_MIN_POLYP_FRACTION = 0.25  # of a region, for it to be a true positive
_MIN_SLOPE = 0.05  # uninformative scores cannot be calibrated
_MAX_MISS_DICE = 0.1
_BIN_COUNT = 5
_MODEL_LABEL_SOURCES = ("model-labelled", "accepted")  # as `export` marks them


def fit_calibration(records: Records) -> Calibration:
    """Fit a logistic regression from a region's raw score to its being a true positive."""
    scores, is_correct = _classify_candidates(records)
    if min(is_correct.sum(), (~is_correct).sum()) < MIN_CASE_COUNT:
        return Calibration()
    top_scores = [record.top_score for record in records for _ in record.candidates]
    # Weak regions are about equally often wrong, so a line in logits would overrate fair ones.
    features = [
        (compute_neg_log_complement(raw), 1, logit(raw) - logit(top))
        for raw, top in zip(scores, top_scores, strict=True)
    ]
    slope, intercept, rivalry = _fit_logistic(np.array(features), is_correct, prior=(1, 0, 0))
    if not slope > _MIN_SLOPE:
        return Calibration()
    return Calibration(scale="surprise", slope=slope, intercept=intercept, rivalry=max(rivalry, 0))


def fit_type_calibration(records: Records) -> Calibration:
    """Fit a logistic regression from a raw type estimate to its polyp's being neoplastic."""
    rows = [(logit(raw), 1, truth) for record in records for raw, truth in record.type_estimates]
    table = np.array(rows).reshape(-1, 3)
    is_neoplastic = table[:, 2] > 0
    if min(is_neoplastic.sum(), (~is_neoplastic).sum()) < MIN_CASE_COUNT:
        return Calibration()
    slope, intercept = _fit_logistic(table[:, :2], is_neoplastic, prior=(1, 0))
    return Calibration(slope=slope, intercept=intercept) if slope > _MIN_SLOPE else Calibration()


def calibrate_record(record: ValidationRecord, calibration: Calibration) -> ValidationRecord:
    """Return `record` with its raw scores calibrated."""
    candidates = record.candidates.astype(float)
    candidates[:, 0] = [
        apply_calibration(calibration, score, record.top_score) for score in candidates[:, 0]
    ]
    return replace(record, candidates=candidates)


def compute_reliability(records: Records) -> list[Reliability]:
    """Return the points of a reliability diagram, without its empty bins."""
    scores, is_correct = _classify_candidates(records)
    bins = np.minimum(scores * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    return [
        Reliability(
            regions=in_bin.sum(),
            score=scores[in_bin].mean().round(3),
            on_a_polyp=is_correct[in_bin].mean().round(3),
        )
        for in_bin in (bins == index for index in np.unique(bins))
    ]


def describe_failures(records: Records, threshold: float) -> list[str]:
    """Return sentences on the errors at `threshold`, and on those that `records` cannot show."""
    failures = []
    for dataset, group in group_by_dataset(records).items():
        polyp_dice = [record.compute_dice(threshold) for record in group if record.true_area]
        if miss_count := sum(dice < _MAX_MISS_DICE for dice in polyp_dice):
            failures.append(
                f"{dataset}: misses the polyp in {miss_count} of {len(polyp_dice)} frames."
            )
        empty_dice = [record.compute_dice(threshold) for record in group if not record.true_area]
        if marked_count := empty_dice.count(0):
            failures.append(
                f"{dataset}: marks {marked_count} of {len(empty_dice)} polyp-free frames."
            )
    small, large = list[float](), list[float]()
    for record in records:
        if record.true_fraction:
            is_small = record.true_fraction < SMALL_POLYP_FRACTION
            (small if is_small else large).append(record.compute_dice(threshold))
    if not small:
        failures.append("Small polyps are unmeasured: no validation frame holds one.")
    elif large and fmean(small) < fmean(large):
        failures.append(
            f"Polyps under {SMALL_POLYP_FRACTION:.1%} of the view score Dice {fmean(small):.2f} "
            f"({len(small)} frames), and larger ones {fmean(large):.2f}."
        )
    if all(record.true_area for record in records):
        failures.append("False positives are unmeasured: every validation frame holds a polyp.")
    elif not small and not large:
        failures.append("Misses are unmeasured: no validation frame holds a polyp.")
    return failures


def describe_label_caveats(samples: Sequence[Sample]) -> list[str]:
    """Return a warning if any of the validation `samples` has a mask that no person drew."""
    count = sum(
        sample.label == "boxes" or sample.columns.get("label_source") in _MODEL_LABEL_SOURCES
        for sample in samples
    )
    caveat = (
        f"{count} of {len(samples)} validation masks are model-labelled or made from boxes, "
        "so Dice on them does not measure outlines."
    )
    return [caveat] if count else []


def _classify_candidates(records: Records) -> tuple[FloatArray, Mask]:
    """Return every candidate's score, and whether it is a true positive."""
    scores, areas, overlaps = np.concatenate([record.candidates for record in records]).T
    return scores, overlaps > _MIN_POLYP_FRACTION * areas


def _fit_logistic(features: FloatArray, labels: Mask, prior: tuple[float, ...]) -> FloatArray:
    """Return weights for (cases, features) inputs, by Newton's method with a unit L2 prior."""
    weights = np.zeros(len(prior))
    for _ in range(15):
        probabilities = (1 + np.tanh(features @ weights / 2)) / 2
        gradient = features.T @ (probabilities - labels) + weights - prior
        hessian = features.T * (probabilities * (1 - probabilities)) @ features + np.eye(len(prior))
        weights -= np.linalg.solve(hessian, gradient)
    return weights.round(4)
