import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import nms

from polypsight.inference.boxes import apply_kalman_filter, apply_nms, fuse_boxes, shrink_boxes
from polypsight.inference.tta import unflip_boxes

deterministic = settings(derandomize=True, deadline=None, max_examples=40)


def create_random_boxes(seed, count=25):
    random = np.random.default_rng(seed)
    top_left = random.uniform(0, 60, (count, 2))
    bottom_right = top_left + random.uniform(5, 50, (count, 2))
    return np.column_stack([top_left, bottom_right, random.uniform(0.02, 1, count)])


def create_square(x, score):
    return np.array([[x, 0, x + 40, 40, score]], float)


@deterministic
@given(st.integers(0, 999), st.floats(0.1, 0.9))
def test_nms_matches_torchvision(seed, iou_threshold):
    boxes = create_random_boxes(seed)
    kept = nms(torch.tensor(boxes[:, :4]), torch.tensor(boxes[:, 4]), iou_threshold)
    assert np.array_equal(apply_nms(boxes, iou_threshold), boxes[kept.numpy()])


def test_soft_nms_multiplies_a_score_by_one_minus_iou():
    boxes = np.vstack([create_square(0, 0.9), create_square(10, 0.8), create_square(100, 0.5)])
    assert apply_nms(boxes, 0.3, soft=True)[:, 4] == pytest.approx([0.9, 0.5, 0.8 * (1 - 0.6)])


def test_fusion_weights_by_score_and_penalises_a_missing_box():
    first, second = (
        create_square(0, 0.9),
        np.vstack([create_square(8, 0.3), create_square(200, 0.8)]),
    )
    shared, unmatched = fuse_boxes([first, second], [1, 1], 0.55)
    assert shared == pytest.approx([2, 0, 42, 40, 0.6])
    assert unmatched == pytest.approx([200, 0, 240, 40, 0.4])
    assert fuse_boxes([first[:0], second[:0]], [1, 1], 0.55).shape == (0, 5)


@deterministic
@given(st.integers(0, 999))
def test_fusing_identical_boxes_is_the_identity(seed):
    boxes = apply_nms(create_random_boxes(seed), 0.5)
    assert fuse_boxes([boxes, boxes], [1, 3], 0.55) == pytest.approx(boxes)


def test_shrink_boxes_preserves_the_centre():
    assert shrink_boxes(create_square(0, 0.9), 0.1)[0] == pytest.approx([2, 2, 38, 38, 0.9])


def test_unflip_boxes_maps_every_view_to_the_same_box():
    views = np.array([[0.1, 0.2, 0.3, 0.6, 1], [0.7, 0.2, 0.9, 0.6, 1], [0.1, 0.4, 0.3, 0.8, 1]])
    assert unflip_boxes(views[:, None])[:, 0] == pytest.approx(views[[0, 0, 0]])


def test_kalman_filter_reduces_new_scores_and_extrapolates_a_lost_box():
    first_rows, tracks = apply_kalman_filter(None, create_square(0, 0.8))
    assert np.array_equal(first_rows, create_square(0, 0.8))
    for x in (10, 20, 30, 40):
        rows, tracks = apply_kalman_filter(tracks, create_square(x, 0.8))
        assert rows == pytest.approx(create_square(x, 0.8), abs=1.5)
    rows, tracks = apply_kalman_filter(tracks, create_square(300, 0.6))
    assert rows[:, 0] == pytest.approx([50, 300], abs=1.5)
    assert rows[:, 4] == pytest.approx([0.4, 0.3])
    for _ in range(4):
        rows, tracks = apply_kalman_filter(tracks, np.empty((0, 5)))
    assert not len(rows) and not tracks
