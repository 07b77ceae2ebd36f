"""Third-party readers must load the same boxes and masks as the results contain."""

import cv2
import numpy as np
import pytest
from study_files import (
    FRAME_COUNT,
    MISSED_BOX,
    MISSED_FRAME,
    NOTE,
    POLYP_FREE,
    SIZE,
    decode_frame_index,
    make_frame_polyps,
    write_stills_results,
)

from polypsight.core.geometry import Box
from polypsight.core.polyp import Polyp, rasterise_polyps
from polypsight.exports.coco import encode_run_lengths
from polypsight.exports.export import export_results

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
COCO_FILE = "annotations/instances_default.json"
POLYPS = {frame: make_frame_polyps(frame, (1, 2)) for frame in range(5, 20)}
POLYPS[MISSED_FRAME] = [Polyp(MISSED_BOX, 1, track=4)]
LABELLED = POLYPS | {frame: [] for frame in POLYP_FREE}
OUTLINED = {frame: polyps for frame, polyps in LABELLED.items() if frame != MISSED_FRAME}


def import_reader(name):
    return pytest.importorskip(name, reason=f"needs {name}, as docs/export.md says")


def parse_frame_index(name):
    return int(str(name).removesuffix(".jpg")[-6:])


def assert_same_boxes(actual, expected, tolerance=1e-3):
    """`actual` maps frame indices to xywh boxes, and `expected` maps them to polyps."""
    assert actual.keys() == expected.keys()
    for frame, polyps in expected.items():
        boxes = np.reshape([polyp.box for polyp in polyps], (-1, 4))
        np.testing.assert_allclose(np.reshape(actual[frame], (-1, 4)), boxes, atol=tolerance)


def assert_same_masks(masks, polyps):
    for mask, polyp in zip(masks, polyps, strict=True):
        np.testing.assert_array_equal(mask > 0, rasterise_polyps([polyp], SIZE) > 0)


def assert_same_polygons(shapes, polyps, offset):
    """The vertices must match, and an area rasteriser may differ only on boundary pixels."""
    coco_mask = import_reader("pycocotools.mask")
    for shape, polyp in zip(shapes, polyps, strict=True):
        points = np.reshape(shape.points, (-1, 2))
        np.testing.assert_allclose(points - offset, polyp.outline, atol=0.011)
        mask = coco_mask.decode(coco_mask.frPyObjects([points.ravel().tolist()], *SIZE[::-1]))
        expected_mask = rasterise_polyps([polyp], SIZE)
        boundary = cv2.morphologyEx(expected_mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        assert not ((mask[..., 0] > 0) != (expected_mask > 0))[boundary == 0].any()


def load_datumaro_items(path, format_name):
    return list(import_reader("datumaro").Dataset.import_from(str(path), format_name))


def test_pycocotools_reads_coco(get_export):
    coco = import_reader("pycocotools.coco").COCO(get_export("coco") / COCO_FILE)
    actual = {image["frame"]: coco.imgToAnns[image_id] for image_id, image in coco.imgs.items()}
    boxes = {frame: [item["bbox"] for item in items] for frame, items in actual.items()}
    assert_same_boxes(boxes, LABELLED, 0)
    for frame, annotations in actual.items():
        masks = [coco.annToMask(annotation) for annotation in annotations]
        assert_same_masks(masks, LABELLED[frame])
        assert [annotation["area"] for annotation in annotations] == [mask.sum() for mask in masks]
    attributes = {tuple(annotation["attributes"].values()) for annotation in coco.anns.values()}
    assert attributes == {
        ("accepted", "1", 1, False),
        ("model-labelled", "2", 2, False),
        ("drawn", "M1", 4, True),
    }


@pytest.mark.parametrize("seed", range(40))
def test_run_lengths_match_pycocotools(seed):
    coco_mask, rng = import_reader("pycocotools.mask"), np.random.default_rng(seed)
    size = tuple(rng.integers(1, 9, 2).tolist())  # small, so that shapes touch every edge
    outline = rng.integers(0, size, (rng.integers(1, 7), 2), np.int32)
    polyp = Polyp(Box(*cv2.boundingRect(outline)), 1, outline if seed % 4 else None)
    expected = coco_mask.encode(np.asfortranarray(rasterise_polyps([polyp], size) // 255))
    actual = {"size": size[::-1], "counts": encode_run_lengths(polyp, size)}
    assert coco_mask.frPyObjects(actual, *size[::-1]) == expected


@pytest.mark.parametrize("format_name", ["coco", "yolo", "yolo-seg"])
def test_supervision_reads_export(get_export, format_name):
    sv, directory = import_reader("supervision"), get_export(format_name)
    if format_name == "coco":
        paths, read_dataset = ("images/default", COCO_FILE), sv.DetectionDataset.from_coco
    else:
        paths, read_dataset = (
            ("images/train", "labels/train", "data.yaml"),
            sv.DetectionDataset.from_yolo,
        )
    dataset, boxes = read_dataset(*(str(directory / path) for path in paths)), {}
    expected = OUTLINED if format_name == "yolo-seg" else LABELLED
    for name, bgr, detections in dataset:
        frame = parse_frame_index(name)
        assert decode_frame_index(bgr[..., ::-1]) == frame
        boxes[frame] = sv.xyxy_to_xywh(detections.xyxy)
        if format_name != "yolo" and expected[frame]:
            assert_same_masks(np.asarray(detections.mask), expected[frame])
    assert dataset.classes == ["polyp"]
    # A polygon's bounding box passes through its outermost pixels, so it is one pixel smaller.
    assert_same_boxes(boxes, expected, 1.001 if format_name == "yolo-seg" else 1e-3)


def test_datumaro_reads_coco(get_export):
    items = {
        parse_frame_index(item.id): item
        for item in load_datumaro_items(get_export("coco"), "coco_instances")
    }
    assert items.keys() == LABELLED.keys()
    for frame, item in items.items():
        shapes = sorted(item.annotations, key=lambda shape: shape.id)
        assert_same_masks(
            [shape.image for shape in shapes if shape.type.name == "mask"], LABELLED[frame]
        )
        boxes = [tuple(shape.get_bbox()) for shape in shapes if shape.type.name == "bbox"]
        assert boxes == [polyp.box for polyp in LABELLED[frame]]


def test_datumaro_reads_yolo(get_export):
    items = load_datumaro_items(get_export("yolo"), "yolo")
    boxes = {
        parse_frame_index(item.id): [shape.get_bbox() for shape in item.annotations]
        for item in items
    }
    assert_same_boxes(boxes, LABELLED, 0.011)


@pytest.mark.parametrize("images", [False, True])
def test_datumaro_reads_mot(get_export, images):
    (directory,) = get_export("mot", images=images).glob("S*")
    items = {int(item.id) - 1: item for item in load_datumaro_items(directory, "mot_seq")}
    boxes = {
        frame: [shape.get_bbox() for shape in item.annotations] for frame, item in items.items()
    }
    assert_same_boxes(boxes, {frame: POLYPS.get(frame, []) for frame in range(FRAME_COUNT)}, 0)
    for frame, polyps in POLYPS.items():
        tracks = [shape.attributes["track_id"] for shape in items[frame].annotations]
        assert tracks == [polyp.track for polyp in polyps]
        assert not images or decode_frame_index(items[frame].media.data[..., ::-1]) == frame


@pytest.mark.parametrize("format_name", ["cvat", "cvat-seg"])
def test_datumaro_reads_cvat_tracks(get_export, format_name):
    (path,) = get_export(format_name).glob("*/annotations.xml")
    visible_shapes, track_ends = {}, set()
    for item in load_datumaro_items(path, "cvat"):
        for shape in item.annotations:
            if shape.attributes["outside"]:
                track_ends.add((shape.attributes["track_id"], item.attributes["frame"]))
            else:
                visible_shapes.setdefault(item.attributes["frame"], []).append(shape)
    assert track_ends == {(1, 15), (2, 20), (4, MISSED_FRAME + 1)}
    assert visible_shapes.keys() == POLYPS.keys()
    for frame, shapes in visible_shapes.items():
        assert [shape.attributes["track_id"] for shape in shapes] == [
            polyp.track for polyp in POLYPS[frame]
        ]
        if format_name == "cvat-seg" and frame != MISSED_FRAME:
            assert_same_polygons(shapes, POLYPS[frame], 0.5)
        else:
            assert [tuple(shape.get_bbox()) for shape in shapes] == [
                polyp.box for polyp in POLYPS[frame]
            ]
    accepted, unreviewed = (shape.attributes for shape in visible_shapes[12])
    assert accepted["notes"] == NOTE.replace("\x07", "\ufffd")
    assert (accepted["label_source"], unreviewed["label_source"]) == ("accepted", "model-labelled")


def test_datumaro_reads_cvat_stills(tmp_path):
    export_results(write_stills_results(tmp_path), tmp_path / "cvat", "cvat")
    items = load_datumaro_items(next(tmp_path.glob("cvat/*/annotations.xml")), "cvat")
    boxes = {
        parse_frame_index(item.id): [shape.get_bbox() for shape in item.annotations]
        for item in items
    }
    assert_same_boxes(boxes, {frame: make_frame_polyps(frame) for frame in range(14)}, 0)
    assert [decode_frame_index(item.media.data[..., ::-1]) for item in items] == list(range(14))
