"""The parameters of temporal smoothing and tracking."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrackingSettings:
    """Durations are in seconds, so they are independent of the frame rate.

    A margin is a score's logit minus that of the threshold, so it moves with `sensitivity`.
    """

    temporal_smoothing: bool = True  # if False, detections above the threshold only get track IDs
    smoothing_time_constant: float = 0.12  # earlier maps decay by 1/e in this time
    instant_margin: float = 1.5  # confirms a track immediately
    min_margin: float = -2.5  # detections below it are not tracked
    # A track's confirmation score is the integral over time of its margin plus `margin_bias`.
    margin_bias: float = 0.3
    confirmation_threshold: float = 0.15
    max_confirmation_score: float = 1.0
    confirmation_timeout: float = 0.5  # a track lost for longer is confirmed and alerts again
    track_timeout: float = 2.0  # a track lost for longer is matched only by re-identification
    merge_similarity: float = 0.7  # the cosine at which a new track takes an earlier ID
    link_similarity: float = 0.45  # the cosine at which findings are marked `possibly_same_as`
    out_of_body_timeout: float = 30.0  # ends a procedure
    default_interval: float = 0.12  # between frames without timestamps
