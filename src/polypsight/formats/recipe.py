"""Recipes: TOML files that say what to train and how. `docs/recipes.md` lists the keys."""

import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from polypsight.core.errors import RecipeError, format_unknown_name
from polypsight.core.frame import FrameLabel
from polypsight.core.limits import MAX_MEMBERS
from polypsight.formats.documents import parse_file, validate_document

BUILT_IN_RECIPES = Path(__file__).parent.parent / "training" / "recipes"
DIRECTORY_NAME_PATTERN = r"^\w[\w+.-]{0,63}$"
_MAX_EXTENDS_DEPTH = 16
_NOT_INHERITED = ("name", "description", "parameters")

Fraction = Annotated[float, Field(ge=0, le=1)]
OutlineRule = Literal["half_peak", "one_half"]
Role = Literal["member", "teacher", "start", "labeller"]
DirectoryName = Annotated[str, Field(pattern=DIRECTORY_NAME_PATTERN)]
ImageSize = Annotated[int, Field(ge=32, le=2048)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ComponentConfig(BaseModel):
    """A built-in name or `module:Class`. Every other key is passed to its constructor."""

    model_config = ConfigDict(extra="allow", frozen=True)
    name: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Loss(ComponentConfig):
    weight: NonNegativeFloat = 1.0


class Optimiser(ComponentConfig):
    name: str = "adamw"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    encoder_rate: NonNegativeFloat = 1.0  # the encoder's fraction of the learning rate
    block_decay: Fraction = 1.0  # layer-wise learning-rate decay in the encoder


class Input(Section):
    side: ImageSize = 320
    crop_to_view: bool = True
    blank_insets: bool = False  # a detected scope-guide box is set to black
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    measured: list[Literal["normalisation", "side"]] = []  # taken from the training frames


class Schedule(Section):
    epochs: PositiveFloat = 30
    batch: Annotated[int, Field(ge=2, le=4096)] = 16
    frames: Annotated[int, Field(ge=1, le=32)] = 1  # in each clip of a batch
    warm_up: Fraction = 0.03
    sides: list[ImageSize] = []  # smaller images for equal parts of the run, to save time
    mix_sides: bool = False  # if so, `sides` take turns, step by step
    averaging: Fraction = 0.05  # the EMA window, as a fraction of the steps; 0 for no EMA
    clip: PositiveFloat = 5.0  # the maximum gradient norm
    validations: PositiveInt = 8
    final_rate: Fraction = 0.01  # the fraction of the learning rate that a cosine falls to
    # If above 0, and without restarts: a constant learning rate, then a decay over this fraction.
    decay: Fraction = 0.0
    restart_epochs: NonNegativeFloat = 0  # the first cycle of warm restarts; 0 for one cycle
    restart_growth: Annotated[float, Field(ge=1)] = 1.0  # of each cycle's length
    restart_decay: Fraction = 1.0  # of each cycle's peak
    patience: NonNegativeFloat = 0  # epochs without a better validation score; 0 never stops
    precision: Literal["auto", "full"] = "auto"


class Group(Section):
    """Frames that have one sampling fraction and the same frame-level labels."""

    frames: Annotated[list[str], Field(min_length=1)]  # patterns of `dataset/class`
    share: PositiveFloat  # relative to the other groups'
    labels: dict[FrameLabel, bool] = {}  # an absent label is unknown


class Data(Section):
    groups: dict[str, Group] = {}  # a frame belongs to the first that matches
    holdout_centres: list[str] = []  # their training frames are used for validation
    # Synthetic frames drawn for each real frame: the drawn colon, and rooms, menus and test cards.
    synthetic_colon: Fraction = 0.0
    synthetic_outside: Fraction = 0.0
    sequence_cap: PositiveInt | None = None  # a sequence weighs as much as this many stills
    type_colours: list[str] = []  # datasets whose red is neoplastic, and green is not
    teacher_weight: Fraction = 0.5  # on labelled frames; unlabelled ones follow the teacher alone
    teacher_online: bool = False  # the teacher runs on each augmented batch, not once per frame
    teacher_start: Fraction = 0.0  # the fraction of the steps before an online teacher starts
    # Of the frames that come with no split: the fractions kept for validation, and never touched.
    val_share: Annotated[float, Field(gt=0, le=0.5)] = 0.15
    test_share: Annotated[float, Field(ge=0, le=0.4)] = 0.0
    folds: Annotated[int, Field(ge=2, le=20)] = 5
    without_fold: PositiveInt | None = None  # this fold of the training frames is left out

    def has_types(self, dataset: str) -> bool:
        """Whether a dataset's mask colours say which polyps are neoplastic."""
        return any(fnmatchcase(dataset.lower(), name.lower()) for name in self.type_colours)


class Export(Section):
    name: str | None = None  # the model's name, if it is not the recipe's
    threshold: Fraction | None = None  # chosen on the validation frames if not given
    # If set, checkpoints and the threshold maximise polyp Dice at this false-positive rate.
    false_positive_rate: Fraction | None = None
    outline: OutlineRule = "half_peak"
    quantise: bool = False
    steady: bool = True


class BoxRules(Section):
    """What happens to a detector's boxes, or to those of an ensemble's members."""

    merge: Literal["nms", "soft-nms", "fusion"] = "nms"
    overlap: Annotated[float, Field(gt=0, lt=1)] = 0.5  # the IoU from which two boxes are one
    kalman: bool = False
    shrink: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # of each side


class MaskRules(Section):
    """How an ensemble joins its members' maps."""

    merge: Literal["mean", "vote"] = "mean"
    # With a vote: a minority stands where the last frame had a polyp, if this SSIM is reached.
    similarity: Fraction | None = None


class ParentModel(BaseModel):
    """A model that a recipe trains first. Its other keys replace the recipe's own."""

    model_config = ConfigDict(extra="allow", frozen=True)
    roles: Annotated[list[Role], Field(min_length=1)] = ["member"]
    share: PositiveFloat = 1.0  # of a budget, beside the others' and 1 for the final model
    weight: PositiveFloat = 1.0  # in the ensemble


class Recipe(Section):
    name: str
    description: str = ""
    parameters: PositiveInt | None = None  # for listing recipes without building their networks
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    network: ComponentConfig
    input: Input = Input()
    losses: Annotated[list[Loss], Field(min_length=1)] = [Loss(name="structure")]
    optimiser: Optimiser = Optimiser()
    schedule: Schedule = Schedule()
    data: Data = Data()
    augment: dict[str, Fraction] = {}
    export: Export = Export()
    boxes: BoxRules | None = None  # set for a detector
    masks: MaskRules = MaskRules()
    models: Annotated[dict[DirectoryName, ParentModel], Field(max_length=MAX_MEMBERS)] = {}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.data.without_fold or 0) > self.data.folds:
            raise ValueError("data.without_fold is above data.folds")
        if self.boxes and self.data.teacher_online:
            raise ValueError("data.teacher_online needs a segmentation network")
        if self.get_models_with_role("member") and any(
            model.roles != ["member"] for model in self.models.values()
        ):
            raise ValueError("an ensemble's models must all be members")
        if max(len(self.get_models_with_role(role)) for role in ("start", "labeller")) > 1:
            raise ValueError("only one model can be the start, and one the labeller")
        return self

    @property
    def model_name(self) -> str:
        """The name in the trained model's card."""
        return self.export.name or self.name

    def get_models_with_role(self, role: Role) -> list[str]:
        """The names of the earlier models that have a role."""
        return [name for name, model in self.models.items() if role in model.roles]

    def get_model_recipe(self, name: str) -> Recipe:
        """The recipe that trains one of its earlier models."""
        inherited = self.model_dump(exclude={"models", "masks", *_NOT_INHERITED})
        inherited["export"]["name"] = None
        tables = _merge_tables(inherited, self.models[name].model_extra or {})
        if "models" in tables:
            raise RecipeError(f"{self.name}: models.{name}: cannot have models of its own")
        tables["name"] = f"{self.name}-{name}"
        return validate_document(Recipe, tables, f"{self.name}: models.{name}", RecipeError)


def list_recipe_names() -> list[str]:
    """The built-in recipes."""
    return sorted(path.stem for path in BUILT_IN_RECIPES.glob("*.toml"))


def load_recipe(name_or_path: str | Path) -> Recipe:
    """A built-in recipe by name, or a TOML file. Its `extends` key names one to start from."""
    path = locate_recipe(str(name_or_path), Path())
    return validate_document(Recipe, {"name": path.stem} | _read_tables(path, 0), path, RecipeError)


def locate_recipe(name: str, directory: Path) -> Path:
    """The file of a built-in recipe, or of a path relative to `directory`."""
    if name.lower() in list_recipe_names():
        return BUILT_IN_RECIPES / f"{name.lower()}.toml"
    if (directory / name).is_file() or name.lower().endswith(".toml"):
        return directory / name
    raise RecipeError(
        format_unknown_name("recipe", name, list_recipe_names()) + ", or give a .toml file"
    )


def _read_tables(path: Path, depth: int) -> dict[str, Any]:
    if depth > _MAX_EXTENDS_DEPTH:
        raise RecipeError(f"{path}: its `extends` keys go round in a circle")
    tables: dict[str, Any] = parse_file(path, RecipeError, tomllib.loads)
    if "extends" not in tables:
        return tables
    merged = _read_tables(locate_recipe(str(tables.pop("extends")), path.parent), depth + 1)
    inherited = {key: merged[key] for key in merged if key not in _NOT_INHERITED}
    inherited.get("export", {}).pop("name", None)
    return _merge_tables(inherited, tables)


def _merge_tables(inherited: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    # Another network or optimiser would not understand the old one's options.
    if "name" in inherited and overrides.get("name", inherited["name"]) != inherited["name"]:
        return overrides
    merged = inherited | overrides
    for key in inherited.keys() & overrides.keys():
        if isinstance(overrides[key], dict) and isinstance(inherited[key], dict):
            merged[key] = _merge_tables(inherited[key], overrides[key])
    return merged
