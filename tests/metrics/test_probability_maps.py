"""Threshold sweeps and the S-measure. `test_oracles.py` checks the other metrics."""

import numpy as np
import pytest
from metrics.mask_cases import SHAPE, make_blob_map, make_square_mask

from polypsight.metrics import probability_maps
from polypsight.metrics.segmentation import compute_confusion


@pytest.mark.parametrize("seed", range(4))
def test_a_sweep_equals_binarising_at_each_threshold(seed):
    probability, truth = make_blob_map(seed), make_blob_map(seed + 1) > 127
    sweep = np.transpose(
        probability_maps.sweep_thresholds(probability_maps.compute_histogram(probability, truth))
    )
    assert sweep.tolist() == [
        list(compute_confusion(probability >= threshold, truth)) for threshold in range(255, -1, -1)
    ]


def test_s_measure_is_finite_when_quadrants_are_empty():
    truth = make_square_mask(SHAPE[1] - 1, SHAPE[0] - 1, 1)
    quadrants = probability_maps.compute_quadrant_histograms(truth * np.uint8(255), truth)
    assert probability_maps.compute_s_measure(quadrants) == pytest.approx(1)
