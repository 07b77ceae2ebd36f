import pytest
from dataset_files import (
    BOX,
    CORNERS,
    HEIGHT,
    POLYPGEN_LINE,
    VOC_XML,
    WIDTH,
    YOLO_LINE,
    create_coco,
    write_file,
)

from polypsight.core.errors import InputError
from polypsight.datasets.annotations.reader import read_annotations


@pytest.mark.parametrize(
    ("name", "content", "score"),
    [
        ("a.txt", POLYPGEN_LINE, None),
        ("a.txt", "\ufeff\r\nPolyp,20,16,50,40\r\n\r\n", None),
        ("a.txt", "polyp 0.9 20 16 50 40", 0.9),
        ("a.txt", "sessile polyp 20 16 50 40 0,9", 0.9),
        ("a.txt", YOLO_LINE, None),
        ("a.txt", YOLO_LINE.replace(".", ",").replace(" ", "\t"), None),
        ("a.txt", YOLO_LINE.strip() + " 0.7", 0.7),
        ("a.txt", YOLO_LINE.strip() + " 0.7 12", 0.7),
        ("a.txt", "0 .25 .25 .625 .25 .625 .625", None),
        ("a.txt", "0 .25 .25 .625 .25 .625 .625 .4", 0.4),
        ("a.txt", "1\n20 16 50 40\n", None),
        ("case1.txt", "a b.jpg 20,16,50,40,0\n", None),
        ("a.XML", VOC_XML, None),
        ("a.xml", VOC_XML.replace("<bndbox>", "<score>0.3</score><bndbox>"), 0.3),
        ("a.json", create_coco(["a.jpg"]), None),
        ("a.json", create_coco(["a.jpg"], score=0.2), 0.2),
        ("a.json", [{"image_id": 4, "category_id": 1, "bbox": BOX, "score": 0.6}], 0.6),
        ("a.json", {"a": {"width": WIDTH, "height": HEIGHT, "bbox": [CORNERS]}}, None),
    ],
)
def test_every_format_parses_to_the_same_box(tmp_path, name, content, score):
    [frame] = read_annotations(write_file(tmp_path / name, content))
    [box] = frame.boxes
    assert box.to_pixels((WIDTH, HEIGHT)).xywh == pytest.approx(BOX)
    assert box.score == score


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", " \n"),
        ("a.txt", "0\n"),
        ("a.xml", "<annotation/>"),
        ("a.json", create_coco([], ["a"])),
    ],
)
def test_empty_annotation_file_marks_a_polyp_free_frame(tmp_path, name, content):
    assert [frame.boxes for frame in read_annotations(write_file(tmp_path / name, content))] == [()]


@pytest.mark.parametrize(
    ("name", "content"),
    [("classes.txt", "Instrument\npolyp\n"), ("data.yaml", "names: {0: bubbles, 1: adenoma}")],
)
def test_artefact_classes_are_dropped(tmp_path, name, content):
    write_file(tmp_path / name, content)
    [frame] = read_annotations(
        write_file(tmp_path / "labels/val/a.txt", "0 .5 .5 .1 .1\n1 .5 .5 .2 .2")
    )
    assert [box.width for box in frame.boxes] == [0.2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n0 35 28 30 24", "line 2: YOLO coordinates are fractions"),
        ("a.txt", "polyp .5 .5 .6 .6", "must be in pixels"),
        ("a.txt", "polyp 50 16 20 40", "negative width or height"),
        ("a.txt", "polyp 1 2 3", "needs xmin"),
        ("a.txt", "polyp 20 16 50 40 90", "score"),
        ("a.txt", "0 .5 .5 .1 .1 nan", "not a number"),
        ("a.txt", "2\n20 16 50 40", "declares 2 boxes but contains 1"),
        ("a.txt", "some notes", "expected"),
        ("a.txt", "a.jpg\nb.jpg", "no boxes"),
        ("a.xml", VOC_XML[:90], "not a valid VOC"),
        ("a.xml", "<svg/>", "<annotation>"),
        ("a.json", '{"images": [', "not JSON"),
        pytest.param("a.json", "[" * 200_000, "nested too deeply", id="nested"),
        ("a.json", {"name": 1}, "neither"),
        ("a.json", create_coco(["a"], image_id=9), "image 9"),
        ("a.json", create_coco(["a"], bbox=[1, 2]), "bbox"),
        ("a.json", create_coco(["a"], segmentation=[[1, 2, 3, 4, 5, 6, 7]]), "pairs"),
        ("a.json", {"images": [{"id": 1}], "annotations": []}, "file_name"),
    ],
)
def test_invalid_file_error_states_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_annotations(write_file(tmp_path / name, content))
