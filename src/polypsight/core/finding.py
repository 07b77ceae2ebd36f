"""A finding: one tracked polyp, with its detections pooled over a whole recording."""

import heapq
from dataclasses import dataclass, field

from polypsight.core.geometry import Box, FieldOfView
from polypsight.core.polyp import Polyp, classify_polyp_type
from polypsight.core.probability import logit, sigmoid

_TOP_SCORE_COUNT = 5
_BORDER_MARGIN = 3  # pixels


@dataclass
class Span:
    """An inclusive frame range in which a polyp is visible. Times are seconds, if known."""

    first_frame: int
    last_frame: int
    first_time: float | None
    last_time: float | None


@dataclass
class Finding:
    """The summary of all detections with this `track`."""

    track: int
    procedure: int
    spans: list[Span]
    frames_seen: int
    confidence: float  # see `FindingAccumulator.confidence`
    best_frame: int
    best_time: float | None
    best_box: Box
    # The probability that it is neoplastic: a research estimate, learnt from one centre's labels.
    neoplastic: float | None = None
    possibly_same_as: list[int] = field(default_factory=list)

    @property
    def first_frame(self) -> int:
        return self.spans[0].first_frame

    @property
    def last_frame(self) -> int:
        return self.spans[-1].last_frame

    @property
    def first_time(self) -> float | None:
        return self.spans[0].first_time

    @property
    def last_time(self) -> float | None:
        return self.spans[-1].last_time

    @property
    def type_estimate(self) -> str | None:
        """`neoplastic`, `non-neoplastic` or `uncertain`; None if the model gives no estimate."""
        return None if self.neoplastic is None else classify_polyp_type(self.neoplastic)


class FindingAccumulator:
    """Pools one finding's detections into its `confidence` and `neoplastic` values."""

    def __init__(self) -> None:
        self._top_scores = [0.0] * _TOP_SCORE_COUNT  # a min-heap
        self._weighted_logit_sum = 0.0
        self._weight_sum = 0.0

    def add_detection(self, score: float, neoplastic: float | None, weight: float) -> None:
        """Add one detection. `weight` is the result of `compute_detection_weight`."""
        heapq.heappushpop(self._top_scores, score)
        if neoplastic is not None:
            self._weighted_logit_sum += weight * logit(neoplastic)
            self._weight_sum += weight

    @property
    def confidence(self) -> float:
        """The mean of the five highest scores, zero-padded so that shorter tracks rank lower."""
        return round(sum(self._top_scores) / _TOP_SCORE_COUNT, 4)

    @property
    def neoplastic(self) -> float | None:
        """The sigmoid of the weighted mean logit; None if no detection has an estimate."""
        if not self._weight_sum:
            return None
        return round(sigmoid(self._weighted_logit_sum / self._weight_sum), 3)


def compute_detection_weight(
    polyp: Polyp, clarity: float | None, view: FieldOfView | None
) -> float:
    """Return the weight of `polyp` in its finding, given its frame's `clarity` and `view`.

    It rises with score, clarity and relative box area, and falls if the box touches the border.
    """
    weight = (polyp.score + 0.01) ** 2 * (0.2 + (clarity or 0))
    if view is None:
        return weight
    margin = min(abs(a - b) for a, b in zip(polyp.box.edges, view.box.edges, strict=True))
    area_factor = min(polyp.box.area / view.box.area, 0.15) ** 0.2
    return float(weight * area_factor * (1 if margin > _BORDER_MARGIN else 0.6))
