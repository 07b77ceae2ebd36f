"""Smoothing and tracking of synthetic model outputs: discs on a panning textured background."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polypsight import Box, FrameResult
from polypsight.core.frame import ModelOutput
from polypsight.inference.postprocessing import extract_instances
from polypsight.tracking.findings import FindingAggregator
from polypsight.tracking.settings import TrackingSettings
from polypsight.tracking.smoothing import Smoother
from polypsight.tracking.tracker import Tracker

VIEW = Box(100, 0, 640, 640)
EMBEDDINGS = np.eye(8, dtype=np.float32)
FRAME_RATES = [25, 30, 60]
OUT_OF_BODY = "out of body"


def create_background(seed):
    coarse = np.random.default_rng(seed).uniform(30, 230, (14, 100)).astype(np.uint8)
    return cv2.resize(coarse, (1150, 160), interpolation=cv2.INTER_CUBIC)


BACKGROUNDS = [create_background(0), create_background(1)]


class Disc(NamedTuple):
    score: float = 0.97
    x: int = 80
    y: int = 80
    embedding: np.ndarray = EMBEDDINGS[0]


def create_output(discs, pan, background_index):
    probability = np.zeros((160, 160), np.float32)
    for score, x, y, _ in discs:
        cv2.circle(probability, (x - pan, y), 18, score, cv2.FILLED)
    return ModelOutput(VIEW, probability, BACKGROUNDS[background_index][:, pan : pan + 160].copy())


def detect_discs(probability, discs, pan):
    """Yield the instances in `probability`, each with the embedding of the nearest disc."""
    for polyp in extract_instances(probability, VIEW, "half_peak"):
        x, y = (polyp.box.x - VIEW.x) / 4 + 18 + pan, polyp.box.y / 4 + 18
        nearest = min(discs or [Disc()], key=lambda disc: abs(disc.x - x) + abs(disc.y - y))
        yield replace(polyp, embedding=nearest.embedding, neoplastic=0.9)


def get_track_ids(result):
    return [polyp.track for polyp in result.polyps]


class TrackerHarness:
    def __init__(self, rate=25, **overrides):
        tracking = TrackingSettings(**overrides)
        self.smoother, self.tracker = Smoother(tracking), Tracker(0.5, tracking)
        self.rate, self.aggregator, self.results = rate, FindingAggregator(), []

    def feed_frames(self, seconds, *discs, clarity=1.0, pan=0, background_index=0):
        """Repeat one frame for `seconds`, at least once, and return each result's track IDs."""
        is_endoscopy = OUT_OF_BODY not in discs
        discs = discs if is_endoscopy else ()
        output = replace(create_output(discs, pan, background_index), is_endoscopy=is_endoscopy)
        start = len(self.results)
        for index in range(start, start + max(1, round(seconds * self.rate))):
            result = FrameResult(index, time=index / self.rate, clarity=clarity)
            smoothed = self.smoother.update(output, result.time, clarity, self.tracker.has_tracks)
            detections = list(detect_discs(smoothed.probability, discs, pan))
            tracked = self.tracker.update(detections, output, smoothed, clarity)
            result.polyps, result.candidates, result.alerts = tracked
            result.procedure = self.tracker.state.procedure
            self.results.append(result)
            self.aggregator.add(result)
        return [get_track_ids(result) for result in self.results[start:]]

    def start_procedure(self):
        if self.tracker.end_procedure():
            self.smoother.reset_average()

    @property
    def findings(self):
        return list(self.aggregator.findings.values())


@pytest.mark.parametrize("rate", FRAME_RATES)
def test_high_score_is_confirmed_immediately_and_low_score_after_a_delay(rate):
    assert TrackerHarness(rate).feed_frames(0, Disc()) == [[1]]
    harness = TrackerHarness(rate)
    track_ids = harness.feed_frames(1, Disc(0.6))
    assert 0.03 < track_ids.index([1]) / rate < 0.3
    assert track_ids[-1] == [1]
    assert [candidate.reason for candidate in harness.results[0].candidates] == ["unconfirmed"]


@pytest.mark.parametrize("rate", FRAME_RATES)
def test_brief_low_score_detection_is_never_confirmed(rate):
    harness = TrackerHarness(rate)
    harness.feed_frames(0.04, Disc(0.6))
    harness.feed_frames(1)
    assert not harness.findings


@pytest.mark.parametrize("rate", FRAME_RATES)
def test_smoothing_bridges_a_short_gap_and_decays_over_a_long_one(rate):
    harness = TrackerHarness(rate)
    harness.feed_frames(0.5, Disc())
    assert all(harness.feed_frames(0.06))
    harness.feed_frames(0.5, Disc())
    assert not any(harness.feed_frames(1)[round(0.4 * rate) :])
    assert [result.alerts for result in harness.results if result.alerts] == [(1,)]


def test_blurred_frame_has_a_lower_weight():
    scores = []
    for clarity in (1.0, 0.2):
        harness = TrackerHarness()
        harness.feed_frames(0.5, Disc())
        harness.feed_frames(0, clarity=clarity)
        scores.append(harness.results[-1].polyps[0].score)
    assert scores[1] > scores[0] + 0.05


def test_warped_outline_follows_the_camera_until_out_of_view():
    harness = TrackerHarness()
    harness.feed_frames(0.5, Disc())
    harness.feed_frames(0, pan=6)
    assert harness.results[-1].polyps[0].box.x == pytest.approx(
        harness.results[0].polyps[0].box.x - 24, abs=5
    )
    track_ids = [harness.feed_frames(0, Disc(), pan=pan)[0] for pan in range(12, 150, 6)]
    assert track_ids[:12] == [[1]] * 12
    assert not any(track_ids[16:])


def test_scene_cut_resets_the_average_and_the_track_position():
    harness = TrackerHarness()
    harness.feed_frames(0.5, Disc())
    assert harness.feed_frames(0, background_index=1) == [[]]
    harness.feed_frames(0.5, Disc())
    assert harness.feed_frames(0, Disc(embedding=EMBEDDINGS[1]), background_index=1) == [[2]]


def test_similar_polyps_keep_their_track_ids_across_a_short_gap():
    harness, left, right = TrackerHarness(), Disc(0.99, x=35), Disc(0.97, x=125)
    assert harness.feed_frames(0.5, left, right)[-1] == [1, 2]
    assert harness.feed_frames(1, right)[-1] == [2]
    harness.feed_frames(0.5, left, right)
    assert {polyp.track: polyp.box.x < 400 for polyp in harness.results[-1].polyps} == {
        1: True,
        2: False,
    }


@pytest.mark.parametrize(
    ("similarity", "spans", "links"),
    [(0.95, [2], [[]]), (0.55, [1, 1], [[2], [1]]), (0, [1, 1], [[], []])],
)
def test_reidentification_merges_only_above_the_merge_similarity(similarity, spans, links):
    harness = TrackerHarness(rate=5)
    harness.feed_frames(1, Disc())
    harness.feed_frames(60)
    harness.feed_frames(
        1,
        Disc(
            x=40, embedding=similarity * EMBEDDINGS[0] + (1 - similarity**2) ** 0.5 * EMBEDDINGS[1]
        ),
    )
    assert [len(finding.spans) for finding in harness.findings] == spans
    assert [finding.possibly_same_as for finding in harness.findings] == links
    assert (harness.findings[0].first_time, harness.findings[-1].last_time) == (0, 61.8)
    assert harness.findings[0].type_estimate == "neoplastic"


@pytest.mark.parametrize(
    ("seconds_outside", "is_manual", "procedures"),
    [(5, False, [1]), (40, False, [1, 2]), (0, True, [1, 2])],
)
def test_findings_never_cross_procedures(seconds_outside, is_manual, procedures):
    harness = TrackerHarness(rate=5)
    harness.feed_frames(40, OUT_OF_BODY)
    harness.feed_frames(1, Disc())
    assert not any(harness.feed_frames(seconds_outside, OUT_OF_BODY))
    if is_manual:
        harness.start_procedure()
    harness.feed_frames(1, Disc())
    assert [finding.procedure for finding in harness.findings] == procedures
    assert not any(finding.possibly_same_as for finding in harness.findings)


disc_strategy = st.builds(
    Disc,
    st.floats(0.1, 1),
    st.integers(0, 170),
    st.integers(0, 160),
    st.sampled_from(list(EMBEDDINGS[:3])),
)
scene_lists = st.lists(
    st.tuples(st.sampled_from([0, 0.2]), st.lists(disc_strategy, max_size=3), st.integers(0, 20)),
    min_size=1,
    max_size=8,
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(scene_lists)
def test_arbitrary_outputs_give_consistent_findings(scenes):
    harness = TrackerHarness()
    for seconds, discs, pan in scenes:
        for tracks in harness.feed_frames(seconds, *discs, pan=pan):
            assert len(set(tracks)) == len(tracks)
    assert [finding.track for finding in harness.findings] == list(
        range(1, len(harness.findings) + 1)
    )
    for finding in harness.findings:
        frames = [
            result.frame for result in harness.results if finding.track in get_track_ids(result)
        ]
        assert (frames[0], frames[-1], len(frames)) == (
            finding.first_frame,
            finding.last_frame,
            finding.frames_seen,
        )
        assert finding.best_frame in frames
        assert all(
            any(span.first_frame <= frame <= span.last_frame for span in finding.spans)
            for frame in frames
        )


def test_track_ids_are_assigned_without_temporal_smoothing():
    def feed_scores(harness):
        return [harness.feed_frames(0, Disc(score))[0] for score in (0.55, 0.97, 0.97, 0.4, 0.55)]

    assert feed_scores(TrackerHarness()) == [[], [], [1], [1], [1]]
    assert feed_scores(TrackerHarness(temporal_smoothing=False)) == [[1], [1], [1], [], [1]]
