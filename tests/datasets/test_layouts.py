"""Each layout as distributed. Samples are formatted as dataset|split|sequence|centre|label."""

import av
import numpy as np
import pytest
from dataset_files import (
    BOX,
    CORNERS,
    POLYPGEN_LINE,
    VOC_XML,
    YOLO_LINE,
    create_coco,
    create_image,
    create_mask,
    write_dataset,
    write_file,
    write_pairs,
)

from polypsight.core.errors import InputError
from polypsight.datasets.loading import load_ground_truth, load_samples, scan_dataset
from polypsight.datasets.masks import encodings_of, read_mask
from polypsight.datasets.reading import read_picture

SQUARE = [[20, 16, 50, 16, 50, 40, 20, 40]]
SEQUENCE = "sequenceData/positive/seq16"
LAYOUTS = {
    "PolypGen": (
        f"data_C3/images_C3/a.jpg data_C3/bbox_image_C3/a.jpg imagesAll_positive/a.jpg "
        f"{SEQUENCE}/images_seq16/seq1_C6_0.jpg {SEQUENCE}/bbox_image_seq16/seq1_C6_0.jpg "
        "sequenceData/negativeOnly/seq3_neg/1_positive_4.jpg",
        f"data_C3/masks_C3/a_mask.jpg {SEQUENCE}/masks_seq16/seq1_C6_0_mask.jpg",
        {
            "data_C3/bbox_C3/a_mask.txt": POLYPGEN_LINE,
            f"{SEQUENCE}/bbox_seq16/seq1_C6_0.txt": POLYPGEN_LINE,
        },
        "PolypGen|||C3|mask PolypGen||seq3_neg||empty PolypGen||seq16|C6|mask",
    ),
    "EndoCV2022": (
        "PolypGen2.0/seq2_endocv22/images/a_1.jpg EAD2.0/seq1/images/b.jpg",
        "PolypGen2.0/seq2_endocv22/masks/a_1_mask.jpg EAD2.0/seq1/masks/b.jpg",
        {},
        "EndoCV2022||seq2_endocv22||mask",
    ),
    "SUN-SEG": (
        "TestHardDataset/Unseen/Frame/case9/a.jpg TrainDataset/Frame/case1_2/a.jpg",
        "TestHardDataset/Unseen/GT/case9/a.png TrainDataset/GT/case1_2/a.png "
        "TrainDataset/Edge/case1_2/a.png",
        {"TrainDataset/Detection/bbox_annotation.json": create_coco(["x"])},
        "SUN-SEG|test|case9||mask SUN-SEG|train|case1_2||mask",
    ),
    "SUN": (
        "SUN-Negative/case1/n.jpg SUN-Positive/case1/a.jpg SUN-Positive/case1/b.jpg",
        "",
        {"SUN-Positive/annotation_txt/case1.txt": "a.jpg 20,16,50,40,0\n"},
        "SUN||negative-case1||empty SUN||case1||boxes SUN||case1||none",
    ),
    "LDPolypVideo": (
        "Test/Images/101/0001.jpg TrainValid/Images/1/0001.jpg",
        "",
        {
            "Test/Annotations/101/0001.txt": "0",
            "TrainValid/Annotations/1/0001.txt": "1\n20 16 50 40",
        },
        "LDPolypVideo|test|101||empty LDPolypVideo|train|1||boxes",
    ),
    "CVC-VideoClinicDBtrain_valid": (
        "3/3_1.png 3/3_2.png",
        "3/3_1_mask.png",
        {},
        "CVC-VideoClinicDB|train|3||mask CVC-VideoClinicDB|train|3||none",
    ),
    "CVC-ColonDB-300": (
        "Train/x/Frame/1.jpg",
        "Train/x/GT/1.png",
        {},
        "CVC-ColonDB-300|train|x||mask",
    ),
    "real": (
        "002-001_frames/002-001_9.0.jpg",
        "",
        {"002-001_annotations/002-001_9.xml": VOC_XML},
        "REAL-Colon||002-001|002|boxes",
    ),
    "PolypsSet": (
        "train2019/Image/1.jpg val2019/Image/4/1.jpg",
        "",
        {"train2019/Annotation/1.xml": VOC_XML, "val2019/Annotation/4/1.xml": VOC_XML},
        "KUMC|train|||boxes KUMC|val|val/4||boxes",
    ),
    "Kvasir-SEG": (
        "images/a.jpg",
        "masks/a.jpg",
        {"kavsir_bboxes.json": {"a": {"bbox": [CORNERS]}}},
        "Kvasir-SEG||||mask",
    ),
    "archive": (
        "PNG/Original/26.png TIF/Original/26.tif",
        "PNG/Ground~Truth/26.png TIF/Ground~Truth/26.tif",
        {},
        "CVC-ClinicDB||seq2||mask",
    ),
    "CVC-ColonDB": ("1.tiff 2.tiff", "p1.tiff", {}, "CVC-ColonDB||||mask CVC-ColonDB||||none"),
    "etis": ("ETIS-LaribPolypDB/1.tif", "Ground~Truth/p1.tif", {}, "ETIS-Larib||||mask"),
    "PraNet": (
        "TestDataset/CVC-300/images/1.png TestDataset/Kvasir/images/1.png TrainDataset/image/1.png",
        "TestDataset/CVC-300/masks/1.png TestDataset/Kvasir/masks/1.png TrainDataset/masks/1.png",
        {},
        "CVC-300|test|||mask Kvasir|test|||mask PraNet|train|||mask",
    ),
    "bkai": ("train/train/a.jpeg", "train_gt/train_gt/a.jpeg", {}, "bkai|train|||mask"),
    "own": (
        "Images/A.JPG Images/b.png Images/._A.JPG",
        "MASKS/a_gt.png",
        {"Images/Thumbs.db": "x", "notes.json": "{broken"},
        "own||||mask own||||none",
    ),
    "wards": (
        "centre_A/patient7/images/1.png valid_images/x/1.png",
        "centre_A/patient7/masks/1.png valid_masks/x/1.png",
        {},
        "wards||patient7|centre_A|mask wards|val|x||mask",
    ),
    "yolo": (
        "images/test/d.jpg images/train/a.jpg images/train/b.jpg images/val/c.jpg",
        "",
        {
            "labels/train/a.txt": YOLO_LINE,
            "labels/val/c.txt": "0 .25 .25 .625 .25 .625 .625 .25 .625",
        },
        "yolo|test|||none yolo|train|||boxes yolo|train|||empty yolo|val|||mask",
    ),
    "labelimg": (
        "a.jpg b.jpg",
        "",
        {"a.txt": YOLO_LINE, "classes.txt": "polyp"},
        "labelimg||||boxes labelimg||||none",
    ),
    "voc": (
        "JPEGImages/a.jpg JPEGImages/b.jpg",
        "",
        {
            "Annotations/a.xml": VOC_XML,
            "Annotations/b.xml": VOC_XML,
            "ImageSets/Main/test.txt": "b\n",
        },
        "voc||||boxes voc|test|||boxes",
    ),
    "coco": (
        "train2017/1.jpg train2017/2.jpg val2017/1.jpg",
        "",
        {
            "annotations/instances_train2017.json": create_coco(
                ["1.jpg"], ["2.jpg"], segmentation=SQUARE
            ),
            "annotations/instances_val2017.json": create_coco(["1.jpg"]),
            "predictions.json": create_coco(["train2017/2.jpg"], score=0.4),
        },
        "coco|train|||mask coco|train|||empty coco|val|||boxes",
    ),
    "roboflow": (
        "valid/a.jpg",
        "",
        {"valid/_annotations.coco.json": create_coco(["a.jpg"])},
        "roboflow|val|||boxes",
    ),
    "export": (
        "images/a.jpg images/b.jpg",
        "",
        {"result.json": create_coco(["C:\\data\\a.jpg"])},
        "export||||boxes export||||none",
    ),
}


def format_samples(samples):
    return [f"{s.dataset}|{s.split}|{s.sequence}|{s.centre}|{s.label}" for s in samples]


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_yields_the_expected_samples(tmp_path, name):
    images, masks, files, expected = LAYOUTS[name]
    masks = [mask.replace("~", " ") for mask in masks.split()]
    root = write_dataset(tmp_path / name, images.split(), masks, files)
    samples, contents = load_samples(root), scan_dataset(root)
    assert format_samples(samples) == expected.split()
    assert not contents.unused_images and not contents.orphan_labels
    encodings = encodings_of(samples)
    for sample in samples:
        assert all(box.xywh == pytest.approx(BOX) for box in sample.boxes or ())
        if sample.mask:
            assert np.array_equal(
                read_mask(sample.mask, encodings[sample.dataset]), create_mask() > 0
            )
    if name in ("PolypGen", "Kvasir-SEG"):
        assert all(sample.boxes for sample in samples if sample.mask)


@pytest.mark.parametrize(
    ("directory", "stems"),
    [
        ("negativeOnly/seq16_neg", ["seq16_neg_0099", "seq16_neg_00100"]),
        ("SUN-Negative/case1", ["a_image9", "a_image10"]),
        ("TrainDataset/Frame/case1", ["z_1-1_a9_y_image0002", "a_1-1_a10_y_image0001"]),
    ],
)
def test_frames_are_ordered_by_number(tmp_path, directory, stems):
    names = [f"{directory}/{stem}.png" for stem in stems]
    write_dataset(
        tmp_path, names, [name.replace("Frame", "GT") for name in names if "Frame" in name]
    )
    assert {s.image.stem: s.order for s in load_samples(tmp_path)} == {stems[0]: 0, stems[1]: 1}


def test_real_colon_keeps_scope_columns_and_drops_patient_columns(tmp_path):
    video_info = "unique_video_name,age,sex,endoscope_brand\n001-001,61,male,Olympus\n"
    files = {"001-001_annotation/a.xml": VOC_XML, "video_info.csv": video_info}
    [sample] = load_samples(write_dataset(tmp_path, ["001-001_frames/a.jpg"], files=files))
    assert sample.columns == {"endoscope_brand": "Olympus"} and sample.boxes[0].track == "v_1"


def test_asu_mayo_frames_are_decoded_from_the_video(tmp_path):
    directory = tmp_path / "shortVD_wp_2"
    write_dataset(
        directory, masks=[f"GT/ShortVD_wp_2_frame_{number}_GT.tiff" for number in (1, 2, 10, 11)]
    )
    with av.open(directory / "shortVD_wp_2.wmv", "w") as video:
        stream = video.add_stream("wmv2", 25, width=80, height=64)
        for index in range(10):
            pixels = np.full((64, 80, 3), 20 * index + 20, np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())
    samples = load_samples(tmp_path)
    assert [sample.frame for sample in samples] == [0, 1, 9, 10]
    with pytest.raises(InputError, match="ends before frame 10"):
        read_picture(samples[3])
    mean_levels = [read_picture(samples[index]).mean() for index in (0, 2, 1, 1)]
    assert mean_levels == pytest.approx([20, 200, 40, 40], abs=5)


@pytest.mark.parametrize(
    ("masks", "files", "target", "expected"),
    [
        (["a.png", "b_x.png"], {}, "", "t||||mask t||||mask"),
        (["masks/x/1_mask.png"], {}, "masks", "t||x||mask"),
        (
            [],
            {"a.txt": YOLO_LINE, "b.txt": "", "classes.txt": "polyp"},
            "",
            "t||||boxes t||||empty",
        ),
        ([], {"seq1/a.xml": VOC_XML}, "", "t||seq1||boxes"),
        ([], {"a.json": create_coco(["v/a.jpg"], ["b.jpg"])}, "a.json", "t||v||boxes t||||empty"),
        ([], {"a.json": create_coco(["a.jpg"], segmentation=SQUARE)}, "", "t||||mask"),
    ],
)
def test_ground_truth_loads_without_images(tmp_path, masks, files, target, expected):
    path = write_dataset(tmp_path / "t", masks=masks, files=files) / target
    assert format_samples(load_ground_truth(path)) == expected.split()
    with pytest.raises(InputError):
        load_samples(path)


def test_ground_truth_keeps_a_mask_whose_image_is_missing(tmp_path):
    (write_pairs(tmp_path, "ab") / "images/b.png").unlink()
    assert [bool(sample.image) for sample in load_ground_truth(tmp_path)] == [True, False]
    assert len(load_samples(tmp_path)) == len(load_samples(tmp_path / "images")) == 1


@pytest.mark.parametrize("load", [load_samples, load_ground_truth])
@pytest.mark.parametrize("directory", ["photos", "images"])
def test_unknown_layout_error_lists_the_files_found(tmp_path, load, directory):
    write_dataset(tmp_path, [f"{directory}/a.jpg", f"{directory}/b.jpg"])
    with pytest.raises(InputError, match=rf"found 2 \.jpg in {directory}/.\nExpected images/"):
        load(tmp_path)


def test_invalid_label_file_does_not_mark_a_frame_polyp_free(tmp_path):
    files = {"labels/a.txt": YOLO_LINE, "labels/b.txt": "0 1"}
    write_dataset(tmp_path, ["images/a.jpg", "images/b.jpg"], files=files)
    with pytest.raises(InputError, match=r"b\.txt, line 1"):
        load_samples(tmp_path)
    assert [sample.label for sample in scan_dataset(tmp_path).samples] == ["boxes", "none"]


def test_result_directories_and_symlink_cycles_are_skipped(tmp_path):
    write_pairs(tmp_path, "a")
    write_file(tmp_path / "out/run.json", {"software": "polypsight 1"})
    write_file(tmp_path / "out/overlay/a.jpg", create_image(0))
    try:
        (tmp_path / "again").symlink_to(tmp_path)
    except OSError:
        pytest.skip("symlinks require a privilege on this system")
    contents = scan_dataset(tmp_path)
    assert len(contents.samples) == 1 and not contents.unused_images
