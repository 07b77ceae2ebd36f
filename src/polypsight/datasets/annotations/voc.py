"""Pascal VOC XML annotations, as used by REAL-Colon and KUMC."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from polypsight.core.errors import InputError, format_error
from polypsight.core.limits import MAX_LINE_BYTES, check_file_size
from polypsight.datasets.annotations import BoxAnnotation, FrameAnnotations


def read_voc_annotations(path: Path) -> list[FrameAnnotations]:
    """Return the file's one frame, named after `path`: the `filename` element is often stale."""
    try:
        check_file_size(path, MAX_LINE_BYTES)
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
        width, height = (int(_find_number(root, f"size/{tag}") or 0) for tag in ("width", "height"))
        boxes = tuple(map(_parse_object, root.iterfind("object")))
    except (ElementTree.ParseError, OSError, ValueError, OverflowError, LookupError) as error:
        raise InputError(f"{path}: not a valid VOC file: {format_error(error)}") from error
    return [FrameAnnotations(path.name, boxes, (width, height) if min(width, height) > 0 else None)]


def _find_number(element: ElementTree.Element, tag: str) -> float | None:
    text = element.findtext(tag, "").strip()
    return float(text.replace(",", ".")) if text else None


def _parse_object(element: ElementTree.Element) -> BoxAnnotation:
    corners = (_find_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    scores = (_find_number(element, tag) for tag in ("score", "confidence"))
    box = BoxAnnotation.from_corners(
        [corner for corner in corners if corner is not None],
        element.findtext("name", "").strip(),
        next((score for score in scores if score is not None), None),
    )
    return replace(box, track=element.findtext("unique_id", "").strip())
