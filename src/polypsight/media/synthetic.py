"""A procedurally rendered colon and polyp, for the demo, tests and screenshots."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from numpy.random import Generator

from polypsight.core.geometry import Box, FloatArray, ImageArray
from polypsight.media.filesystem import iter_numbered_names

SCREEN_SIZE = (960, 540)
VIEW_BOX = Box(330, 20, 600, 500)
_FRAME_RATE = 25
_SCENE_SIZE = (1500, 800)
_MUCOSA, _VESSEL, _POLYP = (
    np.array(rgb, "f") for rgb in ((222, 134, 108), (165, 60, 55), (228, 120, 104))
)


def render_scene(seed: int = 0) -> tuple[ImageArray, ImageArray]:
    """Render an (800, 1500, 3) RGB scene from `seed`, lumen left and polyp right, and its mask."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[: _SCENE_SIZE[1], : _SCENE_SIZE[0]].astype(np.float32)
    distance = np.hypot(x - 400, 1.1 * (y - 390)) * (1 + 0.07 * _generate_noise(rng, 260))
    phase = 3.1 * np.log(distance + 60) % 1
    folds = cv2.GaussianBlur(phase**3 * distance / 9, (0, 0), 4) * np.exp(-((distance / 520) ** 4))
    centre_x, centre_y, radius = 1080, rng.uniform(360, 440), rng.uniform(62, 80)
    irregularity = 1 + 0.05 * _generate_noise(rng, 60)
    polyp_distance = np.hypot((x - centre_x) / 1.12, y - centre_y) / radius * irregularity
    polyp = np.clip((1 - polyp_distance) * 30, 0, 1)
    dome = 0.8 * radius * np.sqrt(np.clip(1 - polyp_distance**2, 0, 1))
    pits = polyp * _generate_noise(rng, 5)
    relief = folds + dome + 9 * _generate_noise(rng, 200) + 0.25 * pits
    height = cv2.GaussianBlur(relief, (0, 0), 1.2)

    colour = _MUCOSA + (_VESSEL - _MUCOSA) * _render_vessels(rng)[..., None]
    colour += (_POLYP * (1 + 0.03 * pits[..., None]) - colour) * polyp[..., None]
    rim = np.hypot((x - centre_x - 7) / 1.12, y - centre_y - 9) / radius
    shadow = 1 - 0.55 * (1 - polyp) * np.exp(-(np.maximum(rim - 0.92, 0) ** 2) * 45)
    diffuse, specular = _compute_lighting(height, rng)
    attenuation = 0.12 + 0.9 * np.tanh(distance / 330)
    light = (diffuse * shadow * attenuation * (1 + dome / 500))[..., None]
    # Subsurface scattering reddens light, so green and blue fall faster in shadow.
    rgb = colour * light ** np.array([0.85, 1.15, 1.25], "f") + 255 * specular[..., None] * light
    return np.clip(rgb, 0, 255).astype(np.uint8), (polyp > 0.5).astype(np.uint8) * 255


def generate_synthetic_frames(
    count: int = 150, seed: int = 0
) -> Iterator[tuple[ImageArray, ImageArray]]:
    """Yield `count` (screen, mask) pairs of a pan from the lumen to the polyp and back."""
    scene, mask = render_scene(seed)
    screen, view_mask = _render_blank_screen()
    for index in range(count):
        pan = min(1, 0.6 * (1 - np.cos(2 * np.pi * index / count)))
        sway = 4 * np.pi * index / count
        centre = (420 + 600 * pan + 25 * np.sin(sway), 400 + 30 * np.sin(1.5 * sway))
        camera = cv2.getRotationMatrix2D(centre, 9 * np.sin(sway), 1 + 0.15 * pan)
        camera[:, 2] += np.divide(VIEW_BOX[2:], 2) - centre
        frame, frame_mask = screen.copy(), np.zeros(screen.shape[:2], np.uint8)
        for source, target in ((scene, frame), (mask, frame_mask)):
            cv2.copyTo(
                cv2.warpAffine(source, camera, VIEW_BOX[2:]), view_mask, target[VIEW_BOX.slices]
            )
        yield frame, (frame_mask > 127).astype(np.uint8) * 255


def write_synthetic_clip(directory: Path) -> Path:
    """Write the six-second clip into `directory`. An identical file is reused; others are kept."""
    from polypsight.media.video_writer import VideoWriter  # FFmpeg is slow to load

    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary_directory:
        clip = Path(temporary_directory) / "clip.mp4"
        with closing(VideoWriter(clip)) as writer:
            for index, (frame, _) in enumerate(generate_synthetic_frames()):
                writer.write(frame, index / _FRAME_RATE)
        content = clip.read_bytes()
    path = next(
        path
        for path in map(directory.joinpath, iter_numbered_names("drawn-clip", ".mp4"))
        if not path.exists()
        or (path.stat().st_size == len(content) and path.read_bytes() == content)
    )
    path.write_bytes(content)
    return path


def _generate_noise(rng: Generator, size: int) -> FloatArray:
    """Return smooth noise of about unit variance, with features `size` pixels across."""
    shape = _SCENE_SIZE[1] // size + 2, _SCENE_SIZE[0] // size + 2
    coarse = rng.normal(0, 1, shape).astype(np.float32)
    return cv2.resize(coarse, _SCENE_SIZE, interpolation=cv2.INTER_CUBIC)


def _render_vessels(rng: Generator) -> FloatArray:
    """Return the opacity of branching vessels, from 0 to about 0.5."""
    canvas = np.zeros(_SCENE_SIZE[::-1], np.uint8)
    branches = [(rng.uniform((0, 0), _SCENE_SIZE), rng.uniform(0, 7), 3) for _ in range(45)]
    while branches:
        start, heading, width = branches.pop()
        headings = heading + np.cumsum(rng.normal(0, 0.25, 6 + 4 * width))
        path = start + np.cumsum(6 * np.column_stack([np.cos(headings), np.sin(headings)]), axis=0)
        cv2.polylines(
            canvas, [path.astype(np.int32)], False, (60 + 20 * width,), width, cv2.LINE_AA
        )
        if width > 1:
            branches += [
                (path[index], headings[index] + angle, width - 1)
                for index, angle in ((5, 1), (-1, -0.5))
            ]
    return cv2.GaussianBlur(canvas, (0, 0), 1.3) / np.float32(255)


def _compute_lighting(height: FloatArray, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Return the diffuse and specular terms of a `height` map, lit from beside the lens."""
    gradient_y, gradient_x = np.gradient(height)
    length = np.sqrt(1 + gradient_y**2 + gradient_x**2)
    diffuse = 0.42 + 0.6 * np.clip((0.25 * gradient_x + 0.3 * gradient_y + 0.92) / length, 0, 1)
    tilt = np.hypot(
        gradient_x - 0.32 + 0.04 * _generate_noise(rng, 7),
        gradient_y - 0.36 + 0.04 * _generate_noise(rng, 7),
    )
    return diffuse, np.clip(1.6 - 16 * tilt, 0, 1)


def _render_blank_screen() -> tuple[ImageArray, ImageArray]:
    """Return a video processor's screen with its side panel, and the field-of-view mask."""
    screen = np.zeros((*SCREEN_SIZE[::-1], 3), np.uint8)
    for row, text in enumerate(("DRAWN CLIP", "Not a patient", "ID 000000")):
        cv2.putText(screen, text, (24, 60 + 36 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (230,) * 3, 2)
    cv2.rectangle(screen, (24, 340, 240, 180), (45, 180, 140), cv2.FILLED)
    cv2.ellipse(screen, ((140, 450), (110, 130), 20), (60, 70, 70), 4, cv2.LINE_AA)
    y, x = np.mgrid[: VIEW_BOX.height, : VIEW_BOX.width]
    corner = np.minimum(x, x[:, ::-1]) + np.minimum(y, y[::-1])
    return screen, (corner >= 90).astype(np.uint8)
