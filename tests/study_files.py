"""Result directories with fixed polyps and decisions, so that no test depends on model weights."""

import csv
from dataclasses import replace

import cv2
import numpy as np
from support import write_video

from polypsight.core.frame import FrameStatus, Quality
from polypsight.core.geometry import Box, FieldOfView
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.formats.decisions import (
    Missed,
    Note,
    PolypFree,
    Verdict,
    edit_decisions,
    read_review,
)
from polypsight.formats.inputs import Settings, find_inputs
from polypsight.formats.results import ModelRecord, read_run
from polypsight.media.images import write_image
from polypsight.pipeline.frame_processor import read_input
from polypsight.pipeline.result_writer import ResultWriter

PATIENT_NAME = "Zzyzx"  # appears in the input file names
NOTE = '=1+1 <script>alert("&")</script> é\x07'
SIZE, FRAME_COUNT, FRAME_RATE = (200, 120), 60, 10
FIELD_OF_VIEW = FieldOfView(
    Box(60, 0, 140, 120), np.int32([(80, 0), (199, 0), (199, 119), (60, 119), (60, 20)])
)
TRACKS = {1: range(5, 15), 2: range(12, 20), 3: range(30, 36)}
MISSED_FRAME, MISSED_BOX, POLYP_FREE = 46, Box(100, 40, 31, 22), range(50, 55)
BLURRED, NOT_ENDOSCOPY = range(20, 25), range(40, 41)


def draw_screen(frame):
    """Draw a white screen with a field of view whose colour encodes the index `frame`."""
    pixels = np.full((*SIZE[::-1], 3), 255, np.uint8)
    tens, ones = divmod(frame % FRAME_COUNT, 10)
    return cv2.fillConvexPoly(pixels, FIELD_OF_VIEW.outline, (60 + 20 * ones, 20 + 20 * tens, 60))


def decode_frame_index(rgb):
    red, green, _ = np.median(rgb[-12:-4, -12:-4], axis=(0, 1))
    return round((red - 60) / 20) + 10 * round((green - 20) / 20)


def make_track_polyp(track, frame):
    """Return an irregular polygon that is seeded by `track` and `frame`."""
    generator, angles = np.random.default_rng([track, frame]), np.linspace(0, 2 * np.pi, 14)[:-1]
    offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * generator.uniform(9, 16, (13, 1))
    polygon = np.int32(offsets + np.array([55 + 38 * track, 35 + frame % 40]))
    return Polyp(Box(*cv2.boundingRect(polygon)), 0.9 - track / 10, polygon, track, neoplastic=0.9)


def make_frame_polyps(frame, tracks=TRACKS):
    return [
        make_track_polyp(track, frame)
        for track, frames in TRACKS.items()
        if track in tracks and frame in frames
    ]


def write_result_directory(path, directory, edit=None, cause=None, sequence=False):
    """Write `directory` as `predict` does for `path`. `edit` transforms each `FrameResult`."""
    (source,) = find_inputs(path, sequence)
    directory.mkdir(parents=True)
    model = ModelRecord(name="set-model", fingerprint="0123456789abcdef")
    writer = ResultWriter(directory, source, source.compute_fingerprint(), model, Settings())
    with writer.open_sinks(1):
        for frame in read_input(source, 1):
            polyps = make_frame_polyps(frame.index)
            if not source.is_moving:
                polyps = [replace(polyp, track=None) for polyp in polyps]
            result = FrameResult(frame.index, frame.name, frame.time, polyps=tuple(polyps))
            result.size, result.view, result.picture = SIZE, FIELD_OF_VIEW, frame.picture
            result.quality = Quality.BLURRED if frame.index in BLURRED else Quality.USABLE
            if frame.index in NOT_ENDOSCOPY:
                result.status, result.quality = FrameStatus.NOT_ENDOSCOPY, Quality.NOT_ENDOSCOPY
                result.view = FieldOfView(FIELD_OF_VIEW.box, FIELD_OF_VIEW.outline[:0])
            writer.write(*writer.render(edit(result) if edit else result))
    writer.finish(cause)
    return directory


def write_video_results(root, edit=None, cause=None, frames=FRAME_COUNT, **video_options):
    root.mkdir(parents=True, exist_ok=True)
    images, codec_options = [draw_screen(frame) for frame in range(frames)], {"crf": "4", "g": "10"}
    path = write_video(
        root / f"{PATIENT_NAME} 1961.mp4",
        images,
        rate=FRAME_RATE,
        options=codec_options,
        **video_options,
    )
    return write_result_directory(path, root / "out" / path.stem, edit, cause)


def write_stills_results(root, frames=14, **options):
    (root / PATIENT_NAME).mkdir(parents=True)
    for frame in range(frames):
        write_image(root / PATIENT_NAME / f"{PATIENT_NAME}_{frame}.png", draw_screen(frame))
    return write_result_directory(root / PATIENT_NAME, root / "out" / PATIENT_NAME, **options)


def add_decision(directory, decision_type, label=None, other_label=None, **fields):
    """Append a decision. `label` and `other_label` are the current labels of findings."""
    subjects = {finding.label: finding.to_subject() for finding in read_review(directory).findings}
    fields |= {key: subjects[x] for key, x in (("subject", label), ("other", other_label)) if x}
    with edit_decisions(directory) as decisions:
        decisions.append(decision_type(**{"input": read_run(directory).input.fingerprint} | fields))


def add_review_decisions(directory):
    """Accept finding 1, reject 3, and add a note, a missed polyp and a polyp-free range."""
    add_decision(directory, Verdict, "1", status="accepted")
    add_decision(directory, Note, "1", text=NOTE)
    add_decision(directory, Verdict, "3", status="rejected")
    add_decision(
        directory, Missed, frame=MISSED_FRAME, time=MISSED_FRAME / FRAME_RATE, box=MISSED_BOX
    )
    add_decision(directory, PolypFree, first_frame=POLYP_FREE[0], last_frame=POLYP_FREE[-1])
    return directory


def make_unreadable_result(result):
    return FrameResult(result.frame, result.name, result.time, FrameStatus.UNREADABLE)


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_anonymous(output, root):
    """Assert that no file name or content in `output` has PATIENT_NAME or the name of `root`."""
    files = [path for path in output.rglob("*") if path.is_file()]
    assert files
    for path in files:
        content = str(path.relative_to(output)).encode() + path.read_bytes()
        assert PATIENT_NAME.encode() not in content and root.name.encode() not in content, path
