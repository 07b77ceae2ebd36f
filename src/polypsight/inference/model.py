"""The `Model` interface, and its implementations for one segmentation or detection network."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from polypsight.core.errors import InputError, ModelError, format_unknown_name
from polypsight.core.frame import SCENES, Frame, ModelOutput
from polypsight.core.geometry import Box, FieldOfView, FloatArray, ImageArray
from polypsight.core.image import Image
from polypsight.core.polyp import Polyp
from polypsight.field_of_view.detection import detect_field_of_view
from polypsight.field_of_view.preprocessing import preprocess_image
from polypsight.field_of_view.quality import (
    create_grey_thumbnail,
    is_featureless_tissue,
    is_uniform_screen,
)
from polypsight.formats.card import CARD_NAME, NEXT_MEMORY_NAME, Card
from polypsight.inference.boxes import SCORE_COLUMN, apply_nms, create_box_output, fuse_boxes
from polypsight.inference.crf import CRF_FORMS, DEFAULT_CRF_FORM
from polypsight.inference.postprocessing import (
    PostprocessingConfig,
    blur_probability,
    extract_detections,
)
from polypsight.inference.tta import average_flips, stack_flips, unflip_boxes

CrfOption = bool | str | None  # on, off, a key of `CRF_FORMS`, or None for no override
_CRF_FORM_BY_STAGE = {"crf": DEFAULT_CRF_FORM} | {f"crf-{form}": form for form in CRF_FORMS}


@dataclass(frozen=True)
class Stages:
    """The optional inference stages: test-time augmentation, and a key of `CRF_FORMS`."""

    tta: bool = False
    crf: str | None = None

    @classmethod
    def from_card(cls, card: Card, directory: Path) -> Stages:
        """Parse `card.stages`. An unknown name is an error, as skipping it changes the method."""
        valid_names = ["tta", *_CRF_FORM_BY_STAGE]
        for name in card.stages:
            if name not in valid_names:
                message = format_unknown_name("stage", name, valid_names)
                raise ModelError(f"{directory / CARD_NAME}: {message}")
        forms = (_CRF_FORM_BY_STAGE[name] for name in card.stages if name != "tta")
        return cls("tta" in card.stages, next(forms, None))

    def apply_overrides(self, tta: bool | None, crf: CrfOption) -> Stages:
        """Return a copy in which `tta` and `crf` replace the current values, unless None."""
        form = self.crf
        if isinstance(crf, str):
            form = crf.strip().lower().replace("color", "colour")
            if form not in CRF_FORMS:
                raise InputError(format_unknown_name("CRF form", crf, CRF_FORMS))
        elif crf is not None:
            form = (form or DEFAULT_CRF_FORM) if crf else None
        return Stages(self.tta if tta is None else bool(tta), form)

    @property
    def suffix(self) -> str:
        """The text appended to a model's name in a table."""
        return " +TTA" * self.tta + (f" +CRF ({self.crf})" if self.crf else "")


class Model(Protocol):
    """A segmenter, detector, recurrent network or ensemble, with explicit state."""

    card: Card
    stages: Stages
    has_memory: bool  # if False, the state is always None, and frames may run in parallel
    batch_size: int  # the maximum number of frames for `predict_batch`

    def predict(self, frame: Frame, state: Any = None) -> tuple[ModelOutput, Any]:
        """Return the output and the next state for a `frame` whose `picture` and `view` are set."""

    def predict_batch(self, frames: Sequence[Frame]) -> list[ModelOutput]:
        """Return the output for each of `frames`, each from the initial state."""
        return [self.predict(frame)[0] for frame in frames]

    @property
    def postprocessing(self) -> PostprocessingConfig:
        """The configuration with which `extract_detections` reads this model's outputs."""
        card, crf = self.card, CRF_FORMS[self.stages.crf] if self.stages.crf else None
        return PostprocessingConfig(card.outline, crf, card.calibration, card.type_calibration)

    def with_stages(self, stages: Stages) -> Self:
        """Return a model with other `stages` that shares the loaded weights."""
        model = copy(self)
        model.stages = stages
        return model


def predict_still(
    model: Model, picture: Image, view: FieldOfView | None = None
) -> tuple[ModelOutput, tuple[Polyp, ...]]:
    """Return a still's output and candidates, by descending score. `view` is detected if None."""
    output, _ = model.predict(Frame(0, picture, view=view or detect_field_of_view(picture)))
    return output, extract_detections(output.probability, output, model.postprocessing).candidates


class Backend(Protocol):
    """Runs a network on preprocessed images: arrays, or device tensors if `is_gpu`."""

    path: Path
    batch_size: int
    is_gpu: bool

    def __call__(self, images: Any, memory: FloatArray | None = None) -> dict[str, FloatArray]: ...


class NetworkOutput(NamedTuple):
    """A network's input `image`, cropped from `box`, and its raw outputs for one frame."""

    box: Box
    image: ImageArray
    arrays: dict[str, FloatArray]  # by output name, with one row per TTA view
    memory: FloatArray | None


class NetworkModel(Model):
    """A model of one network, which preprocesses frames as its card specifies."""

    def __init__(self, card: Card, backend: Backend, stages: Stages) -> None:
        self.card, self.backend, self.stages = card, backend, stages
        self.batch_size = backend.batch_size
        self.has_memory = card.has_memory or bool(card.boxes and card.boxes.kalman)

    def run_network(
        self, frames: Sequence[Frame], memory: FloatArray | None, required_output: str
    ) -> list[NetworkOutput]:
        """Run `frames` as one batch. Raise `ModelError` unless `required_output` is finite."""
        crops = [self._select_crop(frame) for frame in frames]
        images, batch = self._preprocess_crops(crops)
        arrays = self.backend(batch, memory)
        if required_output not in arrays or not np.isfinite(arrays[required_output]).all():
            raise ModelError(f"{self.backend.path}: gives no usable `{required_output}` output")
        outputs, view_count = [], len(arrays[required_output]) // len(frames)
        for index, (_, box) in enumerate(crops):
            rows = slice(index * view_count, (index + 1) * view_count)
            frame_arrays = {name: array[rows] for name, array in arrays.items()}
            next_memory = frame_arrays.pop(NEXT_MEMORY_NAME, None)
            outputs.append(NetworkOutput(box, images[index], frame_arrays, next_memory))
        return outputs

    def _select_crop(self, frame: Frame) -> tuple[Image, Box]:
        assert frame.picture is not None and frame.view is not None
        if self.card.preprocessing.crop_to_view:
            return frame.picture, frame.view.box
        return frame.picture, Box(0, 0, *frame.picture.size)

    def _preprocess_crops(self, crops: Sequence[tuple[Image, Box]]) -> tuple[ImageArray, Any]:
        """Return the (n, size, size, 3) RGB images, and the backend's input with its TTA views."""
        config, tta = self.card.preprocessing, self.stages.tta
        if self.backend.is_gpu:
            from polypsight.inference.torch_backend import preprocess_on_device

            return preprocess_on_device(
                [picture.crop_planes(box) for picture, box in crops], config, tta
            )
        images = np.stack(
            [preprocess_image(*crop, config.side, config.blank_insets) for crop in crops]
        )
        return images, np.vstack([*map(stack_flips, images)]) if tta else images


class SegmentationModel(NetworkModel):
    """A network that outputs a probability map. The state is its recurrent memory, if any."""

    def predict(
        self, frame: Frame, state: FloatArray | None = None
    ) -> tuple[ModelOutput, FloatArray | None]:
        (raw,) = self.run_network([frame], state, "probability")
        return self._create_output(raw), raw.memory

    def predict_batch(self, frames: Sequence[Frame]) -> list[ModelOutput]:
        return [*map(self._create_output, self.run_network(frames, None, "probability"))]

    def _create_output(self, raw: NetworkOutput) -> ModelOutput:
        arrays = {name: average_flips(views) for name, views in raw.arrays.items()}
        scenes: dict[str, float] = {name: float(arrays[name]) for name in SCENES if name in arrays}
        return ModelOutput(
            box=raw.box,
            probability=blur_probability(arrays["probability"], self.card.outline),
            grey=create_grey_thumbnail(raw.image),
            is_endoscopy="outside" not in scenes or _is_endoscopy(scenes["outside"], raw.image),
            scenes=scenes,
            image=raw.image,
            neoplastic_logits=arrays.get("neoplastic"),
            embeddings=arrays.get("appearance"),
        )


def _is_endoscopy(outside_logit: float, image: ImageArray) -> bool:
    return not is_uniform_screen(image) and (outside_logit < 0 or is_featureless_tissue(image))


class DetectionModel(NetworkModel):
    """A network that outputs boxes. The state is its recurrent memory and its Kalman tracks."""

    def predict(self, frame: Frame, state: Any = None) -> tuple[ModelOutput, Any]:
        rules, (memory, tracks) = self.card.boxes, state or (None, None)
        assert rules is not None
        ((box, image, arrays, memory),) = self.run_network([frame], memory, "boxes")
        is_soft = rules.merge == "soft-nms"
        views = [apply_nms(rows, rules.overlap, is_soft) for rows in unflip_boxes(arrays["boxes"])]
        boxes = views[0] if len(views) == 1 else fuse_boxes(views, [1] * len(views), rules.overlap)
        edges = boxes[:, :SCORE_COLUMN]
        edges[:] = edges * np.tile(box[2:], 2) + np.tile(box[:2], 2)
        output, tracks = create_box_output(boxes, tracks, rules, box, create_grey_thumbnail(image))
        return output, (memory, tracks) if self.has_memory else None
