"""Text annotations: YOLO, and the PolypGen, LDPolypVideo and SUN formats that also use `.txt`.

The line syntax determines the format.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.datasets.annotations import BoxAnnotation, FrameAnnotations
from polypsight.formats.tables import read_text

_SUN_LINE = re.compile(r"(.+\.(?:jpe?g|png|bmp|tiff?))((?:\s+-?\d+(?:,-?\d+){4})*)", re.I)
_POLYPGEN_LINE = re.compile(r"([^\W\d][\w -]*?)(?<! )[\s,;]++(-?[\d.].*)")
_YOLO_TOLERANCE = 0.5  # boxes may extend outside the image; pixel coordinates far exceed this
_SYNTAX_MESSAGE = "expected 'class cx cy w h' (YOLO) or 'polyp xmin ymin xmax ymax'"
_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")


def read_text_annotations(path: Path, class_names: Mapping[str, str]) -> list[FrameAnnotations]:
    """Return the file's one frame, or every frame of a SUN list. `class_names` maps YOLO's ids."""
    numbered = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    lines = [(number, text) for number, text in numbered if text and not text.startswith("#")]
    if lines and _SUN_LINE.fullmatch(lines[0][1]):
        return _parse_sun_lines(path, lines)
    box_count = int(lines.pop(0)[1]) if lines and re.fullmatch(r"\d{1,6}", lines[0][1]) else None
    if box_count not in (None, len(lines)):
        raise InputError(f"{path}: declares {box_count} boxes but contains {len(lines)}")
    boxes = []
    for line_number, text in lines:
        with _report_line_number(path, line_number):
            if box_count:
                boxes.append(BoxAnnotation.from_corners(_parse_numbers(text)))
            elif match := _POLYPGEN_LINE.fullmatch(text):
                boxes.append(_parse_polypgen_box(match[1], _parse_numbers(match[2])))
            else:
                boxes.append(_parse_yolo_box(_parse_numbers(text), class_names))
    return [FrameAnnotations(path.name, tuple(boxes))]


def read_class_names(directory: Path) -> dict[str, str]:
    """Map YOLO class ids to names, from the nearest class file in `directory` or two levels up."""
    directories = (directory, *directory.absolute().parents[:2])
    candidates = (parent / name for parent in directories for name in _CLASS_FILE_NAMES)
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        return {}
    text = read_text(path)
    names = _parse_yaml_names(path, text) if path.suffix == ".yaml" else text.strip().splitlines()
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(class_id): name.strip() for class_id, name in pairs if isinstance(name, str)}


def _parse_yaml_names(path: Path, text: str) -> dict[object, object] | list[object]:
    import yaml

    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML") from error
    names = content.get("names") if isinstance(content, dict) else None
    return names if isinstance(names, dict | list) else []


@contextmanager
def _report_line_number(path: Path, line_number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{path}, line {line_number}: {error}") from error


def _parse_numbers(text: str) -> list[float]:
    """A comma is a decimal separator only if another character delimits the fields."""
    fields = [field.strip(",") for field in re.split(r"[\s;]+", text)]
    fields = text.split(",") if len(fields) == 1 else fields
    try:
        return [float(field.replace(",", ".")) for field in fields if field]
    except ValueError:
        raise ValueError(_SYNTAX_MESSAGE) from None


def _parse_polypgen_box(category: str, values: list[float]) -> BoxAnnotation:
    """Parse four corner coordinates. A prediction has its score before or after them."""
    score = None
    if len(values) == 5:
        score = values.pop(-1 if 0 <= values[-1] <= 1 else 0)
        if not 0 <= score <= 1:
            raise ValueError("neither the first nor the last number is a score from 0 to 1")
    if len(values) == 4 and max(values) <= 1 and any(value % 1 for value in values):
        raise ValueError("corners must be in pixels; a YOLO line starts with a class number")
    return BoxAnnotation.from_corners(values, category, score)


def _parse_yolo_box(values: list[float], class_names: Mapping[str, str]) -> BoxAnnotation:
    """Parse a class id, a box or polygon, an optional confidence and an optional track id."""
    if len(values) < 5 or not values[0].is_integer():
        raise ValueError(_SYNTAX_MESSAGE)
    class_id, points = f"{values[0]:.0f}", values[1:]
    has_track = len(points) > 4 and points[-1] > 1 and points[-1].is_integer()
    track = f"{points.pop():.0f}" if has_track else ""
    score = points.pop() if len(points) % 2 else None
    if not all(-_YOLO_TOLERANCE <= value <= 1 + _YOLO_TOLERANCE for value in points):
        raise ValueError("YOLO coordinates are fractions of the image, from 0 to 1, not pixels")
    if len(points) == 4:
        width, height = points[2:]
        x, y, shapes = points[0] - width / 2, points[1] - height / 2, []
    else:
        x, y, shapes = min(points[::2]), min(points[1::2]), [tuple(points)]
        width, height = max(points[::2]) - x, max(points[1::2]) - y
    name = class_names.get(class_id, class_id)
    return BoxAnnotation(x, y, width, height, score, name, track, tuple(shapes), is_normalised=True)


def _parse_sun_lines(path: Path, lines: list[tuple[int, str]]) -> list[FrameAnnotations]:
    boxes_by_name: dict[str, list[BoxAnnotation]] = {}
    for line_number, text in lines:
        with _report_line_number(path, line_number):
            if not (match := _SUN_LINE.fullmatch(text)):
                raise ValueError("expected 'name.jpg xmin,ymin,xmax,ymax,class'")
            boxes = [BoxAnnotation.from_corners(box.split(",")[:4]) for box in match[2].split()]
            boxes_by_name.setdefault(match[1], []).extend(boxes)
    if not any(boxes_by_name.values()):
        raise InputError(f"{path}: lists images but no boxes")
    return [FrameAnnotations(name, tuple(boxes)) for name, boxes in boxes_by_name.items()]
