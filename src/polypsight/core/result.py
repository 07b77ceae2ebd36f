"""The per-frame result that the API returns and the files store, and its rendering."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np

from polypsight.core.errors import PolypsightError
from polypsight.core.frame import FrameStatus, Quality
from polypsight.core.geometry import Box, FieldOfView, ImageArray, Mask, Size
from polypsight.core.image import Image
from polypsight.core.polyp import Polyp, rasterise_polyps

# Cyan with a dark border contrasts with mucosa for every common type of colour vision.
OUTLINE_COLOUR = (0, 235, 255)
_DARK_COLOUR = (0, 20, 30)
_NOTICE_COLOUR = (255, 210, 60)
_FONT = cv2.FONT_HERSHEY_SIMPLEX


@dataclass
class FrameResult:
    """The detections in one frame.

    `polyps` are those to display, by descending score; `candidates` are those suppressed. A
    result read from a file has no `picture` and no `probability`.
    """

    frame: int
    name: str | None = None
    time: float | None = None
    status: FrameStatus = FrameStatus.OK
    polyps: tuple[Polyp, ...] = ()
    candidates: tuple[Polyp, ...] = field(default=(), repr=False)
    size: Size | None = None  # width, height; None if the frame was unreadable
    cause: str | None = field(default=None, repr=False)
    quality: Quality | None = None
    clarity: float | None = field(default=None, repr=False)  # the score behind `quality`, 0 to 1
    procedure: int = field(default=1, repr=False)  # a finding never spans two procedures
    alerts: tuple[int, ...] = field(default=(), repr=False)  # tracks that appeared in this frame
    view: FieldOfView | None = field(default=None, repr=False, compare=False)
    picture: Image | None = field(default=None, repr=False, compare=False)
    # The uint8 probability map at the model's resolution, and the frame box that it covers.
    probability: tuple[ImageArray, Box] | None = field(default=None, repr=False, compare=False)

    def mask(self) -> Mask:
        """Return a (height, width) boolean mask that is True inside the polyps."""
        if self.size is None:
            raise self._create_missing_error("mask")
        return rasterise_polyps(self.polyps, self.size) > 0

    def probability_map(self) -> ImageArray:
        """Return the (height, width) polyp probability, 0 to 255, with no contrast stretching."""
        if self.size is None or self.probability is None:
            raise self._create_missing_error("probability map")
        model_map, box = self.probability
        frame_map = np.zeros(self.size[::-1], np.uint8)
        frame_map[box.slices] = cv2.resize(model_map, box[2:], interpolation=cv2.INTER_LINEAR)
        return frame_map

    def draw(self, whole_screen: bool = False) -> ImageArray:
        """Return the RGB overlay, black outside the field of view unless `whole_screen`."""
        if self.picture is None or self.view is None:
            raise self._create_missing_error("picture")
        canvas = (
            self.picture.get_rgb().copy() if whole_screen else redact_image(self.picture, self.view)
        )
        draw_polyps(canvas, self.polyps)
        if self.status != FrameStatus.OK:
            draw_notice(canvas, self.status.replace("_", " "))
        return canvas

    def _repr_png_(self) -> bytes | None:
        """IPython's display hook."""
        if self.picture is None:
            return None
        return cv2.imencode(".png", cv2.cvtColor(self.draw(), cv2.COLOR_RGB2BGR))[1].tobytes()

    def _create_missing_error(self, data_name: str) -> PolypsightError:
        reason = f"it is {self.status}" if self.size is None else "it was read from a file"
        return PolypsightError(f"frame {self.frame} has no {data_name}: {reason}")


def redact_image(image: Image, field_of_view: FieldOfView) -> ImageArray:
    """Return the whole RGB frame, black outside `field_of_view`, where patient data is shown."""
    canvas = np.zeros((*image.size[::-1], 3), np.uint8)
    box, outline = field_of_view.box, field_of_view.outline
    if len(outline):
        mask = np.zeros((box.height, box.width), np.uint8)
        cv2.fillConvexPoly(mask, outline - np.array(box[:2], np.int32), (255,))
        cv2.copyTo(image.crop(box, box[2:]), mask, canvas[box.slices])
    return canvas


def draw_polyps(canvas: ImageArray, polyps: Iterable[Polyp]) -> None:
    """Draw each polyp's polygon, track and score on the RGB `canvas`, in place."""
    thickness = max(1, round(min(canvas.shape[:2]) / 330))
    for polyp in polyps:
        for colour, width in ((_DARK_COLOUR, thickness + 2), (OUTLINE_COLOUR, thickness)):
            cv2.polylines(canvas, [polyp.polygon], True, colour, width, cv2.LINE_AA)
        prefix = "" if polyp.track is None else f"#{polyp.track}  "
        x, y = polyp.polygon[polyp.polygon[:, 1].argmin()]
        _draw_label(canvas, f"{prefix}{polyp.score:.2f}", x, y - 2 * thickness, OUTLINE_COLOUR)


def draw_notice(canvas: ImageArray, text: str) -> None:
    """Draw the warning `text` at the top of the RGB `canvas`, in place."""
    _draw_label(canvas, text, canvas.shape[1] // 2, 0, _NOTICE_COLOUR)


def _draw_label(
    canvas: ImageArray, text: str, centre_x: int, bottom: int, colour: tuple[int, ...]
) -> None:
    scale = max(0.42, min(canvas.shape[:2]) / 1100)
    thickness = max(1, round(1.6 * scale))
    (width, height), _ = cv2.getTextSize(text, _FONT, scale, thickness)
    padding = max(2, height // 4)
    width, height = width + 2 * padding, height + 2 * padding
    x = max(0, min(int(centre_x) - width // 2, canvas.shape[1] - width))
    y = max(0, int(bottom) - height)
    cv2.rectangle(canvas, (x, y, width, height), colour, cv2.FILLED)
    origin = x + padding, y + height - padding
    cv2.putText(canvas, text, origin, _FONT, scale, _DARK_COLOUR, thickness, cv2.LINE_AA)
