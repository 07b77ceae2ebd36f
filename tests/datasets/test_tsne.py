import numpy as np
import pytest

from polypsight.datasets.tsne import compute_tsne


@pytest.mark.parametrize("cluster_size", [4, 50])
def test_embedding_separates_clusters(cluster_size):
    generator, labels = np.random.default_rng(0), np.repeat(range(5), cluster_size)
    features = generator.normal(0, 4, (5, 20))[labels] + generator.normal(0, 1, (len(labels), 20))
    points = compute_tsne(features.astype(np.float32))
    distances = np.linalg.norm(points[:, None] - points, axis=2) + 9 * np.eye(len(labels))
    assert (labels[distances.argmin(axis=1)] == labels).all()
    assert points.min() > -1e-6 and points.max() < 1 + 1e-6
