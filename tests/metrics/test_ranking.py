"""Ranks and the generalisation deviation."""

import numpy as np
import pytest

from polypsight.metrics.ranking import compute_deviation, compute_ranks, compute_weighted_ranks


def test_ties_take_the_minimum_rank():
    assert compute_ranks(np.array([0.5, 0.1 + 0.2, 0.3, 0.1])).tolist() == [1, 2, 2, 4]
    assert compute_weighted_ranks(np.array([0.9, 0.8]), np.array([1.0, 50.0])).tolist() == [
        1.25,
        1.75,
    ]


@pytest.mark.parametrize(("unseen", "expected"), [(0.8, 0), (0.72, 0), (0.88, 0), (0.6, 0.12)])
def test_deviation_matches_known_values(unseen, expected):
    assert compute_deviation(0.8, unseen) == pytest.approx(expected)
