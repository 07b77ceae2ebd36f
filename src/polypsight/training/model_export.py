"""The end of a run: export the best weights, calibrate and score them, and write the card."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from polypsight.core.errors import ModelError, format_error
from polypsight.core.execution import Progress
from polypsight.core.frame import SCENES
from polypsight.formats.card import (
    CARD_NAME,
    WEIGHTS_NAME,
    Card,
    DataUse,
    Preprocessing,
    Training,
    ValidationPoint,
    compute_frame_key,
    read_card,
    read_trained_frames,
    write_trained_frames,
)
from polypsight.formats.documents import write_document
from polypsight.formats.recipe import Recipe
from polypsight.inference.ensemble import copy_members, create_ensemble_card
from polypsight.inference.loading import Device, find_gpu_incompatibility, load_model
from polypsight.inference.model import Model
from polypsight.networks.onnx_weights import OnnxWeights
from polypsight.networks.wrapper import OUTSIDE_OFFSET, count_parameters, create_probe_layers
from polypsight.training import calibration, validation
from polypsight.training.accelerator import avoid_slow_bfloat16, describe_hardware
from polypsight.training.examples import SampleReader, prepare_examples
from polypsight.training.export import ExportResult, export_onnx, quantise_linear_layers
from polypsight.training.probes import fit_probes
from polypsight.training.sampling import get_frame_labels, select_evenly, subsample_sequences
from polypsight.training.splits import Splits
from polypsight.training.trainer import Trainer

WORKSPACE_NAME = "training"
RESEARCH_ONLY = "Non-commercial research and education only, as its training data require."
NOT_A_DEVICE = "Research software, not a medical device."
# Public datasets by their usual directory names. All allow research and education only.
_CREDITS = {
    "kvasir": "Jha et al., MMM 2020",
    "clinicdb": "Bernal et al., CMIG 2015",
    "colondb": "Bernal et al., 2012",
    "bkai|neopolyp": "Ngoc Lan et al., ISVC 2021",
    "polypgen": "Ali et al., Scientific Data 2023",
    "etis": "Silva et al., IJCARS 2014",
    "gastrovision": "Jha et al., 2023 (licence not confirmed)",
    "other-negatives": "Pogorelov et al., 2017 (Kvasir, Nerthus); Wang et al., 2020 (CP-CHILD)",
    "not-endoscopy": "Ahmed and Moustafa, 2016 (rooms); Mavi, 2020 (hands); ImageNet (objects)",
}
_PROBE_FRAME_COUNT = 500
_CHECKED_FRAME_COUNT = 4
_MIN_OUTSIDE_FRAME_COUNT = 200  # with fewer, a new out-of-body classifier could hide mucosa


@dataclass(frozen=True)
class TrainingJob:
    """What the stages of one run share. The model paths are model directories."""

    recipe: Recipe
    splits: Splits
    reader: SampleReader
    initial_model: Path | None
    teacher: Path | None  # supplies soft targets
    feature_teachers: tuple[Path, ...]  # supply inner features to the `distil` loss
    output_directory: Path
    thread_count: int
    device: Device
    progress: Progress

    @property
    def workspace(self) -> Path:
        """The directory of checkpoints and logs, which the finished model does not need."""
        return self.output_directory / WORKSPACE_NAME

    def load_model(self, directory: Path, card: Card | None = None) -> Model:
        """Load a model on the run's device, or on the CPU if it cannot run there."""
        card = card or read_card(directory)
        return load_model(
            directory,
            card,
            device="cpu" if find_gpu_incompatibility(directory, card) else self.device,
        )


def write_model_directory(job: TrainingJob, trainer: Trainer) -> Card:
    """Export the trainer's best weights. The card is written last, and marks a complete model."""
    output = job.output_directory
    with TemporaryDirectory(dir=job.workspace) as name:
        staging = Path(name)
        result = _export_weights(job, trainer, staging / WEIGHTS_NAME)
        card = _calibrate_and_score(job, staging, _create_card(job, trainer, result))
        images = {sample.image for sample in job.splits.trained if sample.image}
        inherited = (
            read_trained_frames(parent) for parent in (job.initial_model, job.teacher) if parent
        )
        write_trained_frames(output, set(map(compute_frame_key, images)).union(*inherited))
        (output / CARD_NAME).unlink(missing_ok=True)  # that of a run whose length has changed
        (staging / WEIGHTS_NAME).replace(output / WEIGHTS_NAME)
    write_document(output / CARD_NAME, card)
    return card


def write_ensemble_directory(job: TrainingJob, members: dict[str, Path]) -> Card:
    """Combine the trained `members`, given by name, into one model, and score it."""
    recipe, directories, output = job.recipe, list(members.values()), job.output_directory
    fields = {
        "name": recipe.model_name,
        "description": recipe.description,
        "members": [{"name": name, "weight": recipe.models[name].weight} for name in members],
        "boxes": recipe.boxes,
        "masks": None if recipe.boxes else recipe.masks,
        "seed": recipe.seed,
        "earlier_training": [read_card(directory).training for directory in directories],
        "recipe": recipe.model_dump(mode="json", exclude_none=True),
    }
    card = create_ensemble_card(directories, fields)
    if (output / CARD_NAME).exists() and read_card(output).recipe == card.recipe:
        return read_card(output)
    copy_members(directories, card, output)
    card = _calibrate_and_score(job, output, card)
    write_document(output / CARD_NAME, card)
    return card


def _export_weights(job: TrainingJob, trainer: Trainer, path: Path) -> ExportResult:
    recipe, model = job.recipe, trainer.ema_model.cpu()
    model.network.load_state_dict(trainer.state.best_weights)
    subsets = (
        select_evenly(subsample_sequences(samples, recipe.data.sequence_cap), _PROBE_FRAME_COUNT)
        for samples in (job.splits.train, job.splits.val)
    )
    train, val = (
        prepare_examples(
            samples, job.reader, recipe, recipe.input.side, job.thread_count, job.progress
        )
        for samples in subsets
    )
    images = np.stack(
        [example.unpack().image for example in select_evenly(train, _CHECKED_FRAME_COUNT)]
    )
    initial = OnnxWeights(job.initial_model / WEIGHTS_NAME) if job.initial_model else None
    inherited = initial.get_probe_weights() if initial else {}
    # Fitting the probes takes several times as long at full precision.
    device_model = copy.deepcopy(model).to(trainer.accelerator.device)
    avoid_slow_bfloat16(device_model, trainer.accelerator)
    with trainer.accelerator.autocast():
        probe_weights = fit_probes(device_model, train, val, inherited, job.progress)
    scenes = []
    if OUTSIDE_OFFSET in probe_weights:  # the network has a scene head
        scenes = _select_scene_outputs(
            job, initial.output_names if initial and "outside.weight" not in inherited else []
        )
    has_types = any(recipe.data.has_types(sample.dataset) for sample in job.splits.train)
    try:
        result = export_onnx(
            model, create_probe_layers(probe_weights), images, path, has_types, scenes
        )
        if recipe.export.quantise:
            quantise_linear_layers(path)
    except Exception as error:  # a user's network can fail to export in any way
        raise ModelError(
            f"the export to ONNX failed: {format_error(error)}\nThe weights are safe in "
            f"{job.workspace}; fix the network and run the same command again."
        ) from error
    return result


def _select_scene_outputs(job: TrainingJob, inherited: Sequence[str]) -> list[str]:
    """Return the scenes that had positive examples, or that the initial model had learnt."""
    samples, data = job.splits.trained, job.recipe.data
    labels = (get_frame_labels(sample, data) for sample in samples)
    learnt: set[str] = {name for frame in labels for name, value in frame.items() if value}
    if data.synthetic_outside:
        learnt.add("outside")
    if len(samples) < _MIN_OUTSIDE_FRAME_COUNT:
        learnt.discard("outside")
    return [name for name in SCENES if name in learnt or name in inherited]


def _create_card(job: TrainingJob, trainer: Trainer, result: ExportResult) -> Card:
    recipe, state = job.recipe, trainer.state
    initial, teacher = (
        read_card(path) if path else None for path in (job.initial_model, job.teacher)
    )
    parents = [card for card in (initial, teacher) if card]
    data = _list_data_uses(job.splits, parents)
    terms = [NOT_A_DEVICE, *(term for card in parents for term in card.terms)]
    terms += [RESEARCH_ONLY] * any(use.credit for use in data)
    return Card(
        name=recipe.model_name,
        description=recipe.description,
        parameters=count_parameters(trainer.ema_model),
        preprocessing=Preprocessing.model_validate(recipe.input.model_dump()),
        outline=recipe.export.outline,
        steady=recipe.export.steady,
        has_memory=result.has_memory,
        boxes=recipe.boxes,
        threshold=0.5,
        data=data,
        seed=recipe.seed,
        training=Training(
            steps=state.step,
            images=trainer.image_count,
            minutes=round(state.seconds / 60, 1),
            hardware=describe_hardware(trainer.accelerator, job.thread_count),
            largest_export_difference=float(f"{result.max_difference:.2g}"),
            started_from=initial.name if initial else None,
            teacher=teacher.name if teacher else None,
            validation_curve=[ValidationPoint(**point) for point in state.history],
        ),
        earlier_training=[
            training
            for card in filter(None, [initial, *map(read_card, job.feature_teachers)])
            for training in filter(None, [*card.earlier_training, card.training])
        ],
        terms=list(dict.fromkeys(terms)),
        recipe=recipe.model_dump(mode="json", exclude_none=True),
    )


def _list_data_uses(splits: Splits, parents: Sequence[Card]) -> list[DataUse]:
    """Return this run's frame counts by dataset and split, after those of its parent models."""
    uses = [use for card in parents for use in card.data]
    for split, samples in vars(splits).items():
        for dataset, frame_count in Counter(sample.dataset for sample in samples).items():
            credits = (
                credit for pattern, credit in _CREDITS.items() if re.search(pattern, dataset, re.I)
            )
            uses.append(
                DataUse(
                    dataset=dataset, split=split, frames=frame_count, credit=next(credits, None)
                )
            )
    return list({use.model_dump_json(): use for use in uses}.values())


def _calibrate_and_score(job: TrainingJob, directory: Path, card: Card) -> Card:
    """Return `card` with the calibration, threshold and validation scores of its weights."""
    samples, data, export = (
        job.splits.val + job.splits.scene_val,
        job.recipe.data,
        job.recipe.export,
    )
    model, val_count = job.load_model(directory, card), len(job.splits.val)
    records = validation.predict_samples(
        model, samples, job.reader, job.thread_count, job.progress, data.has_types
    )
    card.type_calibration = calibration.fit_type_calibration(records)
    if export.threshold is None and not card.boxes and not card.members:
        card.calibration = calibration.fit_calibration(records[:val_count])
        records = [calibration.calibrate_record(record, card.calibration) for record in records]
    masked, labels = records[:val_count], [get_frame_labels(sample, data) for sample in samples]
    card.threshold = validation.choose_threshold(masked, export, card.threshold)
    card.scores = validation.score_datasets(masked, card.threshold)
    card.scene_scores = validation.score_scenes(records, labels)
    card.reliability = calibration.compute_reliability(masked)
    caveats = calibration.describe_label_caveats(job.splits.val)
    caveats += ["It gives boxes, so its Dice is that of filled boxes."] * bool(card.boxes)
    card.known_failures = caveats + calibration.describe_failures(masked, card.threshold)
    scores = [
        record.top_score
        for record, frame in zip(records, labels, strict=True)
        if frame.get("polyp")
    ]
    if miss_count := sum(score < card.threshold for score in scores):
        card.known_failures.append(
            f"Marks nothing in {miss_count} of {len(scores)} frames whose class is polyp."
        )
    for caveat in caveats:
        job.progress.note(caveat)
    return card
