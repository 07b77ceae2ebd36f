"""Overlap and surface-distance metrics of two binary masks of shape (height, width)."""

import math
from functools import reduce
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from polypsight.core.geometry import Box, FloatArray, ImageArray, Mask

DEFAULT_TOLERANCE = 5.0  # pixels
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class Confusion(NamedTuple):
    """Pixel counts: four integers, or four arrays with one entry per threshold."""

    true_positive: Any
    false_positive: Any
    false_negative: Any
    true_negative: Any


def compute_confusion(predicted: NDArray[Any], truth: NDArray[Any]) -> Confusion:
    """Count the pixels of `predicted` against `truth`. Non-zero pixels are foreground."""
    if predicted.shape != truth.shape:
        raise ValueError(f"predicted and truth have shapes {predicted.shape} and {truth.shape}")
    tp = int(np.count_nonzero(np.logical_and(predicted, truth)))
    fp = int(np.count_nonzero(predicted)) - tp
    fn = int(np.count_nonzero(truth)) - tp
    return Confusion(tp, fp, fn, truth.size - tp - fp - fn)


def compute_dice(predicted: NDArray[Any], truth: NDArray[Any]) -> float:
    """Return Dice: 0 if one mask is empty, and 1 if both are (PraNet's scorer gives 0)."""
    return compute_overlap_scores(compute_confusion(predicted, truth))["dice"]


def compute_overlap_scores(confusion: Confusion, zero_division: float = 1.0) -> dict[str, float]:
    """Return Dice, Jaccard, F2, precision, recall, accuracy and the two-class mean IoU.

    A `confusion` of several thresholds gives the mean over them. A foreground ratio with a zero
    denominator is `zero_division`. EndoCV uses 1: two empty masks score 1, and an empty prediction
    has precision 1. PraNet's scorer uses 0. The ResUNet++ paper's "IoU" is `mean_iou`.
    """
    tp, fp, fn, tn = np.array(confusion, np.float64).reshape(4, -1)
    ratios = {
        "dice": (2 * tp, 2 * tp + fp + fn),
        "jaccard": (tp, tp + fp + fn),
        "f2": (5 * tp, 5 * tp + fp + 4 * fn),
        "precision": (tp, tp + fp),
        "recall": (tp, tp + fn),
        "accuracy": (tp + tn, tp + fp + fn + tn),
        "background": (tn, tn + fp + fn),
    }
    numerators, denominators = np.array(list(ratios.values())).swapaxes(0, 1)
    values = np.full(numerators.shape, float(zero_division))
    values[-1] = 1
    np.divide(numerators, denominators, out=values, where=denominators > 0)
    scores = dict(zip(ratios, values.mean(axis=1).tolist(), strict=True))
    scores["mean_iou"] = (scores["jaccard"] + scores.pop("background")) / 2
    return scores


def compute_surface_scores(
    predicted: Mask, truth: Mask, tolerance: float = DEFAULT_TOLERANCE
) -> dict[str, float]:
    """Return NSD, MASD and the average Hausdorff distance. Distances are in pixels.

    A boundary pixel has a 4-neighbour outside the mask or the frame, as in MONAI.

    - `nsd` is the fraction of both boundaries that is within `tolerance` of the other.
    - `masd` averages the two directed mean boundary distances; MONAI pools the directions.
    - `hausdorff` is the same average over all mask pixels, as the EndoCV2022 paper defines it.
      EndoCV2021's public scorer measures between image rows, and gives other values.

    Two empty masks give 1, 0 and 0. One empty mask gives 0 and, twice, the frame's diagonal.
    MONAI gives infinity or NaN there, and a mean that omits those would reward a missed polyp.
    """
    window = find_bounding_box(predicted, truth)
    if not window.area:
        return {"nsd": 1.0, "masd": 0.0, "hausdorff": 0.0}
    masks = predicted[window.slices], truth[window.slices]
    if not (masks[0].any() and masks[1].any()):
        diagonal = math.hypot(*truth.shape)
        return {"nsd": 0.0, "masd": diagonal, "hausdorff": diagonal}
    boundaries = _extract_boundary(masks[0]), _extract_boundary(masks[1])
    boundary_distances, mean_mask_distances = [], []
    for source, target in ((0, 1), (1, 0)):
        # From outside a mask, its nearest pixel is a boundary pixel: one transform serves both.
        distances = compute_distance_map(boundaries[target])
        boundary_distances.append(distances[boundaries[source]])
        distance_sum = distances[masks[source] > masks[target]].sum(dtype=np.float64)
        mean_mask_distances.append(distance_sum / np.count_nonzero(masks[source]))
    # Squared distances are integers, so rounding makes equality with `tolerance` exact.
    squares = np.rint(np.square(np.concatenate(boundary_distances), dtype=np.float64))
    return {
        "nsd": float(np.mean(np.sqrt(squares) <= tolerance)),
        "masd": float(sum(values.mean(dtype=np.float64) for values in boundary_distances) / 2),
        "hausdorff": float(sum(mean_mask_distances) / 2),
    }


def find_bounding_box(*images: ImageArray | Mask) -> Box:
    """Return the box of all non-zero pixels, or an empty one. Metrics crop to it for speed."""
    boxes = [Box(*cv2.boundingRect(image.view(np.uint8))) for image in images]
    return reduce(Box.union, [box for box in boxes if box.area] or [Box(0, 0, 0, 0)])


def compute_distance_map(mask: Mask) -> FloatArray:
    """Return each pixel's exact Euclidean distance to the nearest foreground pixel of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _extract_boundary(mask: Mask) -> Mask:
    pixels = mask.view(np.uint8)
    eroded = cv2.erode(pixels, _CROSS_KERNEL, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    return mask > eroded.view(np.bool_)
