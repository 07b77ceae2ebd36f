"""The data model: one frame with its label, and the contents of a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from polypsight.core.errors import InputError
from polypsight.core.geometry import Size
from polypsight.datasets.annotations import BoxAnnotation, FrameAnnotations, ShapeMask
from polypsight.media.images import read_image_size

LabelKind = Literal["mask", "boxes", "empty", "none"]
MaskSource = Path | ShapeMask  # `read_mask` and `read_grey_map` accept either
SPLITS = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Sample:
    """A frame and its ground truth. Check `label`: a missing mask does not mean polyp-free."""

    image: Path | None  # a video if `frame` is set; None only from `load_ground_truth`
    mask: MaskSource | None
    dataset: str
    split: str = ""  # one of SPLITS, or empty if unspecified
    sequence: str = ""  # empty for a still image; unique only within its dataset
    order: int | None = None  # sort key within the sequence
    centre: str = ""
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)  # lower-case keys
    boxes: tuple[BoxAnnotation, ...] | None = None  # None without a box label; () if polyp-free
    box_file: Path | None = None  # the source of `boxes`
    frame: int | None = None  # zero-based frame index in the video
    size: Size | None = None  # as declared in the annotation file
    declared_path: Path | None = None  # without an image: the path in the annotation file
    image_id: int | str | None = None  # COCO only

    @property
    def label(self) -> LabelKind:
        """A mask (possibly blank), boxes only, polyp-free ("empty") or unlabelled ("none")."""
        if self.mask is not None:
            return "mask"
        if self.boxes is None:
            return "none"
        return "boxes" if self.boxes else "empty"

    @property
    def path(self) -> Path:
        """The frame's identifier in messages and `pair_names`. It need not exist as a file."""
        path = self.image or self.declared_path or Path(str(self.mask))
        return path if self.frame is None else path.with_suffix("") / f"{self.frame:06d}"


@dataclass
class DatasetContents:
    """The samples discovered on disk, and the files that did not become samples."""

    samples: list[Sample] = field(default_factory=list)
    orphan_labels: list[Sample] = field(default_factory=list)  # labels without an image
    unused_images: list[Path] = field(default_factory=list)  # matched by no layout
    assumed_empty: list[Path] = field(default_factory=list)  # YOLO images without a label file
    errors: list[InputError] = field(default_factory=list)  # fatal except in `data check`
    layouts: list[str] = field(default_factory=list)
    manifest_roots: list[Path] = field(default_factory=list)  # directories that a manifest covers

    def extend(self, other: DatasetContents) -> None:
        self.samples += other.samples
        self.orphan_labels += other.orphan_labels
        self.unused_images += other.unused_images
        self.assumed_empty += other.assumed_empty
        self.errors += other.errors
        self.manifest_roots += other.manifest_roots
        self.layouts += [name for name in other.layouts if name not in self.layouts]

    def raise_first_error(self) -> None:
        if self.errors:
            raise self.errors[0]


def attach_annotations(sample: Sample, frame: FrameAnnotations, source: Path) -> Sample:
    """Return `sample` with the boxes of `frame`, in pixels if the image size is available.

    If `sample` has no mask and every box has a segmentation, the segmentations become its mask.
    """
    size, boxes, mask = frame.size, frame.boxes, sample.mask
    if size is None and sample.image and any(box.is_normalised or box.shapes for box in boxes):
        size = read_image_size(sample.image)
    if size:
        boxes = tuple(box.to_pixels(size) for box in boxes)
        if mask is None and boxes and all(box.shapes for box in boxes):
            mask = ShapeMask(source, size, tuple(shape for box in boxes for shape in box.shapes))
    return replace(
        sample, mask=mask, boxes=boxes, box_file=source, size=frame.size, image_id=frame.image_id
    )
