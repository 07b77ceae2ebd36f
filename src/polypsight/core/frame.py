"""An input frame, its status and quality, and a model's output for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, get_args

from polypsight.core.geometry import Box, FieldOfView, FloatArray, ImageArray
from polypsight.core.image import Image
from polypsight.core.polyp import Polyp


class FrameStatus(StrEnum):
    """An empty list of polyps is a negative result only if the status is `ok`."""

    OK = "ok"
    DAMAGED = "damaged"  # analysed, but the decoder concealed errors in the image
    UNREADABLE = "unreadable"
    DROPPED = "dropped"  # a live frame that was skipped to bound latency
    NOT_ENDOSCOPY = "not_endoscopy"  # colour bars, a menu, the room


class Quality(StrEnum):
    """The image quality class of a frame. Blur, darkness and glare do not suppress detections."""

    USABLE = "usable"
    BLURRED = "blurred"
    DARK = "dark"
    GLARE = "glare"
    NOT_ENDOSCOPY = "not_endoscopy"


@dataclass(frozen=True, eq=False)
class Frame:
    """One image of an input. `picture` is None if it could not be decoded."""

    index: int
    picture: Image | None
    name: str | None = None  # the image's file name; None in a video
    time: float | None = None  # seconds from the first frame
    status: FrameStatus = FrameStatus.OK
    cause: str | None = None  # the error message if `status` is not ok
    view: FieldOfView | None = None


@dataclass(frozen=True, eq=False)
class ModelOutput:
    """A model's output for one frame. Every array covers `box`, at its own resolution."""

    box: Box
    probability: FloatArray  # (height, width)
    grey: ImageArray  # a greyscale thumbnail of the network input, for quality and optical flow
    is_endoscopy: bool = True
    scenes: Mapping[str, float] = field(default_factory=dict)  # logits, by `SCENES` name
    image: ImageArray | None = None  # the RGB network input, which a CRF requires
    neoplastic_logits: FloatArray | None = None  # (height, width)
    embeddings: FloatArray | None = None  # (channels, height, width), for re-identification
    # Set by box models, by descending score. `probability` is then only their rasterisation.
    detections: tuple[Polyp, ...] | None = None


# The order of the scene head's logits. Each name is also that of an ONNX output.
Scene = Literal["outside", "caecum", "retroflexion", "instrument"]
SCENES: tuple[Scene, ...] = get_args(Scene)

# A frame's partial labels: the scenes, and `polyp`, which supervises the presence head.
FrameLabel = Literal[Scene, "polyp"]
FRAME_LABELS: tuple[FrameLabel, ...] = (*SCENES, "polyp")
