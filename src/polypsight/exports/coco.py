"""Export COCO instances: boxes, and run-length masks, which all readers decode identically."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polypsight.core.geometry import Size
from polypsight.core.polyp import Polyp, rasterise_polyps
from polypsight.core.version import VERSION
from polypsight.exports.labels import ExportSource, Label
from polypsight.formats.study import STUDY_VERSION

POLYP_CATEGORY = {"id": 1, "name": "polyp"}
CocoImage = tuple[dict[str, Any], list[dict[str, Any]]]  # image fields and annotations, without ids


def write_coco(output_directory: Path, sources: Iterable[ExportSource]) -> None:
    """Write `annotations/instances_default.json` and `images/default/` for `sources`."""
    image_directory = output_directory / "images" / "default"
    image_directory.mkdir(parents=True)
    header = {
        "info": {"description": f"From polypsight {VERSION}", "format_version": STUDY_VERSION},
        "licenses": [],
        "categories": [POLYP_CATEGORY | {"supercategory": ""}],
    }
    images = (image for source in sources for image in _export_images(source, image_directory))
    write_coco_file(output_directory / "annotations" / "instances_default.json", header, images)


def write_coco_file(
    path: Path, header: dict[str, Any], images: Iterable[CocoImage], compact: bool = True
) -> None:
    """Write the `header` fields, then `images` and their annotations with ids from 1, to `path`.

    `compact` omits the space after each JSON separator.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    comma, colon = (",", ":") if compact else (", ", ": ")
    encode = json.JSONEncoder(separators=(comma, colon)).encode
    records: list[dict[str, Any]] = []
    encoded_annotations: list[str] = []  # run lengths take far less memory as text than as lists
    for image_id, (fields, annotations) in enumerate(images, 1):
        records.append({"id": image_id} | fields)
        for annotation in annotations:
            ids = {"id": len(encoded_annotations) + 1, "image_id": image_id, "category_id": 1}
            encoded_annotations.append(encode(ids | annotation))
    prefix = encode(header | {"images": records}).removesuffix("}")
    text = f'{prefix}{comma}"annotations"{colon}[{comma.join(encoded_annotations)}]}}'
    path.write_text(text, encoding="ascii")


def encode_run_lengths(polyp: Polyp, size: Size) -> list[int]:
    """Return the column-major run lengths of `polyp`'s mask, starting with background.

    `size` is the frame's (width, height) in pixels.
    """
    left, right, height = polyp.box.x, polyp.box.x + polyp.box.width, size[1]
    pixels = rasterise_polyps([polyp], size)[:, left:right].T.ravel()
    zero = np.zeros(1, np.uint8)  # a Python 0 would promote `pixels` to int64
    changes = np.flatnonzero(np.diff(pixels, prepend=zero, append=zero) != 0) + left * height
    counts: list[int] = np.diff(changes, prepend=0, append=size[0] * height).tolist()
    return counts if counts[-1] else counts[:-1]


def _export_images(source: ExportSource, image_directory: Path) -> Iterator[CocoImage]:
    """Write each labelled frame's JPEG, and yield its COCO fields."""
    for result, jpeg in source.iter_examples():
        assert result.size is not None
        name, labels = source.format_image_name(result), source.get_labels(result)
        if jpeg:
            (image_directory / name).write_bytes(jpeg)
        source.count_frame(labels)
        fields = {"file_name": name, "width": result.size[0], "height": result.size[1]}
        fields |= {"study_id": source.id, "frame": result.frame, "time": result.time}
        yield fields, [_build_annotation(label, result.size) for label in labels]


def _build_annotation(label: Label, size: Size) -> dict[str, Any]:
    """A drawn box gets a rectangular mask: readers reject a missing mask or read it as empty."""
    polyp, entry, counts = label.polyp, label.entry, encode_run_lengths(label.polyp, size)
    fields: dict[str, Any] = {"bbox": polyp.box, "area": sum(counts[1::2]), "iscrowd": 0}
    fields["segmentation"] = {"size": size[::-1], "counts": counts}
    if entry.finding:
        fields["score"] = polyp.score
    attributes = {"label_source": label.source, "finding": entry.label, "track_id": label.track}
    return fields | {"attributes": attributes | {"box_only": polyp.outline is None}}
