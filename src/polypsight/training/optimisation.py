"""A recipe's optimiser, with layer-wise learning-rate decay, and its learning-rate scheduler."""

import math
import sys
from typing import Any

from timm.optim import (  # type: ignore[attr-defined]
    param_groups_layer_decay,
    param_groups_weight_decay,
)
from timm.scheduler.cosine_lr import CosineLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import nn
from torch.optim import Optimizer

from polypsight.formats.recipe import Optimiser, Recipe
from polypsight.networks.registry import build_component

OPTIMISERS = {
    "adamw": "torch.optim:AdamW",
    "adam": "torch.optim:Adam",
    "nadam": "torch.optim:NAdam",
    "sgd": "torch.optim:SGD",
}


def create_optimiser(settings: Optimiser, network: nn.Module, objective: nn.Module) -> Optimizer:
    """Return the optimiser for the parameters of `network` and `objective`.

    Each group's `lr_scale` multiplies the scheduled rate. Biases and norms get no weight decay.
    """
    groups: list[dict[str, Any]] = []
    if isinstance(encoder := getattr(network, "encoder", None), nn.Module):
        if settings.block_decay < 1 and not hasattr(encoder, "group_matcher"):
            # timm then groups weights by their order, but only if it knows the classifier's name.
            encoder = nn.Sequential(encoder)
            vars(encoder)["pretrained_cfg"] = {"classifier": "head"}
        if settings.block_decay < 1:
            groups = param_groups_layer_decay(
                encoder, settings.weight_decay, layer_decay=settings.block_decay
            )
        else:
            groups = param_groups_weight_decay(encoder, settings.weight_decay)
        # timm reserves the full rate for a classifier, which an encoder lacks.
        top_scale = max((group.setdefault("lr_scale", 1.0) for group in groups), default=1.0)
        for group in groups:
            group["lr_scale"] *= settings.encoder_rate / top_scale
    grouped = {parameter for group in groups for parameter in group["params"]}
    parameters = (*network.parameters(), *objective.parameters())
    remaining = nn.ParameterList(parameter for parameter in parameters if parameter not in grouped)
    groups += param_groups_weight_decay(remaining, settings.weight_decay)
    options = settings.options | {
        "params": [group | {"lr": settings.learning_rate} for group in groups]
    }
    optimiser: Optimizer = build_component("optimiser", settings.name, OPTIMISERS, options)
    return optimiser


class ConstantDecayScheduler(Scheduler):
    """Linear warm-up, a constant rate until step `decay_start`, then a 1 - sqrt decay."""

    def __init__(
        self,
        optimiser: Optimizer,
        warmup_steps: float,
        decay_start: int,
        step_count: int,
        min_ratio: float,
    ) -> None:
        super().__init__(optimiser, "lr", t_in_epochs=False)
        self.warmup_steps, self.min_ratio = max(warmup_steps, 1), min_ratio
        self.decay_start, self.decay_steps = decay_start, max(step_count - decay_start, 1)

    def _get_lr(self, t: int) -> list[float]:
        progress = max(t - self.decay_start, 0) / self.decay_steps
        factor = min((t + 1) / self.warmup_steps, 1) * (
            1 - (1 - self.min_ratio) * math.sqrt(progress)
        )
        return [rate * factor for rate in self.base_values]


def create_scheduler(
    optimiser: Optimizer,
    recipe: Recipe,
    step_count: int,
    steps_per_epoch: float = 1,
    initial_steps: int = 0,
    decay_start: int | None = None,
) -> Scheduler:
    """Return a constant schedule if `decay_start` is given, or else a cosine one with any restarts.

    The warm-up is a fraction of `initial_steps`, which defaults to `step_count`.
    """
    schedule, peak_rate = recipe.schedule, recipe.optimiser.learning_rate
    warmup_steps = schedule.warm_up * (initial_steps or step_count)
    if decay_start is not None:
        return ConstantDecayScheduler(
            optimiser, warmup_steps, decay_start, step_count, schedule.final_rate
        )
    return CosineLRScheduler(
        optimiser,
        t_initial=max(
            round(schedule.restart_epochs * steps_per_epoch or step_count), 2
        ),  # timm warns of 1
        lr_min=schedule.final_rate * peak_rate,
        cycle_mul=schedule.restart_growth,
        cycle_decay=schedule.restart_decay,
        cycle_limit=sys.maxsize,
        warmup_t=int(warmup_steps),
        warmup_lr_init=peak_rate / max(warmup_steps, 1),
        t_in_epochs=False,
    )
