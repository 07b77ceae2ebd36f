import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from study_files import (
    PATIENT_NAME,
    read_csv_rows,
    write_result_directory,
    write_stills_results,
    write_video_results,
)

from polypsight.core.errors import InputError, OutputError
from polypsight.formats.study import (
    find_study_directories,
    reserve_output,
    sanitise_text,
    to_paths,
    write_key,
)


def test_study_id_depends_on_content_not_name(tmp_path):
    write_video_results(tmp_path / "a", frames=2)
    write_video_results(tmp_path / "b", frames=3)
    renamed = shutil.copy(next(tmp_path.glob("a/*.mp4")), tmp_path / "renamed.mp4")
    write_result_directory(renamed, tmp_path / "c")
    first, other, copy = (
        directory.id for directory in find_study_directories([tmp_path, tmp_path / "a"])
    )
    assert re.fullmatch("S[0-9A-F]{10}", first) and other[:11] != first and copy == f"{first}-2"
    assert find_study_directories([tmp_path / "c"])[0].id == first


def test_name_ids_are_unique_ignoring_case(tmp_path):
    for name in ("a/case", "b/CASE", "c/case-2"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "run.json").write_text("{")
    directories = find_study_directories([tmp_path], use_names=True)
    assert [directory.id for directory in directories] == ["case", "CASE-2", "case-2-2"]
    for directory in directories:
        with pytest.raises(InputError, match=r"run\.json"):
            _ = directory.run


def test_paths_without_results_raise_input_error(tmp_path):
    (tmp_path / "file").touch()
    for name, message in (("", "holds no results"), ("file", "not a directory"), ("x", "no such")):
        with pytest.raises(InputError, match=message):
            find_study_directories(to_paths(str(tmp_path / name)))
    with pytest.raises(InputError, match="no results were named"):
        to_paths([])


def test_key_lists_every_image_and_overwrites_no_other_key(tmp_path):
    directories = find_study_directories([write_stills_results(tmp_path, 2)])
    key = write_key(tmp_path / "sent", directories)
    input_row, *image_rows = read_csv_rows(key)
    assert key == tmp_path / "sent-key.csv" and input_row["recording"] == str(
        tmp_path / PATIENT_NAME
    )
    assert [(row["frame"], row["image"]) for row in image_rows] == [
        (n, f"{PATIENT_NAME}_{n}.png") for n in "01"
    ]
    assert write_key(tmp_path / "sent", directories) == key
    assert (
        write_key(tmp_path / "sent", []).name == "sent-key-2.csv" and len(read_csv_rows(key)) == 3
    )
    assert len(list(tmp_path.glob("*.csv"))) == 2


@pytest.mark.parametrize("existed", [False, True])
def test_failed_output_is_removed_and_non_empty_output_is_kept(tmp_path, existed):
    output = tmp_path / "new"
    if existed:
        output.mkdir()
    with pytest.raises(KeyboardInterrupt), reserve_output(output):
        (output / "images").mkdir(parents=True)
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == [output] * existed
    (output / "existing").mkdir(parents=True)
    with pytest.raises(OutputError, match="already exists"), reserve_output(output):
        pass
    assert (output / "existing").exists()


def test_sanitised_text_round_trips_through_xml():
    rng = np.random.default_rng(0)
    code_points = [*range(64), 0xE9, 0xD800, 0xDCFF, 0xFFFE, 0xFFFF, 0x1F600]
    for _ in range(200):
        element = ElementTree.Element("note")
        element.text = sanitise_text("".join(map(chr, rng.choice(code_points, 12))))
        assert ElementTree.fromstring(ElementTree.tostring(element, "utf-8")).text == element.text
    assert sanitise_text("é\t😀\r\n<") == "é\t😀\n<"
