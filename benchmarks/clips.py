"""Labelled synthetic clips at full frame rate, rendered by moving a virtual camera over stills."""

import cv2
import numpy as np

from polypsight.core.geometry import resize_antialiased
from polypsight.core.image import RgbImage
from polypsight.field_of_view.detection import detect_field_of_view

CLIP_SIZE = 320


def generate_camera_clip(image, mask, rate, seed, seconds=2.4):
    """Yield (time, RGB, mask), with motion blur, defocus, glare and a passing occlusion.

    Every effect is a function of time, so one `seed` gives the same clip at any `rate`. The camera
    starts zoomed in beside the polyp, so that a small one enters the view.
    """
    random = np.random.default_rng(seed)
    box = detect_field_of_view(RgbImage(image)).box
    image, mask = (resize_antialiased(pixels[box.slices], (400, 400)) for pixels in (image, mask))
    rows, columns = np.nonzero(mask > 127)
    polyp = np.array([columns.mean(), rows.mean()]) if len(rows) else random.uniform(100, 300, 2)
    start_centre = np.where(polyp < 200, 300, 100)
    frequencies, phases = random.uniform(1.5, 7, 4), random.uniform(0, 7, 4)
    artefact_times = dict(
        zip(("defocus", "glare", "occlusion"), random.uniform(0.8, seconds, 3), strict=True)
    )
    highlights = random.normal(0, 28, (14, 2)) + random.uniform(80, 240, 2)

    def get_camera_matrix(time):
        oscillation = np.sin(frequencies * time + phases)
        start_weight = (1 + np.cos(np.pi * min(time / 0.9, 1))) / 2
        centre = (
            200 + start_weight * (start_centre - 200) + (1 - start_weight) * 22 * oscillation[:2]
        )
        zoom = CLIP_SIZE / 400 * (1.15 + 0.08 * oscillation[2] + start_weight)
        matrix = cv2.getRotationMatrix2D(tuple(centre), 10 * oscillation[3], zoom)
        matrix[:, 2] += CLIP_SIZE / 2 - centre
        return matrix

    for time in np.arange(0, seconds, 1 / rate):
        early, late = (
            cv2.warpAffine(image, get_camera_matrix(time + offset), (CLIP_SIZE, CLIP_SIZE))
            for offset in (-0.004, 0.004)
        )
        frame = cv2.addWeighted(early, 0.5, late, 0.5, 0)
        truth = cv2.warpAffine(mask, get_camera_matrix(time), (CLIP_SIZE, CLIP_SIZE))
        phase = {name: (time - peak_time) / 0.12 for name, peak_time in artefact_times.items()}
        if abs(phase["defocus"]) < 1:
            frame = cv2.GaussianBlur(frame, (0, 0), 0.3 + 5 * (1 - abs(phase["defocus"])))
        if abs(phase["glare"]) < 1:
            for x, y in (highlights + 25 * phase["glare"]).astype(int).tolist():
                cv2.circle(frame, (x, y), 2 + (x + y) % 9, (255, 255, 250), cv2.FILLED, cv2.LINE_AA)
        if abs(phase["occlusion"]) < 1:
            occluder = ((160 + 190 * phase["occlusion"], 160), (70, 150), 25)
            cv2.ellipse(frame, occluder, (190, 160, 60), cv2.FILLED, cv2.LINE_AA)
            cv2.ellipse(truth, occluder, 0, cv2.FILLED)
        noise = np.random.default_rng([seed, round(time * 1e3)]).integers(
            -3, 4, (CLIP_SIZE, CLIP_SIZE, 1)
        )
        yield float(time), np.clip(frame + noise, 0, 255).astype(np.uint8), truth
