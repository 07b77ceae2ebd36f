import pickle
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from dataset_files import create_mask, write_file
from PIL import Image

from polypsight.core.errors import InputError
from polypsight.datasets.annotations import RunLengthEncoding, ShapeMask
from polypsight.datasets.masks import MaskEncoding, detect_encoding, read_grey_map, read_mask
from polypsight.media.images import read_image, read_image_size

INSTANCE_IDS = create_mask() // 255
INSTANCE_IDS[48:56, 8:24] = 2
EXPECTED = INSTANCE_IDS > 0
BINARY = EXPECTED.astype(np.uint8)


def colour_instances(*colours):
    return np.array(colours, np.uint8)[INSTANCE_IDS]


def create_pillow_writer(pixels, palette=None, **options):
    def write_mask(path):
        image = Image.fromarray(pixels)
        if palette:
            image.putpalette(palette)
        image.save(path, **options)

    return write_mask


def create_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def write_16_bit_colour_png(path):
    path.write_bytes(imagecodecs.png_encode(np.dstack([BINARY] * 3).astype(np.uint16)))


ENCODINGS = [
    ("png", create_pillow_writer(BINARY * 255), "0/255"),
    ("bmp", create_pillow_writer(BINARY * 255), "0/255"),
    ("png", create_pillow_writer(EXPECTED), "0/255"),
    ("tif", create_pillow_writer(EXPECTED), "0/255"),
    ("tif", create_tiff_writer(EXPECTED), "0/255"),
    ("tif", create_tiff_writer(255 - BINARY * 255, photometric="miniswhite"), "0/255"),
    ("png", create_pillow_writer(BINARY), "0/1"),
    ("png", create_pillow_writer(np.dstack([BINARY] * 3)), "0/1"),
    ("png", write_16_bit_colour_png, "0/1"),
    ("tif", create_tiff_writer(BINARY.astype(np.float32)), "0/1"),
    ("tif", create_tiff_writer(INSTANCE_IDS.astype(np.int64)), "instance ids"),
    ("png", create_pillow_writer(INSTANCE_IDS), "instance ids"),
    ("png", create_pillow_writer(INSTANCE_IDS.astype(np.uint16)), "instance ids"),
    ("png", create_pillow_writer(BINARY.astype(np.uint16) * 65535), "16-bit"),
    ("png", create_pillow_writer(BINARY.astype(np.uint16) * 255), "0/255"),
    ("jpg", create_pillow_writer(BINARY * 255), "JPEG"),
    ("png", create_pillow_writer(colour_instances((0, 0, 0), (255, 0, 0), (0, 255, 0))), "colour"),
    ("png", create_pillow_writer(colour_instances((0, 0, 0), (0, 0, 100), (0, 0, 100))), "colour"),
    (
        "jpg",
        create_pillow_writer(colour_instances((0, 0, 0), (255, 0, 0), (0, 255, 0)), subsampling=0),
        "colour",
    ),
    (
        "png",
        create_pillow_writer(colour_instances((68, 1, 84), (253, 231, 36), (253, 231, 36))),
        "colour",
    ),
    ("png", create_pillow_writer(INSTANCE_IDS, [0, 0, 0, 128, 0, 0, 0, 128, 0]), "palette"),
    ("tif", create_pillow_writer(INSTANCE_IDS, [0, 0, 0, 128, 0, 0, 0, 128, 0]), "palette"),
    ("png", create_pillow_writer(INSTANCE_IDS, [0] * 9), "palette"),
    ("png", create_pillow_writer(INSTANCE_IDS, [68, 1, 84, 33, 145, 140, 253, 231, 36]), "palette"),
    ("png", create_pillow_writer(BINARY, [255, 255, 255, 255, 0, 0], transparency=0), "palette"),
    ("png", create_pillow_writer(1 - BINARY, [255, 255, 255, 0, 0, 0]), "0/255"),
    (
        "png",
        create_pillow_writer(colour_instances((0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 255))),
        "0/255",
    ),
    (
        "png",
        create_pillow_writer(colour_instances((255,) * 3 + (0,), (255, 0, 0, 99), (255, 0, 0, 99))),
        "colour",
    ),
    (
        "png",
        create_pillow_writer(colour_instances((0, 0, 0, 255), (255,) * 4, (255,) * 4)),
        "0/255",
    ),
    ("png", create_pillow_writer(colour_instances(20, 130, 240)), "grey map"),
    ("tif", create_tiff_writer(np.float32([0.1, 0.51, 0.9])[INSTANCE_IDS]), "grey map"),
    ("png", create_pillow_writer(np.uint16([9000, 34000, 60000])[INSTANCE_IDS]), "grey map"),
]


@pytest.mark.parametrize("is_ground_truth", [False, True])
@pytest.mark.parametrize(("suffix", "write_mask", "kind"), ENCODINGS)
def test_every_encoding_decodes_to_the_same_mask(
    tmp_path, suffix, write_mask, kind, is_ground_truth
):
    path, blank = tmp_path / f"a.{suffix}", write_file(tmp_path / "blank.png", BINARY * 0)
    write_mask(path)
    encoding = pickle.loads(pickle.dumps(detect_encoding([blank, path], is_ground_truth)))
    assert encoding.kind == kind
    assert np.array_equal(read_mask(path, encoding), EXPECTED)
    assert not read_mask(blank, encoding).any()


@pytest.mark.parametrize(
    "levels", [(0, 20, 20), (0, 76, 76), (0, 76, 150), (0, 100, 200), (0, 127, 255)]
)
def test_dim_regions_are_labels_in_ground_truth_and_low_confidences_in_predictions(
    tmp_path, levels
):
    path = write_file(tmp_path / "a.png", colour_instances(*levels))
    assert np.array_equal(read_mask(path, detect_encoding([path], is_ground_truth=True)), EXPECTED)
    assert np.array_equal(read_grey_map(path, detect_encoding([path])), colour_instances(*levels))


@pytest.mark.parametrize("peak", [1, 3, 20, 100])
def test_faint_map_is_not_rescaled(tmp_path, peak):
    soft = cv2.GaussianBlur(BINARY * 255, (0, 0), 3)
    faint = write_file(tmp_path / "faint.png", np.rint(soft * (peak / 255)).astype(np.uint8))
    encoding = detect_encoding([faint, write_file(tmp_path / "bright.png", soft)])
    assert encoding.is_graded and read_grey_map(faint, encoding).max() == peak
    if peak > 1:  # alone, a map that peaks at 1 is indistinguishable from a 0/1 mask
        assert not read_mask(faint, detect_encoding([faint])).any()


def test_mixed_encodings_are_rejected(tmp_path):
    zero_one_path, zero_255_path = (
        write_file(tmp_path / "low.png", BINARY),
        write_file(tmp_path / "high.png", BINARY * 255),
    )
    with pytest.raises(InputError, match=r"low\.png.*the same way"):
        read_mask(
            zero_one_path, detect_encoding([zero_one_path, zero_255_path], is_ground_truth=True)
        )
    with pytest.raises(InputError, match=r"high\.png.*the same way"):
        read_mask(zero_255_path, detect_encoding([zero_one_path]))


def test_one_non_blank_mask_determines_the_encoding(tmp_path):
    paths = [write_file(tmp_path / f"{index}.png", BINARY * (index == 57)) for index in range(80)]
    assert detect_encoding(paths).kind == "0/1"


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_applies_equally_to_masks_and_images(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = orientation
    create_pillow_writer(BINARY * 255, exif=exif)(path)
    expected = read_image(path)[..., 0]
    assert np.array_equal(read_grey_map(path, MaskEncoding()), expected)
    assert read_image_size(path) == expected.shape[::-1]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.05, 0.7])
def test_truncated_mask_is_rejected(tmp_path, suffix, kept_fraction):
    path = write_file(tmp_path / f"a.{suffix}", cv2.GaussianBlur(BINARY * 255, (0, 0), 3))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        read_mask(path, detect_encoding([path]))


def test_logits_are_rejected(tmp_path):
    create_tiff_writer(BINARY.astype(np.float32) * 8 - 4)(tmp_path / "a.tif")
    with pytest.raises(InputError, match="logits"):
        read_grey_map(tmp_path / "a.tif", MaskEncoding())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(10))
def test_rasterised_shapes_match_pycocotools(seed):
    coco_mask = pytest.importorskip("pycocotools.mask")
    generator, angles = np.random.default_rng(seed), np.linspace(0, 6, 15)
    radii, centre = generator.uniform(20, 60, (15, 1)), generator.uniform(20, 120, 2)
    polygon = (centre + radii * np.c_[np.cos(angles), np.sin(angles)]).ravel().tolist()
    [encoded] = coco_mask.frPyObjects([polygon], 120, 160)
    expected = coco_mask.decode(encoded) > 0

    def rasterise_shape(shape):
        return read_mask(ShapeMask(Path("a.json"), (160, 120), (shape,)), MaskEncoding())

    assert np.array_equal(rasterise_shape(RunLengthEncoding(encoded["counts"].decode())), expected)
    # pycocotools rounds vertices to a fifth of a pixel.
    assert (rasterise_shape(tuple(polygon)) != expected).sum() < 0.015 * expected.sum()
    with pytest.raises(InputError, match="does not fit"):
        rasterise_shape(RunLengthEncoding((5, 5)))
