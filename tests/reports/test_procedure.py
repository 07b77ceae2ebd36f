import base64
import html
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from study_files import (
    FIELD_OF_VIEW,
    MISSED_FRAME,
    NOTE,
    PATIENT_NAME,
    add_decision,
    add_review_decisions,
    assert_anonymous,
    decode_frame_index,
    make_unreadable_result,
    read_csv_rows,
    write_stills_results,
    write_video_results,
)
from support import run_command

from polypsight.core.errors import OutputError
from polypsight.core.frame import FrameStatus, Quality
from polypsight.formats.decisions import Merge, Split, Verdict
from polypsight.formats.documents import write_document
from polypsight.formats.results import read_run
from polypsight.reports.procedure import format_time, render_report, write_reports
from polypsight.reports.procedure_summary import USABLE, Interval, Procedure

NUMERIC_COLUMNS = (
    "duration_s",
    "usable_s",
    "found",
    "accepted",
    "rejected",
    "unreviewed",
    "missed",
)


def extract_text(page):
    body = re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])
    return " ".join(html.unescape(body).split())


def extract_images(page):
    matches = re.findall(r'src="data:image/jpeg;base64,([^"]+)" alt="Finding ([^"]+)"', page)
    return {
        label: np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data, label in matches
    }


def write_and_read_reports(results, **options):
    """Write the reports, and return the rows of `study.csv` and each procedure's page."""
    output = write_reports(results, **options).output
    rows = read_csv_rows(output / "study.csv")
    return rows, [(output / f"{row['study_id']}.html").read_text("utf-8") for row in rows]


def test_reviewed_procedure_report_has_counts_notes_and_images(tmp_path):
    directory = add_review_decisions(write_video_results(tmp_path))
    (row,), (page,) = write_and_read_reports(tmp_path / "out")
    assert [row[name] for name in NUMERIC_COLUMNS] == ["6.0", "5.4", "3", "1", "1", "1", "1"]
    assert (row["status"], row["counted"], row["model"]) == ("complete", "tracks", "set-model")
    for expected_text in (
        "Model set-model, version sha256:0123456789ab",
        "Duration 0:06.0 Usable time 0:05.4 90% Found 3 Accepted 1 Rejected 1 Unreviewed 1",
        "Not usable: blurred 0:00.5, not endoscopy 0:00.1.",
        f"1 ✓ Accepted 0:00.5 to 0:01.4 0.80 neoplastic {NOTE[:-1]}",
        "3 ✕ Rejected 0:03.0 to 0:03.5 0.60 M1 + Added in review 0:04.6",
        "polyp-free in review: 5",
        "not a medical device",
    ):
        assert expected_text in extract_text(page)
    assert page == render_report(directory)
    assert "<script" not in page and not re.search(r'(href|url\(|src="(?!data:))', page)
    images = extract_images(page)
    assert (
        list(images) == ["1", "2", "3", "M1"] and decode_frame_index(images["M1"]) == MISSED_FRAME
    )
    assert all(
        image.shape[1::-1] == FIELD_OF_VIEW.box[2:] and image[:4, :4].max() < 40
        for image in images.values()
    )
    assert_anonymous(tmp_path / "out/report", tmp_path)
    assert read_csv_rows(tmp_path / "out/report-key.csv")[0]["name"] == f"{PATIENT_NAME} 1961.mp4"
    assert (tmp_path / "out/report/study.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert read_csv_rows(tmp_path / "out/report/findings.csv")[0]["notes"].startswith("'=1+1")


def mark_not_endoscopy(result):
    return replace(result, status=FrameStatus.NOT_ENDOSCOPY, polyps=())


@pytest.mark.parametrize(
    ("edit", "cause", "status", "expected_text"),
    [
        (make_unreadable_result, "holds no frame", "failed", "Not analysed : holds no frame"),
        (mark_not_endoscopy, None, "no_endoscopy", "No frame was recognised as endoscopy"),
        (None, f"/ward/{PATIENT_NAME}: cut off", "partial", "Analysed only in part : see run.json"),
    ],
)
def test_incomplete_run_has_blank_counts(tmp_path, edit, cause, status, expected_text):
    (row,), (page,) = write_and_read_reports(write_video_results(tmp_path, edit, cause, frames=8))
    assert row["status"] == status and not any(row[name] for name in NUMERIC_COLUMNS)
    assert row["found_in_part"] == ("1" if status == "partial" else "")
    assert (
        expected_text in extract_text(page)
        and "showed no polyp" not in page
        and PATIENT_NAME not in page
    )


def test_complete_run_without_polyps_has_zero_counts(tmp_path):
    (row,), (page,) = write_and_read_reports(write_video_results(tmp_path, frames=4))
    assert row["found"] == "0" and "showed no polyp" in page


def test_timestamp_gap_is_not_usable_time(tmp_path):
    directory = write_video_results(tmp_path, frames=5, ticks=[0, 100, 200, 30_200, 30_300])
    (row,), (page,) = write_and_read_reports(directory)
    assert (row["duration_s"], row["usable_s"]) == ("30.4", "0.5") and "no picture 0:29.9" in page


def test_each_live_procedure_gets_a_row_and_a_page(tmp_path):
    directory = write_video_results(
        tmp_path, lambda result: replace(result, procedure=1 + (result.frame >= 25))
    )
    run = read_run(add_review_decisions(directory))
    run.input.kind, run.input.path = "live", ""
    write_document(directory / "run.json", run)
    rows, pages = write_and_read_reports(directory)
    assert [row["study_id"][-3:] for row in rows] == ["-p1", "-p2"]
    assert [(row["duration_s"], row["found"]) for row in rows] == [("2.5", "2"), ("3.5", "1")]
    assert [list(extract_images(page)) for page in pages] == [["1", "2"], ["3"]]
    assert "Findings without a picture: 1" in pages[1]


def test_report_reflects_merges_splits_and_unmatched_decisions(tmp_path):
    directory = write_video_results(tmp_path)
    add_decision(directory, Merge, "1", "2")
    add_decision(directory, Split, "3", frame=33)
    add_decision(directory, Verdict, "3a", status="accepted", input="another recording")
    (row,), (page,) = write_and_read_reports(directory)
    assert (row["found"], row["accepted"], row["stale_decisions"]) == ("3", "0", "1")
    assert list(extract_images(page)) == ["1+2", "3a", "3b"] and "are not applied here: 1" in page


def test_stills_count_outlines_and_show_names_only_with_use_names(tmp_path):
    directory = write_stills_results(tmp_path)
    (row,), (page,) = write_and_read_reports(directory)
    assert (row["counted"], row["found"], row["duration_s"]) == ("outlines", "11", "")
    assert len(extract_images(page)) == 11 and PATIENT_NAME not in page
    directory.rename(directory.with_name("=a&b"))
    summary = write_reports(str(directory.parent), str(tmp_path / "named"), use_names=True)
    page = (summary.output / "=a&b.html").read_text("utf-8")
    assert "=a&amp;b" in page and f"{PATIENT_NAME}_5.png" in page and summary.key is None
    assert read_csv_rows(summary.output / "study.csv")[0]["study_id"] == "'=a&b"


def test_single_file_outputs_never_overwrite(tmp_path):
    directory = write_video_results(tmp_path, frames=8)
    keys = {write_reports(directory, tmp_path / name).key for name in ("one.html", "one.csv")}
    assert (
        keys == {tmp_path / "one-key.csv"}
        and read_csv_rows(tmp_path / "one.csv")[0]["found"] == "1"
    )
    assert (tmp_path / "one.html").read_text("utf-8") == render_report(directory)
    assert [write_reports(directory.parent).output.name for _ in "12"] == ["report", "report-2"]
    shutil.copytree(directory, directory.with_name("again"))
    for name, message in (("one.csv", "exists"), ("two.html", "2 inputs"), ("a.pdf", "to print")):
        with pytest.raises(OutputError, match=message):
            write_reports(directory.parent, tmp_path / name)


def test_report_command_lists_failed_recordings(tmp_path):
    directory = add_review_decisions(write_video_results(tmp_path))
    (tmp_path / "empty.mp4").touch()
    assert run_command("predict", "empty.mp4", "-o", "out", cwd=tmp_path).returncode == 1
    (shutil.copytree(directory, directory.with_name("broken")) / "decisions.json").write_text("{")
    (tmp_path / f"{PATIENT_NAME} 1961.mp4").unlink()
    process = run_command("report", "out", cwd=tmp_path)
    assert process.returncode == 1 and "3 procedures (2 failed, 1 complete)" in process.stdout
    assert "decisions.json" in process.stderr and "have no image" in process.stderr
    assert [row["found"] for row in read_csv_rows(tmp_path / "out/report/study.csv")] == [
        "",
        "",
        "3",
    ]


def test_timeline_bars_are_bounded_and_preserve_the_unusable_fraction():
    rng = np.random.default_rng(0)
    edges = np.cumsum(rng.uniform(0.02, 2, 5001)).tolist()
    kinds = rng.choice([USABLE, Quality.BLURRED], 5000)
    procedure = Procedure(
        "S", None, intervals=list(map(Interval, kinds, edges, edges[1:], strict=False))
    )
    bars = list(procedure.iter_unusable_bars())
    unusable = 100 * (1 - procedure.compute_length(USABLE) / procedure.compute_length())
    assert len(bars) <= 500
    assert sum(width * fraction for _, width, fraction in bars) == pytest.approx(unusable, abs=0.5)


def test_format_time_rounds_to_tenths():
    assert [format_time(seconds) for seconds in (0, 59.96, 3599.94, 3725.3)] == [
        "0:00.0",
        "1:00.0",
        "59:59.9",
        "1:02:05.3",
    ]
