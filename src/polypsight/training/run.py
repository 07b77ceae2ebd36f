"""One training run, from datasets on disk to a model directory."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import torch

from polypsight.core.errors import OutputError, RecipeError
from polypsight.core.execution import Progress, count_usable_cpus, disable_malloc_trimming
from polypsight.datasets.manifest import write_manifest
from polypsight.formats.card import (
    CARD_NAME,
    WEIGHTS_NAME,
    Card,
    compute_model_fingerprint,
    read_card,
    resolve_model_directory,
)
from polypsight.formats.documents import write_document
from polypsight.formats.recipe import Recipe
from polypsight.inference.loading import load_model, select_device
from polypsight.media.filesystem import list_directory
from polypsight.networks.onnx_weights import OnnxWeights, load_export_wrapper
from polypsight.networks.wrapper import NetworkWrapper
from polypsight.training.accelerator import create_accelerator, is_main_process, run_on_main_process
from polypsight.training.augmentation import check_augmentations
from polypsight.training.dataset import BatchDataset
from polypsight.training.distillation import load_online_teacher
from polypsight.training.examples import (
    STORAGE_SCALE,
    OfflineTeacher,
    SampleReader,
    prepare_examples,
)
from polypsight.training.model_export import (
    WORKSPACE_NAME,
    TrainingJob,
    write_ensemble_directory,
    write_model_directory,
)
from polypsight.training.options import TrainingOptions
from polypsight.training.plan import (
    PLAN_NAME,
    Plan,
    compute_samples_fingerprint,
    fit_to_budget,
    load_plan,
)
from polypsight.training.sampling import (
    compute_sampling_weights,
    find_previous_frames,
    subsample_sequences,
)
from polypsight.training.splits import Splits, apply_dataset_statistics, load_splits, remove_fold
from polypsight.training.synthetic import create_synthetic_examples
from polypsight.training.trainer import CHECKPOINT_NAME, STABLE_CHECKPOINT_NAME, Trainer
from polypsight.training.validation import predict_samples, score_datasets, validate_network

_PARENT_MODELS_NAME = "models"


def train(
    datasets: Sequence[str | os.PathLike[str]] | Splits,
    output: str | os.PathLike[str],
    options: TrainingOptions | None = None,
    progress: Progress | None = None,
) -> Card:
    """Train into the directory `output`, or resume the run there, and return the model's card.

    `datasets` holds dataset paths, or the exact frames to use.
    """
    start_time = time.monotonic()
    options, output = options or TrainingOptions(), Path(output)
    progress = progress if progress and is_main_process() else Progress()
    recipe = options.resolve_recipe()
    create_accelerator(options.device, False)  # joins any other processes
    for stage in (recipe, *map(recipe.get_model_recipe, recipe.models)):
        check_augmentations(stage)
    _check_output_directory(output, recipe)
    if not isinstance(datasets, Splits):
        datasets = _load_and_record_splits(
            [*map(Path, datasets)], recipe, output, options, progress
        )
    parents = _train_parent_models(recipe, datasets, output, options, progress)
    job = _create_job(recipe, datasets, parents, output, options, progress)
    if recipe.get_models_with_role("member"):
        return run_on_main_process(lambda: write_ensemble_directory(job, parents))
    return _train_network(
        job, options.scale_budget(recipe, 1), time.monotonic() if parents else start_time
    )


def _check_output_directory(output: Path, recipe: Recipe) -> None:
    is_resumable = (
        output / WORKSPACE_NAME / (_PARENT_MODELS_NAME if recipe.models else PLAN_NAME)
    ).exists()
    if (
        output.exists()
        and not is_resumable
        and any(entry.name != WORKSPACE_NAME for entry in list_directory(output))
    ):
        raise OutputError(f"{output}: already holds other files; choose a new or empty directory")


def _has_progress(output: Path) -> bool:
    return (output / WORKSPACE_NAME / CHECKPOINT_NAME).exists() or (output / CARD_NAME).exists()


def _load_and_record_splits(
    datasets: Sequence[Path],
    recipe: Recipe,
    output: Path,
    options: TrainingOptions,
    progress: Progress,
) -> Splits:
    splits, test = load_splits(datasets, options.unlabelled, options.scenes, recipe, progress)
    path = output / WORKSPACE_NAME / "test.csv"
    # A run that is under way has its list, and one with other data must not replace it.
    if test and is_main_process() and not (path.exists() and _has_progress(output)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_manifest(path, [replace(sample, split="test") for sample in test])
        progress.note(
            f"Setting {len(test)} frames aside. Score on them with: "
            f"polypsight benchmark {path} --model {output}"
        )
    return splits


def _train_parent_models(
    recipe: Recipe, splits: Splits, output: Path, options: TrainingOptions, progress: Progress
) -> dict[str, Path]:
    """Train a recipe's teachers or members, each as a run of its own in the workspace."""
    directories = {
        name: output / WORKSPACE_NAME / _PARENT_MODELS_NAME / name for name in recipe.models
    }
    for number, (name, directory) in enumerate(directories.items(), 1):
        progress.note(
            f"Training {name}, {number} of the recipe's {len(directories)} earlier models."
        )
        parent_options = replace(
            options.scale_budget(recipe, recipe.models[name].share),
            recipe=recipe.get_model_recipe(name),
            seed=recipe.seed + number,
            teacher=None,
            unlabelled=(),
        )
        # A finished parent keeps its length, or the final model's checkpoint would not match it.
        if not (_has_progress(output) and (directory / CARD_NAME).exists()):
            train(replace(splits, unlabelled=[]), directory, parent_options, progress)
    return directories


def _create_job(
    recipe: Recipe,
    splits: Splits,
    parents: dict[str, Path],
    output: Path,
    options: TrainingOptions,
    progress: Progress,
) -> TrainingJob:
    initial, teacher = (
        resolve_model_directory(model) if model else None
        for model in (options.start, options.teacher)
    )
    for name in recipe.get_models_with_role("start"):
        initial = parents[name]
    for name in recipe.get_models_with_role("labeller"):
        teacher = parents[name] if splits.unlabelled or recipe.data.teacher_online else None
        if not teacher:
            progress.note(
                "No --unlabelled frames were given, so the semi-supervised step is skipped."
            )
    if options.teacher and teacher and read_card(teacher).boxes:
        raise RecipeError(f"{options.teacher}: gives boxes, and a teacher must give outlines")
    if not teacher:
        splits = replace(splits, unlabelled=[])
    recipe = apply_dataset_statistics(recipe, splits.train)
    splits = remove_fold(splits, recipe.data, progress)
    segmenter = teacher or initial
    return TrainingJob(
        recipe,
        splits,
        SampleReader(splits.train + splits.val, load_model(segmenter) if segmenter else None),
        initial,
        teacher,
        tuple(parents[name] for name in recipe.get_models_with_role("teacher")),
        output,
        options.threads or count_usable_cpus(),
        select_device(options.device),
        progress,
    )


def _train_network(job: TrainingJob, options: TrainingOptions, start_time: float) -> Card:
    """Train or resume one network. A budget in minutes counts from the monotonic `start_time`."""
    output = job.output_directory
    requested = Plan(
        recipe=job.recipe,
        data=compute_samples_fingerprint(job.splits.trained, job.splits.val + job.splits.scene_val),
        start=compute_model_fingerprint(job.initial_model) if job.initial_model else None,
        teacher=compute_model_fingerprint(job.teacher) if job.teacher else None,
        minutes=options.minutes,
        steps=options.steps or 0,
        validations=job.recipe.schedule.validations,
    )
    plan = load_plan(job.workspace, requested, _has_progress(output))
    is_resized = plan and plan.decay_start is not None and options.steps not in (None, plan.steps)
    if plan and not is_resized and _is_finished(output, plan):
        job.progress.note(f"{output} is already trained; choose another directory to train again.")
        return read_card(output)
    trainer = _create_trainer(job)
    if plan and is_resized:
        _change_length(job, trainer, plan, requested.steps)
    if plan:
        job.progress.note(f"Resuming at step {trainer.state.step} of {plan.steps}.")
    if plan is None or (trainer.state.step < plan.steps and not trainer.should_stop_early):
        _run_plan(job, trainer, plan or requested, start_time)
    return run_on_main_process(lambda: write_model_directory(job, trainer))


def _is_finished(output: Path, plan: Plan) -> bool:
    """Return whether the card is that of `plan`, not that of the run before its length changed."""
    if not (output / CARD_NAME).exists():
        return False
    training = read_card(output).training
    return plan.initial_steps == 0 or (training is not None and training.steps == plan.steps)


def _change_length(job: TrainingJob, trainer: Trainer, plan: Plan, step_count: int) -> None:
    """Plan for `step_count` steps, from the last checkpoint at the constant learning rate."""
    if trainer.state.step > (plan.decay_start or 0):
        trainer.roll_back(job.workspace / STABLE_CHECKPOINT_NAME)
    if step_count <= trainer.state.step:
        raise OutputError(
            f"{job.output_directory}: the run has taken {trainer.state.step} steps at the constant "
            f"learning rate, so --steps must be above that, not {step_count}"
        )
    plan.set_length(step_count, trainer.state.step)
    trainer.accelerator.wait_for_everyone()  # each process must have read the old checkpoint
    run_on_main_process(lambda: trainer.save_checkpoint(job.workspace / CHECKPOINT_NAME))
    run_on_main_process(lambda: write_document(job.workspace / PLAN_NAME, plan))


def _create_trainer(job: TrainingJob) -> Trainer:
    recipe, checkpoint = job.recipe, job.workspace / CHECKPOINT_NAME
    torch.set_num_threads(job.thread_count)
    cv2.setNumThreads(1)
    disable_malloc_trimming()
    accelerator = create_accelerator(job.device, recipe.schedule.precision == "auto")
    torch.manual_seed(recipe.seed)
    # A recipe's own `start` model may lack parts of the network, which then need pretraining.
    is_fine_tuning = job.initial_model and not recipe.models
    model = NetworkWrapper(recipe, pretrained=not (is_fine_tuning or checkpoint.exists()))
    if job.initial_model:
        OnnxWeights(job.initial_model / WEIGHTS_NAME).load_into(model)
    teachers = [load_export_wrapper(directory).segmenter for directory in job.feature_teachers]
    online_teacher = (
        load_online_teacher(job.teacher) if job.teacher and recipe.data.teacher_online else None
    )
    trainer = Trainer(recipe, model, accelerator, teachers, online_teacher)
    if checkpoint.exists():
        trainer.load_checkpoint(checkpoint)
    return trainer


def _create_dataset(job: TrainingJob, trainer: Trainer) -> BatchDataset:
    recipe, samples, teacher = job.recipe, job.splits.trained, None
    if job.teacher and not recipe.data.teacher_online:
        teacher = OfflineTeacher(job.load_model(job.teacher), job.workspace / "teacher")
    size = round(STORAGE_SCALE * recipe.input.side)
    examples = prepare_examples(
        samples, job.reader, recipe, size, job.thread_count, job.progress, teacher
    )
    weights = compute_sampling_weights(samples, recipe.data)
    synthetic, synthetic_weights = create_synthetic_examples(recipe, size, sum(weights))
    previous = [*find_previous_frames(samples), *range(len(samples), len(samples) + len(synthetic))]
    process = trainer.accelerator.process_index, trainer.accelerator.num_processes
    return BatchDataset(
        examples + synthetic, weights + synthetic_weights, recipe, 1, previous, *process
    )


def _run_plan(job: TrainingJob, trainer: Trainer, plan: Plan, start_time: float) -> None:
    recipe, progress, dataset = job.recipe, job.progress, _create_dataset(job, trainer)
    val = subsample_sequences(job.splits.val, recipe.data.sequence_cap) + job.splits.scene_val
    validate = partial(
        validate_network,
        examples=prepare_examples(
            val, job.reader, recipe, recipe.input.side, job.thread_count, progress
        ),
        datasets=[sample.dataset for sample in val],
        recipe=recipe,
        accelerator=trainer.accelerator,
    )
    if job.initial_model and not recipe.models and trainer.state.step == 0 and is_main_process():
        initial = job.load_model(job.initial_model)
        records = predict_samples(initial, job.splits.val, job.reader, job.thread_count, progress)
        for score in score_datasets(records, initial.card.threshold):
            progress.note(f"Before training: {score.format_summary()}")
    # On a CPU the cores are better spent on the network than on loader processes.
    worker_count = 0 if trainer.accelerator.device.type == "cpu" else job.thread_count - 1
    if not plan.steps and plan.minutes:
        seconds = max(60 * plan.minutes - (time.monotonic() - start_time), 30 * plan.minutes)
        budget = fit_to_budget(trainer, dataset, seconds, len(val), worker_count)
        plan.steps, plan.validations = run_on_main_process(lambda: budget)
    if not plan.initial_steps:
        plan.set_length(plan.steps or math.ceil(recipe.schedule.epochs * dataset.steps_per_epoch))
    dataset.step_count = plan.steps
    trainer.set_schedule(plan.steps, dataset.steps_per_epoch, plan.initial_steps, plan.decay_start)
    job.workspace.mkdir(parents=True, exist_ok=True)
    run_on_main_process(lambda: write_document(job.workspace / PLAN_NAME, plan))
    trainer.run_training(dataset, validate, plan.validations, job.workspace, worker_count, progress)
