"""The one training loop, and the state that lets it resume exactly after a kill."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from timm.utils.model_ema import ModelEmaV3
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from polypsight.core.errors import OutputError, PolypsightError, RecipeError, format_error
from polypsight.core.execution import Progress
from polypsight.formats.recipe import Recipe
from polypsight.media.filesystem import write_atomically
from polypsight.networks.layers import Outputs
from polypsight.networks.wrapper import NetworkWrapper
from polypsight.training.accelerator import (
    avoid_slow_bfloat16,
    is_main_process,
    run_on_main_process,
)
from polypsight.training.dataset import Batch, BatchDataset
from polypsight.training.distillation import OnlineTeacher
from polypsight.training.losses import Objective
from polypsight.training.optimisation import create_optimiser, create_scheduler

CHECKPOINT_NAME = "checkpoint.pt"
STABLE_CHECKPOINT_NAME = "before-decay.pt"  # where a longer run continues from
_CHECKPOINT_VERSION = 2
_MAX_SAVING_FRACTION = 0.01  # of the wall-clock time
_MIN_SAVE_INTERVAL = 5.0  # seconds

Validator = Callable[[NetworkWrapper], tuple[float, dict[str, float]]]  # score, and metrics to log


@dataclass
class TrainingState:
    """The progress of a run, beside its weights and optimiser."""

    step: int = 0
    seconds: float = 0.0
    best_score: float = -math.inf
    best_step: int = 0
    stale_epochs: int = 0  # between the best validation and the latest
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)  # of `ValidationPoint` fields


class Trainer:
    """Trains `model` by `recipe`, keeping its EMA and the EMA weights that validate best.

    `teachers` supply the `distil` loss's outputs, and `online_teacher` supplies soft targets.
    Call `set_schedule` before the first step.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: NetworkWrapper,
        accelerator: Accelerator,
        teachers: Sequence[NetworkWrapper] = (),
        online_teacher: OnlineTeacher | None = None,
    ) -> None:
        self.recipe, self.accelerator, self.state = recipe, accelerator, TrainingState()
        self.model = model.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._ema = ModelEmaV3(self.model)
        self.ema_model: NetworkWrapper = self._ema.module
        avoid_slow_bfloat16(self.model, accelerator)
        self.teachers = [teacher.to(accelerator.device).eval() for teacher in teachers]
        self.online_teacher = online_teacher and online_teacher.to(accelerator.device)
        self.objective = Objective(recipe.losses).to(accelerator.device)
        optimiser = create_optimiser(recipe.optimiser, self.model.network, self.objective)
        self._prepared_model, self.optimiser = accelerator.prepare(self.model.train(), optimiser)

    def set_schedule(
        self,
        step_count: int,
        steps_per_epoch: float = 1,
        initial_steps: int = 0,
        decay_start: int | None = None,
    ) -> None:
        """Plan for `step_count` steps.

        The warm-up, the EMA window and the teacher's start are fractions of `initial_steps`, the
        first planned length, so that they do not change when a run is continued.
        """
        self._steps_per_epoch, self._decay_start = steps_per_epoch, decay_start
        self._initial_steps = initial_steps or step_count
        self._scheduler = create_scheduler(
            self.optimiser, self.recipe, step_count, steps_per_epoch, initial_steps, decay_start
        )

    @property
    def image_count(self) -> int:
        """The number of augmented frames trained on so far, by all processes."""
        schedule = self.recipe.schedule
        return int(
            self.state.step * schedule.batch * schedule.frames * self.accelerator.num_processes
        )

    @property
    def should_stop_early(self) -> bool:
        """Whether the validation score has not risen for `schedule.patience` epochs."""
        return 0 < self.recipe.schedule.patience <= self.state.stale_epochs

    def run_training(
        self,
        dataset: BatchDataset,
        validate: Validator,
        validation_count: int,
        directory: Path,
        worker_count: int,
        progress: Progress,
    ) -> None:
        """Train to the dataset's last step, writing checkpoints and logs into `directory`."""
        state, validation_steps = self.state, _get_validation_steps(dataset, validation_count)
        progress.start("Training", len(dataset), state.step)
        last_time = time.monotonic()
        next_save_time = last_time + _MIN_SAVE_INTERVAL
        log_directory = directory / "tensorboard" / f"process-{dataset.rank}"
        with SummaryWriter(log_directory, purge_step=state.step + 1) as log:
            for batch in dataset.create_loader(state.step, worker_count):
                if state.step == self._decay_start and is_main_process():
                    self.save_checkpoint(directory / STABLE_CHECKPOINT_NAME)
                loss = self.train_step(batch)
                learning_rate = max(group["lr"] for group in self.optimiser.param_groups)
                log.add_scalar("train/loss", loss, state.step)
                log.add_scalar("train/learning_rate", learning_rate, state.step)
                progress.advance(f"loss {loss:.3f}")
                if state.step in validation_steps:
                    metrics = self.validation_step(validate)
                    log.add_scalar("train/images", self.image_count, state.step)
                    for name, value in metrics.items():
                        log.add_scalar(f"val_{name}", value, state.step)
                    summary = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
                    progress.note(f"Step {state.step} of {len(dataset)}, validation: {summary}")
                now = time.monotonic()
                state.seconds, last_time = state.seconds + now - last_time, now
                if is_main_process() and (now >= next_save_time or state.step in validation_steps):
                    self.save_checkpoint(directory / CHECKPOINT_NAME)
                    log.flush()
                    save_seconds = time.monotonic() - now
                    next_save_time = now + max(
                        _MIN_SAVE_INTERVAL, save_seconds / _MAX_SAVING_FRACTION
                    )
                if self.should_stop_early:
                    progress.note(f"Stopping early: no better score since step {state.best_step}.")
                    return

    def train_step(self, batch: Batch) -> float:
        """Take one optimiser step on `batch`, update the EMA, and return the loss."""
        state, schedule = self.state, self.recipe.schedule
        torch.manual_seed((self.recipe.seed * 1_000_003 + state.step) % 2**63)  # for dropout
        self._scheduler.step_update(state.step)
        self.optimiser.zero_grad()
        loss = self._compute_loss(
            Batch(*(tensor.to(self.accelerator.device, non_blocking=True) for tensor in batch))
        )
        self.accelerator.backward(loss)
        for parameter in self.objective.parameters():  # outside the model, so not yet averaged
            if parameter.grad is not None:
                parameter.grad = self.accelerator.reduce(parameter.grad, "mean")
        if not math.isfinite(value := loss.item()):
            raise PolypsightError(
                f"the loss is {value} at step {state.step}; lower the learning rate"
            )
        self.accelerator.clip_grad_norm_(self._prepared_model.parameters(), schedule.clip)
        self.optimiser.step()
        state.step += 1
        self._ema.decay = 1 - 1 / max(
            1, min(schedule.averaging * self._initial_steps, state.step / 4)
        )
        self._ema.update(self.model)
        return value

    def validation_step(self, validate: Validator) -> dict[str, float]:
        """Validate the EMA model, keep its weights if they are the best, and return the metrics."""
        state = self.state
        score, metrics = run_on_main_process(lambda: validate(self.ema_model))
        rounded = {name: round(value, 4) for name, value in metrics.items()}
        state.history.append(
            {"images": self.image_count, "score": round(score, 4), "metrics": rounded}
        )
        if score > state.best_score:
            state.best_step = state.step
        state.stale_epochs = round((state.step - state.best_step) / self._steps_per_epoch)
        if score >= state.best_score:
            weights = self.ema_model.network.state_dict()
            state.best_score = score
            state.best_weights = {name: value.cpu().clone() for name, value in weights.items()}
        return metrics

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Undo the steps that are taken inside the context."""
        checkpoint = copy.deepcopy(self._get_checkpoint())
        yield
        self._set_checkpoint(checkpoint)

    def save_checkpoint(self, path: Path) -> None:
        """Write everything that the next step depends on."""
        with write_atomically(path) as temporary_path:
            torch.save(self._get_checkpoint(), temporary_path)

    def load_checkpoint(self, path: Path) -> None:
        """Resume from `save_checkpoint`. Only tensors and plain values are read from `path`."""
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint.get("format_version") != _CHECKPOINT_VERSION:
            raise OutputError(
                f"{path}: another release wrote this checkpoint; choose another directory"
            )
        self._set_checkpoint(checkpoint)

    def roll_back(self, path: Path) -> None:
        """Load an earlier checkpoint, but keep the best weights, the history and the time."""
        latest = self.state
        self.load_checkpoint(path)
        self.state = replace(latest, step=self.state.step)

    def _compute_loss(self, batch: Batch) -> Tensor:
        try:
            outputs = self._prepared_model(batch.images, boxes=batch.boxes)
            return torch.as_tensor(
                self.objective(outputs | self._run_teachers(batch.images), batch)
            )
        except KeyError as error:
            raise RecipeError(f"the losses need an output {error} from the network") from error
        except (RuntimeError, ValueError, TypeError) as error:
            raise RecipeError(f"the network or a loss failed: {format_error(error)}") from error

    @torch.no_grad()
    def _run_teachers(self, images: Tensor) -> Outputs:
        """Return the online teacher's outputs, and the others' concatenated as `taught_NAME`."""
        outputs: Outputs = {}
        with self.accelerator.autocast():
            if (
                self.online_teacher
                and self.state.step >= self.recipe.data.teacher_start * self._initial_steps
            ):
                outputs |= self.online_teacher(images)
            if by_teacher := [teacher(images) for teacher in self.teachers]:
                for name in by_teacher[0]:
                    outputs[f"taught_{name}"] = torch.cat([output[name] for output in by_teacher])
                outputs["image"] = images.permute(0, 3, 1, 2) / 255
        return outputs

    def _get_components(self) -> dict[str, Any]:
        components = {"model": self.model, "ema_model": self.ema_model, "optimiser": self.optimiser}
        components |= {"objective": self.objective, "scaler": self.accelerator.scaler}
        return {name: component for name, component in components.items() if component is not None}

    def _get_checkpoint(self) -> dict[str, Any]:
        states = {
            name: component.state_dict() for name, component in self._get_components().items()
        }
        return states | {"format_version": _CHECKPOINT_VERSION, "state": vars(self.state)}

    def _set_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, component in self._get_components().items():
            component.load_state_dict(checkpoint[name])
        self.state = TrainingState(**checkpoint["state"])


def _get_validation_steps(dataset: BatchDataset, validation_count: int) -> set[int]:
    step_count = len(dataset)
    if dataset.recipe.schedule.patience:
        epochs = range(1, math.ceil(step_count / dataset.steps_per_epoch))
        return {math.ceil(epoch * dataset.steps_per_epoch) for epoch in epochs} | {step_count}
    # Later weights are likelier to win, so the first half of the run is validated less often.
    fractions = (index / validation_count for index in range(1, validation_count + 1))
    return {math.ceil(step_count * fraction**0.6) for fraction in fractions}
