"""The cluster bootstrap."""

import math

import numpy as np
import pytest

from polypsight.metrics.bootstrap import (
    assign_cluster_ids,
    bootstrap_means,
    bootstrap_statistic,
    compute_interval,
)


def test_interval_width_matches_the_normal_approximation():
    values = np.random.default_rng(0).normal(size=(400, 1))
    low, high = compute_interval(bootstrap_means(values, np.arange(400))[:, 0])
    assert high - low == pytest.approx(2 * 1.96 * values.std() / math.sqrt(400), rel=0.1)


def test_repeating_frames_within_a_cluster_does_not_narrow_the_interval():
    values = np.random.default_rng(0).random((12, 1))
    repeated = bootstrap_means(values.repeat(50, axis=0), np.arange(12).repeat(50))
    np.testing.assert_allclose(repeated, bootstrap_means(values, np.arange(12)))
    assert compute_interval(bootstrap_means(values, assign_cluster_ids("a" * 12))[:, 0]) is None


def test_statistic_and_means_use_the_same_resamples():
    values, cluster_ids = np.random.default_rng(1).random(900), np.arange(900) // 100
    means = bootstrap_statistic(
        lambda weights: weights @ values / weights.sum(axis=1), cluster_ids, 3, workers=2
    )
    np.testing.assert_allclose(means, bootstrap_means(values[:, None], cluster_ids, 3)[:, 0])
