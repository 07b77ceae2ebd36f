"""Per-polyp video metrics: sensitivity, detection latency, false alerts and flicker."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from polypsight.core.geometry import compute_box_areas, compute_box_ious, compute_intersection_areas
from polypsight.metrics import Float64Array

MAX_ABSENT_FRAMES = 250  # ten seconds of full-rate video
_MIN_COOCCURRENCE_FRAMES = 5
_MIN_HIT_IOU = 0.25
_MIN_HIT_CONTAINMENT = 0.5  # the fraction of a displayed box that is inside the true box
_Observation = tuple[int, bool, int | None]  # frame index, whether the polyp was hit, track id


@dataclass(frozen=True, slots=True)
class VideoFrame:
    """The true boxes with their polyp ids, and the displayed boxes with their track ids."""

    true_boxes: Float64Array
    polyp_ids: Sequence[Hashable]
    displayed_boxes: Float64Array
    track_ids: Sequence[int | None]
    time: float | None = None  # seconds
    is_missing: bool = False  # no prediction: a false negative or a false positive


@dataclass
class VideoCounts:
    """One sequence's event counts. An appearance is a run of consecutive frames with a polyp."""

    frames: int = 0
    seconds: float | None = None
    polyps: int = 0
    appearances: int = 0
    appearances_found: int = 0
    latency_frames: list[int] = field(default_factory=list)  # one per detected polyp
    latency_seconds: list[float] = field(default_factory=list)
    empty_frames: int = 0
    empty_frames_alerted: int = 0
    false_alerts: int = 0
    flickers: int = 0
    id_switches: int | None = None  # these three are None without tracking
    true_findings: int | None = None
    false_findings: int | None = None


def count_video_events(
    frames: Sequence[VideoFrame], findings: Collection[int] | None
) -> VideoCounts:
    """Count a sequence's events. `findings` is the reported track ids, or None without tracking."""
    counts = VideoCounts(frames=len(frames), seconds=_compute_duration(frames))
    observations: dict[Hashable, list[_Observation]] = defaultdict(list)
    hit_tracks: dict[Hashable, set[int | None]] = defaultdict(set)
    was_false_positive = False
    for index, frame in enumerate(frames):
        hit_ious = _compute_hit_ious(frame.displayed_boxes, frame.true_boxes)
        for polyp_id in dict.fromkeys(frame.polyp_ids):
            ious = hit_ious[:, [other == polyp_id for other in frame.polyp_ids]].max(axis=1)
            track_id = frame.track_ids[int(ious.argmax())] if ious.any() else None
            observations[polyp_id].append((index, bool(ious.any()), track_id))
            hit_tracks[polyp_id].update(frame.track_ids[i] for i in np.flatnonzero(ious).tolist())
        is_empty = not len(frame.true_boxes)
        is_false_positive = not hit_ious.any(axis=1).all() or (frame.is_missing and is_empty)
        counts.false_alerts += is_false_positive and not was_false_positive
        counts.empty_frames += is_empty
        counts.empty_frames_alerted += is_empty and is_false_positive
        was_false_positive = is_false_positive
    id_switches = sum(_add_polyp(counts, frames, history) for history in observations.values())
    if findings is not None:
        counts.id_switches = id_switches
        counts.true_findings = sum(len(ids.intersection(findings)) for ids in hit_tracks.values())
        counts.false_findings = len(set(findings).difference(*hit_tracks.values()))
    return counts


def compute_video_scores(sequences: Sequence[VideoCounts]) -> dict[str, Any]:
    """Pool `sequences`. A metric without the polyps, timestamps or tracks it needs is None."""

    def sum_field(name: str) -> Any:
        values = [getattr(counts, name) for counts in sequences]
        return None if None in values else sum(values)

    frame_count, seconds = sum_field("frames"), sum_field("seconds")
    latency_frames = [latency for counts in sequences for latency in counts.latency_frames]
    latency_seconds = [latency for counts in sequences for latency in counts.latency_seconds]
    is_timed = latency_seconds and seconds is not None
    alerted_count = sum_field("empty_frames_alerted")
    scores = {
        "sequences": len(sequences),
        "frames": frame_count,
        "minutes": _compute_ratio(seconds, 60),
        "polyps": sum_field("polyps"),
        "polyps_found": len(latency_frames),
        "appearances": sum_field("appearances"),
        "appearances_found": sum_field("appearances_found"),
        "frames_to_first_detection": float(median(latency_frames)) if latency_frames else None,
        "seconds_to_first_detection": median(latency_seconds) if is_timed else None,
        "empty_frames_alerted": _compute_ratio(alerted_count, sum_field("empty_frames")),
        "id_switches": sum_field("id_switches"),
        "findings_per_polyp": _compute_ratio(sum_field("true_findings"), len(latency_frames)),
    }
    for name in ("false_alerts", "false_findings", "flickers"):
        scores[name] = sum_field(name)
        scores[f"{name}_per_100_frames"] = _compute_ratio(scores[name], frame_count / 100)
        scores[f"{name}_per_minute"] = _compute_ratio(scores[name], scores["minutes"])
    return scores


def link_polyps(frames: Sequence[Float64Array]) -> list[list[int]]:
    """Return a polyp id for each true box of each frame, for labels without track ids.

    A box takes the id of the nearest previous box at any distance, because subsampled sequences
    are discontinuous. A new id starts only when the boxes outnumber the known polyps, or after
    `MAX_ABSENT_FRAMES`. An id that co-occurs with another in fewer than five frames is merged into
    it, as a fragment split off by a fold or an instrument.
    """
    last_seen: dict[int, tuple[int, Float64Array]] = {}
    neighbour_ids: dict[int, int] = {}
    frame_ids: list[list[int]] = []
    id_count = 0
    for index, boxes in enumerate(frames):
        min_index = index - MAX_ABSENT_FRAMES
        last_seen = {key: entry for key, entry in last_seen.items() if entry[0] >= min_index}
        corners = np.column_stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]])
        # Polyps of the previous frame have priority over those that were absent from it.
        candidates = sorted(
            (index - last_index > 1, float(np.abs(corners[box] - last_box).sum()), box, polyp_id)
            for polyp_id, (last_index, last_box) in last_seen.items()
            for box in range(len(boxes))
        )
        box_ids: dict[int, int] = {}
        for *_, box, polyp_id in candidates:
            if box not in box_ids and polyp_id not in box_ids.values():
                box_ids[box] = polyp_id
        for box in np.argsort(-compute_box_areas(boxes), kind="stable").tolist():
            if box not in box_ids:
                if box_ids:
                    nearest = min(box_ids, key=lambda i: np.abs(corners[i] - corners[box]).sum())
                    neighbour_ids[id_count] = box_ids[nearest]
                box_ids[box], id_count = id_count, id_count + 1
            last_seen[box_ids[box]] = index, corners[box]
        frame_ids.append([box_ids[box] for box in range(len(boxes))])
    cooccurrences = Counter(polyp_id for ids in frame_ids if len(ids) > 1 for polyp_id in ids)
    merged_ids = list(range(id_count))
    for polyp_id, neighbour_id in neighbour_ids.items():
        if cooccurrences[polyp_id] < min(_MIN_COOCCURRENCE_FRAMES, len(frames)):
            merged_ids[polyp_id] = merged_ids[neighbour_id]
    return [[merged_ids[polyp_id] for polyp_id in ids] for ids in frame_ids]


def _compute_hit_ious(displayed: Float64Array, truth: Float64Array) -> Float64Array:
    """Return the (displayed, true) IoUs, with 0 for each pair that is not a hit."""
    ious = compute_box_ious(displayed, truth)
    min_intersections = _MIN_HIT_CONTAINMENT * compute_box_areas(displayed)[:, None]
    is_contained = compute_intersection_areas(displayed, truth) >= min_intersections
    return np.where((ious >= _MIN_HIT_IOU) | is_contained, ious, 0)


def _add_polyp(
    counts: VideoCounts, frames: Sequence[VideoFrame], observations: list[_Observation]
) -> int:
    """Add one polyp's `observations` to `counts`, and return its number of id switches."""
    counts.polyps += 1
    last_index, was_hit, is_detected = -2, False, False
    for index, is_hit, _ in observations:
        if index != last_index + 1:
            counts.appearances += 1
            was_hit = is_detected = False
        counts.flickers += is_detected and is_hit != was_hit
        counts.appearances_found += is_hit and not is_detected
        last_index, was_hit, is_detected = index, is_hit, is_detected or is_hit
    hits = [(index, track_id) for index, is_hit, track_id in observations if is_hit]
    if hits:
        first_index, first_hit_index = observations[0][0], hits[0][0]
        counts.latency_frames.append(first_hit_index - first_index)
        start_time, hit_time = frames[first_index].time, frames[first_hit_index].time
        if start_time is not None and hit_time is not None:
            counts.latency_seconds.append(hit_time - start_time)
    track_ids = [track_id for _, track_id in hits if track_id is not None]
    return int(np.count_nonzero(np.diff(track_ids)))


def _compute_duration(frames: Sequence[VideoFrame]) -> float | None:
    """Return the seconds from the first frame's start to the last frame's end, if known."""
    times = [frame.time for frame in frames if frame.time is not None]
    if len(times) < 2:
        return None
    return times[-1] - times[0] + float(np.median(np.diff(times)))


def _compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator
