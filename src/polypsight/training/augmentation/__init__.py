"""A recipe's `[augment]` table, applied to one example at a time."""

from collections.abc import Sequence
from dataclasses import replace

from numpy.random import Generator

from polypsight.core.errors import RecipeError, format_unknown_name
from polypsight.formats.recipe import Recipe
from polypsight.training.augmentation.geometric import (
    CAMERA_KEYS,
    DISTORTIONS,
    apply_camera_motion,
    apply_distortions,
)
from polypsight.training.augmentation.mixing import MIXES, paste_background, paste_polyp
from polypsight.training.augmentation.overlays import SCREEN_OVERLAYS, simulate_scope_view
from polypsight.training.augmentation.photometric import PHOTOMETRIC_TRANSFORMS, transfer_colour
from polypsight.training.examples import Example, PackedExample
from polypsight.training.sampling import FrameLabels

AUGMENTATION_KEYS = (
    *(*SCREEN_OVERLAYS, *CAMERA_KEYS, *DISTORTIONS, "copy_paste", "paste_on_negative", "decoy"),
    *("colour_transfer", *PHOTOMETRIC_TRANSFORMS, *MIXES),
)
_NEGATIVE_PASTE_ATTEMPTS = 4
_MIN_LABELLED_EXTENT = 0.8  # a smaller crop may exclude what a frame-level label refers to


def check_augmentations(recipe: Recipe) -> None:
    """Raise `RecipeError` if `recipe` names an augmentation that does not exist."""
    for key in recipe.augment.keys() - set(AUGMENTATION_KEYS):
        raise RecipeError(format_unknown_name("augmentation", key, AUGMENTATION_KEYS))


class Augmenter:
    """Applies `recipe.augment`. Pasted patches, colours and mixed images come from `examples`."""

    def __init__(self, recipe: Recipe, examples: Sequence[PackedExample]) -> None:
        self.recipe = recipe
        # A donor must hold no unlabelled polyp.
        self.donors = [
            example for example in examples if example.has_mask and not example.is_outside
        ]
        self.polyp_donors = [example for example in examples if example.has_polyp]

    def __call__(
        self, example: Example, source: PackedExample, image_size: int, random: Generator
    ) -> tuple[Example, FrameLabels]:
        """Return `example` augmented at `image_size`, and the `source` labels that hold."""
        example, labels = self._augment_single(example, source, image_size, random)
        for key, (mix_examples, count) in MIXES.items():
            if self._is_selected(key, random):
                donors = [_choose_donor(self.donors, random) for _ in range(count)]
                others = (
                    self._augment_single(donor.unpack(), donor, image_size, random)[0]
                    for donor in donors
                )
                example, labels = mix_examples([example, *others], random), {}
        return example, labels

    def _is_selected(self, key: str, random: Generator) -> bool:
        """An absent key draws no number, so a new augmentation changes no recipe's batches."""
        return key in self.recipe.augment and random.random() < self.recipe.augment[key]

    def _augment_single(
        self, example: Example, source: PackedExample, image_size: int, random: Generator
    ) -> tuple[Example, FrameLabels]:
        def is_selected(key: str) -> bool:
            return self._is_selected(key, random)

        if source.is_outside:
            example = simulate_scope_view(example, random)
        for key, add_overlay in SCREEN_OVERLAYS.items():
            example = add_overlay(example, random) if is_selected(key) else example
        example, extent = apply_camera_motion(
            example, image_size, self.recipe.input.side, is_selected, random
        )
        example, labels = apply_distortions(example, is_selected, random), source.labels
        if extent < _MIN_LABELLED_EXTENT and not source.is_outside:
            labels = {name: value for name, value in labels.items() if not value}

        if self.polyp_donors and source.has_mask and not source.is_outside:
            is_required = not source.has_polyp and is_selected("paste_on_negative")
            for _ in range(_NEGATIVE_PASTE_ATTEMPTS if is_required else is_selected("copy_paste")):
                donor = _choose_donor(self.polyp_donors, random).unpack()
                if (pasted := paste_polyp(example, donor, random)) is not example:
                    example = pasted
                    labels = {name: value for name, value in labels.items() if name != "polyp"}
                    break
            if is_selected("decoy"):
                example = paste_background(
                    example, _choose_donor(self.donors, random).unpack(), random
                )

        image = example.image
        if is_selected("colour_transfer"):
            image = transfer_colour(image, _choose_donor(self.donors, random).unpack().image)
        for key, transform in PHOTOMETRIC_TRANSFORMS.items():
            image = transform(image, random) if is_selected(key) else image
        return replace(example, image=image), labels


def _choose_donor(donors: Sequence[PackedExample], random: Generator) -> PackedExample:
    return donors[int(random.integers(len(donors)))]
