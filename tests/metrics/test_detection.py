"""Boxes from masks, and edge cases of AP. `test_oracles.py` checks AP itself."""

import numpy as np
import pytest
from metrics.mask_cases import make_square_mask

from polypsight.metrics.detection import RankedBoxes, extract_mask_boxes, match_boxes

POLYP = make_square_mask(10, 10, 10)


def test_mask_boxes_drop_noise_but_keep_a_single_small_component():
    assert extract_mask_boxes(
        make_square_mask(5, 6, 30) | make_square_mask(60, 50, 2)
    ).tolist() == [[5, 6, 30, 30, 1]]
    assert extract_mask_boxes(make_square_mask(60, 50, 2)).tolist() == [[60, 50, 2, 2, 1]]
    assert extract_mask_boxes(POLYP, POLYP * np.uint8(204))[0, 4] == pytest.approx(0.8)


def test_ap_is_0_without_predictions_and_none_without_truth():
    box, no_boxes = np.array([[0, 0, 9, 9, 1.0]]), np.empty((0, 5))
    assert RankedBoxes([match_boxes(no_boxes, box)]).compute_ap_scores()["ap"] == 0
    assert RankedBoxes([match_boxes(box, no_boxes)]).compute_ap_scores()["ap"] is None
