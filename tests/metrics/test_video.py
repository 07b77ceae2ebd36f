import numpy as np
import pytest

from polypsight.metrics.video import (
    MAX_ABSENT_FRAMES,
    VideoFrame,
    compute_video_scores,
    count_video_events,
    link_polyps,
)

LEFT, RIGHT = [10, 10, 20, 20, 1], [70, 70, 20, 20, 1]


def make_boxes(*rows):
    return np.array(rows, float).reshape(-1, 5)


def score_sequence(truth, displayed, frame_rate=None, has_tracking=True):
    """Score strings that have one symbol per frame.

    In `truth`, `P` is a polyp. In `displayed`, a digit is a true-positive track, a letter is a
    false-positive track, and `?` is a missing prediction.
    """
    frames = []
    for index, (true_symbol, symbol) in enumerate(zip(truth, displayed, strict=True)):
        polyp_ids = [0] * (true_symbol == "P")
        track_ids = [] if symbol in ".?" else [ord(symbol)]
        displayed_boxes = make_boxes(*[LEFT if symbol.isdigit() else RIGHT] * len(track_ids))
        time = frame_rate and index / frame_rate
        frames.append(
            VideoFrame(
                make_boxes(*[LEFT] * len(polyp_ids)),
                polyp_ids,
                displayed_boxes,
                track_ids,
                time,
                symbol == "?",
            )
        )
    findings = {track for frame in frames for track in frame.track_ids} if has_tracking else None
    return compute_video_scores([count_video_events(frames, findings)])


@pytest.mark.parametrize(
    ("truth", "displayed", "expected"),
    [
        ("..PPPP", "..1111", {"polyps_found": 1, "frames_to_first_detection": 0, "flickers": 0}),
        ("..PPPP", "....11", {"frames_to_first_detection": 2, "flickers": 0}),
        ("PPPPPP", "1.11.1", {"flickers": 4, "id_switches": 0, "findings_per_polyp": 1}),
        ("PPPPPP", "11.221", {"id_switches": 2, "findings_per_polyp": 2}),
        ("PP..PP", "11....", {"polyps": 1, "appearances": 2, "appearances_found": 1}),
        ("PP..PP", "11..11", {"flickers": 0, "false_alerts": 0}),
        ("PPPP", "aaaa", {"polyps_found": 0, "false_alerts": 1, "false_findings": 1}),
        ("........", "aa..b..a", {"false_alerts": 3, "false_findings": 2}),
        ("PP..", "111.", {"false_alerts": 1, "false_findings": 0, "empty_frames_alerted": 0.5}),
        ("PP..", "??.?", {"polyps_found": 0, "empty_frames_alerted": 0.5}),
    ],
)
def test_video_scores_match_known_values(truth, displayed, expected):
    scores = score_sequence(truth, displayed)
    assert {name: scores[name] for name in expected} == expected


def test_rates_require_timestamps_and_findings_require_tracks():
    timed, untimed = (
        score_sequence("..PPPP", "a...11", frame_rate=2),
        score_sequence("..PPPP", "a...11", has_tracking=False),
    )
    assert timed["seconds_to_first_detection"] == 1
    assert timed["false_alerts_per_minute"] == timed["false_findings_per_minute"] == 20
    assert untimed["false_alerts_per_100_frames"] == pytest.approx(100 / 6)
    undefined = "false_alerts_per_minute", "seconds_to_first_detection", "id_switches"
    assert [untimed[name] for name in undefined] == [None] * 3


@pytest.mark.parametrize(
    ("displayed", "detected_count"),
    [([14, 14, 5, 5, 1], 1), ([15, 15, 20, 20, 1], 1), ([0, 0, 99, 99, 1], 0)],
)
def test_a_contained_or_overlapping_box_is_a_hit_but_a_full_frame_box_is_not(
    displayed, detected_count
):
    frame = VideoFrame(make_boxes(LEFT), [0], make_boxes(displayed), [None])
    assert (
        compute_video_scores([count_video_events([frame], None)])["polyps_found"] == detected_count
    )


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([[LEFT], [RIGHT], [], [LEFT]], [[0], [0], [], [0]]),
        ([[LEFT, RIGHT], [RIGHT, LEFT], [RIGHT]] * 3, [[0, 1], [1, 0], [1]] * 3),
        ([[LEFT], [LEFT, RIGHT], *[[LEFT]] * 4], [[0], [0, 0], *[[0]] * 4]),
        ([[LEFT], *[[]] * MAX_ABSENT_FRAMES, [LEFT]], [[0], *[[]] * MAX_ABSENT_FRAMES, [1]]),
    ],
)
def test_link_polyps_assigns_ids(frames, expected):
    assert link_polyps([make_boxes(*frame) for frame in frames]) == expected


@pytest.mark.parametrize("seed", range(10))
def test_predicting_the_ground_truth_gives_perfect_scores(seed):
    generator = np.random.default_rng(seed)
    true_boxes = [
        make_boxes(*[box for box in (LEFT, RIGHT) if generator.random() < 0.6]) for _ in range(40)
    ]
    frames = [
        VideoFrame(boxes, ids, boxes, ids)
        for boxes, ids in zip(true_boxes, link_polyps(true_boxes), strict=True)
    ]
    scores = compute_video_scores(
        [count_video_events(frames, {track for f in frames for track in f.track_ids})]
    )
    assert scores["appearances_found"] == scores["appearances"] > 0
    assert scores["false_alerts"] == scores["flickers"] == scores["id_switches"] == 0
    assert scores["findings_per_polyp"] == 1
