"""The configuration of a study: its TOML definition, and the caller's options."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from polypsight.core.errors import InputError, OutputError, RecipeError, format_unknown_name
from polypsight.evaluation.protocols import PROTOCOLS, ScoringOptions
from polypsight.evaluation.scoring import MASK_METRICS
from polypsight.formats.card import CARD_NAME
from polypsight.formats.documents import (
    parse_file,
    read_versioned_document,
    validate_document,
    write_document,
)
from polypsight.formats.recipe import (
    DIRECTORY_NAME_PATTERN,
    DirectoryName,
    Fraction,
    Section,
    load_recipe,
    locate_recipe,
)
from polypsight.inference.crf import CRF_FORMS, DEFAULT_CRF_FORM
from polypsight.media.filesystem import list_directory
from polypsight.networks.wrapper import NetworkWrapper
from polypsight.training.augmentation import check_augmentations
from polypsight.training.options import TrainingOptions
from polypsight.training.trainer import CHECKPOINT_NAME

STUDY_NAME = "study.json"
STUDY_VERSION = 1
_BUILT_IN_DIRECTORY = Path(__file__).parent / "studies"
_PUBLIC_DATASETS_PATH = Path(__file__).with_name("datasets.toml")
_TABLE_METRICS = (*MASK_METRICS, "max_e_measure", "roc_auc")

Variant = Literal["plain", "+CRF", "+TTA", "+TTA +CRF"]


class _Config(BaseModel):
    model_config = Section.model_config


class DatasetConfig(_Config):
    """How to identify a dataset in the user's data."""

    names: list[str] = []  # aliases; case and punctuation are ignored
    frames: PositiveInt | None = None  # the published frame count
    within: str | None = None  # the parent dataset, from which a list of names selects it
    paths: re.Pattern[str] | None = None  # matches its image paths, where a bundle pools datasets


class TestSetConfig(_Config):
    """One results table: a test set and its published scores."""

    title: str
    dataset: str
    sequences: re.Pattern[str] | None = None  # a filter on sequence names
    published: dict[str, dict[str, Fraction]] = {}  # by method and variant, then by metric


class RunConfig(_Config):
    """One training set. A test on one of its datasets uses that dataset's test split.

    The `random` split divides each dataset by the experiment's `shares`. `whole` trains on all
    frames. `given` trains on all frames that are not marked as test.
    """

    name: DirectoryName
    train: Annotated[list[str], Field(min_length=1)]
    split: Literal["random", "whole", "given"]
    baselines: list[str] = []  # recipes that are trained in this run only
    tests: Annotated[list[TestSetConfig], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_leakage(self) -> Self:
        if self.split == "whole" and any(test.dataset in self.train for test in self.tests):
            raise ValueError("a run that trains on a whole dataset cannot be tested on it")
        return self


class Experiment(_Config):
    """A paper's study: one recipe, trained and tested in several runs."""

    format_version: Literal[1] = 1
    name: str
    title: str
    recipe: str
    protocol: str = "default"
    measures: Annotated[list[str], Field(min_length=1)] = ["dice", "jaccard"]
    variants: Annotated[list[Variant], Field(min_length=1)] = ["plain"]
    crf: str = DEFAULT_CRF_FORM
    shares: tuple[PositiveInt, PositiveInt, PositiveInt] = (80, 10, 10)  # train, val, test ratios
    notes: list[str] = []
    datasets: dict[str, DatasetConfig] = {}
    runs: Annotated[list[RunConfig], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        rows = [row for run in self.runs for test in run.tests for row in test.published.values()]
        for kind, names, choices in (
            ("protocol", [self.protocol], PROTOCOLS),
            ("CRF form", [self.crf], CRF_FORMS),
            ("measure", [*self.measures, *(name for row in rows for name in row)], _TABLE_METRICS),
        ):
            for name in set(names) - set(choices):
                raise ValueError(format_unknown_name(kind, name, choices))
        if len({run.name.casefold() for run in self.runs}) < len(self.runs):
            raise ValueError("two runs have the same name")
        return self

    def resolve_recipes(self, directory: Path) -> Self:
        """Return a copy whose recipe paths are resolved against `directory`."""

        def resolve_path(recipe: str) -> str:
            return str(locate_recipe(recipe, directory))

        runs = [
            run.model_copy(update={"baselines": list(map(resolve_path, run.baselines))})
            for run in self.runs
        ]
        return self.model_copy(update={"recipe": resolve_path(self.recipe), "runs": runs})

    def load_dataset_configs(self) -> dict[str, DatasetConfig]:
        """Return the public datasets, `datasets`, and defaults for others that `runs` names."""
        public = parse_file(_PUBLIC_DATASETS_PATH, InputError, tomllib.loads)
        configs = {name: DatasetConfig(**table) for name, table in public.items()} | self.datasets
        names = (name for run in self.runs for name in run.train + [t.dataset for t in run.tests])
        return configs | {name: DatasetConfig() for name in names if name not in configs}


class ChallengeEntry(_Config):
    recipe: str
    team: str = ""
    published: dict[str, NonNegativeFloat] = {}  # `dice`, `ap` and `fps`


class Challenge(_Config):
    """Methods that all train on the data's training split, and are scored on one test set."""

    format_version: Literal[1] = 1
    name: str
    title: str
    protocol: Annotated[str, AfterValidator(lambda name: ScoringOptions(name).protocol)] = "default"
    test: str  # a dataset name
    shipped: list[str] = []  # models that are scored without training
    notes: list[str] = []
    entries: Annotated[list[ChallengeEntry], Field(min_length=1)]

    def resolve_recipes(self, directory: Path) -> Self:
        """Return a copy whose recipe paths are resolved against `directory`."""
        entries = [
            entry.model_copy(update={"recipe": str(locate_recipe(entry.recipe, directory))})
            for entry in self.entries
        ]
        return self.model_copy(update={"entries": entries})


def load_experiment(name_or_path: str | Path) -> Experiment | Challenge:
    """Load a built-in experiment by name, or a TOML file."""
    built_in = {path.stem: path for path in _BUILT_IN_DIRECTORY.glob("*.toml")}
    name = str(name_or_path)
    path = built_in.get(name.lower().replace("+", "p"), Path(name))
    if path.suffix.lower() != ".toml":
        raise InputError(
            format_unknown_name("experiment", name, built_in) + ", or give a .toml file"
        )
    document = {"name": path.stem} | parse_file(path, InputError, tomllib.loads)
    if "entries" in document:
        return validate_document(Challenge, document, path, InputError).resolve_recipes(path.parent)
    return validate_document(Experiment, document, path, InputError).resolve_recipes(path.parent)


@dataclass(frozen=True)
class Method:
    name: str
    recipe: str  # a built-in name or a path
    published_name: str | None = None
    is_baseline: bool = False


@dataclass(frozen=True)
class StudyOptions:
    """The options of `polypsight reproduce`. `steps` and `minutes` are per model."""

    small: bool = False
    steps: int | None = None
    minutes: float | None = None
    seeds: int = 1
    add: Sequence[str | Path] = ()
    only: Sequence[str] = ()
    keep_videos: bool = False
    device: str = "auto"
    threads: int | None = None
    unlabelled: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if self.seeds < 1:
            raise InputError(f"--seeds must be 1 or more, not {self.seeds}")
        self.to_training_options("", 0)  # validates `steps` and `minutes`

    def to_training_options(self, recipe: str, seed: int) -> TrainingOptions:
        return TrainingOptions(
            recipe, self.minutes, self.steps, seed, device=self.device, threads=self.threads
        )

    def select_runs(self, experiment: Experiment) -> list[RunConfig]:
        """Return the runs of `experiment` that `only` names, or all."""
        runs = {run.name.casefold(): run for run in experiment.runs}
        for name in self.only:
            if name.casefold() not in runs:
                raise InputError(format_unknown_name("run", name, runs))
        requested = {name.casefold() for name in self.only} or runs.keys()
        return [run for name, run in runs.items() if name in requested]

    def list_methods(self, experiment: Experiment, run: RunConfig) -> list[Method]:
        """Return the baselines of `run`, the method of `experiment`, and those in `add`."""
        methods = {}
        for full_recipe in (*run.baselines, experiment.recipe):
            recipe = self.select_recipe_size(full_recipe)
            name, published_name = read_model_name(recipe), load_recipe(full_recipe).name
            is_baseline = full_recipe in run.baselines
            methods[name.casefold()] = Method(name, recipe, published_name, is_baseline)
        for recipe in map(str, self.add):
            added = load_recipe(recipe)
            if added.boxes:
                raise RecipeError(f"{recipe}: predicts boxes, but these tables score masks")
            name = read_model_name(recipe)
            method = methods.setdefault(name.casefold(), Method(name, recipe))
            if load_recipe(method.recipe) != added:
                raise RecipeError(f"{recipe}: another method is named '{name}'; rename it")
        return list(methods.values())

    def select_recipe_size(self, recipe: str) -> str:
        """Return the `-small` variant of `recipe` if `small` is set and it exists, or `recipe`."""
        small_path = Path(recipe).with_stem(f"{Path(recipe).stem}-small")
        return str(small_path) if self.small and small_path.is_file() else recipe

    def check_added_recipes(self) -> None:
        """Build the networks in `add`, so that an error is raised before hours of training."""
        for recipe in map(load_recipe, self.add):
            check_augmentations(recipe)
            NetworkWrapper(recipe, pretrained=False)


def read_model_name(recipe: str) -> str:
    """Return the name of `recipe`, checked for use as a model directory's name."""
    if not re.fullmatch(DIRECTORY_NAME_PATTERN, name := load_recipe(recipe).name):
        raise RecipeError(f"{recipe}: set its `name` to up to 64 letters, digits and dashes")
    return name


class _StudyRecord(BaseModel):
    """The options that all models in one output directory share."""

    format_version: int = STUDY_VERSION
    experiment: str
    small: bool
    steps: int | None
    minutes: float | None
    keep_videos: bool


def prepare_output_directory(directory: Path, experiment_name: str, options: StudyOptions) -> None:
    """Record `options` in `directory`. Reject unrelated files, or models with other options."""
    requested = _StudyRecord.model_validate({"experiment": experiment_name} | vars(options))
    if (directory / STUDY_NAME).exists():
        stored = read_versioned_document(
            _StudyRecord, directory / STUDY_NAME, STUDY_VERSION, OutputError
        )
        changed = [key for key, value in stored if value != getattr(requested, key)]
        if changed and any(any(directory.rglob(name)) for name in (CHECKPOINT_NAME, CARD_NAME)):
            flag = changed[0] if changed[0] == "experiment" else f"--{changed[0]}".replace("_", "-")
            raise OutputError(
                f"{directory}: contains a study whose {flag} differed; repeat its options, which "
                f"{STUDY_NAME} lists, or choose another directory with -o"
            )
    elif directory.exists() and list_directory(directory):
        raise OutputError(f"{directory}: contains other files; choose a new or empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    write_document(directory / STUDY_NAME, requested)
