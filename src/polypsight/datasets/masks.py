"""Read masks and grey maps in any encoding, and rasterise COCO and YOLO shapes.

The encoding is detected per dataset. Per file, a faint probability map with a maximum of 1 would
be misread as a 0/1 mask.
"""

import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from polypsight.core.errors import InputError, LimitError
from polypsight.core.geometry import ImageArray, Mask, check_frame_size
from polypsight.core.limits import MAX_OUTLINE_CROSSINGS
from polypsight.datasets.annotations import Polygon, RunLengthEncoding, ShapeMask
from polypsight.datasets.sample import MaskSource, Sample
from polypsight.media.images import RawImage, read_raw_image

_SAMPLE_SIZE = 24  # non-blank files that determine the encoding, if any has a level above 127
_DIM_SAMPLE_SIZE = 400  # otherwise
_MIN_COLOUR_LEVEL = 32  # a lower level is an instance id or noise
_MIN_REGION_PIXELS = 25


@dataclass(frozen=True)
class MaskEncoding:
    """How a set of files encodes polyps. A pixel is foreground from half of `white_level` up."""

    # 0/255, 0/1, instance ids, JPEG, palette, colour, 16-bit, grey map or outlines
    kind: str = "0/255"
    white_level: float = 255  # the stored value for probability 1, on the brightest channel
    uses_palette_indices: bool = False  # the palette's colours are uninformative
    is_ground_truth: bool = False  # a file too faint to contain a polyp is an error, not blank

    @property
    def is_graded(self) -> bool:
        """Whether values between 0 and `white_level` are confidences."""
        return self.kind == "grey map"


@dataclass(frozen=True)
class _MaskStatistics:
    max_level: float
    min_level: float  # above zero
    has_hard_edges: bool  # the brightest region borders the background directly, as in a label
    is_soft: bool  # intermediate values cover more than the region's border
    is_lossy: bool
    is_coloured: bool
    has_palette: bool
    uses_palette_indices: bool
    is_float: bool


def detect_encoding(sources: Iterable[MaskSource], is_ground_truth: bool = False) -> MaskEncoding:
    """Detect the encoding of `sources` from a deterministic sample, skipping unreadable files.

    With `is_ground_truth`, dim uniform regions are labels; in predictions they are low confidences.
    """
    sources = list(sources)
    paths = sorted((source for source in sources if isinstance(source, Path)), key=str)
    if sources and not paths:
        return MaskEncoding("outlines", is_ground_truth=is_ground_truth)
    random.Random(0).shuffle(paths)
    files: list[_MaskStatistics] = []
    for path in paths:
        try:
            statistics = _compute_statistics(path, read_raw_image(path))
        except InputError:
            continue  # reported when the mask itself is read
        if statistics:
            files.append(statistics)
            is_bright = any(file.max_level > 127 for file in files)
            if len(files) >= (_SAMPLE_SIZE if is_bright else _DIM_SAMPLE_SIZE):
                break
    if not files:
        return MaskEncoding(is_ground_truth=is_ground_truth)
    uses_indices = any(file.uses_palette_indices for file in files)
    kind, white = ("palette", 1) if uses_indices else _classify_encoding(files, is_ground_truth)
    return MaskEncoding(kind, white, uses_indices, is_ground_truth)


def encodings_of(samples: Iterable[Sample]) -> dict[str, MaskEncoding]:
    """Map each dataset name in `samples` to its masks' encoding, or the default if it has none."""
    masks: dict[str, list[MaskSource]] = defaultdict(list)
    for sample in samples:
        masks[sample.dataset] += [sample.mask] if sample.mask else []
    return {name: detect_encoding(sources, is_ground_truth=True) for name, sources in masks.items()}


def read_grey_map(path: MaskSource, encoding: MaskEncoding) -> ImageArray:
    """Return (height, width) uint8 levels, scaled by `encoding` and never by the file's maximum."""
    if isinstance(path, ShapeMask):
        return rasterise_shapes(path) * np.uint8(255)
    image, white = read_raw_image(path), encoding.white_level
    levels = _extract_levels(path, image, encoding.uses_palette_indices)
    peak = float(levels.max())
    # The encoding was detected from a sample, so every file is validated against it.
    is_too_faint = encoding.is_ground_truth and not image.lossy and 0 < 2 * peak < white
    is_too_bright = peak > 127 if encoding.kind == "0/1" else peak > 255 == white
    if is_too_bright or (is_too_faint and np.count_nonzero(levels == peak) >= _MIN_REGION_PIXELS):
        raise InputError(
            f"{path}: its maximum value is {peak:g}, but the set encodes polyps as {white:g}; "
            "save all its masks the same way"
        )
    if levels.dtype == np.uint8 and white == 255:
        return levels
    scalable = levels if levels.dtype in (np.uint8, np.uint16) else levels.astype(np.float32)
    return cv2.convertScaleAbs(scalable, alpha=255 / white)


def read_mask(path: MaskSource, encoding: MaskEncoding) -> Mask:
    """Return a (height, width) boolean mask: `read_grey_map` thresholded at 128."""
    return read_grey_map(path, encoding) > 127


def is_photograph(path: Path) -> bool:
    """Return whether the file is clearly a colour photograph rather than a mask."""
    values = read_raw_image(path).values[::4, ::4]
    if values.ndim < 3 or values.shape[2] < 3:
        return False
    chromatic = values[np.ptp(values[..., :3], axis=2) > 16][:, :3]
    mixed_count = (chromatic.min(axis=1, initial=255) > 24).sum()  # mask colours are pure, or few
    return bool(mixed_count > values[..., 0].size / 8 and len(np.unique(chromatic[:, 0])) > 24)


def rasterise_shapes(shape_mask: ShapeMask) -> Mask:
    """Return the (height, width) mask of pixels whose centres lie inside any of the shapes."""
    (width, height), source = shape_mask.size, shape_mask.source
    check_frame_size(source, width, height)
    mask = np.zeros((height, width), bool)
    for shape in shape_mask.shapes:
        if not isinstance(shape, RunLengthEncoding):
            _fill_polygon(mask, shape, source)
            continue
        counts = _decode_rle_string(shape.counts) if isinstance(shape.counts, str) else shape.counts
        if sum(counts) != mask.size or min(counts) < 0:
            raise InputError(f"{source}: a run-length mask does not fit its {width}x{height} image")
        mask |= np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T
    return mask


def _extract_levels(path: Path, image: RawImage, uses_palette_indices: bool) -> NDArray[Any]:
    """Return each pixel's maximum over channels, since pure red has a low luminance."""
    values = image.values
    if image.palette is not None:
        return values if uses_palette_indices else cv2.LUT(values, image.palette.max(axis=1))
    if values.dtype.kind != "u" and not (np.isfinite(values).all() and values.min() >= 0):
        raise InputError(
            f"{path}: has negative or non-finite values; save probabilities, not logits"
        )
    if values.ndim == 2:
        return values
    channels = list(cv2.split(values) if values.itemsize <= 2 else np.moveaxis(values, -1, 0))
    alpha = channels.pop() if len(channels) in (2, 4) else None
    levels: NDArray[Any] = reduce(np.maximum, channels)
    if alpha is None or alpha.min() == alpha.max() > 0:
        return levels
    # Image editors store the polyp, in any colour, on a transparent layer.
    return alpha if levels.min() == levels.max() else np.where(alpha > 0, levels, 0)


def _compute_statistics(path: Path, image: RawImage) -> _MaskStatistics | None:
    """Return the statistics that discriminate between encodings, or None for a blank file."""
    uses_indices, colours = False, image.values[::4, ::4]
    if image.palette is not None:
        used = np.flatnonzero(cv2.calcHist([image.values], [0], None, [256], [0, 256]))
        colours = image.palette[used][None]
        black_count = int((colours.max(axis=2) == 0).sum())
        is_colour_map = len(used) <= _MIN_COLOUR_LEVEL and used[0] == 0 and np.ptp(colours[0, 0])
        uses_indices = len(used) > 1 and (
            black_count == len(used) or (not black_count and bool(is_colour_map))
        )
    levels = _extract_levels(path, image, uses_indices)
    peak = levels.max()
    if not peak:
        return None
    nonzero = levels[levels > 0]
    is_edge = (levels[:, 1:] == peak) != (levels[:, :-1] == peak)
    neighbours = np.minimum(levels[:, 1:][is_edge], levels[:, :-1][is_edge])
    intermediate_count = int(np.count_nonzero((nonzero > 0.06 * peak) & (nonzero < 0.94 * peak)))
    is_hard = int(np.count_nonzero(neighbours)) <= 0.4 * len(neighbours)
    return _MaskStatistics(
        max_level=float(peak),
        min_level=float(nonzero.min()),
        has_hard_edges=is_hard and not image.lossy,
        is_soft=intermediate_count > (0.2 * len(nonzero) if image.lossy else 3 * len(neighbours)),
        is_lossy=image.lossy,
        is_coloured=colours.ndim == 3
        and colours.shape[2] >= 3
        and bool(np.abs(np.diff(colours[..., :3].astype(np.float32))).max() > peak / 3),
        has_palette=image.palette is not None,
        uses_palette_indices=uses_indices,
        is_float=levels.dtype.kind == "f",
    )


def _classify_encoding(files: list[_MaskStatistics], is_truth: bool) -> tuple[str, float]:
    """Return the `kind` and `white_level` of a set of files."""
    peak, min_level = max(f.max_level for f in files), min(f.min_level for f in files)
    is_lossy, is_coloured = any(f.is_lossy for f in files), any(f.is_coloured for f in files)
    is_hard = all(file.has_hard_edges for file in files)
    if any(file.is_float for file in files) and peak <= 1:
        return ("0/1" if is_hard and min_level == 1 else "grey map"), 1
    if peak == 1 or (is_lossy and peak <= 3):
        return "0/1", 1
    starts_at_one = is_hard and min_level == 1 and (peak < 128 or (is_truth and 255 < peak < 65535))
    if starts_at_one or (is_truth and peak < _MIN_COLOUR_LEVEL and not is_lossy):
        return "instance ids", 1
    white: float = 255 if peak <= 255 else peak if peak in (1023, 4095) else 65535
    if is_hard and (is_truth or is_coloured):
        levels = [level for file in files for level in (file.min_level, file.max_level)]
        white = min((level for level in levels if level >= _MIN_COLOUR_LEVEL), default=white)
    elif (is_truth or is_coloured) and _MIN_COLOUR_LEVEL <= peak < 0.65 * white:
        white = peak
    if is_coloured:
        return ("palette" if any(file.has_palette for file in files) else "colour"), white
    soft_count = sum(file.is_soft and not file.has_hard_edges for file in files)
    if (is_hard and not is_truth and min_level < white) or soft_count > len(files) / 8:
        return "grey map", white
    if is_hard and white < peak:
        return "instance ids", white
    return ("JPEG" if is_lossy else "16-bit" if peak > 255 else f"0/{white:g}"), white


def _fill_polygon(mask: Mask, polygon: Polygon, source: Path) -> None:
    """Fill by the even-odd rule. `cv2.fillPoly` also sets edge pixels, which dilates the shape."""
    height, width = mask.shape
    x, y = np.reshape(polygon, (-1, 2)).T - 0.5
    next_x, next_y = np.roll(x, -1), np.roll(y, -1)
    start_rows, stop_rows = np.ceil(np.sort([y, next_y], axis=0)).clip(0, height).astype(int)
    row_counts = stop_rows - start_rows
    if row_counts.sum() > MAX_OUTLINE_CROSSINGS:
        limit = f"the limit of {MAX_OUTLINE_CROSSINGS:,} pixels"
        raise LimitError(f"{source}: the total height of a polygon's edges is past {limit}")
    edge = np.repeat(np.arange(len(x)), row_counts)
    rows = start_rows[edge] + np.arange(len(edge)) - (row_counts.cumsum() - row_counts)[edge]
    columns = x[edge] + (rows - y[edge]) * (next_x - x)[edge] / (next_y - y)[edge]
    top, bottom = start_rows.min(), stop_rows.max()
    crossings = np.zeros((bottom - top, width + 1), bool)
    np.logical_xor.at(crossings, (rows - top, np.ceil(columns).clip(0, width).astype(int)), True)
    mask[top:bottom] |= np.logical_xor.accumulate(crossings, axis=1)[:, :width]


def _decode_rle_string(text: str) -> tuple[int, ...]:
    """Decode COCO's RLE: 5 bits per character; from the fourth, run i is a delta from run i - 2."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20 or shift > 60:
            value -= (1 << shift) if bits & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return tuple(counts)
