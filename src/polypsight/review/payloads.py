"""Payloads that recorded and live views share. Images are cropped to the field of view here."""

import json
import struct
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np

from polypsight.core.finding import Finding
from polypsight.core.geometry import ImageArray
from polypsight.core.polyp import Polyp
from polypsight.core.result import OUTLINE_COLOUR, FrameResult, redact_image
from polypsight.formats.recording import downscale_image
from polypsight.formats.results import serialise_frame
from polypsight.formats.reviewed_findings import ReviewedFinding
from polypsight.media.images import encode_image

JsonObject = dict[str, Any]
_MAX_FRAME_SIZE, _MAX_THUMBNAIL_SIZE = 1440, 360  # pixels


def serialise_card(finding: Finding | ReviewedFinding) -> JsonObject:
    """Return the fields that the page shows on the card of `finding`."""
    return {
        "spans": [(span.first_frame, span.last_frame) for span in finding.spans],
        "times": (finding.spans[0].first_time, finding.spans[-1].last_time),
        "confidence": finding.confidence,
        "type": finding.type_estimate,
    }


def encode_thumbnail(
    result: FrameResult, polyps: Iterable[Polyp], view_image: ImageArray | None = None
) -> bytes:
    """Return a JPEG of the field of view with `polyps` outlined; empty if there is no image.

    `view_image` is a saved crop, to use instead of `result.picture`.
    """
    view_image = _crop_view(result) if view_image is None else view_image
    if view_image is None or result.view is None:
        return b""
    thumbnail, box = downscale_image(view_image, _MAX_THUMBNAIL_SIZE).copy(), result.view.box
    scale = thumbnail.shape[1] / box.width
    outlines = [((polyp.polygon - box[:2]) * scale).astype(np.int32) for polyp in polyps]
    # Drawn after scaling, to keep the line width.
    for colour, width in (((0, 0, 0), 6), (OUTLINE_COLOUR, 3)):
        cv2.polylines(thumbnail, outlines, True, colour, width, cv2.LINE_AA)
    return encode_image(thumbnail, ".jpg")


def encode_packet(header: JsonObject, result: FrameResult | None = None) -> bytes:
    """Pack `header`, `result` and its image together, so that image and outlines stay in sync.

    The layout is two big-endian 32-bit lengths, then the JSON, then the JPEG.
    """
    jpeg = b""
    if result is not None:
        header = header | {"result": json.loads(serialise_frame(result))}
        if (view_image := _crop_view(result)) is not None:
            jpeg = encode_image(downscale_image(view_image, _MAX_FRAME_SIZE), ".jpg")
    text = json.dumps(header).encode()
    return struct.pack(">II", len(text), len(jpeg)) + text + jpeg


def _crop_view(result: FrameResult) -> ImageArray | None:
    if result.picture is None or result.view is None or not len(result.view.outline):
        return None
    return redact_image(result.picture, result.view)[result.view.box.slices]
