"""Augmentations that combine several examples."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from polypsight.core.geometry import Box, ImageArray, resize_antialiased
from polypsight.training.augmentation.geometric import clip_instances
from polypsight.training.examples import POLYP, Example


def paste_polyp(example: Example, donor: Example, random: Generator) -> Example:
    """Blend the donor's polyp and a rim of its mucosa into `example`, in the latter's colours.

    Returns `example` itself if the random position is dark or already holds a polyp.
    """
    size, donor_size = len(example.image), len(donor.image)
    polyp = Box(*cv2.boundingRect((donor.target[..., POLYP] > 127).view(np.uint8)))
    rim = max(polyp.width, polyp.height) // 3
    padded = Box(polyp.x - rim, polyp.y - rim, polyp.width + 2 * rim, polyp.height + 2 * rim)
    source = padded.intersection(Box(0, 0, donor_size, donor_size))
    if not polyp.area or source.area < 0.85 * padded.area:
        return example
    scale = min(random.uniform(0.12, 0.5) * size / max(source[2:]), 1.3)
    width, height = (max(8, round(length * scale)) for length in source[2:])
    x, y = random.integers(0, size - width + 1), random.integers(0, size - height + 1)
    destination = Box(int(x), int(y), width, height)
    background = example.image[destination.slices].astype(np.float32)
    if example.target[destination.slices].any() or np.percentile(background[::4, ::4, 0], 5) < 50:
        return example
    patch = resize_antialiased(donor.image[source.slices], (width, height)).astype(np.float32)
    patch_target = resize_antialiased(donor.target[source.slices], (width, height))
    rim_mask = (patch_target[..., POLYP] < 128).view(np.uint8)
    patch *= np.divide(cv2.mean(background)[:3], np.add(cv2.mean(patch, rim_mask)[:3], 1)).astype(
        "f"
    )
    distance = cv2.distanceTransform(rim_mask, cv2.DIST_L2, 3)
    opacity = np.clip(1.15 - distance / max(rim * scale * 0.85, 1), 0, 1)[..., None]
    image, target = example.image.copy(), example.target.copy()
    image[destination.slices] = np.clip(background + (patch - background) * opacity, 0, 255)
    target[destination.slices] = patch_target
    relative = ((points * donor_size - source[:2]) / source[2:] for points in donor.instances)
    instances = ((points * destination[2:] + destination[:2]) / size for points in relative)
    return Example(image, target, (*example.instances, *instances))


def paste_background(example: Example, donor: Example, random: Generator) -> Example:
    """Paste an elliptical patch of the donor's normal mucosa, so that pasting predicts nothing."""
    size = len(donor.image)
    for _ in range(8):
        axes = random.uniform(0.08, 0.3) * size * random.uniform(0.7, 1, 2)
        centre = random.uniform(0.25, 0.75, 2) * size
        (x, y), radius = centre.astype(int), int(axes.max())
        if not donor.target[max(y - radius, 0) : y + radius, max(x - radius, 0) : x + radius].any():
            ellipse = tuple(centre), tuple(axes), random.uniform(0, 180)
            mask = cv2.ellipse(np.zeros_like(donor.target), ellipse, (255, 0, 0), cv2.FILLED)
            return replace(
                example, image=paste_polyp(example, Example(donor.image, mask), random).image
            )
    return example


def _apply_mosaic(examples: list[Example], random: Generator) -> Example:
    """Tile four examples, and crop a window of one to two tiles' side."""
    size = len(examples[0].image)
    extent = int(random.uniform(1, 2) * size)
    x, y = random.integers(0, 2 * size - extent + 1, 2).tolist()

    def tile_pixels(tiles: list[ImageArray]) -> ImageArray:
        canvas = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
        return resize_antialiased(canvas[Box(x, y, extent, extent).slices], (size, size))

    instances = (
        (np.add(points, (index % 2, index // 2)) * size - (x, y)) / extent
        for index, example in enumerate(examples)
        for points in example.instances
    )
    image = tile_pixels([example.image for example in examples])
    return Example(
        image, tile_pixels([example.target for example in examples]), clip_instances(instances)
    )


def _apply_mixup(examples: list[Example], random: Generator) -> Example:
    """Blend two images about evenly, and keep the polyps of both."""
    (first, second), weight = examples, random.beta(32, 32)
    image = cv2.addWeighted(first.image, weight, second.image, 1 - weight, 0)
    return Example(
        image, np.maximum(first.target, second.target), first.instances + second.instances
    )


# Each with the number of other examples that it takes.
MIXES = {"mosaic": (_apply_mosaic, 3), "mixup": (_apply_mixup, 1)}
