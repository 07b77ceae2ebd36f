"""Synthetic frames, video encoding and result readers, shared by the tests."""

import json
import subprocess
import sys
from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np

from polypsight.media.synthetic import VIEW_BOX, generate_synthetic_frames


@cache
def render_screens(count=12, seed=0):
    """Return `count` (screen, mask) pairs. The polyp is fully visible in the middle frame."""
    return list(generate_synthetic_frames(count, seed))


def render_field_of_view(index=6, size=None):
    """Return one synthetic frame and its mask, cropped to the field of view, resized to `size`."""
    arrays = [pixels[VIEW_BOX.slices].copy() for pixels in render_screens()[index]]
    return (
        [cv2.resize(pixels, size, interpolation=cv2.INTER_AREA) for pixels in arrays]
        if size
        else arrays
    )


def write_video(path, frames, codec="libx264", rate=25, ticks=None, options=None, **settings):
    """Encode RGB frames. `ticks` are millisecond timestamps; `settings` go to the encoder."""
    rotation = settings.pop("turn", None)
    with av.open(str(path), "w", container_options=settings.pop("container", {})) as container:
        preset_options = {"preset": "veryfast"} if codec.startswith("libx26") else {}
        log_options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, rate, preset_options | log_options | (options or {}))
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.thread_count = "yuv420p", 1
        if not preset_options:
            encoder.bit_rate = 3_000_000
        if ticks:
            encoder.time_base = Fraction(1, 1000)
        for name, value in settings.items():
            setattr(encoder, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24").reformat(
                format=encoder.pix_fmt,
                dst_colorspace="itu709" if settings.get("colorspace") == 1 else None,
                dst_color_range=settings.get("color_range"),
            )
            frame.pts = ticks[index] if ticks else index
            frame.time_base = Fraction(1, 1000) if ticks else 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def render_moving_frames(count, size=(160, 128)):
    """Return `count` frames of `size` in which the polyp moves by one pixel per frame."""
    image = render_field_of_view(size=size)[0]
    return [np.roll(image, index % 16, axis=1) for index in range(count)]


def read_frame_records(directory):
    return [json.loads(line) for line in (directory / "frames.jsonl").read_text().splitlines()]


def read_json(path):
    return json.loads(path.read_text())


def compute_mask_dice(first, second):
    first, second = first > 0, second > 0
    return 2 * (first & second).sum() / max(first.sum() + second.sum(), 1)


def run_command(*arguments, **options):
    """Run `polypsight` in a subprocess. `options` are passed to `subprocess.run`."""
    command = [sys.executable, "-m", "polypsight", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)


def read_files(directory):
    """Return the bytes of every non-hidden file under `directory`, by relative path."""
    paths = sorted(directory.rglob("[!.]*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths if path.is_file()}
