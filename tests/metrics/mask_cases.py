"""Seeded masks and probability maps for the tests of `metrics`."""

import cv2
import numpy as np

SHAPE = (60, 80)


def make_blob_map(seed, shape=SHAPE):
    """Return a smooth uint8 map with a few peaks, some of which touch the frame's edges."""
    coarse = np.random.default_rng(seed).normal(-0.6, 1, (5, 6)).astype(np.float32)
    logits = cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
    logits[shape[0] // 2, shape[1] // 2] = 1
    return np.rint(255 / (1 + np.exp(-8 * logits))).astype(np.uint8)


def make_square_mask(x, y, size, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[y : y + size, x : x + size] = True
    return mask


def generate_pairs():
    """Yield (map, truth) pairs: unrelated, shifted, low-contrast, binary, noisy and distant."""
    for seed in range(6):
        truth = make_blob_map(seed) > 127
        yield make_blob_map(seed + 100), truth
        yield np.roll(make_blob_map(seed), (2, -3), (0, 1)), truth
        yield make_blob_map(seed) // 2 + 40, truth
        yield (np.roll(truth, 4, 1) * 255).astype(np.uint8), truth
    noise = np.random.default_rng(0).integers(0, 256, (2, *SHAPE), np.uint8)
    yield noise[0], noise[1] > 200
    wide_shape = (60, 400)
    yield (
        (make_square_mask(350, 5, 20, wide_shape) * 255).astype(np.uint8),
        make_square_mask(10, 30, 20, wide_shape),
    )


def read_real_pairs(data_directory, count=4):
    """Yield `count` of PraNet's published maps per dataset, each with its ground truth."""
    for dataset in ("Kvasir-SEG", "CVC-ClinicDB"):
        for path in sorted((data_directory / "PraNet-maps" / dataset).iterdir())[:count]:
            mask_path = next((data_directory / dataset / "masks").glob(f"{path.stem}.*"))
            probability, truth = (
                cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) for file in (path, mask_path)
            )
            yield probability, truth > 128
