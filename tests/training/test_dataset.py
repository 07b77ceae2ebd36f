import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import compute_mask_dice, render_field_of_view

from polypsight.core.execution import Progress
from polypsight.datasets.annotations import BoxAnnotation
from polypsight.datasets.sample import Sample
from polypsight.formats.recipe import Recipe
from polypsight.training.augmentation import AUGMENTATION_KEYS
from polypsight.training.augmentation.geometric import CAMERA_KEYS, DISTORTIONS
from polypsight.training.augmentation.photometric import PHOTOMETRIC_TRANSFORMS
from polypsight.training.dataset import BatchDataset
from polypsight.training.examples import (
    Example,
    PackedExample,
    SampleReader,
    find_instances,
    prepare_examples,
)
from polypsight.training.sampling import find_previous_frames

IMAGE, MASK = render_field_of_view(size=(128, 128))


def pack_example(image, mask, instances=()):
    return PackedExample.from_example(
        Example(image, np.dstack([mask, mask * 0, mask * 0]), tuple(instances))
    )


def create_dataset(examples, augment, weights=None):
    recipe = Recipe(name="t", network={"name": "lumen"}, input={"side": 160}, augment=augment)
    return BatchDataset(examples, weights or [1] * len(examples), recipe, step_count=9)


@pytest.mark.parametrize("key", [*CAMERA_KEYS, *DISTORTIONS])
def test_the_target_moves_with_the_image(key):
    batch = create_dataset([pack_example(np.dstack([MASK] * 3), MASK)], {key: 1}).create_batch(
        3, 128
    )
    images, targets = batch.images[..., 0].numpy() > 127, batch.targets[..., 0].numpy() > 127
    assert (images != targets).mean() < 0.002
    assert compute_mask_dice(targets, np.broadcast_to(MASK, targets.shape)) < 0.97


@pytest.mark.parametrize("key", [*CAMERA_KEYS, *DISTORTIONS, "copy_paste", "mosaic", "mixup"])
def test_boxes_move_with_the_target(key):
    mask = cv2.ellipse(np.zeros_like(MASK), ((80, 50), (44, 30), 25), 255, cv2.FILLED)
    example = pack_example(IMAGE, mask, find_instances(mask))
    batch = create_dataset([example], {key: 1}).create_batch(1, 128)
    for target, boxes in zip(batch.targets[..., 0].numpy(), batch.boxes.numpy(), strict=True):
        covered = np.zeros((128, 128), bool)
        for left, top, right, bottom in np.rint(boxes[boxes[:, 2] > boxes[:, 0]]).astype(int):
            covered[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = True
            if min(right - left, bottom - top) > 8:
                _, _, width, height = cv2.boundingRect(target[top:bottom, left:right] // 64)
                assert width >= right - left - 4 and height >= bottom - top - 4
        assert (target[~covered] > 127).sum() <= 4


def test_touching_labelled_boxes_stay_separate(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    boxes = BoxAnnotation(16, 32, 32, 40), BoxAnnotation(44, 32, 40, 40)
    samples = [Sample(tmp_path / "a.png", None, "set", boxes=boxes)]
    recipe = Recipe(
        name="t", network={"name": "yolo"}, input={"side": 64, "crop_to_view": False}, boxes={}
    )
    examples = prepare_examples(samples, SampleReader(samples), recipe, 96, 1, Progress())
    batch = BatchDataset(examples, [1], recipe, 1)[0]
    assert batch.boxes[0].numpy() == pytest.approx(
        np.array([[8, 16, 24, 36], [22, 16, 42, 36]]), abs=0.01
    )


@pytest.mark.parametrize("key", AUGMENTATION_KEYS)
def test_each_augmentation_acts_and_repeats_exactly(key):
    examples = [
        pack_example(IMAGE, MASK),
        pack_example(IMAGE[..., ::-1].copy(), MASK),
        pack_example(IMAGE, MASK * 0),
    ]
    datasets = (create_dataset(examples, {key: probability}) for probability in (0, 1, 1))
    plain, augmented, repeated = (dataset.create_batch(2, 96) for dataset in datasets)
    assert not torch.equal(plain.images, augmented.images)
    assert all(map(torch.equal, augmented, repeated, strict=True))
    assert key not in PHOTOMETRIC_TRANSFORMS or torch.equal(plain.targets, augmented.targets)


def test_no_augmentation_modifies_a_cached_example():
    example = pack_example(IMAGE, MASK)
    cached = replace(example, cached=example.unpack())
    for key in AUGMENTATION_KEYS:
        create_dataset([cached], {key: 1}).create_batch(0, 48)
    assert np.array_equal(cached.unpack().image, example.unpack().image)
    assert np.array_equal(cached.unpack().target, example.unpack().target)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot fork safely")
def test_loader_processes_share_the_examples_and_create_the_same_batches():
    dataset = create_dataset([pack_example(IMAGE, MASK)], {"flip": 1})
    dataset.unpicklable = lambda: None
    loaded = [batch.images for batch in dataset.create_loader(7, worker_count=1)]
    assert torch.equal(torch.stack(loaded), torch.stack([dataset[7].images, dataset[8].images]))


def test_frames_are_drawn_in_proportion_to_their_weights():
    examples = [pack_example(IMAGE, MASK)] + [pack_example(IMAGE, MASK * 0)] * 12
    assert create_dataset(examples, {}, [1] + [0.25] * 12)[0].targets.flatten(1).any(1).sum() == 4


def test_a_clip_runs_forward_within_one_sequence_and_is_augmented_as_one():
    positions = [("a", 2), ("b", 5), ("a", 1), ("a", 10), ("b", 6), ("a", 3)]
    samples = [Sample(Path(), None, "set", sequence=name, order=order) for name, order in positions]
    previous_indices = find_previous_frames(samples)
    assert previous_indices == [2, 1, 2, 5, 1, 0]
    # The left half of each frame's target holds 10 plus its index.
    masks = [
        np.pad(np.full((128, 64), 10 + index, np.uint8), ((0, 0), (0, 64))) for index in range(6)
    ]
    schedule = {"batch": 8, "frames": 2}
    recipe = Recipe(
        name="t", network={"name": "lumen"}, schedule=schedule, augment={"horizontal_flip": 0.5}
    )
    examples = [pack_example(IMAGE, mask) for mask in masks]
    dataset = BatchDataset(examples, [0, 0, 0, 8, 0, 0], recipe, 9, previous_indices)
    previous, last = dataset.create_batch(0, 128).targets[:, 64, :, 0].chunk(2)
    assert set(last.amax(1).tolist()) == {13} and set(previous.amax(1).tolist()) <= {15, 10}
    assert torch.equal(previous > 0, last > 0) and len(last[:, 0].unique()) == 2
