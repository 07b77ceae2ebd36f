import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import render_field_of_view

from polypsight.core.errors import InputError, LimitError
from polypsight.media.images import (
    convert_array_to_rgb,
    read_image,
    read_image_size,
    read_raw_image,
)

RGB = render_field_of_view(size=(90, 70))[0]
GREY = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)
GREY_AS_RGB = np.dstack([GREY] * 3)
RGB_UINT16 = RGB.astype(np.uint16)


def make_pillow_writer(mode="RGB", **options):
    palette = {"palette": Image.Palette.ADAPTIVE} if mode == "P" else {}
    return lambda path: Image.fromarray(RGB).convert(mode, **palette).save(path, **options)


def write_rotated_image(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif, quality=95)


FORMAT_CASES = {
    "plain.jpg": (make_pillow_writer(quality=95), RGB),
    "cmyk.jpg": (make_pillow_writer("CMYK", quality=95), RGB),
    "plain.PNG": (make_pillow_writer(), RGB),
    "really a png.jpg": (make_pillow_writer(format="PNG"), RGB),
    "plain.bmp": (make_pillow_writer(), RGB),
    "plain.webp": (make_pillow_writer(lossless=True), RGB),
    "lzw.tif": (make_pillow_writer(compression="tiff_lzw"), RGB),
    "cmyk.tif": (make_pillow_writer("CMYK"), RGB),
    "ycbcr.tif": (make_pillow_writer("YCbCr"), RGB),
    "palette.png": (make_pillow_writer("P"), RGB),
    "palette.tif": (make_pillow_writer("P"), RGB),
    "alpha.png": (make_pillow_writer("RGBA"), RGB),
    "alpha.tif": (make_pillow_writer("RGBA"), RGB),
    "grey.png": (make_pillow_writer("L"), GREY_AS_RGB),
    "grey alpha.png": (make_pillow_writer("LA"), GREY_AS_RGB),
    "rotated.jpg": (write_rotated_image, RGB),
    "rotated.png": (write_rotated_image, RGB),
    "rotated.tif": (
        lambda path: tifffile.imwrite(path, np.rot90(RGB), extratags=[(274, "H", 1, 6)]),
        RGB,
    ),
    "16 bit.png": (lambda path: path.write_bytes(imagecodecs.png_encode(RGB_UINT16 * 257)), RGB),
    "10 in 16 bit.png": (
        lambda path: path.write_bytes(imagecodecs.png_encode(RGB_UINT16 * 4)),
        RGB,
    ),
    "16 bit grey.png": (
        lambda path: Image.fromarray(GREY * np.uint16(257)).save(path),
        GREY_AS_RGB,
    ),
    "16 bit.tif": (lambda path: tifffile.imwrite(path, RGB_UINT16 * 257), RGB),
    "float.tif": (
        lambda path: tifffile.imwrite(path, RGB / np.float32(255), photometric="rgb"),
        RGB,
    ),
    "jpeg inside.tif": (lambda path: tifffile.imwrite(path, RGB, compression="jpeg"), RGB),
    "inverted.tif": (
        lambda path: tifffile.imwrite(path, 255 - GREY, photometric="miniswhite"),
        GREY_AS_RGB,
    ),
    "planes.tif": (
        lambda path: tifffile.imwrite(
            path, RGB.transpose(2, 0, 1), photometric="rgb", planarconfig=2
        ),
        RGB,
    ),
    "colour tagged grey.tif": (
        lambda path: tifffile.imwrite(path, RGB, photometric="minisblack", planarconfig=1),
        RGB,
    ),
    "息肉 снимок.png": (make_pillow_writer(), RGB),
}


@pytest.mark.parametrize("name", FORMAT_CASES)
def test_each_format_decodes_to_the_same_image(tmp_path, name):
    write, expected = FORMAT_CASES[name]
    write(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
    assert np.abs(pixels.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("name", ["rotated.png", "rotated.tif", "planes.tif", "plain.bmp"])
def test_raw_values_and_header_size_are_oriented(tmp_path, name):
    FORMAT_CASES[name][0](tmp_path / name)
    assert np.array_equal(read_raw_image(tmp_path / name).values, RGB)
    assert read_image_size(tmp_path / name) == (90, 70)


def test_transparent_pixels_are_black(tmp_path):
    Image.fromarray(np.dstack([RGB, np.zeros_like(GREY)])).save(tmp_path / "a.png")
    assert not read_image(tmp_path / "a.png").any()


def test_clinicdb_tiffs_decode_as_rgb(real_data):
    for path in (real_data / "samples/CVC-ClinicDB/Original").iterdir():
        red, _, blue = read_image(path).mean(axis=(0, 1))
        assert red > 1.5 * blue


@pytest.mark.parametrize(
    "name",
    ["plain.jpg", "plain.PNG", "plain.bmp", "plain.webp", "lzw.tif", "16 bit.png", "16 bit.tif"],
)
@pytest.mark.parametrize("fraction", [0, 0.002, 0.02, 0.6])
def test_truncated_image_error_names_the_file(tmp_path, name, fraction):
    path = tmp_path / name
    FORMAT_CASES[name][0](path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_image(path)


def test_multi_image_file_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([RGB] * 5))
    extra_frames = [Image.fromarray(255 - RGB)]
    Image.fromarray(RGB).save(tmp_path / "animated.webp", save_all=True, append_images=extra_frames)
    for name in ("stack.tif", "animated.webp"):
        with pytest.raises(InputError, match="several pictures"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("size", [(9000, 9000), (17000, 2), (16000, 16000)])
def test_oversized_image_is_rejected(tmp_path, size):
    Image.new("1", size).save(tmp_path / "huge.png")
    with pytest.raises(LimitError, match="limit"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    "array", [RGB.transpose(2, 0, 1), RGB[None], RGB[:0], RGB - 128.0, RGB * np.nan]
)
def test_invalid_array_is_rejected(array):
    with pytest.raises(ValueError, match=r"expected|pixels must"):
        convert_array_to_rgb(array)
