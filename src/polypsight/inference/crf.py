"""A binary dense conditional random field (Krähenbühl and Koltun, 2011).

Inference is mean-field with symmetrically normalised kernels, so the parameters match
pydensecrf's. With two labels, a pixel's state is one number: its polyp logit.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from polypsight.core.geometry import Box, FloatArray, ImageArray, Mask
from polypsight.core.probability import logit

_Keys = NDArray[np.int64]
_Indexes = NDArray[np.intp]
_EPSILON = 1e-5  # initial probabilities are clipped this far from 0 and 1
_SPATIAL_RADIUS, _COLOUR_RADIUS = 3, 2  # sigmas
_SAMPLES_PER_SIGMA = 5
_AXIS_BITS, _FRACTION_BITS = 3, 16


@dataclass(frozen=True)
class CrfConfig:
    """The defaults are those of the ResUNet++ authors. Distances are in pixels."""

    iterations: int = 10
    confidence: float | None = 0.7  # unary probability of the binarised map; None uses the map
    spatial_weight: float = 3.0
    spatial_sigma: float = 3.0
    colour_weight: float = 0.0
    colour_distance: float = 8.0  # the bilateral kernel's spatial sigma
    colour_sigma: float = 5.0  # its sigma in 8-bit RGB


CRF_FORMS = {
    "spatial": CrfConfig(),
    "colour": CrfConfig(iterations=5, confidence=None, colour_weight=1.5),
}
DEFAULT_CRF_FORM = "spatial"


def compute_marginals(crf: CrfConfig, image: ImageArray, probability: FloatArray) -> FloatArray:
    """Return each pixel's polyp marginal, given an RGB `image` and a map of the same size."""
    logits = _compute_unary_logits(crf, probability)
    max_pairwise = crf.spatial_weight + crf.colour_weight
    # Far from any polyp every neighbour is background, so the marginal has a closed form.
    marginals = _apply_sigmoid(logits - max_pairwise)
    if logits.max() <= 0:
        return marginals
    window = _find_active_window(crf, logits)
    unary = logits[window.slices]
    spatial = _SpatialTerm(crf, window, logits.shape)
    constant, bilateral = unary + spatial.offset, None
    if crf.colour_weight:
        is_free = np.abs(unary) < max_pairwise  # only these pixels can change label
        constant += np.sign(unary) * ~is_free * crf.colour_weight
        bilateral = _BilateralTerm(crf, image, logits, window, is_free) if is_free.any() else None
    belief = _apply_sigmoid(unary)
    for _ in range(crf.iterations):
        total = spatial(belief) + constant
        if bilateral:
            total.ravel()[bilateral.free_indexes] += bilateral(belief)
        belief = _apply_sigmoid(total)
    marginals[window.slices] = belief
    return marginals


def _compute_unary_logits(crf: CrfConfig, probability: FloatArray) -> FloatArray:
    if crf.confidence is not None:
        unary = np.float32(logit(crf.confidence))
        return np.where(probability > 0.5, unary, -unary)
    clipped = np.clip(probability, _EPSILON, 1 - _EPSILON, dtype=np.float32)
    logits: FloatArray = np.log(clipped / (1 - clipped))
    return logits


def _apply_sigmoid(logits: FloatArray) -> FloatArray:
    probability: FloatArray = np.tanh(logits * 0.5)
    probability += 1
    probability *= 0.5
    return probability


def _find_active_window(crf: CrfConfig, logits: FloatArray) -> Box:
    """Return the padded bounds of the pixels that could be polyp without a polyp neighbour."""
    x, y, width, height = cv2.boundingRect((logits > -crf.colour_weight).view(np.uint8))
    margin = math.ceil(_SPATIAL_RADIUS * crf.spatial_sigma)
    padded = Box(x - margin, y - margin, width + 2 * margin, height + 2 * margin)
    return padded.intersection(Box(0, 0, logits.shape[1], logits.shape[0]))


class _SpatialTerm:
    """The Gaussian smoothness kernel. Its message is `offset` plus the result of a call."""

    def __init__(self, crf: CrfConfig, window: Box, shape: tuple[int, ...]) -> None:
        kernel_size = 2 * math.ceil(_SPATIAL_RADIUS * crf.spatial_sigma) + 1
        self._kernel = cv2.getGaussianKernel(kernel_size, crf.spatial_sigma, cv2.CV_32F)
        scales, totals = [], []
        for length, axis_slice in zip(shape, window.slices, strict=True):
            scale = self._filter_line(np.ones(length, np.float32)) ** -0.5  # above 1 near borders
            scales.append(scale[axis_slice])
            totals.append((scale * self._filter_line(scale))[axis_slice])
        self._scale = np.outer(*scales)
        self._gain = self._scale * (2 * crf.spatial_weight)
        self.offset: FloatArray = np.outer(*totals) * -crf.spatial_weight

    def __call__(self, belief: FloatArray) -> FloatArray:
        message: FloatArray = cv2.sepFilter2D(
            belief * self._scale, -1, self._kernel, self._kernel, borderType=cv2.BORDER_CONSTANT
        )
        message *= self._gain
        return message

    def _filter_line(self, line: FloatArray) -> FloatArray:
        return cv2.filter2D(line[:, None], -1, self._kernel, borderType=cv2.BORDER_CONSTANT)[:, 0]


class _BilateralTerm:
    """The appearance kernel's messages to the free pixels. Fixed pixels are subsampled."""

    def __init__(
        self, crf: CrfConfig, image: ImageArray, logits: FloatArray, window: Box, is_free: Mask
    ) -> None:
        self.free_indexes = np.flatnonzero(is_free)
        free_mask = np.zeros(logits.shape, bool)
        free_mask[window.slices] = is_free
        stride = max(1, round(crf.colour_distance / _SAMPLES_PER_SIGMA))
        radius = math.ceil(_COLOUR_RADIUS * crf.colour_distance)
        indexes = np.append(np.flatnonzero(free_mask), _sample_border(free_mask, stride, radius))
        features = np.empty((5, len(indexes)), np.float32)
        features[1], features[0] = np.divmod(indexes, logits.shape[1])
        features[2:] = image.reshape(-1, 3).take(indexes, axis=0).T
        features[:2] /= crf.colour_distance
        features[2:] /= crf.colour_sigma
        self._lattice = PermutohedralLattice(features)
        areas = np.full(len(indexes), stride**2, np.float32)
        areas[: len(self.free_indexes)] = 1
        scale = self._lattice(areas) ** -0.5
        self._scale, self._weight = scale[: len(self.free_indexes)], crf.colour_weight
        self._values = np.sign(logits.take(indexes)) * areas * scale

    def __call__(self, belief: FloatArray) -> FloatArray:
        free_count = len(self.free_indexes)
        self._values[:free_count] = (2 * belief.take(self.free_indexes) - 1) * self._scale
        message: FloatArray = self._lattice(self._values)[:free_count] * self._scale * self._weight
        return message


def _sample_border(mask: Mask, stride: int, radius: int) -> _Indexes:
    """Return the flat indexes of the grid points within `radius` of `mask` but outside it."""
    binary = mask.view(np.uint8)
    is_near = cv2.dilate(binary, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)) > binary
    is_on_grid = np.zeros_like(mask)
    is_on_grid[stride // 2 :: stride, stride // 2 :: stride] = True
    return np.flatnonzero(is_near & is_on_grid)


class PermutohedralLattice:
    """A unit-sigma Gaussian filter over (dimensions, points) `features` (Adams et al., 2010).

    A call filters one value per point. The result is correct up to a constant factor.
    """

    def __init__(self, features: FloatArray) -> None:
        from scipy.sparse import csr_array  # slow to import, and only the colour form needs it

        keys, weights, strides = _find_enclosing_simplices(features)
        sorted_keys = np.sort(keys, axis=None)
        vertices = sorted_keys[np.append(True, sorted_keys[1:] != sorted_keys[:-1])]
        columns = np.searchsorted(vertices, keys).T.ravel()
        row_offsets = np.arange(0, keys.size + 1, len(keys))
        # A sentinel vertex, always zero, represents every unoccupied neighbour.
        shape = keys.shape[1], len(vertices) + 1
        self._slice_matrix = csr_array((weights.T.ravel(), columns, row_offsets), shape)
        self._splat_matrix = self._slice_matrix.T
        self._neighbours = [
            _find_neighbours(vertices, int(stride)) for stride in (*strides, strides.sum())
        ]

    def __call__(self, values: FloatArray) -> FloatArray:
        vertex_values = self._splat_matrix @ values
        for previous, following in self._neighbours:
            vertex_values += (vertex_values.take(previous) + vertex_values.take(following)) / 2
        filtered: FloatArray = self._slice_matrix @ vertex_values
        return filtered


def _find_enclosing_simplices(features: FloatArray) -> tuple[_Keys, FloatArray, _Keys]:
    """Return each point's vertex keys and barycentric weights, and each axis's key stride.

    In the lattice basis the simplices partition unit cubes by the order of a point's fractional
    coordinates: from the cube's origin, step along the axis with the largest, and so on.
    """
    dimensions = len(features)
    basis = _compute_lattice_basis(dimensions)
    fixed_point = np.floor(basis * (1 << _FRACTION_BITS) @ features).astype(np.int32)
    cubes = fixed_point >> _FRACTION_BITS
    extents = np.ptp(cubes, axis=1) + 3  # includes the far vertex and its neighbour
    strides = np.cumprod([1, *extents[:-1]], dtype=np.int64)
    # A fraction stores its axis in its lowest bits, so that one sort orders both.
    tagged = (fixed_point & ((1 << _FRACTION_BITS) - 1)) << _AXIS_BITS
    tagged += np.arange(dimensions, dtype=np.int32)[:, None]
    for first, second in combinations(tagged, 2):  # much faster than `sort` on short columns
        first[:], second[:] = np.maximum(first, second), np.minimum(first, second)
    keys = np.empty((dimensions + 1, features.shape[1]), np.int64)
    keys[0] = sum(stride * cube for stride, cube in zip(strides, cubes, strict=True))
    for index, row in enumerate(tagged):
        keys[index + 1] = keys[index] + strides.take(row & ((1 << _AXIS_BITS) - 1))
    fractions = tagged.astype(np.float32) / (1 << (_FRACTION_BITS + _AXIS_BITS))
    weights = -np.diff(fractions, axis=0, prepend=np.float32(1), append=np.float32(0))
    return keys, weights, strides


def _compute_lattice_basis(dimensions: int) -> FloatArray:
    """Return the matrix from features to lattice coordinates, scaled for a filter sigma of 1."""
    ranks = np.arange(1, dimensions + 1)
    projection = np.triu(np.ones((dimensions + 1, dimensions)))
    projection[ranks, ranks - 1] = -ranks
    projection *= math.sqrt(2 / 3) / np.sqrt(ranks * (ranks + 1))
    basis: FloatArray = (projection[-1] - projection[:-1]).astype(np.float32)
    return basis


def _find_neighbours(vertices: _Keys, stride: int) -> tuple[_Indexes, _Indexes]:
    """Return the indexes of the vertices one `stride` before and after each vertex."""
    sentinel = len(vertices)
    indexes = np.searchsorted(vertices, vertices + stride)
    linked = np.flatnonzero(vertices.take(indexes, mode="clip") == vertices + stride)
    previous, following = np.full((2, sentinel + 1), sentinel)
    following[linked], previous[indexes[linked]] = indexes[linked], linked
    return previous, following
