"""Augmentations that imitate other scopes, processors and recorders. The target is unchanged.

Each takes a square uint8 RGB image and a generator, and returns a new image.
"""

from collections.abc import Callable
from io import BytesIO

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from polypsight.core.geometry import FloatArray, ImageArray

_LEVELS = np.linspace(0, 1, 256)[:, None].repeat(3, axis=1)
_GREY_MATRIX = np.tile([0.299, 0.587, 0.114], (3, 1))
_NARROW_BAND_MATRIX = np.array([[0.15, 0.95, 0], [0.1, 0.3, 0.8], [0.1, 0.2, 0.75]])


def transfer_colour(image: ImageArray, donor: ImageArray) -> ImageArray:
    """Give `image` the colour balance of `donor`, by gains alone, so that black stays black."""
    gains = np.add(cv2.mean(donor)[:3], 8) / np.add(cv2.mean(image)[:3], 8)
    return cv2.transform(image, np.diag(gains / np.sqrt(gains.mean())))


def add_specular_highlights(image: ImageArray, random: Generator) -> ImageArray:
    """Add a cluster of white spots."""
    size, spots = len(image), np.zeros_like(image)
    for x, y in random.normal(random.uniform(0, size, 2), size / 8, (random.integers(2, 16), 2)):
        axes = 1 + random.exponential(size / 110, 2)
        cv2.ellipse(spots, ((x, y), tuple(axes), random.uniform(0, 180)), (255,) * 3, cv2.FILLED)
    return cv2.add(image, cv2.GaussianBlur(spots, (0, 0), random.uniform(0.5, 1.5)))


def rotate_hue(image: ImageArray, random: Generator, max_turns: float = 0.5) -> ImageArray:
    """Shift the hue by up to `max_turns` of the colour circle in either direction."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(256 * random.uniform(-max_turns, max_turns)) % 256)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def _adjust_colour(
    image: ImageArray,
    gain: FloatArray | float = 1,
    gamma: FloatArray | float = 1,
    offset: FloatArray | float = 0,
    saturation: float = 1,
) -> ImageArray:
    """Apply gain * level ** gamma + offset to levels from 0 to 1, then scale the saturation."""
    curves = gain * _LEVELS**gamma + offset
    image = cv2.LUT(image, np.rint(255 * curves).clip(0, 255).astype(np.uint8)[None])
    if saturation == 1:
        return image
    return cv2.transform(image, saturation * np.eye(3) + (1 - saturation) * _GREY_MATRIX)


def _jitter_colour(image: ImageArray, random: Generator) -> ImageArray:
    gain = np.exp(random.normal(0, 0.17) + random.normal(0, 0.06, 3))
    gamma = np.exp(random.normal(0, 0.2) + random.normal(0, 0.05, 3))
    return _adjust_colour(image, gain, gamma, saturation=np.exp(random.normal(-0.05, 0.25)))


def _jitter_contrast(image: ImageArray, random: Generator) -> ImageArray:
    gain, mean_grey = random.uniform(0.75, 1.25), _GREY_MATRIX[0] @ cv2.mean(image)[:3] / 255
    return _adjust_colour(image, gain, offset=(1 - gain) * mean_grey)


def _jitter_hsv(image: ImageArray, random: Generator) -> ImageArray:
    image = rotate_hue(image, random, max_turns=0.04)
    return _adjust_colour(image, random.uniform(0.9, 1.1), saturation=random.uniform(0.7, 1.3))


def _simulate_light_mode(image: ImageArray, random: Generator) -> ImageArray:
    """Greyscale, or narrow-band imaging, which displays green light as red."""
    return cv2.transform(image, _GREY_MATRIX if random.random() < 0.3 else _NARROW_BAND_MATRIX)


def _vary_illumination(image: ImageArray, random: Generator) -> ImageArray:
    gains = cv2.resize(np.exp(random.normal(0, 0.25, (3, 3))).astype("f"), image.shape[1::-1])
    return cv2.multiply(image, cv2.merge([gains] * 3), dtype=cv2.CV_8U)


def _apply_gaussian_blur(image: ImageArray, random: Generator) -> ImageArray:
    return cv2.GaussianBlur(image, (0, 0), random.uniform(0.5, 1.8))


def _apply_motion_blur(image: ImageArray, random: Generator) -> ImageArray:
    kernel = np.zeros((9, 9), np.float32)
    x, y = random.integers(0, 9, 2).tolist()
    cv2.line(kernel, (x, y), (8 - x, 8 - y), (1.0,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def _apply_either_blur(image: ImageArray, random: Generator) -> ImageArray:
    return (_apply_gaussian_blur if random.random() < 0.6 else _apply_motion_blur)(image, random)


def _sharpen_edges(image: ImageArray, random: Generator) -> ImageArray:
    strength = random.uniform(0.4, 1.5)
    return cv2.addWeighted(image, 1 + strength, cv2.GaussianBlur(image, (0, 0), 1.2), -strength, 0)


def _interlace_fields(image: ImageArray, random: Generator) -> ImageArray:
    interlaced = image.copy()
    interlaced[::2] = np.roll(image[::2], random.integers(1, 5), axis=1)
    return interlaced


def _add_noise(image: ImageArray, random: Generator) -> ImageArray:
    amplitude = random.integers(3, 12)
    noise = random.integers(-amplitude, amplitude + 1, image.shape, np.int16)
    return cv2.add(image, noise, dtype=cv2.CV_8U)


def _add_caption(image: ImageArray, random: Generator) -> ImageArray:
    """One line of text, half of the time on a banner."""
    size, image = len(image), image.copy()
    x, y = (random.uniform(0, 0.9, 2) * size).astype(int).tolist()
    if random.random() < 0.5:
        colour = random.integers(0, 256, 3) * random.integers(2)
        banner = x, y, int(random.uniform(0.1, 0.5) * size), size // 18
        cv2.rectangle(image, banner, colour.tolist(), cv2.FILLED)
    text = "".join(random.choice(list("ABCDEFGH0123456789/: "), random.integers(4, 14)))
    cv2.putText(image, text, (x, y + size // 24), cv2.FONT_HERSHEY_SIMPLEX, size / 900, (235,) * 3)
    return image


def _apply_coarse_dropout(image: ImageArray, random: Generator) -> ImageArray:
    """Up to eight black squares. A polyp under one is still a polyp."""
    size, image = len(image), image.copy()
    for extent in random.integers(size // 32, size // 8, random.integers(1, 9)).tolist():
        top, left = random.integers(0, size - extent, 2).tolist()
        image[top : top + extent, left : left + extent] = 0
    return image


def _compress_jpeg(image: ImageArray, random: Generator) -> ImageArray:
    return _reencode_image(image, len(image), "JPEG", quality=int(random.integers(30, 85)))


def _compress_webp(image: ImageArray, random: Generator) -> ImageArray:
    """WebP at a lower resolution, whose smoothing resembles a video codec's."""
    stored_size = round(random.uniform(0.65, 0.9) * len(image))
    return _reencode_image(
        image, stored_size, "WEBP", quality=int(random.integers(45, 90)), method=0
    )


def _reduce_resolution(image: ImageArray, random: Generator) -> ImageArray:
    stored_size = round(random.uniform(0.45, 0.9) * len(image))
    return cv2.resize(cv2.resize(image, (stored_size,) * 2), image.shape[:2])


def _reencode_image(
    image: ImageArray, stored_size: int, file_format: str, **options: int
) -> ImageArray:
    buffer = BytesIO()
    Image.fromarray(cv2.resize(image, (stored_size,) * 2)).save(buffer, file_format, **options)
    return cv2.resize(np.asarray(Image.open(buffer)), image.shape[:2])


# By recipe key, in the order of the imaging chain: light, optics, sensor, processor, recorder.
PHOTOMETRIC_TRANSFORMS: dict[str, Callable[[ImageArray, Generator], ImageArray]] = {
    "other_light": _simulate_light_mode,
    "shading": _vary_illumination,
    "colour": _jitter_colour,
    "brightness": lambda image, random: _adjust_colour(image, random.uniform(0.75, 1.25)),
    "contrast": _jitter_contrast,
    "hue_saturation_value": _jitter_hsv,
    "rgb_shift": lambda image, random: _adjust_colour(image, offset=random.uniform(-0.08, 0.08, 3)),
    "greyscale": lambda image, _: _adjust_colour(image, saturation=0),
    "glare": add_specular_highlights,
    "blur": _apply_either_blur,
    "gaussian_blur": _apply_gaussian_blur,
    "motion_blur": _apply_motion_blur,
    "median_blur": lambda image, _: cv2.medianBlur(image, 3),
    "noise": _add_noise,
    "sharpen": _sharpen_edges,
    "interlace": _interlace_fields,
    "caption": _add_caption,
    "coarse_dropout": _apply_coarse_dropout,
    "compression": _compress_jpeg,
    "hue_rotation": rotate_hue,
    "low_resolution": _reduce_resolution,
    "webp": _compress_webp,
}
