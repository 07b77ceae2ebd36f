"""Samples on disk to training examples in memory: cropped to the field of view, and compressed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress, map_with_progress
from polypsight.core.geometry import (
    Box,
    FieldOfView,
    ImageArray,
    Points,
    Size,
    compute_box_ious,
    resize_antialiased,
)
from polypsight.core.image import RgbImage
from polypsight.core.polyp import Polyp, rasterise_polyps
from polypsight.datasets.masks import encodings_of, read_mask
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.field_of_view.detection import detect_field_of_view
from polypsight.field_of_view.preprocessing import preprocess_image
from polypsight.formats.recipe import Recipe
from polypsight.inference.model import Model, predict_still
from polypsight.media.filesystem import write_atomically
from polypsight.media.images import encode_image, read_image
from polypsight.metrics.detection import extract_mask_boxes
from polypsight.training.accelerator import get_cache_budget
from polypsight.training.sampling import FrameLabels, get_frame_labels

POLYP, NEOPLASTIC, NON_NEOPLASTIC = range(3)  # the channels of a target
STORAGE_SCALE = 1.2  # training examples are stored this much larger than the network's input
_MIN_MATCH_IOU = 0.6  # at which a predicted outline is taken to belong to a labelled box
_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 97),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)


@dataclass(frozen=True)
class Example:
    """An RGB `image` and its `target`, both uint8 (size, size, 3).

    For a detector, `instances` has one convex polygon for each polyp, as (n, 2) fractions of the
    image's side. Its bounds are the polyp's box, and stay tight under rotation.
    """

    image: ImageArray
    target: ImageArray
    instances: tuple[Points, ...] = ()


@dataclass(frozen=True)
class PackedExample:
    """An example compressed to a tenth of its size, with its frame-level supervision."""

    image: bytes
    target: bytes
    instances: tuple[Points, ...]
    has_polyp: bool
    labels: FrameLabels = field(default_factory=dict)
    has_mask: bool = True  # if false, the target is empty only because it is unknown
    teacher_weight: float = 0.0  # an online teacher's fraction of the target
    cached: Example | None = None

    @classmethod
    def from_example(cls, example: Example, labels: FrameLabels | None = None) -> PackedExample:
        """Compress `example`. The channel order does not matter, since `unpack` reverses this."""
        return cls(
            cv2.imencode(".jpg", example.image, _JPEG_OPTIONS)[1].tobytes(),
            cv2.imencode(".png", example.target)[1].tobytes(),
            example.instances,
            bool(example.target[..., POLYP].max() > 127),
            labels or {},
        )

    @property
    def is_outside(self) -> bool:
        """Whether the image is labelled as out of body."""
        return self.labels.get("outside", False)

    def unpack(self) -> Example:
        """Return the example, whose arrays may be shared and must not be modified."""
        if self.cached:
            return self.cached
        image, target = (
            np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))
            for data in (self.image, self.target)
        )
        return Example(image, target, self.instances)


class SampleReader:
    """Reads images and masks. A `segmenter` supplies outlines for the boxes of box-only labels."""

    def __init__(self, samples: Sequence[Sample], segmenter: Model | None = None) -> None:
        self._encodings, self._segmenter = encodings_of(samples), segmenter

    def read(self, sample: Sample) -> tuple[RgbImage, ImageArray]:
        """Return a sample's image and 0/255 mask, which is empty if the sample is unlabelled."""
        image = RgbImage(read_picture(sample))
        if sample.mask is None:
            return image, self._rasterise_boxes(image, _get_label_boxes(sample, image.size))
        mask = read_mask(sample.mask, self._encodings[sample.dataset])
        if mask.shape[::-1] != image.size:
            sizes = "{}x{}, but its image is {}x{}".format(*mask.shape[::-1], *image.size)
            raise InputError(f"{sample.mask}: the mask is {sizes}")
        return image, mask.view(np.uint8) * np.uint8(255)

    def _rasterise_boxes(self, image: RgbImage, boxes: list[Box]) -> ImageArray:
        """Fill each box with a predicted outline that matches it, or else with an ellipse."""
        mask = np.zeros(image.size[::-1], np.uint8)
        candidates: Sequence[Polyp] = ()
        if boxes and self._segmenter:
            _, candidates = predict_still(self._segmenter, image)
        for box in boxes:
            ious = (compute_box_ious([polyp.box], [box]).item() for polyp in candidates)
            matches = [
                polyp for polyp, iou in zip(candidates, ious, strict=True) if iou >= _MIN_MATCH_IOU
            ]
            if matches:
                mask[box.slices] |= rasterise_polyps(matches[:1], image.size)[box.slices]
            else:
                centre = box.x + (box.width - 1) / 2, box.y + (box.height - 1) / 2
                cv2.ellipse(mask, (centre, box[2:], 0), (255,), cv2.FILLED)
        return mask


class OfflineTeacher:
    """Predicts each frame's map once, and caches it in `cache_directory` for a resumed run."""

    def __init__(self, model: Model, cache_directory: Path) -> None:
        self.model, self.cache_directory = model, cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)

    def predict_map(self, image: RgbImage, box: Box) -> ImageArray:
        """Return the uint8 probability map over `box` of `image`."""
        crop = RgbImage(np.ascontiguousarray(image.pixels[box.slices]))
        path = self.cache_directory / f"{hashlib.sha256(crop.pixels.data).hexdigest()[:24]}.png"
        if path.exists():
            return read_image(path)[..., 0]
        whole_crop = FieldOfView(Box(0, 0, *crop.size), np.empty((0, 2), np.int32))
        output, _ = predict_still(self.model, crop, whole_crop)
        probability = cv2.convertScaleAbs(output.probability, alpha=255)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(encode_image(probability, ".png"))
        return probability


def prepare_examples(
    samples: Sequence[Sample],
    reader: SampleReader,
    recipe: Recipe,
    image_size: int,
    worker_count: int,
    progress: Progress,
    teacher: OfflineTeacher | None = None,
) -> list[PackedExample]:
    """Crop each sample and resize it to `image_size` pixels, exactly as prediction does."""
    is_cached = len(samples) * 6 * image_size**2 <= get_cache_budget()

    def prepare_sample(sample: Sample) -> PackedExample:
        example = _prepare_example(sample, reader, recipe, image_size, teacher)
        return replace(example, cached=example.unpack()) if is_cached else example

    return map_with_progress(prepare_sample, samples, worker_count, progress, "Reading frames")


def _prepare_example(
    sample: Sample,
    reader: SampleReader,
    recipe: Recipe,
    image_size: int,
    teacher: OfflineTeacher | None,
) -> PackedExample:
    image, mask = reader.read(sample)
    labels, size = get_frame_labels(sample, recipe.data), (image_size, image_size)
    label_type = "empty" if labels["outside"] else sample.label
    is_cropped = recipe.input.crop_to_view and not labels["outside"]
    box = detect_field_of_view(image).box if is_cropped else Box(0, 0, *image.size)
    target = np.zeros((*size, 3), np.uint8)
    target[..., POLYP] = resize_antialiased(mask[box.slices], size)
    if isinstance(sample.mask, Path) and recipe.data.has_types(sample.dataset):
        colours = RgbImage(read_image(sample.mask)).crop(box, size)
        red, green, _ = cv2.split(cv2.threshold(colours, 127, 255, cv2.THRESH_BINARY)[1])
        target[..., NEOPLASTIC] = cv2.subtract(red, green)
        target[..., NON_NEOPLASTIC] = cv2.subtract(green, red)
    # A teacher never overrides a frame that is known to be polyp-free.
    weight = {"none": 1.0, "empty": 0.0}.get(label_type, recipe.data.teacher_weight)
    if teacher and weight:
        teacher_map = resize_antialiased(teacher.predict_map(image, box), size)
        target[..., POLYP] = cv2.addWeighted(teacher_map, weight, target[..., POLYP], 1 - weight, 0)
    instances: list[Points] = []
    if recipe.boxes and sample.boxes:
        ellipses = map(_inscribe_ellipse, _get_label_boxes(sample, image.size))
        instances = [(points - box[:2]) / box[2:] for points in ellipses]
    elif recipe.boxes:
        instances = find_instances(target[..., POLYP])
    pixels = preprocess_image(image, box, image_size, recipe.input.blank_insets)
    example = PackedExample.from_example(Example(pixels, target, tuple(instances)), labels)
    return replace(example, has_mask=label_type != "none" or bool(teacher), teacher_weight=weight)


def find_instances(mask: ImageArray) -> list[Points]:
    """Return the convex hull of each polyp in a square 0/255 `mask`, in fractions of its side."""
    hulls = []
    for row in extract_mask_boxes(mask > 127):
        box = Box(*row[:4].astype(int).tolist())
        region = (mask[box.slices] > 127).view(np.uint8)
        contours = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        points = max(contours, key=cv2.contourArea).reshape(-1, 1, 2)
        corners = np.add(points, [(0, 0), (1, 0), (0, 1), (1, 1)]).reshape(-1, 2).astype(np.int32)
        hulls.append((cv2.convexHull(corners)[:, 0] + box[:2]) / len(mask))
    return hulls


def _get_label_boxes(sample: Sample, image_size: Size) -> list[Box]:
    boxes = []
    for label in sample.boxes or ():
        x, y, width, height = label.to_pixels(image_size).xywh
        box = Box.from_edges(*np.rint([x, y, x + width, y + height]))
        boxes.append(box.intersection(Box(0, 0, *image_size)))
    return boxes


def _inscribe_ellipse(box: Box) -> Points:
    unit_circle = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)])
    return np.asarray(box[:2] + (unit_circle + 1) / 2 * box[2:])
