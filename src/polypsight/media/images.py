"""Decode image files to 8-bit RGB or to their stored values, and encode images."""

import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from polypsight.core.errors import InputError, LimitError, format_error
from polypsight.core.geometry import MAX_PIXELS, ImageArray, Size, check_frame_size
from polypsight.media.filesystem import is_dicom

# An explicit format list stops Pillow from passing a mislabelled file to an external program.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274
_PNG_BIT_DEPTH_OFFSET = 24
_HIGH_DEPTH_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
_MULTIPLE_IMAGES = "holds several pictures; save each as its own file"


class RawImage(NamedTuple):
    """Stored values, (height, width) or (height, width, channels); indices if `palette` is set."""

    values: NDArray[Any]
    palette: NDArray[np.uint8] | None = None  # (256, 3)
    lossy: bool = False


def read_image(path: Path) -> ImageArray:
    """Decode `path` to (height, width, 3) uint8 RGB, EXIF-oriented and composited over black."""
    if is_dicom(path):
        from polypsight.media.dicom.decoder import decode_dicom_image  # pydicom is slow to load

        with _translate_errors(path):
            return decode_dicom_image(path)
    with _open_image(path) as image:
        if not isinstance(image, Image.Image):
            return _decode_tiff_rgb(path, image)
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InputError(f"{path}: {_MULTIPLE_IMAGES}")
        if (values := _decode_16_bit_png(path, image)) is None:
            return convert_pil_to_rgb(image)
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
        return _apply_orientation(convert_array_to_rgb(values), orientation)


def read_raw_image(path: Path) -> RawImage:
    """Decode `path` to EXIF-oriented stored values, with no scaling or palette look-up."""
    with _open_image(path) as image:
        if not isinstance(image, Image.Image):
            return _decode_tiff_raw(path, image)
        orientation, palette = _get_header_orientation(image), None
        if (values := _decode_16_bit_png(path, image)) is None:
            is_supported = image.mode in ("P", "L", "LA", "RGB", "RGBA")
            fallback_mode = "L" if image.mode == "1" else "RGB"
            values = np.asarray(image if is_supported else image.convert(fallback_mode))
        if image.mode == "P":
            image.apply_transparency()
            colours = np.reshape(image.getpalette("RGBA") or [], (-1, 4))
            palette = _pad_palette(colours[:, :3] * (colours[:, 3:] > 0))
        is_lossy = image.format in ("JPEG", "MPO")
        return RawImage(_apply_orientation(values, orientation), palette, is_lossy)


def read_image_size(path: Path) -> Size:
    """Return the EXIF-oriented (width, height) of `path` from its header."""
    with _open_image(path) as image:
        if isinstance(image, Image.Image):
            width, height = image.size
        else:
            _check_single_page_series(path, image)
            width, height = image.imagewidth, image.imagelength
        return (height, width) if _get_header_orientation(image) >= 5 else (width, height)


def has_image_signature(path: Path) -> bool:
    """Return whether `path` starts with a JPEG, PNG or TIFF signature."""
    with path.open("rb") as file:
        return file.read(4).startswith((b"\xff\xd8\xff", b"\x89PNG", *_TIFF_SIGNATURES))


def write_image(path: Path, pixels: ImageArray) -> None:
    """Write RGB or greyscale `pixels`, without metadata, in the format of the suffix of `path`."""
    path.write_bytes(encode_image(pixels, path.suffix))


def encode_image(pixels: ImageArray, suffix: str) -> bytes:
    """Encode RGB or greyscale `pixels` in the format of `suffix`, such as `.png` or `.jpg`."""
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(suffix, bgr)[1].tobytes()


def convert_pil_to_rgb(image: Image.Image) -> ImageArray:
    """Convert a Pillow `image` of any mode to EXIF-oriented uint8 RGB."""
    if image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in _HIGH_DEPTH_MODES:
        return convert_array_to_rgb(np.asarray(image))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return convert_array_to_rgb(np.asarray(image if image.mode == mode else image.convert(mode)))


def convert_array_to_rgb(array: NDArray[Any]) -> ImageArray:
    """Convert a greyscale or RGB `array` of any bit depth, with optional alpha, to uint8 RGB."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or pixels.size == 0:
        raise ValueError(f"expected (height, width) or (height, width, 3), not {array.shape}")
    has_alpha = pixels.shape[2] in (2, 4)
    colour = _scale_to_uint8(pixels[..., :-1] if has_alpha else pixels)
    if has_alpha:
        colour = (colour * (_scale_to_uint8(pixels[..., -1:]) / np.float32(255))).round()
    colour = np.ascontiguousarray(colour, dtype=np.uint8)
    return cv2.cvtColor(colour, cv2.COLOR_GRAY2RGB) if colour.shape[2] == 1 else colour


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Re-raise the codecs' exceptions as an `InputError` that names `path`."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not a JPEG, PNG, BMP, WebP or TIFF image") from error
    except Image.DecompressionBombError as error:
        raise LimitError(f"{path}: past the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except (OSError, ValueError, SyntaxError, RuntimeError, LookupError, struct.error) as error:
        raise InputError(f"{path}: cannot be read: {format_error(error)}") from error


@contextmanager
def _open_image(path: Path) -> Iterator[Any]:
    """Yield an undecoded Pillow image or tifffile page whose size is within the limits."""
    with _translate_errors(path), path.open("rb") as file:
        signature = file.read(4)
        file.seek(0)
        if not signature:
            raise InputError(f"{path}: the file is empty")
        if signature in _TIFF_SIGNATURES:
            # tifffile trusts the sample count: CVC-ClinicDB's files are RGB but tagged greyscale.
            import tifffile

            logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # real errors are raised
            with tifffile.TiffFile(file) as tiff:
                page = tiff.pages.first
                check_frame_size(path, page.imagewidth, page.imagelength)
                yield page
        else:
            with warnings.catch_warnings(action="ignore"):
                image = Image.open(file, formats=_PILLOW_FORMATS)
            check_frame_size(path, *image.size)
            yield image


def _decode_16_bit_png(path: Path, image: Image.Image) -> NDArray[Any] | None:
    """Return None for other files. Pillow drops the low byte, which makes 10-bit colour black."""
    if image.format != "PNG":
        return None
    with path.open("rb") as file:
        if file.read(32)[_PNG_BIT_DEPTH_OFFSET] != 16:
            return None
    import imagecodecs

    return imagecodecs.png_decode(path.read_bytes())


def _decode_tiff_samples(page: Any) -> NDArray[Any]:
    samples: NDArray[Any] = page.asarray()
    return np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples


def _decode_tiff_rgb(path: Path, page: Any) -> ImageArray:
    from tifffile import COMPRESSION, PHOTOMETRIC

    page_count = sum(not other.aspage().is_reduced for other in page.parent.pages)
    if page_count > 1 or page.imagedepth > 1 or page.samplesperpixel > 4:
        raise InputError(f"{path}: {_MULTIPLE_IMAGES}")
    if page.photometric == PHOTOMETRIC.SEPARATED or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.JPEG
    ):
        with Image.open(path, formats=("TIFF",)) as image:  # tifffile converts neither to RGB
            return convert_pil_to_rgb(image)
    samples = _decode_tiff_samples(page)
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        samples = page.colormap.T[samples]
    rgb = convert_array_to_rgb(samples)
    if page.photometric == PHOTOMETRIC.MINISWHITE and samples.ndim == 2:
        rgb = 255 - rgb
    return _apply_orientation(rgb, _get_header_orientation(page))


def _decode_tiff_raw(path: Path, page: Any) -> RawImage:
    from tifffile import PHOTOMETRIC

    _check_single_page_series(path, page)
    values, palette = _decode_tiff_samples(page), None
    has_palette = page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None
    if has_palette and values.itemsize == 1:
        colours = page.colormap.T
        palette = _pad_palette(colours >> 8 if colours.max() > 255 else colours)
    if values.dtype == bool:
        values = values.astype(np.uint8) * np.uint8(255 if palette is None else 1)
    # tifffile tags every boolean array MINISWHITE, although its writer means 1 for foreground.
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u"
    if is_inverted and not (page.is_shaped and page.bitspersample == 1):
        values = ~values
    return RawImage(_apply_orientation(values, _get_header_orientation(page)), palette)


def _check_single_page_series(path: Path, page: Any) -> None:
    if len(page.parent.series[0].pages) > 1 or page.samplesperpixel > 4:
        raise InputError(f"{path}: {_MULTIPLE_IMAGES}")


def _get_header_orientation(image: Any) -> int:
    if not isinstance(image, Image.Image):
        return int(image.tags.valueof(_ORIENTATION_TAG, 1))
    # `getexif` decodes all the pixels of a PNG whose header has no EXIF chunk.
    return int(image.getexif().get(_ORIENTATION_TAG, 1)) if "exif" in image.info else 1


def _apply_orientation(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return np.ascontiguousarray(values)


def _pad_palette(colours: NDArray[Any]) -> NDArray[np.uint8]:
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(colours)] = colours[:256]
    return palette


def _scale_to_uint8(pixels: NDArray[Any]) -> ImageArray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "buif" or not np.isfinite(pixels).all() or pixels.min() < 0:
        raise ValueError("pixels must be finite and non-negative; undo any normalisation first")
    # Capture software stores 8, 10 and 12 bits in 16-bit files without declaring the depth.
    white_levels = (255, 1023, 4095, 65535) if pixels.dtype.kind in "ui" else (1, 255, 65535)
    maximum = float(pixels.max())
    white_level = next((level for level in white_levels if maximum <= level), maximum)
    return np.asarray(np.rint(pixels * np.float32(255 / white_level)), np.uint8)
