"""Synthetic training examples: the drawn colon, and drawn rooms, menus and test cards."""

import string
from collections.abc import Iterator

import cv2
import numpy as np
from numpy.random import Generator

from polypsight.core.geometry import FloatArray, ImageArray, resize_antialiased, resize_nearest
from polypsight.formats.recipe import Recipe
from polypsight.media.synthetic import VIEW_BOX, generate_synthetic_frames
from polypsight.training.examples import Example, PackedExample, find_instances

_COLON_SEEDS = (1, 2, 3, 4)  # the demo clip has seed 0, and is not trained on
_FRAMES_PER_SEED = 12
_OUTSIDE_COUNT = 200


def create_synthetic_examples(
    recipe: Recipe, image_size: int, epoch_length: float
) -> tuple[list[PackedExample], list[float]]:
    """Return the examples and their sampling weights, beside `epoch_length` real frames."""
    examples, weights = list[PackedExample](), list[float]()
    for fraction, generator in (
        (recipe.data.synthetic_colon, _draw_colon_examples(image_size, bool(recipe.boxes))),
        (recipe.data.synthetic_outside, _draw_outside_examples(image_size)),
    ):
        if fraction:
            drawn = list(generator)
            examples += drawn
            weights += [fraction * epoch_length / len(drawn)] * len(drawn)
    return examples, weights


def _draw_colon_examples(image_size: int, has_instances: bool) -> Iterator[PackedExample]:
    for seed in _COLON_SEEDS:
        for frame in generate_synthetic_frames(_FRAMES_PER_SEED, seed):
            image, mask = (
                resize_antialiased(pixels[VIEW_BOX.slices], (image_size,) * 2) for pixels in frame
            )
            target = cv2.merge([mask, np.zeros_like(mask), np.zeros_like(mask)])
            instances = tuple(find_instances(mask)) if has_instances else ()
            yield PackedExample.from_example(Example(image, target, instances), {"outside": False})


def _draw_outside_examples(image_size: int) -> Iterator[PackedExample]:
    random = np.random.default_rng(0)
    for _ in range(_OUTSIDE_COUNT):
        image = _draw_outside(image_size, random)
        yield PackedExample.from_example(Example(image, np.zeros_like(image)), {"outside": True})


def _draw_outside(image_size: int, random: Generator) -> ImageArray:
    """A square RGB image that is not endoscopy."""
    draw = (_draw_room, _draw_room, _draw_room, _draw_room, _draw_menu, _draw_test_card)[
        random.integers(6)
    ]
    return draw(image_size, random)


def _sample_colour(random: Generator) -> list[float]:
    grey, tint = random.uniform(15, 245), random.normal(0, random.choice([8, 25, 70]), 3)
    colour: list[float] = np.clip(grey + tint, 0, 255).tolist()
    return colour


def _sample_texture(image_size: int, random: Generator) -> FloatArray:
    """Noise stretched one way, like grain, cloth or shade."""
    cells = np.exp(random.uniform(np.log(2), np.log(image_size), 2)).astype(int)
    return cv2.resize(random.normal(0, 1, (*cells, 1)).astype("f"), (image_size, image_size))[
        ..., None
    ]


def _draw_room(image_size: int, random: Generator) -> ImageArray:
    """Overlapping objects of all sizes, which gives the edge statistics of a photograph."""
    canvas_size = image_size * 3 // 2
    canvas = np.full((canvas_size, canvas_size, 3), _sample_colour(random), np.uint8)
    palette = [_sample_colour(random) for _ in range(random.integers(4, 20))]
    tilt, count = random.normal(0, 12), int(np.exp(random.uniform(2, 5.5)))
    for size in np.sort(canvas_size * random.uniform(0.01, 1, count) ** 2.5 + 3)[::-1]:
        angle = tilt + 90 * random.integers(2) if random.random() < 0.6 else random.uniform(0, 180)
        shape = (
            tuple(random.uniform(0, canvas_size, 2)),
            (size * 1.5, size * random.uniform(0.04, 1)),
            angle,
        )
        colour = (
            np.array(palette[random.integers(len(palette))]) * random.uniform(0.6, 1.2)
        ).tolist()
        if random.random() < 0.35:
            cv2.ellipse(canvas, shape, colour, cv2.FILLED)
        else:
            cv2.fillConvexPoly(canvas, cv2.boxPoints(shape).astype(np.int32), colour)
    light = 1 + sum(random.uniform(0, 0.12) * _sample_texture(image_size, random) for _ in range(3))
    return np.asarray(
        np.clip(resize_antialiased(canvas, (image_size, image_size)) * light, 0, 255), np.uint8
    )


def _draw_menu(image_size: int, random: Generator) -> ImageArray:
    background = _sample_colour(random) if random.random() < 0.7 else [0.0] * 3
    canvas = np.full((2 * image_size, 2 * image_size, 3), background, np.uint8)
    scale, x = random.uniform(0.5, 2), int(random.integers(image_size))
    text_colour = [255.0] * 3 if canvas[0, 0].mean() < 140 else [0.0] * 3
    for y in range(
        int(random.integers(30, image_size)), 2 * image_size, int(scale * random.uniform(32, 130))
    ):
        if random.random() < 0.3:
            cv2.rectangle(
                canvas,
                (x - 9, y - int(26 * scale), image_size, int(34 * scale)),
                _sample_colour(random),
                -1,
            )
        text = "".join(random.choice(list(string.ascii_letters + string.digits + " " * 9), 24))
        cv2.putText(
            canvas, text[: random.integers(6, 25)], (x, y), 0, scale, text_colour, 1 + (scale > 1)
        )
    return resize_antialiased(canvas, (image_size, image_size))


def _draw_test_card(image_size: int, random: Generator) -> ImageArray:
    """Bars, a grid of patches, or the noise of a lost signal."""
    if random.random() < 0.15:
        noise_size = int(random.integers(image_size // 2, image_size))
        noise = random.integers(0, 256, (noise_size, noise_size, random.choice([1, 3])), np.uint8)
        return resize_nearest(
            np.ascontiguousarray(np.broadcast_to(noise, (noise_size, noise_size, 3))),
            (image_size, image_size),
        )
    patches = (random.choice([1, 1, 2, 4]), random.integers(3, 10), 3)
    return resize_nearest(
        (random.integers(0, 2, patches) * random.integers(170, 256)).astype(np.uint8),
        (image_size, image_size),
    )
