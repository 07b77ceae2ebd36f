from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from polypsight.datasets.sample import Sample
from polypsight.formats.recipe import Export
from polypsight.inference.postprocessing import apply_calibration
from polypsight.training.calibration import (
    compute_reliability,
    describe_failures,
    describe_label_caveats,
    fit_calibration,
    fit_type_calibration,
)
from polypsight.training.validation import ValidationRecord, choose_threshold, score_datasets


def create_record(score, is_polyp):
    return ValidationRecord("set", 100 * is_polyp, np.array([[score, 100, 100 * is_polyp]]))


def test_calibration_recovers_a_known_distortion():
    random = np.random.default_rng(0)
    raw = random.uniform(0.05, 0.99, 8000)
    probabilities = 1 / (1 + 8 * (1 - raw) ** 2)  # level at first, then steep
    fitted = fit_calibration(
        list(map(create_record, raw, random.random(8000) < probabilities, strict=True))
    )
    assert [apply_calibration(fitted, score, score) for score in raw[:50]] == pytest.approx(
        probabilities[:50], abs=0.025
    )
    assert apply_calibration(fitted, 1.0, 1.0) == pytest.approx(1, abs=1e-3)


def test_the_threshold_separates_polyps_from_false_positives_only_given_both():
    polyps, empties = [create_record(0.9, True)] * 30, [create_record(0.65, False)] * 30
    threshold = choose_threshold(polyps + empties, Export())
    assert 0.65 < threshold < 0.9
    assert choose_threshold(polyps, Export()) == 0.5
    (before,), (after,) = (score_datasets(polyps + empties, value) for value in (0.5, threshold))
    assert (before.dice, before.false_alarms, after.dice, after.false_alarms) == (0.5, 1, 1, 0)


def test_an_interval_needs_more_than_one_sequence():
    frames = [create_record(0.9, True)] * 20 + [create_record(0.1, True)] * 20
    low, high = score_datasets(frames, 0.5)[0].interval
    assert 0.3 < low < 0.5 < high < 0.7
    assert (
        score_datasets([replace(record, sequence="a") for record in frames], 0.5)[0].interval
        is None
    )


def test_reliability_sets_scores_against_outcomes():
    frames = [create_record(1, True)] * 3 + [create_record(0.8, False), create_record(0.1, False)]
    points = [
        (point.regions, point.score, point.on_a_polyp) for point in compute_reliability(frames)
    ]
    assert points == [(1, 0.1, 0), (4, 0.95, 0.75)]


def test_failures_are_counted_and_what_was_not_measured_is_named():
    found, missed = (
        replace(create_record(score, True), true_fraction=fraction)
        for score, fraction in ((0.9, 0.2), (0.2, 0.01))
    )
    assert describe_failures([found, missed, create_record(0.7, False)], 0.5) == [
        "set: misses the polyp in 1 of 2 frames.",
        "set: marks 1 of 1 polyp-free frames.",
        "Polyps under 2.5% of the view score Dice 0.00 (1 frames), and larger ones 1.00.",
    ]
    assert all("unmeasured" in line for line in describe_failures([found], 0.5))


def test_an_underconfident_type_estimate_is_calibrated_given_enough_of_both_types():
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, 3000)
    truths = random.random(3000) < 1 / (1 + np.exp(-2 * logits))
    pairs = tuple(zip(1 / (1 + np.exp(-logits)), truths, strict=True))
    many, few = (
        [replace(create_record(1, True), type_estimates=types)] for types in (pairs, pairs[:20])
    )
    assert fit_type_calibration(many).slope == pytest.approx(2, abs=0.15)
    assert fit_type_calibration(few).slope == fit_type_calibration([]).slope == 1


def test_masks_that_no_person_outlined_are_named():
    drawn, accepted = (
        Sample(Path("a.png"), Path("m.png"), "set", columns=columns)
        for columns in ({}, {"label_source": "accepted"})
    )
    assert describe_label_caveats([drawn]) == []
    assert describe_label_caveats([drawn, accepted])[0].startswith("1 of 2 validation masks")


def test_a_false_positive_rate_gives_the_most_sensitive_threshold_that_meets_it():
    polyps = [create_record(score, True) for score in np.arange(1, 100) / 100]
    negatives = [
        replace(create_record(score, False), dataset="normal") for score in np.arange(50) / 50
    ]
    sequence_edges = [create_record(0.99, False)] * 30
    for rate, expected in ((0.1, 0.8801), (0.5, 0.4801), (0, 0.9801)):
        assert (
            choose_threshold(polyps + negatives + sequence_edges, Export(false_positive_rate=rate))
            == expected
        )
