"""Model directories: `model.onnx`, and a card with its inference settings and provenance."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat

from polypsight.core.errors import ModelError
from polypsight.core.limits import MAX_MEMBERS
from polypsight.formats.documents import read_versioned_document
from polypsight.formats.recipe import (
    BoxRules,
    DirectoryName,
    Fraction,
    ImageSize,
    MaskRules,
    OutlineRule,
)
from polypsight.media.filesystem import hash_file, hash_strings

CARD_VERSION = 3
CARD_NAME = "card.json"
WEIGHTS_NAME = "model.onnx"
TRAINED_FRAMES_NAME = "trained_frames.txt"
MEMBERS_NAME = "members"
INPUT_NAME, MEMORY_NAME, NEXT_MEMORY_NAME = "image", "memory", "next_memory"  # ONNX names
SHIPPED_MODELS = Path(__file__).parent.parent / "models"
VIDEO_MODEL, STILL_MODEL = "fast", "accurate"  # the defaults
_FRAME_KEY_LENGTH = 12


class Preprocessing(BaseModel):
    """The conversion of a frame to a square network input of `side` pixels."""

    side: ImageSize
    crop_to_view: bool = True
    blank_insets: bool = False


class DataUse(BaseModel):
    """The number of frames of one dataset split that training used."""

    dataset: str
    split: str  # train, val, unlabelled, scene_train or scene_val
    frames: int
    credit: str | None = None


class Score(BaseModel):
    """The exported model's results on one dataset's validation frames."""

    dataset: str
    split: str
    frames: int
    dice: float  # over all frames; a true negative frame scores 1
    interval: tuple[float, float] | None = None  # 95%, of `dice`, resampling whole sequences
    polyp_dice: float | None = None
    false_alarms: float | None = None  # the false positive rate on polyp-free frames

    def format_summary(self) -> str:
        """Return the scores as one line of text."""
        interval = " ({:.3f} to {:.3f})".format(*self.interval) if self.interval else ""
        parts = [f"Dice {self.dice:.3f}{interval}"]
        if self.false_alarms is not None:
            parts += [f"on polyp frames {self.polyp_dice:.3f}"] if self.polyp_dice else []
            parts += [f"false alarms {self.false_alarms:.1%}"]
        return f"{self.dataset}, {self.frames} {self.split} frames: {', '.join(parts)}"


class Calibration(BaseModel):
    """Platt scaling: a linear function from a raw score p, on `scale`, to a calibrated logit."""

    scale: Literal["log_odds", "surprise"] = "log_odds"  # logit(p), or -ln(1 - p)
    slope: PositiveFloat = 1.0
    intercept: float = 0.0
    # The penalty per logit below the frame's top score: one polyp raises the whole map.
    rivalry: NonNegativeFloat = 0.0


class Reliability(BaseModel):
    """One bin of a reliability diagram: its validation detections, mean score and precision."""

    regions: int
    score: float
    on_a_polyp: float


class SceneScore(BaseModel):
    """The area under the ROC curve of one scene output, on the validation frames."""

    scene: str
    positives: int
    negatives: int
    auc: float


class ValidationPoint(BaseModel):
    """The validation metrics after some number of training images."""

    images: int
    score: float  # the checkpoint selection metric
    metrics: dict[str, float]


class Training(BaseModel):
    """The record of one training run."""

    steps: int
    images: int | None = None
    minutes: float
    hardware: str
    largest_export_difference: float  # in probability, between ONNX and PyTorch
    started_from: str | None = None
    teacher: str | None = None
    validation_curve: list[ValidationPoint] = []


class Member(BaseModel):
    """A model directory under an ensemble's `members`."""

    name: DirectoryName
    weight: PositiveFloat = 1.0


class Card(BaseModel):
    """The schema of `card.json`."""

    format_version: int = CARD_VERSION
    name: str
    description: str = ""
    parameters: int
    preprocessing: Preprocessing
    outline: OutlineRule = "half_peak"
    stages: list[str] = []
    steady: bool = True  # enables temporal smoothing and track confirmation
    has_memory: bool = False  # the network has the input `memory` and the output `next_memory`
    boxes: BoxRules | None = None  # set if the model outputs boxes instead of masks
    members: Annotated[list[Member], Field(max_length=MAX_MEMBERS)] = []  # set for an ensemble
    masks: MaskRules | None = None
    calibration: Calibration = Calibration()
    type_calibration: Calibration = Calibration()
    threshold: Fraction  # the minimum score at which a polyp is shown
    data: list[DataUse] = []
    seed: int = 0
    training: Training | None = None
    earlier_training: list[Training] = []  # of its parent models, oldest first
    scores: list[Score] = []
    scene_scores: list[SceneScore] = []
    reliability: list[Reliability] = []
    known_failures: list[str] = []
    terms: list[str] = []
    recipe: dict[str, Any] = {}  # unvalidated, so that recipe schema changes break no model


def list_shipped_models() -> list[str]:
    """Return the names of the models that are installed with the package."""
    return sorted(card.parent.name for card in SHIPPED_MODELS.glob(f"*/{CARD_NAME}"))


def resolve_model_directory(model: str | Path) -> Path:
    """Return the directory of `model`: a shipped model's name, or else a path such as `./fast`."""
    if isinstance(model, str) and model.lower() in list_shipped_models():
        return SHIPPED_MODELS / model.lower()
    if not (Path(model) / CARD_NAME).is_file():
        names = ", ".join(list_shipped_models())
        raise ModelError(f"{model}: not a model; give {names} or a directory with {CARD_NAME}")
    return Path(model)


def read_card(directory: Path) -> Card:
    """Read and validate the card of the model in `directory`."""
    return read_versioned_document(Card, directory / CARD_NAME, CARD_VERSION, ModelError)


def compute_model_fingerprint(directory: Path) -> str:
    """Return a hash of the weights and the card of the model in `directory`."""
    members = list_member_directories(directory, read_card(directory))
    if not members and not (directory / WEIGHTS_NAME).is_file():
        raise ModelError(f"{directory}: {WEIGHTS_NAME} is missing")
    hashes = [*map(compute_model_fingerprint, members)]
    hashes = hashes or [hash_file(directory / WEIGHTS_NAME)]
    return hash_strings([*hashes, hash_file(directory / CARD_NAME)])


def list_member_directories(directory: Path, card: Card) -> list[Path]:
    """Return the member directories of the ensemble in `directory`. Ensembles cannot nest."""
    members = [directory / MEMBERS_NAME / member.name for member in card.members]
    for member in members:
        if read_card(member).members:
            raise ModelError(f"{member}: an ensemble cannot be a member of another")
    return members


def compute_frame_key(image: Path) -> str:
    """Return `image`'s key in `trained_frames.txt`: a hash, as names can identify patients."""
    return hash_file(image)[:_FRAME_KEY_LENGTH]


def read_trained_frames(directory: Path) -> set[str]:
    """Return the frame keys that a model `directory`, its teacher or its parents trained on."""
    path = directory / TRAINED_FRAMES_NAME
    return set(path.read_text(encoding="ascii").split()) if path.exists() else set()


def write_trained_frames(directory: Path, keys: set[str]) -> None:
    """Write the frame `keys` to `trained_frames.txt` in `directory`."""
    (directory / TRAINED_FRAMES_NAME).write_text("\n".join(sorted(keys)) + "\n", encoding="ascii")
