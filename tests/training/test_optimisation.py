import numpy as np
import pytest
import timm
import torch
from torch import nn

from polypsight.formats.recipe import Optimiser, load_recipe
from polypsight.training.optimisation import create_optimiser, create_scheduler


def compute_rate_factors(recipe_name, step_count, **schedule):
    recipe = load_recipe(recipe_name)
    optimiser = create_optimiser(
        Optimiser(learning_rate=recipe.optimiser.learning_rate), nn.Linear(1, 1), nn.Module()
    )
    scheduler, factors = create_scheduler(optimiser, recipe, step_count, **schedule), []
    for step in range(step_count):
        scheduler.step_update(step)
        factors.append(optimiser.param_groups[0]["lr"] / recipe.optimiser.learning_rate)
    return factors


def test_warm_restarts_follow_the_papers_cycles():
    factors = compute_rate_factors("resunetpp", 200, steps_per_epoch=8)
    starts = [0, *np.flatnonzero(np.diff(factors) > 0) + 1]
    assert starts == [0, 40, 100, 190]
    assert [factors[step] for step in starts] == pytest.approx([1, 0.9, 0.81, 0.729])
    assert factors[20] == pytest.approx((1 + 1e-4) / 2)


def test_the_learning_rate_is_constant_between_the_warm_up_and_the_decay():
    factors = compute_rate_factors("fast", 1000, initial_steps=100, decay_start=800)
    assert factors[:3] == pytest.approx([1 / 3, 2 / 3, 1]) and set(factors[2:801]) == {1}
    assert factors[850] == pytest.approx(0.505) and factors[-1] < 0.02


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "pvt_v2_b0",
        "convnext_atto",
        "mobilenetv4_conv_small",
        "vit_small_patch14_dinov2",
    ],
)
def test_layer_decay_lowers_the_rates_of_early_layers_in_any_encoder(name):
    network = nn.Module()
    with torch.device("meta"):
        network.encoder = timm.create_model(
            name, features_only=not name.startswith("vit"), num_classes=0
        )
        network.head = nn.Linear(1, 1)
    optimiser = create_optimiser(Optimiser(encoder_rate=0.5, block_decay=0.7), network, nn.Module())
    groups = {parameter: group for group in optimiser.param_groups for parameter in group["params"]}
    scales = [groups[parameter]["lr_scale"] for parameter in network.encoder.parameters()]
    assert len(groups) == len(list(network.parameters()))
    assert scales[-1] == pytest.approx(0.5) and scales[0] < 0.5 * 0.7**2
    assert groups[network.head.weight].get("lr_scale", 1) == 1
    assert (
        groups[network.head.weight]["weight_decay"],
        groups[network.head.bias]["weight_decay"],
    ) == (0.01, 0)
