"""Stored decisions, and their matching to findings after a rerun."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from study_files import add_decision, write_video_results

from polypsight.core.errors import InputError
from polypsight.core.geometry import Box
from polypsight.formats.decisions import (
    Merge,
    Missed,
    Note,
    PolypFree,
    Split,
    Verdict,
    apply_decisions,
    edit_decisions,
    read_decisions,
    read_review,
)
from polypsight.formats.results import Detection, read_findings

RELEASED = Path(__file__).parent / "released" / "decisions-1"
INFINITE_WRITER_SCRIPT = """
import itertools, pathlib, sys
from polypsight.formats.decisions import PolypFree, edit_decisions
for frame in itertools.count():
    with edit_decisions(pathlib.Path(sys.argv[1])) as decisions:
        decisions.append(PolypFree(input="a", first_frame=frame, last_frame=frame))
    print(frame, flush=True)
"""


def make_track(track_id, frames, x=0, procedure=1, polyp_index=0):
    box = Box(x, 10, 40, 40)
    return [
        Detection(frame, polyp_index, frame / 25, None, procedure, box, 0.9, track_id, None)
        for frame in frames
    ]


def build_review(decisions, detections, fingerprint="a", frame_count=200):
    return apply_decisions(decisions, sorted(detections), [], fingerprint, frame_count)


def list_subjects(detections, decisions=()):
    return [finding.to_subject() for finding in build_review(decisions, detections).findings]


def summarise_review(review):
    return [(f.status, f.notes, [d.frame for d in f.detections]) for f in review.findings]


def test_format_version_1_is_readable_and_round_trips(tmp_path):
    review = read_review(RELEASED)
    assert [(finding.label, finding.status, finding.notes) for finding in review.findings] == [
        ("1a", "rejected", []),
        ("1b+2", "accepted", ["6 mm, größer?"]),
    ]
    assert [(missed.frame, missed.box, missed.text) for missed in review.missed] == [
        (9, (150, 50, 20, 30), "flat")
    ]
    assert review.polyp_free == {0, 1, 2, 5, 8}
    assert [decision.action for decision in review.unmatched] == ["verdict"]
    stored = json.loads((RELEASED / "decisions.json").read_text())["decisions"]
    with edit_decisions(shutil.copytree(RELEASED, tmp_path / "copy")):
        pass
    saved = json.loads((tmp_path / "copy" / "decisions.json").read_text())["decisions"]
    assert all(old.items() <= new.items() for old, new in zip(stored, saved, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2, "decisions": []}', "needs a newer polypsight"),
        ('{"decisions": [{"action": "bless"}]}', "bless"),
        ("", "decisions.json"),
    ],
)
def test_invalid_decisions_file_is_not_overwritten(content, message, tmp_path):
    (tmp_path / "decisions.json").write_text(content)
    with pytest.raises(InputError, match=message), edit_decisions(tmp_path):
        pass
    assert (tmp_path / "decisions.json").read_text() == content


def test_killed_writer_loses_no_saved_decision_and_releases_the_lock(tmp_path):
    command = [sys.executable, "-c", INFINITE_WRITER_SCRIPT, str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        for _ in range(30):
            writer.stdout.readline()
        writer.kill()
        saved = 30 + len(writer.stdout.readlines())
    with edit_decisions(tmp_path) as decisions:
        assert [decision.first_frame for decision in decisions][:saved] == list(range(saved))
        decisions.clear()
    assert read_decisions(tmp_path) == []


@pytest.mark.parametrize(
    ("rerun", "is_applied"),
    [
        pytest.param(make_track(7, range(50, 100)), True, id="renumbered"),
        pytest.param(make_track(1, range(52, 102), x=5), True, id="shifted"),
        pytest.param(make_track(1, range(50, 100), x=30), False, id="no box overlap"),
        pytest.param(make_track(1, range(120, 170)), False, id="same track id, other frames"),
        pytest.param(make_track(1, range(50, 150)), False, id="extended"),
        pytest.param(
            make_track(1, range(50, 75)) + make_track(2, range(75, 100)), False, id="fragmented"
        ),
        pytest.param([], False, id="absent"),
    ],
)
def test_decision_matches_by_frames_and_boxes_not_track_id(rerun, is_applied):
    (subject,) = list_subjects(make_track(1, range(50, 100)))
    verdict = Verdict(input="a", subject=subject, status="rejected")
    review = build_review([verdict], rerun)
    assert review.count_findings("rejected") == is_applied
    assert review.unmatched == ([] if is_applied else [verdict])


def test_decision_is_unmatched_for_other_fingerprint_or_frame_out_of_range():
    detections = make_track(1, range(10))
    decisions = [
        Verdict(input="a", subject=list_subjects(detections)[0], status="accepted"),
        Missed(input="a", frame=150, box=Box(0, 0, 9, 9)),
        PolypFree(input="a", first_frame=20, last_frame=120),
    ]
    assert build_review(decisions, detections).unmatched == []
    assert build_review(decisions, detections, fingerprint="b").unmatched == decisions
    assert build_review(decisions, detections, frame_count=100).unmatched == decisions[1:]


def test_verdict_applies_to_one_of_two_simultaneous_findings():
    before = make_track(1, range(20)) + make_track(2, range(20), x=10, polyp_index=1)
    swapped = make_track(1, range(20), x=10) + make_track(2, range(20), polyp_index=1)
    verdict = Verdict(input="a", subject=list_subjects(before)[1], status="accepted")
    findings = build_review([verdict], swapped).findings
    assert {finding.first.box.x: finding.status for finding in findings} == {
        0: "unreviewed",
        10: "accepted",
    }


def test_merge_resets_differing_statuses_and_never_crosses_procedures():
    detections = (
        make_track(1, range(9))
        + make_track(2, range(20, 29))
        + make_track(3, range(40, 49), procedure=2)
    )
    first, second, third = list_subjects(detections)
    cross_procedure_merge = Merge(input="a", subject=second, other=third)
    verdict = Verdict(input="a", subject=first, status="rejected")
    review = build_review(
        [cross_procedure_merge, verdict, Merge(input="a", subject=second, other=first)], detections
    )
    assert [(finding.label, finding.status) for finding in review.findings] == [
        ("1+2", "unreviewed"),
        ("3", "unreviewed"),
    ]
    assert review.unmatched == [cross_procedure_merge]


def test_polyp_free_frames_need_a_declaration_and_exclude_polyps():
    detections = (
        make_track(1, range(2, 4)) + make_track(2, range(5, 7)) + make_track(3, range(8, 10))
    )
    rejected, accepted, _ = list_subjects(detections)
    decisions = [
        Verdict(input="a", subject=rejected, status="rejected"),
        Verdict(input="a", subject=accepted, status="accepted"),
        Missed(input="a", frame=0, box=Box(0, 0, 9, 9)),
    ]
    assert not build_review(decisions, detections).polyp_free
    decisions.append(PolypFree(input="a", first_frame=0, last_frame=10))
    assert build_review(decisions, detections).polyp_free == {1, 2, 3, 4, 7, 10}
    assert not build_review(decisions, []).polyp_free & {5, 6}  # a rerun lost the accepted polyp


def test_merged_and_split_findings_are_pooled_as_in_tracking(tmp_path):
    def write_results(name, get_track):
        def edit_result(result):
            is_clear = result.frame % 4 == 0
            polyps = tuple(
                replace(
                    polyp,
                    track=get_track(polyp.track, result.frame),
                    neoplastic=0.95 if is_clear else 0.3,
                )
                for polyp in result.polyps
            )
            return replace(result, polyps=polyps, clarity=float(is_clear))

        return write_video_results(tmp_path / name, edit_result, frames=36)

    edited = write_results("edited", lambda track_id, frame: track_id)
    add_decision(edited, Merge, "1", "3")
    add_decision(edited, Split, "2", frame=16)
    tracked = write_results(
        "tracked", lambda track_id, frame: 2 + (frame >= 16) if track_id == 2 else 1
    )
    expected = [(finding.confidence, finding.neoplastic) for finding in read_findings(tracked)]
    findings = read_review(edited).findings
    assert [(finding.confidence, finding.neoplastic) for finding in findings] == expected


@pytest.mark.parametrize("seed", range(20))
def test_random_review_keeps_every_detection_and_ignores_track_ids(seed, tmp_path):
    rng, detections = random.Random(seed), []
    for polyp_index in range(5):
        start = rng.randrange(100)
        detections += make_track(
            polyp_index + 1,
            range(start, start + rng.randint(2, 90)),
            50 * polyp_index,
            1,
            polyp_index,
        )
    with edit_decisions(tmp_path) as decisions:
        for _ in range(12):
            findings = build_review(decisions, detections).findings
            finding, other = rng.choices(findings, k=2)
            common_fields = {"input": "a", "subject": finding.to_subject()}
            options = [
                Verdict(**common_fields, status="accepted"),
                Note(**common_fields, text=str(rng.random())),
            ]
            if finding is not other:
                options.append(Merge(**common_fields, other=other.to_subject()))
            if finding.first.frame < finding.last.frame:
                options.append(
                    Split(
                        **common_fields,
                        frame=rng.randint(finding.first.frame + 1, finding.last.frame),
                    )
                )
            decisions.append(rng.choice(options))
    review = build_review(decisions, detections)
    assert not review.unmatched
    assert sorted(d for finding in review.findings for d in finding.detections) == sorted(
        detections
    )
    renumbered = [detection._replace(track=9 - detection.track) for detection in detections]
    assert summarise_review(build_review(read_decisions(tmp_path), renumbered)) == summarise_review(
        review
    )
