"""pydensecrf as the reference implementation for the tests and benchmarks/stages.py."""

import numpy as np
from pydensecrf.densecrf import DenseCRF2D
from pydensecrf.utils import unary_from_labels, unary_from_softmax


def compute_reference_marginals(crf, image, probability):
    """Return pydensecrf's result for the arguments of `compute_marginals`."""
    dense_crf = DenseCRF2D(*probability.shape[::-1], 2)
    if crf.confidence is None:
        unary = unary_from_softmax(np.stack([1 - probability, probability]))
    else:
        labels = (probability > 0.5).astype(np.int32)
        unary = unary_from_labels(labels, 2, crf.confidence, zero_unsure=False)
    dense_crf.setUnaryEnergy(unary)
    dense_crf.addPairwiseGaussian(crf.spatial_sigma, crf.spatial_weight)
    if crf.colour_weight:
        pixels = np.array(image, order="C")
        dense_crf.addPairwiseBilateral(
            crf.colour_distance, crf.colour_sigma, pixels, crf.colour_weight
        )
    return np.asarray(dense_crf.inference(crf.iterations))[1].reshape(probability.shape)


def compute_pooled_iou(first_maps, second_maps):
    """Return the IoU of paired maps binarised at 0.5, pooled over all pairs."""
    vote_maps = [
        (a > 0.5).astype(int) + (b > 0.5) for a, b in zip(first_maps, second_maps, strict=True)
    ]
    union = sum(np.count_nonzero(counts) for counts in vote_maps)
    return sum(np.count_nonzero(counts == 2) for counts in vote_maps) / union if union else 1.0
