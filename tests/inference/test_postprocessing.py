import cv2
import numpy as np
import pytest
from support import compute_mask_dice

from polypsight.core.geometry import Box
from polypsight.core.polyp import rasterise_polyps
from polypsight.inference.postprocessing import MAX_DETECTIONS, extract_instances, pool_features


def downsample_mask(mask, box, size=160):
    return cv2.resize(
        mask[box.slices] / np.float32(255), (size, size), interpolation=cv2.INTER_AREA
    )


@pytest.mark.parametrize("seed", range(20))
def test_outline_matches_the_source_mask(seed):
    random = np.random.default_rng(seed)
    box = Box(*random.integers((0, 0, 250, 250), (500, 100, 1400, 1000)).tolist())
    centre = random.uniform(0, 1, 2) * box[2:] + box[:2]
    shape = (tuple(centre), tuple(random.uniform(0.2, 0.6, 2) * box[2:]), random.uniform(0, 180))
    ellipse_mask = cv2.ellipse(np.zeros((1100, 1900), np.uint8), shape, 255, cv2.FILLED)
    truth = np.zeros_like(ellipse_mask)
    truth[box.slices] = ellipse_mask[box.slices]
    (polyp,) = extract_instances(downsample_mask(truth, box), box, "half_peak")
    mask = rasterise_polyps([polyp], (1900, 1100))
    assert compute_mask_dice(mask, truth) > 0.98
    assert polyp.box == cv2.boundingRect(mask) == polyp.box.intersection(box)


def test_low_confidence_reduces_the_score_but_not_the_area():
    box, probability = Box(0, 0, 640, 640), np.zeros((160, 160), np.float32)
    probability[20:60, 20:60], probability[90:140, 90:140] = 0.3, 0.9
    strong, weak = extract_instances(probability, box, "half_peak")
    assert (strong.score, strong.box) == (0.9, (360, 360, 200, 200))
    assert (weak.score, weak.box) == (0.3, (80, 80, 160, 160))
    assert pool_features(weak, box, probability[None]) == pytest.approx([0.3], abs=0.01)


def test_one_half_rule_uses_a_fixed_threshold():
    probability = cv2.GaussianBlur(
        cv2.circle(np.zeros((160, 160), "f"), (80, 80), 30, 0.7, -1), (0, 0), 9
    )
    (polyp,) = extract_instances(probability, Box(0, 0, 160, 160), "one_half")
    assert compute_mask_dice(rasterise_polyps([polyp], (160, 160)), probability > 0.5) > 0.98


def test_low_probabilities_give_no_instances_and_noise_a_bounded_count():
    noise, box = np.random.default_rng(0).random((160, 160), np.float32), Box(0, 0, 800, 800)
    assert extract_instances(noise * 0.09, box, "half_peak") == ()
    assert 0 < len(extract_instances(noise**4, box, "one_half")) <= MAX_DETECTIONS
