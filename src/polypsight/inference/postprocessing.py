"""Conversion of a probability map to detections: instances, CRF refinement and calibration."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cv2
import numpy as np

from polypsight.core.frame import ModelOutput
from polypsight.core.geometry import Box, FloatArray, ImageArray, Points, resize_nearest
from polypsight.core.polyp import Polyp
from polypsight.core.probability import compute_neg_log_complement, logit, sigmoid
from polypsight.formats.card import Calibration
from polypsight.formats.recipe import OutlineRule
from polypsight.inference.crf import CrfConfig, compute_marginals

MAX_DETECTIONS = 32
_MIN_PEAK = 0.1  # a component with a lower maximum is not a candidate
_POLYGON_TOLERANCE = 0.6  # pixels, for polygon simplification
_MIN_AREA_FRACTION = 2.5e-4  # of the map: about a sixtieth of its width, squared
_BLUR_SIGMA_FRACTION = 0.01  # of the map's height
_DILATION_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class PostprocessingConfig:
    """A model's binarisation rule, optional CRF, and score and type calibrations."""

    rule: OutlineRule
    crf: CrfConfig | None = None
    calibration: Calibration = field(default_factory=Calibration)
    type_calibration: Calibration = field(default_factory=Calibration)


class Detections(NamedTuple):
    """One frame's candidates by descending score, and the map that their outlines follow."""

    candidates: tuple[Polyp, ...]
    probability: FloatArray


class _Component(NamedTuple):
    """A connected component of a probability map, and the threshold that binarises it."""

    window: Box
    values: FloatArray  # within `window`; zero outside the component
    threshold: float
    is_confident: bool  # its maximum exceeds 0.5


def extract_detections(
    probability: FloatArray, output: ModelOutput, config: PostprocessingConfig
) -> Detections:
    """Return the detections in `probability`: `output.probability`, or its temporal average.

    Each has a calibrated score, and a type estimate and a unit embedding if `output` has them.
    """
    if output.detections is not None:
        return Detections(output.detections, probability)
    refined = None
    if config.crf:
        assert output.image is not None
        refined = refine_probability(probability, output.image, config.rule, config.crf)
    instances, candidates = extract_instances(probability, output.box, config.rule, refined), []
    for instance in instances:
        score = apply_calibration(config.calibration, instance.score, instances[0].score)
        neoplastic = embedding = None
        if output.neoplastic_logits is not None:
            (type_logit,) = pool_features(instance, output.box, output.neoplastic_logits[None])
            estimate = sigmoid(float(type_logit))
            neoplastic = round(apply_calibration(config.type_calibration, estimate, estimate), 3)
        if output.embeddings is not None:
            pooled = pool_features(instance, output.box, output.embeddings)
            embedding = pooled / max(np.linalg.norm(pooled), 1e-9)
        candidates.append(
            replace(instance, score=score, neoplastic=neoplastic, embedding=embedding)
        )
    return Detections(tuple(candidates), probability if refined is None else refined)


def apply_calibration(calibration: Calibration, raw_score: float, top_score: float) -> float:
    """Return the calibrated `raw_score`, in a frame whose highest raw score is `top_score`."""
    feature = (
        compute_neg_log_complement(raw_score)
        if calibration.scale == "surprise"
        else logit(raw_score)
    )
    margin = logit(top_score) - logit(raw_score)
    score_logit = calibration.slope * feature - calibration.rivalry * margin + calibration.intercept
    return round(sigmoid(score_logit), 4)


def blur_probability(probability: FloatArray, rule: OutlineRule) -> FloatArray:
    """Blur `probability` if `rule` is `half_peak`, under which a weak component would fragment."""
    if rule != "half_peak":
        return probability
    return cv2.GaussianBlur(probability, (0, 0), _BLUR_SIGMA_FRACTION * len(probability))


def refine_probability(
    probability: FloatArray, image: ImageArray, rule: OutlineRule, crf: CrfConfig
) -> FloatArray:
    """Return the CRF marginals of `probability` at the resolution of the network input `image`.

    Each confident component is first rescaled so that its threshold under `rule` becomes 0.5.
    """
    rescaled = probability.copy()
    for component in _find_components(probability, rule):
        if component.is_confident:
            rescaled[component.window.slices] += component.values * (0.5 / component.threshold - 1)
    return compute_marginals(crf, image, cv2.resize(rescaled, image.shape[1::-1]))


def extract_instances(
    probability: FloatArray, box: Box, rule: OutlineRule, refined: FloatArray | None = None
) -> tuple[Polyp, ...]:
    """Return the instances in a map that covers `box`, in frame pixels, by descending raw score.

    A score is the mean probability inside the outline. `half_peak` binarises each component at
    half of its maximum, so low confidence reduces the score and not the area. `one_half`
    binarises at 0.5, as the papers do.

    If `refined` is given, confident components take their outlines from it, binarised at 0.5.
    They keep their scores, so that the model's calibration and threshold remain valid.
    """
    if probability.max() < _MIN_PEAK:
        return ()
    outlines = []
    score_map = None if refined is None else np.zeros_like(probability)
    for component in _find_components(probability, rule):
        for window, values, mask in _binarise_component(component, rule, probability.size):
            score = cv2.mean(values, mask)[0]
            if score_map is not None and component.is_confident:
                score_map[window.slices][mask > 0] = score
            else:
                outline = _trace_outline(
                    values, mask, component.threshold, window, probability, box
                )
                outlines.append((score, outline))
    if refined is not None and score_map is not None and score_map.any():
        score_map = resize_nearest(score_map, refined.shape[::-1])
        component = _Component(Box(0, 0, *refined.shape[::-1]), refined, 0.5, True)
        for window, values, mask in _binarise_component(component, rule, refined.size):
            if score := cv2.minMaxLoc(score_map[window.slices], mask)[1]:
                outlines.append((score, _trace_outline(values, mask, 0.5, window, refined, box)))
    instances = (
        Polyp(Box(*cv2.boundingRect(outline)), round(score, 4), outline)
        for score, outline in outlines
        if outline is not None
    )
    return tuple(sorted(instances, key=lambda polyp: -polyp.score)[:MAX_DETECTIONS])


def pool_features(polyp: Polyp, box: Box, features: FloatArray) -> FloatArray:
    """Return the mean inside `polyp` of (channels, height, width) `features` that cover `box`."""
    height, width = features.shape[1:]
    mask = np.zeros((4 * height, 4 * width), np.uint8)  # supersampled: a polyp may be under a cell
    scale = np.divide(mask.shape[::-1], box[2:])
    cv2.fillPoly(mask, [((polyp.polygon - box[:2]) * scale).astype(np.int32)], (255,))
    coverage = cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
    pooled: FloatArray = np.einsum("chw,hw->c", features, coverage) / max(coverage.sum(), 1)
    return pooled


def _find_components(probability: FloatArray, rule: OutlineRule) -> Iterator[_Component]:
    for window, mask in _split_mask(probability > _MIN_PEAK / 2):
        values = probability[window.slices] * mask
        peak = float(values.max())
        if peak >= _MIN_PEAK:
            threshold = 0.5 if rule == "one_half" and peak > 0.5 else peak / 2
            yield _Component(window, values, threshold, peak > 0.5)


def _binarise_component(
    component: _Component, rule: OutlineRule, map_area: int
) -> Iterator[tuple[Box, FloatArray, ImageArray]]:
    """Yield the window in the map, the values and the 0/1 mask of each region above threshold."""
    left, top = component.window[:2]
    for region, mask in _split_mask(component.values > component.threshold):
        if rule != "half_peak" or cv2.countNonZero(mask) >= _MIN_AREA_FRACTION * map_area:
            window = Box(left + region.x, top + region.y, region.width, region.height)
            yield window, component.values[region.slices], mask


def _split_mask(mask: ImageArray) -> Iterator[tuple[Box, ImageArray]]:
    """Yield the largest connected regions, each as a window padded by one cell and a 0/1 mask."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    bounds = Box(0, 0, mask.shape[1], mask.shape[0])
    for label in np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")[:MAX_DETECTIONS] + 1:
        x, y, width, height, _ = stats[label].tolist()
        window = Box(x - 1, y - 1, width + 2, height + 2).intersection(bounds)
        yield window, (labels[window.slices] == label).view(np.uint8)


def _trace_outline(
    values: FloatArray,
    mask: ImageArray,
    threshold: float,
    window: Box,
    probability: FloatArray,
    box: Box,
) -> Points | None:
    """Return a region's polygon in frame pixels. Only its `window` of the map is upsampled."""
    # The ring of cells around the region gives its boundary sub-cell precision.
    values = values * cv2.dilate(mask, _DILATION_KERNEL)
    scale = np.divide(box[2:], probability.shape[::-1])
    start = np.floor(scale * window[:2]).astype(int)
    stop = np.minimum(np.ceil(scale * window.edges[2:]).astype(int), box[2:])
    transform = np.column_stack([np.diag(1 / scale), (start + 0.5) / scale - 0.5 - window[:2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    grey = cv2.convertScaleAbs(values, alpha=127.5 / threshold)
    upsampled = cv2.warpAffine(
        grey, transform, (stop - start).tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    mask = cv2.threshold(upsampled, 127, 255, cv2.THRESH_BINARY)[1]
    offset = (start + box[:2]).tolist()
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=offset)
    if not contours:
        return None
    tolerance = _POLYGON_TOLERANCE * max(1, max(box[2:]) / 700)
    outline = cv2.approxPolyDP(max(contours, key=cv2.contourArea), tolerance, True).reshape(-1, 2)
    return outline if len(outline) >= 3 else None
