"""The serialised state of a `FrameProcessor`, from which a run resumes with identical results."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from polypsight.field_of_view.detection import FieldOfViewState
from polypsight.media.filesystem import write_atomically
from polypsight.tracking.smoothing import SmootherState
from polypsight.tracking.tracker import TrackerState

CHECKPOINT_NAME = ".checkpoint"
_ARRAY_EXTENSION_CODE = 1  # the MessagePack extension type of a NumPy array


@dataclass
class Checkpoint:
    """Each stage's state after `frame_count` frames."""

    frame_count: int = 0
    view: FieldOfViewState | None = None
    model: Any = None  # only tuples, numbers and arrays
    smoother: SmootherState | None = None
    tracker: TrackerState | None = None

    def to_bytes(self) -> bytes:
        """Return a MessagePack snapshot, which later frames cannot mutate."""
        return msgspec.msgpack.encode(self, enc_hook=_encode_numpy)


def write_checkpoint(directory: Path, data: bytes) -> None:
    """Write `data` atomically. The results that it counts must already be on disk."""
    with write_atomically(directory / CHECKPOINT_NAME) as temporary_path:
        temporary_path.write_bytes(data)


def read_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the checkpoint in `directory`, or None if missing or corrupt: a restart is safe."""
    try:
        data = (directory / CHECKPOINT_NAME).read_bytes()
        return msgspec.msgpack.decode(
            data, type=Checkpoint, ext_hook=_decode_array, dec_hook=lambda _, array: array
        )
    except OSError, ValueError, EOFError, msgspec.MsgspecError:
        return None


def _encode_numpy(value: np.ndarray | np.generic) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    np.save(buffer := io.BytesIO(), value, allow_pickle=False)
    return msgspec.msgpack.Ext(_ARRAY_EXTENSION_CODE, buffer.getvalue())


def _decode_array(_code: int, data: memoryview) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
