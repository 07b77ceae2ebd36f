"""One detection in one frame."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np

from polypsight.core.geometry import Box, FloatArray, ImageArray, Points, Size

_MIN_TYPE_CONFIDENCE = 0.8


@dataclass(frozen=True)
class Polyp:
    """A detection. Coordinates are pixels of the whole frame, in display orientation."""

    box: Box
    score: float
    # The contour through the outermost pixels, (n, 2) as x, y. None for a box-only model.
    outline: Points | None = field(default=None, repr=False, compare=False)
    track: int | None = None
    reason: str | None = None  # why a candidate was suppressed
    # The probability of neoplasia: a research estimate, trained on one centre's labels.
    neoplastic: float | None = None
    embedding: FloatArray | None = field(default=None, repr=False, compare=False)  # for re-ID
    possibly_same_as: tuple[int, ...] = ()  # similar earlier tracks, if its track is new

    @property
    def type_estimate(self) -> str | None:
        """`neoplastic`, `non-neoplastic` or `uncertain`; None if the model gives no estimate."""
        return None if self.neoplastic is None else classify_polyp_type(self.neoplastic)

    @property
    def polygon(self) -> Points:
        """The outline, or the box's corners if there is none."""
        if self.outline is not None:
            return self.outline
        left, top, right, bottom = np.subtract(self.box.edges, (0, 0, 1, 1))
        return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.int32)


def classify_polyp_type(neoplastic: float) -> str:
    """Return `neoplastic`, `non-neoplastic` or `uncertain` for a probability of neoplasia."""
    if max(neoplastic, 1 - neoplastic) < _MIN_TYPE_CONFIDENCE:
        return "uncertain"
    return "neoplastic" if neoplastic > 0.5 else "non-neoplastic"


def rasterise_polyps(polyps: Iterable[Polyp], size: Size) -> ImageArray:
    """Return a (height, width) uint8 mask of `size`: 255 on and inside each polygon, else 0."""
    mask = np.zeros(size[::-1], np.uint8)
    for polyp in polyps:  # one call each, because the even-odd rule would clear overlaps
        cv2.fillPoly(mask, [polyp.polygon], (255,))
    return mask
