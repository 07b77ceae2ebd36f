"""Reports, review and evaluation share one search for result directories."""

import shutil
from pathlib import Path

import pytest

from polypsight.evaluation.predictions import read_predictions
from polypsight.formats.study import find_study_directories
from polypsight.media.images import read_image, write_image
from polypsight.reports.procedure import write_reports
from polypsight.review.library import Library

RELEASED = Path(__file__).parent / "released" / "results-1"
VALID_NAMES = ["", "a/b/c/d/deep", "clip2", "clip10", "foreign/nested"]


@pytest.fixture
def root(tmp_path):
    """A result directory that holds valid, corrupt, hidden and symlinked ones."""
    root = tmp_path / "root"
    for name in [*VALID_NAMES, "corrupt", ".hidden", "../outside"]:
        shutil.copytree(RELEASED, root / name)
    (root / "corrupt/run.json").unlink()
    (root / "foreign/run.json").write_text('{"software": "another tool"}')
    (root / "linked").symlink_to(tmp_path / "outside")
    (root / "a/cycle").symlink_to(root)
    return root


def test_reports_review_and_evaluation_find_the_same_directories(root):
    valid = {root / name for name in VALID_NAMES}
    invalid, linked = {root / "corrupt", root / "foreign"}, {root / "linked"}
    study_paths = [directory.path for directory in find_study_directories([root])]
    assert sorted(study_paths) == sorted(valid | invalid | linked)
    assert study_paths.index(root / "clip2") < study_paths.index(root / "clip10")
    assert set(Library(root).scan_directories().values()) == valid | invalid
    assert {frame.recording.path for frame in read_predictions(root).frames} == valid | linked


def test_an_outer_result_directory_can_be_used_alone(root, tmp_path):
    assert len(read_predictions(root / "frames.jsonl").frames) == 3
    assert len(write_reports(root, tmp_path / "page.html").rows) == 1


def test_masks_beside_a_foreign_run_file_are_read_as_masks(tmp_path):
    (tmp_path / "run.json").write_text('{"software": "another tool"}')
    write_image(tmp_path / "a.png", 0 * read_image(RELEASED / "findings/1.jpg")[..., 0])
    assert [frame.grey for frame in read_predictions(tmp_path).frames] == [tmp_path / "a.png"]
