"""Which frames a run trains and validates on, and the input settings that they determine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from polypsight.core.errors import InputError, RecipeError
from polypsight.core.execution import Progress
from polypsight.core.geometry import Box
from polypsight.core.image import RgbImage
from polypsight.datasets.grouping import group_related_frames, list_groups, read_signatures
from polypsight.datasets.loading import load_samples, load_scene_samples
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.datasets.splitting import split_groups, split_holdout
from polypsight.field_of_view.detection import detect_field_of_view
from polypsight.formats.recipe import Data, Recipe
from polypsight.media.filesystem import IMAGE_SUFFIXES, list_directory
from polypsight.training.sampling import find_group, select_evenly

_MEASURED_FRAME_COUNT = 200
_SIZE_MULTIPLE = 64  # pixels


@dataclass(frozen=True)
class Splits:
    """A run's frames. Test frames are in none of these lists."""

    train: list[Sample]
    val: list[Sample]
    unlabelled: list[Sample]
    # Frames that have frame-level labels and no mask.
    scene_train: list[Sample] = field(default_factory=list)
    scene_val: list[Sample] = field(default_factory=list)

    @property
    def trained(self) -> list[Sample]:
        """Every frame that the weights learn from."""
        return self.train + self.unlabelled + self.scene_train


def load_splits(
    datasets: Sequence[Path],
    unlabelled: Sequence[Path],
    scenes: Sequence[Path],
    recipe: Recipe,
    progress: Progress,
) -> tuple[Splits, list[Sample]]:
    """Return the splits of the three kinds of source, and the frames set aside for a test.

    If `datasets` give no validation frames, `data.val_share` of their frames is held out.
    """
    by_path = {sample.path.resolve(): sample for path in datasets for sample in load_samples(path)}
    samples = [sample for sample in by_path.values() if sample.label != "none"]
    if len(samples) < len(by_path):
        progress.note(f"Leaving out {len(by_path) - len(samples)} frames that have no label.")
    samples = _hold_out_centres(samples, recipe.data.holdout_centres)
    train, val, unsplit = (
        [sample for sample in samples if sample.split == name] for name in ("train", "val", "")
    )
    if not train and not unsplit:
        raise InputError(f"{', '.join(map(str, datasets))}: no labelled frames for training")
    val_fraction, test = recipe.data.val_share, list[Sample]()
    if unsplit and recipe.data.test_share:
        unsplit, test = split_holdout(unsplit, recipe.data.test_share, recipe.seed, progress)
        val_fraction /= 1 - recipe.data.test_share
    if not val:
        train, unsplit = [], train + unsplit
    if unsplit:
        kept, held_out = split_holdout(unsplit, val_fraction, recipe.seed, progress)
        if not held_out and not val:
            raise InputError(f"{datasets[0]}: too few different frames to hold any back")
        progress.note(f"Holding back {len(held_out)} of {len(unsplit)} frames for validation.")
        train, val = train + kept, val + held_out
    # An image of the datasets must not return as an unlabelled one: it may be a test frame.
    used_paths = {
        path for path, sample in by_path.items() if sample.label != "none" or sample.split == "test"
    }
    scene_samples = {
        sample.path.resolve(): sample for path in scenes for sample in load_scene_samples(path)
    }
    maskless = [sample for path, sample in scene_samples.items() if path not in used_paths]
    for sample in maskless:
        if not find_group(sample, recipe.data):
            key = f"{sample.dataset}/{sample.columns['class']}"
            raise RecipeError(
                f"{recipe.name}: no table in data.groups matches the scene frames '{key}'"
            )
    used_paths.update(scene_samples)
    extra = [
        sample
        for directory in unlabelled
        for sample in _list_unlabelled(directory)
        if sample.path.resolve() not in used_paths
    ]
    scene_train = [sample for sample in maskless if sample.split in ("train", "")]
    scene_val = [sample for sample in maskless if sample.split == "val"]
    return Splits(train, val, extra, scene_train, scene_val), test


def remove_fold(splits: Splits, data: Data, progress: Progress) -> Splits:
    """Drop `data.without_fold`. Folds keep sequences and duplicates whole, whatever the seed."""
    samples = splits.train
    if data.without_fold is None:
        return splits
    groups = list_groups(group_related_frames(samples, read_signatures(samples, progress)))
    folds = split_groups(samples, groups, [1] * data.folds, 0)
    removed = {index for group in folds[data.without_fold - 1] for index in group}
    kept = [sample for index, sample in enumerate(samples) if index not in removed]
    if not kept:
        raise InputError(f"{samples[0].dataset}: too few separate frames for folds")
    return replace(splits, train=kept)


def apply_dataset_statistics(recipe: Recipe, samples: list[Sample]) -> Recipe:
    """Return `recipe` with the settings in `input.measured` taken from `samples`.

    The input size becomes that of the median field of view, if that is smaller.
    """
    settings = recipe.input
    if not settings.measured:
        return recipe
    sizes, moments = [], []
    for sample in select_evenly(samples, _MEASURED_FRAME_COUNT):
        image = RgbImage(read_picture(sample))
        box = detect_field_of_view(image).box if settings.crop_to_view else Box(0, 0, *image.size)
        sizes.append(box.area**0.5)
        moments.append(np.reshape(cv2.meanStdDev(image.pixels[box.slices]), (2, 3)) / 255)
    update: dict[str, object] = {"measured": []}
    if "side" in settings.measured:
        median_size = _SIZE_MULTIPLE * max(1, round(np.median(sizes) / _SIZE_MULTIPLE))
        update["side"] = min(settings.side, median_size)
    if "normalisation" in settings.measured:
        means, deviations = np.swapaxes(moments, 0, 1)
        deviation = np.sqrt(means.var(axis=0) + np.mean(deviations**2, axis=0)).clip(min=0.01)
        update["mean"], update["std"] = (
            tuple(values.round(4).tolist()) for values in (means.mean(axis=0), deviation)
        )
    return recipe.model_copy(update={"input": settings.model_copy(update=update)})


def _hold_out_centres(samples: list[Sample], centres: Sequence[str]) -> list[Sample]:
    """Move the centres' frames to validation, where each is scored as a dataset of its own."""
    names = {centre.casefold() for centre in centres}
    return [
        replace(sample, split="val", dataset=f"{sample.dataset} {sample.centre}")
        if sample.centre.casefold() in names and sample.split != "test"
        else sample
        for sample in samples
    ]


def _list_unlabelled(directory: Path) -> list[Sample]:
    images = [path for path in list_directory(directory) if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{directory}: holds no images")
    return [Sample(image, None, directory.resolve().name) for image in images]
