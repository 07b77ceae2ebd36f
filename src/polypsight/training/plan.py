"""A run's inputs and length. They are saved once, so that a resumed run is the same run."""

import hashlib
import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median

from pydantic import BaseModel

from polypsight.core.errors import OutputError
from polypsight.datasets.sample import Sample
from polypsight.formats.documents import read_versioned_document
from polypsight.formats.recipe import Recipe
from polypsight.training.dataset import BatchDataset
from polypsight.training.trainer import Trainer

PLAN_NAME = "plan.json"
PLAN_VERSION = 1
_IGNORED_FIELDS = {"recipe": {"description", "parameters"}}
_INPUT_NAMES = {"recipe": "recipe", "data": "data", "start": "--from", "teacher": "--teacher"}
_VALIDATION_FRACTION = 0.12  # of a time budget
_TRIAL_STEP_COUNT = 10**6  # so long a warm-up keeps the timed steps from diverging
_INFERENCE_COST = 0.3  # of a training step, for each image


class Plan(BaseModel):
    """The contents of `plan.json`."""

    format_version: int = PLAN_VERSION
    recipe: Recipe
    data: str  # fingerprint of the frames and their splits
    start: str | None = None  # fingerprint of the initial model
    teacher: str | None = None
    minutes: float | None = None
    steps: int = 0
    validations: int = 1
    # Set only for a recipe with `schedule.decay`, whose run can be given another length.
    initial_steps: int = 0
    decay_start: int | None = None

    def set_length(self, step_count: int, current_step: int = 0) -> None:
        """Set `steps`. The decay covers the last `schedule.decay` of them, or all that remain."""
        self.steps = step_count
        if (decay := self.recipe.schedule.decay) and not self.recipe.schedule.restart_epochs:
            self.initial_steps = self.initial_steps or step_count
            self.decay_start = max(step_count - math.ceil(decay * step_count), current_step)


def compute_samples_fingerprint(*splits: Sequence[Sample]) -> str:
    """Return a hash that changes when frames are added, removed, resized or change split."""
    digest = hashlib.sha256()
    for split_index, samples in enumerate(splits):
        for sample in samples:
            paths = (path for path in (sample.image, sample.mask) if isinstance(path, Path))
            boxes = [[box.xywh for box in sample.boxes or ()]] if sample.label == "boxes" else []
            sizes = [path.stat().st_size for path in paths]
            digest.update(repr((split_index, sample.path.name, sizes + boxes)).encode())
    return digest.hexdigest()


def load_plan(directory: Path, requested: Plan, has_progress: bool) -> Plan | None:
    """Return the plan in `directory` if its inputs are those of `requested`.

    Raises `OutputError` if they differ and that run `has_progress`, which would be lost.
    """
    if not (directory / PLAN_NAME).exists():
        return None
    plan = read_versioned_document(Plan, directory / PLAN_NAME, PLAN_VERSION, OutputError)
    saved_fields, requested_fields = (
        item.model_dump(exclude=_IGNORED_FIELDS) for item in (plan, requested)
    )
    for key, name in _INPUT_NAMES.items():
        if saved_fields[key] != requested_fields[key]:
            if not has_progress:
                return None
            raise OutputError(
                f"{directory.parent}: holds a run whose {name} differed; choose another directory"
            )
    return plan


def fit_to_budget(
    trainer: Trainer,
    dataset: BatchDataset,
    seconds: float,
    validation_frame_count: int,
    worker_count: int,
) -> tuple[int, int]:
    """Return the numbers of steps and validations that fit in `seconds`, by timing a few steps."""
    schedule = trainer.recipe.schedule
    sizes = schedule.sides or [trainer.recipe.input.side]
    largest, smallest = max(sizes), min(sizes)
    time_step = partial(_time_step, trainer, dataset, worker_count)
    trainer.set_schedule(_TRIAL_STEP_COUNT)
    with trainer.preserve_state():
        time_step(largest)  # the first step is slow, since it allocates memory
        costs = {size: median(time_step(size) for _ in range(3)) for size in {smallest, largest}}
    pixel_cost = (costs[largest] - costs[smallest]) / max(largest**2 - smallest**2, 1)
    step_seconds = fmean(costs[smallest] + pixel_cost * (size**2 - smallest**2) for size in sizes)
    validation_seconds = validation_frame_count * _INFERENCE_COST * costs[largest] / schedule.batch
    affordable_count = int(_VALIDATION_FRACTION * seconds / validation_seconds)
    validation_count = max(1, min(schedule.validations, affordable_count))
    # One more pass over the validation frames scores the exported model.
    remaining = max(seconds - (validation_count + 1) * validation_seconds, seconds / 3)
    return max(1, int(remaining / step_seconds)), validation_count


def _time_step(
    trainer: Trainer, dataset: BatchDataset, worker_count: int, image_size: int
) -> float:
    """Return a step's seconds. Workers load while the network trains, so the slower counts."""
    start_time = time.perf_counter()
    batch = dataset.create_batch(trainer.state.step, image_size)
    loading = time.perf_counter() - start_time
    trainer.train_step(batch)
    total = time.perf_counter() - start_time
    return max(loading / worker_count, total - loading) if worker_count else total
