"""Analytically derived values, and properties that hold for any masks."""

import numpy as np
import pytest
from metrics.mask_cases import SHAPE, make_blob_map, make_square_mask

from polypsight.metrics.segmentation import (
    compute_confusion,
    compute_dice,
    compute_overlap_scores,
    compute_surface_scores,
)

EMPTY, POLYP = np.zeros(SHAPE, bool), make_square_mask(10, 10, 10)


@pytest.mark.parametrize(
    ("predicted", "truth", "zero_division", "expected"),
    [
        (POLYP, POLYP, 1, (1, 1, 1, 1, 1)),
        (make_square_mask(10, 10, 5), POLYP, 1, (0.4, 0.25, 125 / 425, 1, 0.25)),
        (EMPTY, EMPTY, 1, (1, 1, 1, 1, 1)),
        (EMPTY, POLYP, 1, (0, 0, 0, 1, 0)),
        (POLYP, EMPTY, 1, (0, 0, 0, 0, 1)),
        (EMPTY, EMPTY, 0, (0, 0, 0, 0, 0)),
    ],
)
def test_overlap_scores_match_known_values(predicted, truth, zero_division, expected):
    scores = compute_overlap_scores(compute_confusion(predicted, truth), zero_division)
    names = "dice", "jaccard", "f2", "precision", "recall"
    assert [scores[name] for name in names] == pytest.approx(expected)


def test_mean_iou_and_accuracy_count_the_background():
    scores = compute_overlap_scores(compute_confusion(make_square_mask(10, 10, 5), POLYP))
    assert scores["mean_iou"] == pytest.approx((0.25 + 4700 / 4775) / 2)
    assert scores["accuracy"] == pytest.approx(1 - 75 / 4800)


def test_masks_of_different_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match="shapes"):
        compute_dice(POLYP[:1], POLYP)


@pytest.mark.parametrize(
    ("predicted", "truth", "expected"),
    [
        (EMPTY, EMPTY, (1, 0, 0)),
        (EMPTY, POLYP, (0, 100, 100)),
        (POLYP, EMPTY, (0, 100, 100)),
        (make_square_mask(3, 4, 1), make_square_mask(0, 0, 1), (1, 5, 5)),
        (
            make_square_mask(0, 6, 1),
            make_square_mask(0, 0, 1),
            (0, 6, 6),
        ),  # a vertical shift counts
    ],
)
def test_surface_scores_match_known_values(predicted, truth, expected):
    assert tuple(compute_surface_scores(predicted, truth, 5).values()) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(8))
def test_scores_are_symmetric_and_rotation_invariant(seed):
    first, second = make_blob_map(seed) > 127, make_blob_map(seed + 50) > 127
    scores = compute_surface_scores(first, second)
    rotated = [np.ascontiguousarray(np.rot90(mask)) for mask in (first, second)]
    assert compute_surface_scores(second, first) == pytest.approx(scores)
    assert compute_surface_scores(*rotated) == pytest.approx(scores)
    assert compute_surface_scores(first, first) == {"nsd": 1, "masd": 0, "hausdorff": 0}
    assert compute_dice(first, second) == compute_dice(second, first) < 1
