"""Scoring protocols, which hold the conventions on which scorers differ, and scoring options."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from polypsight.core.errors import InputError, format_unknown_name
from polypsight.core.execution import count_usable_cpus
from polypsight.metrics.detection import COCO_SIZE_THRESHOLDS
from polypsight.metrics.segmentation import DEFAULT_TOLERANCE

PathLike = str | os.PathLike[str]
MISSING_POLICIES = ("error", "worst", "empty", "skip")


@dataclass(frozen=True)
class ScoringProtocol:
    name: str
    description: str
    threshold: int = 127  # grey values above this are foreground, in the ground truth too
    image_size: int | None = None  # both masks are resized to this square; None keeps the truth's
    sweeps_thresholds: bool = False  # min-max normalise, and average overlap over 256 thresholds
    zero_division: float = 1.0  # the value of a ratio whose denominator is zero
    iou: str = "jaccard"  # the metric that the protocol's tables label IoU
    size_thresholds: tuple[int, int] = COCO_SIZE_THRESHOLDS
    normalises_hausdorff_by_max: bool = False  # by the set's maximum, not the frame's diagonal


_PROTOCOLS = (
    ScoringProtocol("default", "cut at mid-grey, at the truth's size; two empty masks score 1"),
    ScoringProtocol(
        "endocv",
        "any non-zero pixel is polyp, at the truth's size; two empty masks score 1",
        threshold=0,
        size_thresholds=(100, 200),
        normalises_hausdorff_by_max=True,
    ),
    ScoringProtocol(
        "pranet",
        "each map stretched, mean over 256 thresholds, at the truth's size; empty truths score 0",
        sweeps_thresholds=True,
        zero_division=0.0,
    ),
    ScoringProtocol(
        "resunetpp",
        "cut at mid-grey, at 256x256; IoU is the mean of polyp and background",
        image_size=256,
        iou="mean_iou",
    ),
)
PROTOCOLS = {protocol.name: protocol for protocol in _PROTOCOLS}


@dataclass(frozen=True)
class ScoringOptions:
    """The options of `evaluate`, `compare` and `benchmark`. `docs/evaluation.md` explains each."""

    protocol: str = "default"
    split: str | None = None
    only: Sequence[str] = ()  # each "column=value"
    missing: str = "error"
    by: Sequence[str] = ()
    lists: Sequence[PathLike] = ()  # each "file" or "dataset=file"
    unseen: Sequence[str] = ()
    tolerance: float = DEFAULT_TOLERANCE
    frame_rate: float | None = None
    seed: int = 0
    workers: int | None = None  # None for all cores
    # Processes scale further than threads, but a calling script needs a `__main__` guard.
    processes: bool = False

    def __post_init__(self) -> None:
        for name in ("only", "by", "lists", "unseen"):
            value = getattr(self, name) or ()
            is_scalar = isinstance(value, str | os.PathLike)
            object.__setattr__(self, name, (value,) if is_scalar else tuple(value))
        for name, choices in (("protocol", PROTOCOLS), ("missing", MISSING_POLICIES)):
            value = getattr(self, name).lower().replace("+", "p")
            if value not in choices:
                raise InputError(format_unknown_name(f"--{name}", getattr(self, name), choices))
            object.__setattr__(self, name, value)
        if not 0 <= self.tolerance < math.inf:
            raise InputError(f"the tolerance must be 0 pixels or more, not {self.tolerance}")
        if self.frame_rate is not None and not 0 < self.frame_rate < math.inf:
            raise InputError(f"the frame rate must be above 0, not {self.frame_rate}")

    @property
    def worker_count(self) -> int:
        return self.workers or count_usable_cpus()

    @property
    def protocol_config(self) -> ScoringProtocol:
        return PROTOCOLS[self.protocol]
