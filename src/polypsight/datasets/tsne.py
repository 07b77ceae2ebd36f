"""Exact t-SNE (van der Maaten and Hinton, 2008), fast enough for a plot of a thousand points."""

import cv2
import numpy as np

from polypsight.core.geometry import FloatArray, Points

_STEP_COUNT, _EXAGGERATION_STEP_COUNT = 450, 120


def compute_tsne(features: FloatArray, perplexity: float = 30) -> Points:
    """Embed (n, d) `features` as (n, 2) points in [0, 1]. PCA initialisation needs no seed."""
    count = len(features)
    standardised = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    if count < 3 or not standardised.any():
        return np.linspace((0.5, 0.5), (1, 0.5), count)
    perplexity = min(perplexity, max(1.5, (count - 1) / 3))
    affinities = _compute_affinities(_compute_squared_distances(standardised), perplexity)
    points = standardised @ np.linalg.svd(standardised, full_matrices=False)[2][:2].T
    points = (points * 1e-4 / points[:, 0].std()).astype(np.float32)
    velocity = np.zeros_like(points)
    for step in range(_STEP_COUNT):
        exaggeration, momentum = (12, 0.5) if step < _EXAGGERATION_STEP_COUNT else (1, 0.85)
        kernel = _compute_squared_distances(points)
        np.reciprocal(np.add(kernel, 1, out=kernel), out=kernel)
        np.fill_diagonal(kernel, 0)
        # Early exaggeration is applied as weaker repulsion, so one step size suits both phases.
        forces = cv2.scaleAdd(kernel, -1 / (exaggeration * float(kernel.sum())), affinities)
        forces *= kernel
        gradient = forces.sum(axis=1, keepdims=True) * points - forces @ points
        velocity = momentum * velocity - count * gradient
        points += velocity
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    return np.asarray(points / max(float(np.ptp(points)), 1e-12) + 0.5)


def _compute_squared_distances(points: FloatArray) -> FloatArray:
    squared_norms = np.square(points).sum(axis=1, keepdims=True)
    ones = np.ones_like(squared_norms)
    left, right = [-2 * points, squared_norms, ones], [points, ones, squared_norms]
    distances = np.hstack(left) @ np.hstack(right).T
    return np.asarray(np.maximum(distances, 0, out=distances), np.float32)


def _compute_affinities(distances: FloatArray, perplexity: float) -> FloatArray:
    """Return joint probabilities, bisecting each point's Gaussian precision to `perplexity`."""
    np.fill_diagonal(distances, 1e9)
    distances -= distances.min(axis=1, keepdims=True)
    log_precision, step_size = np.zeros((len(distances), 1), np.float32), 8.0
    for _ in range(16):
        energy = np.minimum(distances * np.exp(log_precision), 60)
        weights = np.exp(-energy)
        total = weights.sum(axis=1, keepdims=True)
        entropy = np.log(total) + (weights * energy).sum(axis=1, keepdims=True) / total
        log_precision += np.where(entropy > np.log(perplexity), step_size, -step_size)
        step_size /= 2
    conditional = weights / total
    return np.asarray((conditional + conditional.T) / (2 * len(distances)) + 1e-12, np.float32)
