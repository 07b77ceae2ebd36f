"""The EndoCV challenges' method ranking and generalisation deviation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polypsight.metrics import Float64Array

TIME_WEIGHT = 0.25
_DEVIATION_METRICS = ("dice", "f2", "precision", "recall")
_DEVIATION_TOLERANCE = 0.1
Ranks = NDArray[np.intp]


def compute_ranks(values: NDArray[Any]) -> Ranks:
    """Rank `values` along the last axis, highest first. Ties take the minimum: 1, 2, 2, 4."""
    rounded = np.round(values, 12)  # the order of a summation must not break a tie
    rows = rounded.reshape(-1, rounded.shape[-1])
    higher_counts = [len(row) - np.searchsorted(np.sort(row), row, side="right") for row in rows]
    return np.reshape(higher_counts, rounded.shape) + 1


def compute_weighted_ranks(
    scores: Float64Array, speeds: Float64Array, time_weight: float = TIME_WEIGHT
) -> Float64Array:
    """Return the weighted mean of each method's ranks in `speeds` and `scores`. Lower is better."""
    return time_weight * compute_ranks(speeds) + (1 - time_weight) * compute_ranks(scores)


def compute_rank_stability(observed: Ranks, resampled: Ranks) -> list[dict[str, Any]]:
    """Compare each method's `observed` rank with its column of (resamples, methods) ranks."""
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0, method="nearest")
    return [
        {
            "keeps_rank": float(np.mean(method_ranks == observed[index])),
            "ranks_first": float(np.mean(method_ranks == 1)),
            "rank_interval": [int(low[index]), int(high[index])],
        }
        for index, method_ranks in enumerate(resampled.T)
    ]


def compute_deviation(seen: float, unseen: float) -> float:
    """Return EndoCV2021's deviation: 0 within 10% of `seen`, else |0.9 `seen` - `unseen`|."""
    if abs(unseen - seen) <= _DEVIATION_TOLERANCE * seen + 1e-12:
        return 0.0
    return abs((1 - _DEVIATION_TOLERANCE) * seen - unseen)


def compute_mean_deviation(seen: Mapping[str, float], unseen: Mapping[str, float]) -> float:
    """Return the mean deviation of Dice, F2, precision and recall."""
    return float(np.mean([compute_deviation(seen[key], unseen[key]) for key in _DEVIATION_METRICS]))
