"""Temporal smoothing: an exponential moving average of probability maps, warped by optical flow."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from polypsight.core.frame import ModelOutput
from polypsight.core.geometry import Box, FloatArray, ImageArray, compute_box_ious
from polypsight.tracking.settings import TrackingSettings

FLOW_SIZE = 80  # the flow field's width and height, in cells
_PHOTOMETRIC_SCALE = 0.16  # the brightness error, over the mean, at which confidence is 1/e
_SCENE_CUT_CONFIDENCE = 0.35  # frames with a lower mean flow confidence are unrelated
_MIN_LAYOUT_IOU = 0.8  # of consecutive fields of view; below it, the screen layout has changed
_MIN_PEAK = 0.1  # an average with a lower maximum is discarded
_MIN_FRAME_WEIGHT = 0.15
_FIRST_INTERVAL, _MIN_INTERVAL = 0.04, 1e-3  # seconds
_DILATION_KERNEL = np.ones((5, 5), np.uint8)


@dataclass(frozen=True, eq=False)
class OpticalFlow:
    """The backward flow from the current frame to the previous one."""

    vectors: FloatArray  # (FLOW_SIZE, FLOW_SIZE, 2), in cells
    confidence: FloatArray  # photometric consistency from 0 to 1; 0 where the cell was out of view

    @property
    def is_scene_cut(self) -> bool:
        return bool(cv2.mean(self.confidence[10:-10, 10:-10])[0] < _SCENE_CUT_CONFIDENCE)

    def warp_map(self, previous: FloatArray) -> FloatArray:
        """Warp a (height, width) map of the `previous` frame into the current frame."""
        height, width = previous.shape
        scale = np.array([width / FLOW_SIZE, height / FLOW_SIZE], np.float32)
        return _warp_array(previous, cv2.resize(self.vectors, (width, height)) * scale)

    def warp_point(self, x: float, y: float) -> tuple[float, float]:
        """Return the current position of a previous point, both normalised to the field of view."""
        point = x, y
        for _ in range(2):  # fixed-point iteration, since the flow is indexed by destination
            column, row = (min(max(int(value * FLOW_SIZE), 0), FLOW_SIZE - 1) for value in point)
            dx, dy = self.vectors[row, column].tolist()
            point = x - dx / FLOW_SIZE, y - dy / FLOW_SIZE
        return point


class FlowEstimator:
    """Dense inverse search (DIS) optical flow. It reuses buffers, but keeps no frame state."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setFinestScale(1)

    def estimate_flow(self, previous_grey: ImageArray, current_grey: ImageArray) -> OpticalFlow:
        """Return the flow between two 8-bit greyscale images."""
        previous, current = (
            cv2.resize(grey, (FLOW_SIZE, FLOW_SIZE), interpolation=cv2.INTER_AREA)
            for grey in (previous_grey, current_grey)
        )
        vectors = self._dis.calc(current, previous, None)  # type: ignore[call-overload]
        # Dividing by the mean compensates for the endoscope's automatic exposure.
        source, target = (grey / np.float32(cv2.mean(grey)[0] + 1) for grey in (previous, current))
        error = cv2.blur(cv2.absdiff(_warp_array(source, vectors, fill_value=9), target), (5, 5))
        return OpticalFlow(vectors, cv2.exp(-((error / np.float32(_PHOTOMETRIC_SCALE)) ** 2)))


def _warp_array(array: FloatArray, vectors: FloatArray, fill_value: float = 0) -> FloatArray:
    coordinates = _create_coordinate_grid(*array.shape) + vectors
    return cv2.remap(array, coordinates, None, cv2.INTER_LINEAR, borderValue=(fill_value,))


@cache
def _create_coordinate_grid(height: int, width: int) -> FloatArray:
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)


@dataclass(frozen=True, eq=False)
class MovingAverage:
    """An averaged probability map, and the total weight of its frames."""

    probability: FloatArray
    weight: float


def update_average(
    average: MovingAverage | None,
    flow: OpticalFlow | None,
    probability: FloatArray,
    clarity: float,
    decay: float,
) -> MovingAverage:
    """Blend `probability`, weighted by `clarity`, with `average`, decayed by `exp(-decay)`.

    `average` contributes only near its own detections, so a new polyp is never attenuated, and
    only where `flow` is confident, so a polyp that has left the view leaves no residue.
    """
    weight = max(clarity, _MIN_FRAME_WEIGHT)
    if (
        average is None
        or flow is None
        or flow.is_scene_cut
        or average.probability.max() < _MIN_PEAK
    ):
        return MovingAverage(probability, weight)
    past_weight = average.weight * math.exp(-decay)
    warped = flow.warp_map(average.probability)
    support = np.minimum(cv2.dilate(warped, _DILATION_KERNEL) * 2, 1)
    confidence = cv2.resize(flow.confidence, probability.shape[::-1])
    alpha = support * confidence * np.float32(past_weight / (past_weight + weight))
    return MovingAverage(probability + alpha * (warped - probability), past_weight + weight)


@dataclass(frozen=True, eq=False)
class SmootherState:
    """The previous frame's time, moving average, greyscale thumbnail and field-of-view box."""

    time: float | None = None
    average: MovingAverage | None = None
    grey: ImageArray | None = None
    box: Box | None = None


class SmoothedFrame(NamedTuple):
    """A frame's averaged map, and the motion and timing that the tracker also uses."""

    probability: FloatArray
    flow: OpticalFlow | None  # None if it was not estimated
    time: float  # seconds; extrapolated for a frame without a timestamp
    interval: float  # seconds since the previous frame


class Smoother:
    """Averages one video's probability maps causally."""

    def __init__(self, settings: TrackingSettings, state: SmootherState | None = None) -> None:
        self.settings, self.state = settings, state or SmootherState()
        self._flow_estimator = FlowEstimator()

    def update(
        self, output: ModelOutput, time: float | None, clarity: float, needs_flow: bool
    ) -> SmoothedFrame:
        """Add the `output` of the frame at `time` seconds, weighted by its `clarity`.

        Unless `needs_flow`, the flow is skipped while the average is empty, as on a healthy colon.
        """
        settings, state = self.settings, self.state
        if time is None:
            time = (state.time or 0) + settings.default_interval
        interval = _FIRST_INTERVAL if state.time is None else max(time - state.time, _MIN_INTERVAL)
        if not output.is_endoscopy:
            self.state = SmootherState(time)
            return SmoothedFrame(output.probability, None, time, interval)
        flow = self._estimate_flow(output, needs_flow)
        previous = state.average if settings.temporal_smoothing else None
        decay = interval / settings.smoothing_time_constant
        average = update_average(previous, flow, output.probability, clarity, decay)
        self.state = SmootherState(time, average, output.grey, output.box)
        return SmoothedFrame(average.probability, flow, time, interval)

    def reset_average(self) -> None:
        """Discard the earlier maps, but keep the time."""
        self.state = SmootherState(self.state.time)

    def _estimate_flow(self, output: ModelOutput, needs_flow: bool) -> OpticalFlow | None:
        state = self.state
        if state.average is None or state.grey is None or state.box is None:
            return None
        if not needs_flow and cv2.minMaxLoc(state.average.probability)[1] < _MIN_PEAK:
            return None
        is_same_layout = (
            state.box == output.box
            or compute_box_ious([state.box], [output.box]).item() >= _MIN_LAYOUT_IOU
        )
        return (
            self._flow_estimator.estimate_flow(state.grey, output.grey) if is_same_layout else None
        )
