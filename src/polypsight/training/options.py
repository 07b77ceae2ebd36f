"""What a caller can set on a training run, and the recipe that results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from polypsight.core.errors import PolypsightError, RecipeError
from polypsight.formats.card import read_card, resolve_model_directory
from polypsight.formats.documents import validate_document
from polypsight.formats.recipe import Recipe, load_recipe

_FINE_TUNING_LR_FACTOR = 0.2  # of the learning rate that the model was trained with
_FINE_TUNING_EPOCHS = 50
_TEACHER_LOSSES = ("distil", "imitation")
_FINE_TUNING_PIXELS = 16 * 320**2  # in a batch at most, since a GPU's would leave a CPU few steps


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `polypsight train`; `start` is its `--from`."""

    recipe: str | Path | Recipe | None = None
    minutes: float | None = None
    steps: int | None = None
    seed: int | None = None
    start: str | Path | None = None
    teacher: str | Path | None = None
    unlabelled: Sequence[Path] = ()
    device: str = "auto"
    threads: int | None = None
    scenes: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise PolypsightError("give --minutes or --steps, not both")
        for name, value in (("minutes", self.minutes), ("steps", self.steps)):
            if value is not None and not 0 < value < math.inf:
                raise PolypsightError(f"--{name} must be above 0, not {value}")

    def resolve_recipe(self) -> Recipe:
        """Return the named recipe, or else the initial model's at a lower rate, or else `fast`."""
        card = read_card(resolve_model_directory(self.start)) if self.start else None
        if card and card.members:
            raise RecipeError(f"{self.start}: is an ensemble; fine-tune each of its members")
        if isinstance(self.recipe, Recipe):
            tables = self.recipe.model_dump()
        elif self.recipe or not card:
            tables = load_recipe(self.recipe or "fast").model_dump()
        else:
            tables = validate_document(Recipe, card.recipe, self.start, RecipeError).model_dump()
            # The earlier models have done their work, and the weights suit the input as it is.
            tables["models"], tables["data"]["without_fold"] = {}, None
            tables["data"] |= {"holdout_centres": [], "teacher_online": False}
            tables["export"]["name"] = None
            tables["losses"] = [
                loss for loss in tables["losses"] if loss["name"] not in _TEACHER_LOSSES
            ]
            if not tables["name"].endswith("-tuned"):
                tables |= {"name": f"{card.name}-tuned", "description": f"{card.name}, fine-tuned"}
                tables["optimiser"]["learning_rate"] *= _FINE_TUNING_LR_FACTOR
            schedule, image_size = tables["schedule"], tables["input"]["side"]
            schedule |= {"epochs": _FINE_TUNING_EPOCHS, "warm_up": 0.1}
            schedule["batch"] = min(schedule["batch"], max(2, _FINE_TUNING_PIXELS // image_size**2))
        if self.seed is not None:
            tables["seed"] = self.seed
        recipe = validate_document(Recipe, tables, "--seed", RecipeError)
        if recipe.models and self.start:
            raise RecipeError(f"{recipe.name} trains its own earlier models; leave out --from")
        if self.teacher and (
            recipe.get_models_with_role("labeller") or recipe.get_models_with_role("member")
        ):
            raise RecipeError(f"{recipe.name} has its own labeller or members; leave out --teacher")
        if self.unlabelled and not self.teacher and not recipe.get_models_with_role("labeller"):
            raise PolypsightError("--unlabelled needs a --teacher to label those images")
        return recipe

    def scale_budget(self, recipe: Recipe, share: float) -> TrainingOptions:
        """Return options with the budget of one of `recipe`'s models, whose weight is `share`."""
        total = sum(model.share for model in recipe.models.values())
        share /= total if recipe.get_models_with_role("member") else total + 1
        steps = self.steps and max(1, round(share * self.steps))
        return replace(self, minutes=self.minutes and share * self.minutes, steps=steps)
