"""The CPU backend: ONNX Runtime, with its telemetry disabled."""

import os
import threading
from pathlib import Path

import numpy as np

from polypsight.core.errors import ModelError, format_error
from polypsight.core.geometry import FloatArray, ImageArray
from polypsight.formats.card import INPUT_NAME, MEMORY_NAME

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime

onnxruntime.disable_telemetry_events()

_LOG_SEVERITY_ERROR = 3


class OnnxBackend:
    """Runs the ONNX file at `path`, which is loaded on first use. Thread-safe."""

    batch_size = 1  # larger batches are no faster on a CPU
    is_gpu = False

    def __init__(self, path: Path, threads: int = 1) -> None:
        self.path, self.threads = path, threads
        self._session: onnxruntime.InferenceSession | None = None
        self._session_lock = threading.Lock()

    def __call__(
        self, images: ImageArray, memory: FloatArray | None = None
    ) -> dict[str, FloatArray]:
        """Return every output by name for (n, size, size, 3) RGB `images`.

        `memory` is the previous `next_memory` output of a recurrent network; None means zeros.
        """
        try:
            session = self._load_session()
            shapes = {node.name: node.shape for node in session.get_inputs()}
            feed = {INPUT_NAME: images}
            if MEMORY_NAME in shapes:
                shape = len(images), *shapes[MEMORY_NAME][1:]
                feed[MEMORY_NAME] = np.zeros(shape, np.float32) if memory is None else memory
            names = [node.name for node in session.get_outputs()]
            if len(images) == 1 or shapes[INPUT_NAME][0] != 1:
                return dict(zip(names, session.run(names, feed), strict=True))
            # A two-stage detector's graph has a fixed batch size of 1.
            feeds = ({key: feed[key][index, None] for key in feed} for index in range(len(images)))
            outputs = zip(*(session.run(names, row_feed) for row_feed in feeds), strict=True)
            return dict(zip(names, map(np.concatenate, outputs), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            raise ModelError(f"{self.path}: cannot be run: {format_error(error)}") from error

    def _load_session(self) -> onnxruntime.InferenceSession:
        with self._session_lock:
            if self._session is None:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = self.threads
                options.log_severity_level = _LOG_SEVERITY_ERROR
                # Spinning threads would compete for cores with the decoder and the caller.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                self._session = onnxruntime.InferenceSession(
                    self.path, options, providers=["CPUExecutionProvider"]
                )
            return self._session
