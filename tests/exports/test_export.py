import shutil
from dataclasses import replace
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pytest
from dicom_files import write_dicom
from study_files import (
    FIELD_OF_VIEW,
    FRAME_COUNT,
    MISSED_FRAME,
    NOTE,
    PATIENT_NAME,
    POLYP_FREE,
    add_decision,
    add_review_decisions,
    assert_anonymous,
    decode_frame_index,
    draw_screen,
    make_unreadable_result,
    read_csv_rows,
    write_result_directory,
    write_stills_results,
    write_video_results,
)
from support import read_json, run_command, write_video

from polypsight.core.errors import InputError, OutputError, PolypsightError
from polypsight.core.geometry import Box
from polypsight.core.polyp import Polyp
from polypsight.exports.export import FORMATS, export_results
from polypsight.formats.decisions import Merge, Missed, Split, Verdict
from polypsight.media.frame_reader import read_video
from polypsight.media.images import read_image


def list_yolo_frames(directory):
    return sorted(int(path.stem[-6:]) for path in directory.glob("labels/train/*.txt"))


def read_coco(output):
    return read_json(output / "annotations/instances_default.json")


def iter_images(output):
    yield from map(read_image, output.rglob("*.jpg"))
    for path in output.rglob("*.mp4"):
        yield from (frame.picture.get_rgb() for frame in read_video(path))


@pytest.mark.parametrize("format_name", FORMATS)
def test_export_contains_no_patient_name_or_panel(get_export, reviewed_results, format_name):
    output = get_export(format_name, images=True)
    assert_anonymous(output, reviewed_results.parents[1])
    assert PATIENT_NAME in (output.parent / f"{format_name}-key.csv").read_text("utf-8")
    # Only the patient panel is white: no other pixel has both high red and high blue.
    white_fractions = [(rgb.min(axis=2) > 200).mean() for rgb in iter_images(output)]
    assert not white_fractions if format_name == "endocv" else max(white_fractions) < 0.002


def test_empty_labels_require_polyp_free_decision(get_export, tmp_path):
    labels = get_export("yolo").glob("labels/train/*.txt")
    assert {int(path.stem[-6:]) for path in labels if not path.read_text()} == set(POLYP_FREE)
    export_results(write_video_results(tmp_path), tmp_path / "yolo", "yolo", images=False)
    assert list_yolo_frames(tmp_path / "yolo") == [*range(5, 20), *range(30, 36)]


def test_frames_with_probable_missing_labels_are_skipped(tmp_path):
    def drop_detection(
        result,
    ):  # finding 1 is missing from one frame in which finding 2 is labelled
        return replace(result, polyps=result.polyps[1:]) if result.frame == 13 else result

    directory = write_video_results(tmp_path, drop_detection)
    add_decision(directory, Missed, frame=43, box=Box(90, 30, 20, 20))
    summary = export_results(directory, tmp_path / "yolo", "yolo", images=False)
    assert list_yolo_frames(tmp_path / "yolo") == [*range(5, 13), *range(14, 20), 30, 31, 32, 43]
    assert summary.left_out == {"frames that probably show a polyp with no label": 4}


def test_findings_and_stretches_tables_record_review_metadata(get_export):
    findings = read_csv_rows(get_export("mot") / "findings.csv")
    assert [(row["status"], row["label_source"], row["track_ids"]) for row in findings] == [
        ("accepted", "accepted", "1"),
        ("unreviewed", "model-labelled", "2"),
        ("rejected", "", ""),
        ("missed", "drawn", "4"),
    ]
    assert findings[0]["notes"].startswith(f"'{NOTE[:-1]}")
    stretches = [
        list(row.values())[1:4] for row in read_csv_rows(get_export("mot") / "stretches.csv")
    ]
    assert stretches == [
        ["blurred", "20", "24"],
        ["not endoscopy", "40", "40"],
        ["polyp-free", "50", "54"],
    ]


def test_reviewed_only_skips_frames_with_unreviewed_polyp(get_export):
    frames = list_yolo_frames(get_export("yolo", reviewed_only=True, images=False))
    assert frames == [*range(5, 12), MISSED_FRAME, *POLYP_FREE]


def test_most_frames_samples_each_finding_evenly(get_export):
    frames = list_yolo_frames(get_export("yolo", most_frames=2, images=False))
    assert frames == [7, 12, 14, 18, MISSED_FRAME, 51, 53]


def test_merged_and_split_tracks_have_one_shape_per_frame(tmp_path):
    directory = write_video_results(tmp_path)
    add_decision(directory, Merge, "1", "2")
    add_decision(directory, Split, "3", frame=33)
    export_results(directory, tmp_path / "mot", "mot")
    lines = np.loadtxt(next(tmp_path.glob("mot/*/gt/gt.txt")), int, delimiter=",")
    tracks = {track: (lines[lines[:, 1] == track, 0] - 1).tolist() for track in set(lines[:, 1])}
    assert tracks == {4: list(range(5, 20)), 5: [12, 13, 14], 6: [30, 31, 32], 7: [33, 34, 35]}


def test_cvat_video_preserves_frame_indices_across_unreadable_frames(tmp_path):
    directory = write_video_results(
        tmp_path,
        lambda result: make_unreadable_result(result) if result.frame in (0, 8) else result,
    )
    export_results(directory, tmp_path / "cvat", "cvat")
    frames = read_video(next(tmp_path.glob("cvat/*/video.mp4")))
    frame_numbers = [decode_frame_index(frame.picture.get_rgb()) for frame in frames]
    assert len(frame_numbers) == FRAME_COUNT
    assert [frame for frame, number in enumerate(frame_numbers) if number != frame] == [0, 8, 40]
    track = ElementTree.parse(next(tmp_path.glob("cvat/*/annotations.xml"))).find("track")
    assert [box.get("frame") for box in track if box.get("outside") == "1"] == ["8", "15"]


@pytest.mark.parametrize("kind", ["29.97", "variable", "dicom", "sequence"])
def test_sparse_export_seeks_to_correct_frames(tmp_path, kind):
    images, path = [draw_screen(frame) for frame in range(170)], tmp_path / "video.mp4"
    encoding = {"options": {"crf": "4", "g": "12"}}
    if kind == "sequence":
        directory = write_stills_results(tmp_path, 170, sequence=True)
    else:
        if kind == "dicom":
            write_dicom(path, images, FrameTime=40)
        elif kind == "variable":
            ticks = np.cumsum(np.random.default_rng(0).integers(20, 200, 170)).tolist()
            write_video(path, images, ticks=ticks, **encoding)
        else:
            write_video(path, images, rate=Fraction(30000, 1001), **encoding)
        directory = write_result_directory(path, tmp_path / "out")
    for frame in (101, 169):
        add_decision(directory, Missed, frame=frame, box=Box(90, 30, 20, 20))
    export_results(directory, tmp_path / "coco", "coco", most_frames=1)
    paths = tmp_path.glob("coco/*/*/*.jpg")
    frame_numbers = {int(path.stem[-6:]): decode_frame_index(read_image(path)) for path in paths}
    assert frame_numbers == {frame: frame % FRAME_COUNT for frame in (10, 16, 33, 101, 169)}
    assert_anonymous(tmp_path / "coco", tmp_path)


def test_clips_have_one_second_margins_and_one_findings_outline(get_export):
    clips = {path.stem.split("_", 1)[1]: path for path in get_export("clips").glob("*.mp4")}
    assert clips.keys() == {"1_accepted", "2_unreviewed", "M1_missed"}
    frames = list(read_video(clips["2_unreviewed"]))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(28) / 10)
    images = [frame.picture.get_rgb() for frame in frames]
    assert images[0].shape[1::-1] == FIELD_OF_VIEW.box[2:]
    assert [decode_frame_index(rgb) for rgb in images] == list(range(2, 30))
    outlined_frames = [frame for frame, rgb in enumerate(images, 2) if rgb[..., 1].max() > 160]
    assert outlined_frames == list(range(12, 20))


def test_clip_stops_at_procedure_boundary(tmp_path):
    directory = write_video_results(
        tmp_path, lambda result: replace(result, procedure=1 + (result.frame >= 26))
    )
    export_results(directory, tmp_path / "clips", "clips")
    lengths = [len(list(read_video(path))) for path in sorted(tmp_path.glob("clips/*.mp4"))]
    assert lengths == [25, len(range(2, 26)), len(range(26, 46))]


def test_two_point_outline_is_padded_to_polygon(tmp_path):
    thin_polyps = (Polyp(Box(90, 30, 9, 1), 0.9, np.int32([(90, 30), (98, 30)])),)
    directory = write_stills_results(
        tmp_path, 1, edit=lambda result: replace(result, polyps=thin_polyps)
    )
    export_results(directory, tmp_path / "yolo", "yolo-seg")
    assert len(next(tmp_path.glob("yolo/labels/train/*")).read_text().split()) == 1 + 2 * 3


def test_use_names_preserves_original_file_names(tmp_path):
    directory = write_stills_results(tmp_path, 7)
    summary = export_results(directory, tmp_path / "coco", "coco", images=False, use_names=True)
    names = [image["file_name"] for image in read_coco(tmp_path / "coco")["images"]]
    assert names == [f"{PATIENT_NAME}_5.png", f"{PATIENT_NAME}_6.png"] and summary.key is None
    shutil.copytree(directory, directory.with_name("again"))
    export_results(directory.parent, tmp_path / "both", "yolo", use_names=True)
    assert len(list(tmp_path.glob("both/images/train/*.jpg"))) == 4


def test_changed_or_missing_recording_exports_only_labels(tmp_path):
    directory, video = write_video_results(tmp_path), tmp_path / f"{PATIENT_NAME} 1961.mp4"
    write_video(video, [draw_screen(frame + 1) for frame in range(FRAME_COUNT)])
    with pytest.raises(InputError, match="not the same as when it was analysed"):
        export_results(directory, tmp_path / "coco", "coco")
    video.unlink()
    with pytest.raises(InputError, match=r"no longer there.*\n.*--no-images"):
        export_results(directory, tmp_path / "coco", "coco")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert export_results(directory, tmp_path / "coco", "coco", images=False).tally["frames"] == 21


def test_partial_run_exports_analysed_stills(tmp_path):
    directory = write_stills_results(tmp_path, cause="the run has not finished")
    lines = (directory / "frames.jsonl").read_text().splitlines(keepends=True)
    (directory / "frames.jsonl").write_text("".join(lines[:7]) + lines[7][:30])
    summary = export_results(directory, tmp_path / "yolo", "yolo")
    assert (
        list_yolo_frames(tmp_path / "yolo") == [5, 6]
        and "exported a partial run" in summary.problems[0]
    )


@pytest.mark.parametrize(
    ("format_name", "options", "message"),
    [
        ("voc", {}, "unknown format 'voc'; choose from clips, coco"),
        ("dataset", {"images": False}, "--no-images does not apply"),
        ("mot", {"most_frames": 3}, "--most-frames does not apply"),
        ("mot", {}, "nothing to export; left out: stills, which have no tracks"),
        ("clips", {}, "single images"),
        ("coco", {"reviewed_only": True}, "left out: unreviewed findings"),
    ],
)
def test_failed_export_removes_its_output(tmp_path, format_name, options, message):
    with pytest.raises(PolypsightError, match=message):
        export_results(write_stills_results(tmp_path, 6), tmp_path / "new", format_name, **options)
    assert not list(tmp_path.glob("new*"))


def test_existing_export_is_not_overwritten(get_export, reviewed_results):
    with pytest.raises(OutputError, match="already exists"):
        export_results(reviewed_results, get_export("yolo"), "coco")
    assert (get_export("yolo") / "data.yaml").exists()


def test_command_reports_corrupt_input_and_exports_the_rest(tmp_path):
    directory = add_review_decisions(write_video_results(tmp_path))
    add_decision(directory, Verdict, "2", status="accepted", input="another recording")
    (shutil.copytree(directory, directory.with_name("broken")) / "frames.jsonl").write_text("{]\n")
    process = run_command("export", "out", "-o", "coco", "--format", "COCO", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr.strip().endswith("frames.jsonl: line 1 is not a frame's result")
    for line in ("21  frames", "8  model-labelled", "1  left out: rejected", "no longer match"):
        assert line in process.stdout
    assert len(read_coco(tmp_path / "coco")["images"]) == 21
