"""Threshold-free metrics of a uint8 probability map against a boolean ground-truth mask.

Most take a `histogram` of shape (2, 256): the counts of each grey value in the background, then
in the foreground. `levels`, of shape (256,), maps each grey value to a probability.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from polypsight.core.geometry import Box, ImageArray, Mask
from polypsight.metrics import Float64Array
from polypsight.metrics.segmentation import Confusion, compute_distance_map, find_bounding_box

LINEAR_LEVELS = np.arange(256) / 255
_EPSILON = float(np.spacing(1))  # the reference implementations add this to denominators
_BLUR_KERNEL = cv2.getGaussianKernel(7, 5)
_BLUR_RADIUS = 3
_DISCOUNT_HALF_DISTANCE = 5  # pixels over which the discount on a false positive halves
_MAX_DISCOUNT_DISTANCE = 150  # pixels beyond which that discount is below 1e-9
_PADDING = 4
# The (x, y) offsets at which a pixel within the blur radius can have its nearest foreground
# pixel, sorted by distance. Ties go left and then up, as in SciPy's distance transform.
_NEIGHBOUR_OFFSETS = np.array(
    sorted(
        (x * x + y * y, x, y)
        for x in range(-_PADDING, _PADDING + 1)
        for y in range(-_PADDING, _PADDING + 1)
        if 0 < x * x + y * y <= 2 * _BLUR_RADIUS**2
    )
)[:, 1:]


def compute_histogram(probability: ImageArray, truth: Mask) -> Float64Array:
    """Return the (2, 256) histogram of `probability`, split by `truth`."""
    histogram = np.zeros((2, 256))
    window = find_bounding_box(probability, truth) if probability.size else Box(0, 0, 0, 0)
    if window.area:
        planes = [truth[window.slices].view(np.uint8), probability[window.slices]]
        histogram += cv2.calcHist(planes, [0, 1], None, [2, 256], [0, 2, 0, 256])
    histogram[0, 0] += probability.size - window.area
    return histogram


def compute_quadrant_histograms(probability: ImageArray, truth: Mask) -> Float64Array:
    """Return the (4, 2, 256) histograms of the quadrants around the centroid of `truth`."""
    window = find_bounding_box(truth)
    x = y = 0
    if window.area:
        moments = cv2.moments(truth[window.slices].view(np.uint8))
        mass = moments["m00"]
        x = round((moments["m10"] + window.x * mass) / mass) + 1
        y = round((moments["m01"] + window.y * mass) / mass) + 1
    quadrants = np.s_[:y, :x], np.s_[:y, x:], np.s_[y:, :x], np.s_[y:, x:]
    return np.array([compute_histogram(probability[crop], truth[crop]) for crop in quadrants])


def compute_min_max_levels(histogram: Float64Array) -> Float64Array:
    """Return levels that min-max normalise the map, as PraNet does. A constant map is unchanged."""
    minimum, maximum = LINEAR_LEVELS[np.flatnonzero(histogram.sum(axis=0))[[0, -1]]]
    if minimum == maximum:
        return LINEAR_LEVELS
    levels: Float64Array = np.clip((LINEAR_LEVELS - minimum) / (maximum - minimum), 0, 1)
    return levels


def sweep_thresholds(histogram: Float64Array, levels: Float64Array = LINEAR_LEVELS) -> Confusion:
    """Return the confusion of `level >= threshold` for 256 thresholds, from 1 down to 0."""
    bins = (levels * 255).astype(np.uint8)
    fp, tp = (np.bincount(bins, row, 256)[::-1].cumsum() for row in histogram)
    return Confusion(tp, fp, tp[-1] - tp, fp[-1] - fp)


def compute_mae(histogram: Float64Array, levels: Float64Array = LINEAR_LEVELS) -> float:
    """Return the mean absolute error. An empty truth gives the map's mean."""
    return float((histogram[0] @ levels + histogram[1] @ (1 - levels)) / histogram.sum())


def compute_e_measures(sweep: Confusion) -> Float64Array:
    """Return the E-measure (Fan et al., IJCAI 2018) at each threshold of `sweep`.

    An empty truth gives the fraction of pixels predicted negative. As in the reference code, the
    denominator is the pixel count minus 1, so a perfect mask scores slightly above 1.
    """
    tp, fp, fn, tn = sweep
    pixel_count, true_area = (tp + fp + fn + tn)[0], (tp + fn)[0]
    if true_area in (0, pixel_count):
        alignment_sum = tp + tn
    else:
        predicted = np.array([[1], [1], [0], [0]]) - (tp + fp) / pixel_count
        true = np.array([[1], [0], [1], [0]]) - true_area / pixel_count
        alignment = 2 * predicted * true / (predicted**2 + true**2 + _EPSILON)
        alignment_sum = ((alignment + 1) ** 2 / 4 * np.array(sweep)).sum(axis=0)
    return np.asarray(alignment_sum / max(pixel_count - 1, 1), np.float64)


def compute_roc_curve(histogram: Float64Array) -> tuple[Float64Array, Float64Array] | None:
    """Return false and true positive rates from (0, 0) to (1, 1), or None if a class is empty."""
    if not histogram.sum(axis=1).all():
        return None
    tp, fp, _, _ = sweep_thresholds(histogram)
    return np.append(0, fp / fp[-1]), np.append(0, tp / tp[-1])


def compute_roc_auc(histogram: Float64Array) -> float | None:
    """Return the ROC-AUC, or None if a class is empty. A binary map gives balanced accuracy."""
    curve = compute_roc_curve(histogram)
    return None if curve is None else float(np.trapezoid(curve[1], curve[0]))


def compute_s_measure(quadrants: Float64Array, levels: Float64Array = LINEAR_LEVELS) -> float:
    """Return the S-measure (Fan et al., ICCV 2017) from `compute_quadrant_histograms`.

    An empty truth gives 1 minus the map's mean. A quadrant without pixels has zero weight, where
    pysodmetrics returns NaN.
    """
    background, foreground = histogram = quadrants.sum(axis=0)
    pixel_count = histogram.sum()
    if not foreground.any() or not background.any():
        return float((background @ (1 - levels) + foreground @ levels) / pixel_count)
    object_term = _score_object(foreground, levels) + _score_object(background, 1 - levels)
    region_term = sum(
        quadrant.sum() * _compute_ssim(quadrant, levels) for quadrant in quadrants if quadrant.any()
    )
    return max(0.0, float(object_term + region_term) / float(2 * pixel_count))


def _score_object(counts: Float64Array, values: Float64Array) -> float:
    """Return the object-aware similarity of one class, multiplied by its area."""
    area = counts.sum()
    mean = counts @ values / area
    deviation = np.sqrt(counts @ (values - mean) ** 2 / max(area - 1, 1))
    return float(area * 2 * mean / (mean**2 + 1 + deviation + _EPSILON))


def _compute_ssim(histogram: Float64Array, levels: Float64Array) -> float:
    grey_counts, area = histogram.sum(axis=0), histogram.sum()
    # Dividing before the dot product gives a constant region a variance of exactly 0.
    map_mean, true_mean = (grey_counts / area) @ levels, histogram[1].sum() / area
    map_offsets, true_offsets = levels - map_mean, np.array([0, 1]) - true_mean
    sum_of_squares = grey_counts @ map_offsets**2 + histogram.sum(axis=1) @ true_offsets**2
    numerator = 4 * map_mean * true_mean * (true_offsets @ histogram @ map_offsets)
    denominator = (map_mean**2 + true_mean**2) * sum_of_squares
    return float(numerator / denominator) if numerator else float(denominator == 0)


def compute_weighted_f_measure(
    probability: ImageArray,
    truth: Mask,
    histogram: Float64Array,
    levels: Float64Array = LINEAR_LEVELS,
) -> float:
    """Return the weighted F-measure (Margolin et al., CVPR 2014), given the frame's `histogram`.

    An empty truth gives 0, as in pysodmetrics.
    """
    true_box = find_bounding_box(truth)
    if not true_box.area:
        return 0.0
    crop = _expand_box(true_box, _BLUR_RADIUS, truth.shape).slices
    area = histogram[1].sum()
    tp = area - _sum_false_negatives(probability[crop], truth[crop], levels)
    fp = 2 * histogram[0] @ levels - _sum_discounts(probability, truth, true_box, levels)
    recall, precision = tp / area, tp / (tp + fp + _EPSILON)
    return float(2 * recall * precision / (recall + precision + _EPSILON))


def _sum_false_negatives(probability: ImageArray, truth: Mask, levels: Float64Array) -> float:
    """Sum, over the foreground, the minimum of the error and the blurred error."""
    padded_truth, padded_map = np.pad(truth, _PADDING), np.pad(probability, _PADDING)
    kernel = np.ones((2 * _BLUR_RADIUS + 1,) * 2, np.uint8)
    margin = np.flatnonzero(np.pad(cv2.dilate(truth.view(np.uint8), kernel) > truth, _PADDING))
    offsets = _NEIGHBOUR_OFFSETS @ (1, padded_truth.shape[1])
    nearest = margin + offsets[padded_truth.ravel()[margin[:, None] + offsets].argmax(axis=1)]
    padded_map.ravel()[margin] = padded_map.ravel()[nearest]
    unpadded_map = padded_map[_PADDING:-_PADDING, _PADDING:-_PADDING]
    error = cv2.LUT(unpadded_map, (1 - levels).astype(np.float32))
    blurred = cv2.sepFilter2D(error, -1, _BLUR_KERNEL, _BLUR_KERNEL, borderType=cv2.BORDER_CONSTANT)
    return float(np.minimum(error, blurred)[truth].sum(dtype=np.float64))


def _sum_discounts(
    probability: ImageArray, truth: Mask, true_box: Box, levels: Float64Array
) -> float:
    """Sum the amounts by which proximity to `truth` lowers each false positive's weight of 2."""
    limit = _expand_box(true_box, _MAX_DISCOUNT_DISTANCE, truth.shape)
    crop = find_bounding_box(probability).union(true_box).intersection(limit).slices
    is_false_positive = (probability[crop] > 0) > truth[crop]
    if not is_false_positive.any():
        return 0.0
    distances = compute_distance_map(truth[crop])[is_false_positive]
    errors = levels[probability[crop][is_false_positive]]
    # A dot product of this length would start BLAS threads, which then spin on every core.
    return float((errors * np.exp2(distances / -_DISCOUNT_HALF_DISTANCE)).sum())


def _expand_box(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    expanded = Box(box.x - margin, box.y - margin, box.width + 2 * margin, box.height + 2 * margin)
    return expanded.intersection(Box(0, 0, shape[1], shape[0]))


def compute_auc(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> float:
    """Return the area under the ROC curve. A tie counts one half. Neither list may be empty."""
    ordered = np.sort(negative_scores)
    lower, upper = (np.searchsorted(ordered, positive_scores, side) for side in ("left", "right"))
    return float((lower + upper).mean() / 2 / len(ordered))
