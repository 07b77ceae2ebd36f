"""Causal multi-object tracking: association, confirmation, track IDs, alerts and procedures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from polypsight.core.frame import ModelOutput
from polypsight.core.geometry import Box, FloatArray, compute_box_areas, compute_intersection_areas
from polypsight.core.polyp import Polyp
from polypsight.core.probability import logit
from polypsight.tracking.reidentification import Gallery
from polypsight.tracking.settings import TrackingSettings
from polypsight.tracking.smoothing import OpticalFlow, SmoothedFrame

_MIN_CLARITY = 0.5  # a darker or more blurred frame could be inside or outside the body
_MIN_PROCEDURE_DURATION = 1.0  # seconds
_MAX_CONFIRMATION_INTERVAL = 0.12  # the most seconds that one frame counts for
_MATCH_CONTAINMENT, _FRAGMENT_CONTAINMENT = 0.3, 0.6
_MAX_NEAR_DISTANCE = 0.8
_DEFAULT_SIMILARITY = 0.25  # without embeddings: matches a near detection, but not a far one


@dataclass(eq=False)
class Track:
    """A detection followed across frames. It gets a `track_id` when it is first shown."""

    box: FloatArray  # left, top, width and height, normalised to the field of view
    last_detected_time: float
    embedding: FloatArray | None = None
    track_id: int | None = None
    last_shown_time: float = -math.inf
    confirmation_score: float = 0.0  # seconds times logits; see `TrackingSettings`
    has_position: bool = True  # False after a scene cut, which invalidates `box`


@dataclass
class TrackerState:
    """The state of the current procedure, whose track IDs start at `first_track_id`."""

    procedure: int = 1
    first_track_id: int = 1
    next_track_id: int = 1
    tracks: list[Track] = field(default_factory=list)
    gallery: Gallery = field(default_factory=Gallery)
    seconds_outside: float = 0
    seconds_inside: float = 0

    @property
    def has_started(self) -> bool:
        """Whether the procedure has shown a polyp or enough clear endoscopy frames."""
        has_polyps = self.next_track_id > self.first_track_id
        return has_polyps or self.seconds_inside > _MIN_PROCEDURE_DURATION


class TrackerOutput(NamedTuple):
    """The detections to show, the suppressed ones, and the track IDs that came into view."""

    polyps: tuple[Polyp, ...] = ()
    candidates: tuple[Polyp, ...] = ()
    alerts: tuple[int, ...] = ()


class _PairGeometry(NamedTuple):
    """The relation of a detection's box to a track's."""

    containment: float  # the intersection over the smaller area
    coverage: float  # the intersection over the larger area
    distance: float  # between the centres; about 0.5 where the boxes touch


class Tracker:
    """Tracks one video's detections against the score `threshold`."""

    def __init__(
        self, threshold: float, settings: TrackingSettings, state: TrackerState | None = None
    ) -> None:
        self.threshold, self.settings, self.state = threshold, settings, state or TrackerState()

    @property
    def has_tracks(self) -> bool:
        return bool(self.state.tracks)

    def update(
        self, detections: Sequence[Polyp], output: ModelOutput, frame: SmoothedFrame, clarity: float
    ) -> TrackerOutput:
        """Track the next `frame`'s `detections`, which are sorted by descending score."""
        state = self.state
        if not output.is_endoscopy:
            state.seconds_outside += frame.interval * state.has_started
            if state.seconds_outside >= self.settings.out_of_body_timeout:
                self.end_procedure()
            return TrackerOutput()
        if clarity >= _MIN_CLARITY:
            # The classifier misses some out-of-body frames, so this decrements and never resets.
            state.seconds_outside = max(0, state.seconds_outside - frame.interval)
            state.seconds_inside += frame.interval
        self._remove_expired_tracks(frame.time - frame.interval)
        self._move_tracks(frame.flow)
        return self._track_detections(detections, output.box, frame)

    def end_procedure(self) -> bool:
        """Discard all tracks if the procedure has started, and return whether it had.

        Track IDs continue, so that the findings of different procedures stay distinct.
        """
        state = self.state
        if state.has_started:
            self.state = TrackerState(state.procedure + 1, state.next_track_id, state.next_track_id)
        return state.has_started

    def _remove_expired_tracks(self, previous_time: float) -> None:
        timeout = self.settings.track_timeout
        tentative_timeout = self.settings.confirmation_timeout / 2
        self.state.tracks = [
            track
            for track in self.state.tracks
            if previous_time - track.last_detected_time
            <= (timeout if track.track_id else tentative_timeout)
        ]

    def _move_tracks(self, flow: OpticalFlow | None) -> None:
        """Move each box's centre along `flow`. Without valid flow, positions become unknown."""
        for track in self.state.tracks:
            if flow is None or flow.is_scene_cut:
                track.has_position = False
            else:
                left, top, width, height = track.box.tolist()
                x, y = flow.warp_point(left + width / 2, top + height / 2)
                track.box = np.array([x - width / 2, y - height / 2, width, height])

    def _track_detections(
        self, detections: Sequence[Polyp], view: Box, frame: SmoothedFrame
    ) -> TrackerOutput:
        settings, state, previous_time = self.settings, self.state, frame.time - frame.interval
        min_margin = settings.min_margin if settings.temporal_smoothing else 0
        tracked = [polyp for polyp in detections if self._compute_margin(polyp) >= min_margin]
        suppressed = [replace(polyp, reason="low_score") for polyp in detections[len(tracked) :]]
        boxes = [_normalise_box(polyp.box, view) for polyp in tracked]
        geometry = _compute_pair_geometry(boxes, state.tracks)
        matches = self._match_detections(tracked, geometry, previous_time)
        parents = [track for track in matches.values() if track.track_id and track.has_position]
        polyps, alerts = [], []
        for index, (polyp, box) in enumerate(zip(tracked, boxes, strict=True)):
            if index not in matches:
                matches[index] = Track(box, frame.time)
                state.tracks.append(matches[index])
            track = matches[index]
            # A new detection inside a shown polyp is most likely a fragment of that polyp.
            is_fragment = track.last_detected_time == frame.time and any(
                geometry[index, parent].containment > _FRAGMENT_CONTAINMENT for parent in parents
            )
            is_confirmed = self._update_track(track, polyp, box, frame) and not is_fragment
            if settings.temporal_smoothing and not is_confirmed:
                suppressed.append(replace(polyp, reason="unconfirmed"))
                continue
            links: tuple[int, ...] = ()
            if track.track_id is None:
                visible_ids = {match.track_id for match in matches.values()}
                track.track_id, links = self._assign_track_id(polyp, visible_ids)
            if previous_time - track.last_shown_time > settings.confirmation_timeout:
                alerts.append(track.track_id)
            track.last_shown_time = frame.time
            if polyp.embedding is not None and polyp.score >= self.threshold:
                state.gallery.add_embedding(track.track_id, polyp.embedding)
            polyps.append(replace(polyp, track=track.track_id, possibly_same_as=links))
        suppressed.sort(key=lambda polyp: -polyp.score)
        return TrackerOutput(tuple(polyps), tuple(suppressed), tuple(alerts))

    def _compute_margin(self, polyp: Polyp) -> float:
        return logit(polyp.score) - logit(self.threshold)

    def _match_detections(
        self,
        detections: Sequence[Polyp],
        geometry: dict[tuple[int, Track], _PairGeometry],
        previous_time: float,
    ) -> dict[int, Track]:
        """Return the track for each matched detection index, greedily by descending affinity."""
        affinities = {
            (index, track): self._compute_affinity(track, detections[index], pair, previous_time)
            for (index, track), pair in geometry.items()
        }
        matches: dict[int, Track] = {}
        for (index, track), affinity in sorted(affinities.items(), key=lambda item: -item[1]):
            if affinity > 0 and index not in matches and track not in matches.values():
                matches[index] = track
        return matches

    def _compute_affinity(
        self, track: Track, polyp: Polyp, pair: _PairGeometry, previous_time: float
    ) -> float:
        """Return 0 for an invalid match. Weaker geometry requires a more similar appearance."""
        is_recent = previous_time - track.last_detected_time <= self.settings.confirmation_timeout
        if track.has_position and pair.containment > _MATCH_CONTAINMENT:
            min_similarity = 0.0 if is_recent else 0.2
        elif track.has_position and pair.distance < _MAX_NEAR_DISTANCE:
            min_similarity = 0.25 if is_recent else 0.4
        else:
            min_similarity = self.settings.link_similarity + (0 if is_recent else 0.1)
        similarity = _DEFAULT_SIMILARITY
        if polyp.embedding is not None and track.embedding is not None:
            stored = self.state.gallery.compute_similarity(track.track_id, polyp.embedding)
            similarity = max(0, float(polyp.embedding @ track.embedding), stored)
        if similarity < min_similarity:
            return 0
        return 1 + similarity + pair.coverage + polyp.score + bool(track.track_id)

    def _update_track(
        self, track: Track, polyp: Polyp, box: FloatArray, frame: SmoothedFrame
    ) -> bool:
        """Record `polyp` at the normalised `box` in `track`, and return whether it is confirmed.

        The confirmation score rises while the margin is high and falls while it is low. So a weak
        detection must persist to be shown, and only an established track survives low scores.
        """
        settings, margin = self.settings, self._compute_margin(polyp)
        previous_time, score = frame.time - frame.interval, track.confirmation_score
        is_recent = previous_time - track.last_shown_time <= settings.confirmation_timeout
        was_shown = track.has_position and is_recent
        if frame.time > track.last_detected_time:  # a first detection has no duration
            duration = min(frame.interval, _MAX_CONFIRMATION_INTERVAL)
            gap = previous_time - track.last_detected_time
            score += duration * (margin + settings.margin_bias) - gap
            score = min(max(score, 0), settings.max_confirmation_score)
        if margin >= settings.instant_margin:
            score = max(score, settings.confirmation_threshold)
        track.box, track.has_position, track.embedding = box, True, polyp.embedding
        track.last_detected_time, track.confirmation_score = frame.time, score
        return score > 0 if was_shown else margin >= 0 and score >= settings.confirmation_threshold

    def _assign_track_id(
        self, polyp: Polyp, visible_ids: set[int | None]
    ) -> tuple[int, tuple[int, ...]]:
        """Return a re-identified or new track ID for `polyp`, and its `possibly_same_as` IDs."""
        state = self.state
        track_id, links = state.gallery.identify_polyp(polyp.embedding, visible_ids, self.settings)
        if track_id is None:
            track_id, state.next_track_id = state.next_track_id, state.next_track_id + 1
        else:
            state.tracks = [track for track in state.tracks if track.track_id != track_id]
        return track_id, links


def _normalise_box(box: Box, view: Box) -> FloatArray:
    x, y = (box.x - view.x) / view.width, (box.y - view.y) / view.height
    return np.array([x, y, box.width / view.width, box.height / view.height])


def _compute_pair_geometry(
    boxes: Sequence[FloatArray], tracks: Sequence[Track]
) -> dict[tuple[int, Track], _PairGeometry]:
    """Return the geometry of every pair of an index into the normalised `boxes` and a track."""
    if not boxes or not tracks:
        return {}
    first, second = np.array(boxes), np.array([track.box for track in tracks])
    intersections = compute_intersection_areas(first, second).tolist()
    areas, track_areas = compute_box_areas(first).tolist(), compute_box_areas(second).tolist()
    geometry = {}
    for index, (x, y, width, height) in enumerate(first.tolist()):
        for track_index, track in enumerate(tracks):
            track_x, track_y, track_width, track_height = track.box.tolist()
            distance = math.hypot(
                (x - track_x + (width - track_width) / 2) / (width + track_width + 0.1),
                (y - track_y + (height - track_height) / 2) / (height + track_height + 0.1),
            )
            area = intersections[index][track_index]
            min_area, max_area = sorted((areas[index], track_areas[track_index]))
            geometry[index, track] = _PairGeometry(area / min_area, area / max_area, distance)
    return geometry
