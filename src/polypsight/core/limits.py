"""Maximum input sizes, each above any real use. Frame dimensions are limited in `geometry`."""

from pathlib import Path

from polypsight.core.errors import LimitError

MAX_SETTINGS_BYTES = 64 * 2**20  # recipes, cards and run.json
MAX_TABLE_BYTES = 1024 * 2**20  # manifests and label files
MAX_COLUMNS = 1_000  # of a table
MAX_OUTLINE_CROSSINGS = 4_000_000  # of a polygon's edges with pixel rows
MAX_LINE_BYTES = 16 * 2**20  # one frame of frames.jsonl
MAX_DATASET_FILES = 10_000_000  # REAL-Colon, the largest public dataset, has 5.5 million
MAX_COMPARED_FRAMES = 200_000  # the near-duplicate search compares every pair
MAX_UPLOAD_BYTES = 256 * 2**30  # a file uploaded to the review page
MAX_MEMBERS = 32  # of an ensemble
MAX_NOTE_CHARACTERS = 10_000
MAX_EDIT_BYTES = 256 * 2**10  # one decision sent by the review page


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise `LimitError` if the file is larger than `max_bytes`, without reading it."""
    if path.stat().st_size > max_bytes:
        raise LimitError(f"{path}: larger than the limit of {max_bytes // 2**20} MB")
