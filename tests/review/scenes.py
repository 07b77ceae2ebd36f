"""Synthetic recordings with a white square as the polyp, and results without a trained model."""

import numpy as np
from support import write_video

from polypsight.core.execution import Progress
from polypsight.core.frame import FrameStatus, ModelOutput, Quality
from polypsight.core.geometry import Box, FieldOfView
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.field_of_view.quality import create_grey_thumbnail
from polypsight.formats.card import read_card, resolve_model_directory
from polypsight.formats.inputs import Settings, find_inputs
from polypsight.formats.results import ModelRecord
from polypsight.inference.model import Model, Stages
from polypsight.inference.postprocessing import PostprocessingConfig
from polypsight.pipeline.detector import Detector
from polypsight.pipeline.frame_processor import read_input
from polypsight.pipeline.output_directories import clear_results, lock_result_directory
from polypsight.pipeline.result_writer import ResultWriter

VIEW = Box(96, 8, 208, 176)
FRAME_COUNT = 60
TRACKS = {1: range(5, 15), 2: range(20, 35), 3: range(45, 55)}
SUPPRESSED_FRAMES, BLURRED_FRAMES = range(37, 40), range(56, 59)


def get_drifting_box(frame_index, tracks=TRACKS):
    """Return the square's box at `frame_index`, or None outside `tracks`."""
    is_visible = any(frame_index in frames for frames in tracks.values())
    return Box(130 + frame_index, 60, 48, 48) if is_visible else None


def get_jumping_box(frame_index):
    """Return a box that is far from those of the frames adjacent to `frame_index`."""
    return Box(120 + 26 * (3 * frame_index % 5), 44 + 28 * (frame_index % 3), 40, 40)


def draw_screen(square):
    """Draw mucosa, the optional `square`, and a green panel in place of the patient's name."""
    pixels = np.zeros((192, 320, 3), np.uint8)
    pixels[20:60, 10:70] = 0, 255, 0
    y, x = np.mgrid[: VIEW.height, : VIEW.width]
    shade = 0.8 + 0.2 * np.sin(x / 5) * np.sin(y / 7)
    pixels[VIEW.slices] = shade[..., None] * (210, 110, 90)
    if square:
        pixels[square.slices] = 255
    return pixels


def write_scene(path, get_box=get_drifting_box, frame_count=FRAME_COUNT, **encoding):
    return write_video(
        path, [draw_screen(get_box(index)) for index in range(frame_count)], **encoding
    )


def write_results(path, output_directory, tracks=TRACKS, get_box=get_drifting_box):
    """Write the results of `predict` with these `tracks`. A second call simulates a rerun."""
    source = find_inputs(path)[0]
    with lock_result_directory(
        output_directory, source, fingerprint := source.compute_fingerprint(), Progress()
    ) as directory:
        clear_results(directory, source)
    model = ModelRecord(name="scripted", fingerprint="0" * 64)
    writer = ResultWriter(directory, source, fingerprint, model, Settings())
    view = FieldOfView(VIEW, Polyp(VIEW, 1).polygon)
    with writer.open_sinks(1):
        for frame in read_input(source, 1):
            index = frame.index
            result = FrameResult(index, frame.name, frame.time, frame.status, cause=frame.cause)
            if frame.status == FrameStatus.OK:
                result.picture, result.size, result.view = frame.picture, frame.picture.size, view
                result.quality = Quality.BLURRED if index in BLURRED_FRAMES else Quality.USABLE
                result.polyps = tuple(
                    Polyp(
                        get_box(index), 0.9, None, track if source.is_moving else None, None, 0.85
                    )
                    for track, frames in tracks.items()
                    if index in frames
                )
                if index in SUPPRESSED_FRAMES:
                    result.candidates = (Polyp(Box(200, 100, 30, 30), 0.3, reason="low_score"),)
            writer.write(*writer.render(result))
    writer.finish(None)
    return directory


class WhitePixelModel(Model):
    """A model that segments white pixels."""

    batch_size, has_memory, stages = 1, False, Stages()
    card, postprocessing = (
        read_card(resolve_model_directory("fast")),
        PostprocessingConfig("half_peak"),
    )

    def predict(self, frame, state=None):
        box = frame.view.box
        image = frame.picture.crop(box, box[2:])
        probability = np.float32(0.95) * (image.min(axis=2) > 200)
        return ModelOutput(box, probability, create_grey_thumbnail(image)), None


def create_white_pixel_detector():
    """Return a real `Detector` whose model is a `WhitePixelModel`."""
    detector = Detector("fast", threads=1)
    detector.threshold = 0.5
    detector._single_frame_model = detector._batch_model = WhitePixelModel()
    return detector
