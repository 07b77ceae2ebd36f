"""A cluster bootstrap. It resamples whole sequences, because their frames are correlated."""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from polypsight.core.execution import map_in_order
from polypsight.metrics import Float64Array

RESAMPLE_COUNT = 1000
ClusterIds = NDArray[np.intp]  # (frames,)
_MAX_BATCH_ELEMENTS = 250_000


def assign_cluster_ids(keys: Iterable[Hashable]) -> ClusterIds:
    """Number the distinct `keys` from 0. Pass each frame's sequence, or a unique key per still."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.intp)


def bootstrap_statistic(
    statistic: Callable[[Float64Array], Float64Array],
    cluster_ids: ClusterIds,
    seed: int = 0,
    workers: int = 1,
) -> Float64Array:
    """Return `statistic` of each resample. It receives (resamples, frames) repeat counts.

    Equal `cluster_ids` and `seed` give equal resamples, so two methods' results are paired.
    """
    batches = _draw_resamples(cluster_ids, len(cluster_ids), seed)
    values = map_in_order(lambda weights: statistic(weights[:, cluster_ids]), batches, workers)
    return np.concatenate(list(values))


def bootstrap_means(values: Float64Array, cluster_ids: ClusterIds, seed: int = 0) -> Float64Array:
    """Return the (resamples, columns) means of (frames, columns) `values`, ignoring NaN."""
    is_valid = ~np.isnan(values)
    sums, counts = np.zeros((2, cluster_ids.max() + 1, values.shape[1]))
    np.add.at(sums, cluster_ids, np.where(is_valid, values, 0))
    np.add.at(counts, cluster_ids, is_valid)
    with np.errstate(invalid="ignore"):
        batches = _draw_resamples(cluster_ids, len(sums), seed)
        means = np.concatenate([(weights @ sums) / (weights @ counts) for weights in batches])
    means[:, np.count_nonzero(counts, axis=0) < 2] = np.nan  # one cluster gives no variance
    return means


def compute_interval(resampled: Float64Array) -> tuple[float, float] | None:
    """Return the 95% percentile interval of `resampled`, or None if all values are NaN."""
    valid = np.sort(resampled[~np.isnan(resampled)])
    if not len(valid):
        return None
    low, high = np.interp(np.array([0.025, 0.975]) * (len(valid) - 1), range(len(valid)), valid)
    return float(low), float(high)


def _draw_resamples(cluster_ids: ClusterIds, row_length: int, seed: int) -> Iterator[Float64Array]:
    """Yield (resamples, clusters) repeat counts, in batches sized for rows of `row_length`."""
    cluster_count = int(cluster_ids.max()) + 1
    generator = np.random.default_rng(seed)
    batch_size = max(1, _MAX_BATCH_ELEMENTS // row_length)
    for start in range(0, RESAMPLE_COUNT, batch_size):
        row_count = min(batch_size, RESAMPLE_COUNT - start)
        indices = (generator.random((row_count, cluster_count)) * cluster_count).astype(np.intp)
        indices += cluster_count * np.arange(row_count)[:, None]
        counts = np.bincount(indices.ravel(), minlength=indices.size)
        yield counts.reshape(indices.shape).astype(float)
