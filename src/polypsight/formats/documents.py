"""Parse, validate and write small pydantic documents: recipes, model cards and run records."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from polypsight.core.errors import PolypsightError, format_error
from polypsight.core.limits import MAX_SETTINGS_BYTES, check_file_size
from polypsight.media.filesystem import write_atomically


def parse_file(
    path: Path, error_type: type[PolypsightError], parse: Callable[[str], Any] = json.loads
) -> Any:
    """Apply `parse` to the text of `path`. Failures raise `error_type`, naming the file."""
    try:
        check_file_size(path, MAX_SETTINGS_BYTES)
        return parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise error_type(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise error_type(f"{path}: nested too deeply") from error
    except (OSError, ValueError) as error:
        raise error_type(f"{path}: {format_error(error)}") from error


def validate_document[Document: BaseModel](
    schema: type[Document], content: Any, source: object, error_type: type[PolypsightError]
) -> Document:
    """Validate `content` against `schema`. Failures raise `error_type`, naming `source` and key."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"])) or "content"
        message = "not a known setting" if detail["type"] == "extra_forbidden" else detail["msg"]
        raise error_type(f"{source}: {key}: {message.removeprefix('Value error, ')}") from error


def read_versioned_document[Document: BaseModel](
    schema: type[Document], path: Path, max_version: int, error_type: type[PolypsightError]
) -> Document:
    """Read JSON `path` as `schema`. A `format_version` above `max_version` raises `error_type`."""
    content = parse_file(path, error_type)
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > max_version:
        raise error_type(f"{path}: format version {version} needs a newer polypsight")
    return validate_document(schema, content, path, error_type)


def write_document(path: Path, document: BaseModel) -> None:
    """Write `document` to `path` atomically, as indented JSON."""
    with write_atomically(path) as temporary_path:
        text = json.dumps(document.model_dump(mode="json"), indent=2)
        temporary_path.write_text(text + "\n", encoding="utf-8")
