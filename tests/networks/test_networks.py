"""Every built-in recipe's network passes the same checks."""

import cv2
import numpy as np
import pytest
import torch
from support import compute_mask_dice, render_field_of_view

from polypsight.core.errors import ModelError
from polypsight.formats.card import WEIGHTS_NAME, resolve_model_directory
from polypsight.formats.recipe import Recipe, list_recipe_names, load_recipe
from polypsight.inference.onnx_backend import OnnxBackend
from polypsight.networks.onnx_weights import OnnxWeights
from polypsight.networks.rcnn import RCNNHead
from polypsight.networks.wrapper import NetworkWrapper, count_parameters
from polypsight.training.accelerator import create_accelerator
from polypsight.training.dataset import collate_examples
from polypsight.training.examples import POLYP, Example, PackedExample, find_instances
from polypsight.training.export import export_onnx, quantise_linear_layers
from polypsight.training.trainer import Trainer

STEP_COUNT = 25
FULL_SIZE_RECIPE_NAMES = [
    name for name in list_recipe_names() if f"{name}-small" in list_recipe_names()
]


def load_network_recipes(name):
    """Return the recipe of each network that the recipe `name` trains."""
    recipe = load_recipe(name)
    stage_recipes = [recipe.get_model_recipe(model) for model in recipe.models]
    return stage_recipes if recipe.get_models_with_role("member") else [*stage_recipes, recipe]


def build_meta_model(recipe):
    with torch.device("meta"):
        return NetworkWrapper(recipe, pretrained=False)


# A `-small` recipe builds the same block types, so it is trained instead of the full-size one.
# So do `fast` and `accurate` for their `-release` recipes.
RECIPES_TO_TRAIN = {
    recipe.network.model_dump_json(): recipe
    for name in list_recipe_names()
    for recipe in load_network_recipes(name)
    if name not in FULL_SIZE_RECIPE_NAMES and "-x-" not in recipe.name and "-release" not in name
}


@pytest.mark.parametrize("name", list_recipe_names())
def test_parameter_count_matches_the_recipe(name):
    recipe = load_recipe(name)
    exported_recipes = (
        load_network_recipes(name) if recipe.get_models_with_role("member") else [recipe]
    )
    assert (
        sum(count_parameters(build_meta_model(member)) for member in exported_recipes)
        == recipe.parameters
    )


@pytest.mark.parametrize(
    ("name", "published_count"),
    [("resunetpp", 16_228_001), ("resunet", 8_221_121), ("resunet-mod", 2_058_465)],
)
def test_parameter_count_matches_the_paper(name, published_count):
    assert load_recipe(name).parameters == published_count


@pytest.mark.parametrize("name", FULL_SIZE_RECIPE_NAMES)
def test_a_small_recipe_keeps_every_block_type(name):
    def get_block_types(recipe):
        modules = build_meta_model(recipe).named_modules()
        return {type(module) for path, module in modules if "encoder" not in path}

    def load_distinct_recipes(name):  # stages may train identical networks
        return {
            recipe.network.model_dump_json(): recipe for recipe in load_network_recipes(name)
        }.values()

    for full, small in zip(
        load_distinct_recipes(name), load_distinct_recipes(f"{name}-small"), strict=True
    ):
        assert get_block_types(full) == get_block_types(small)


@pytest.mark.parametrize("name", FULL_SIZE_RECIPE_NAMES)
@torch.no_grad()
def test_a_full_size_network_runs_at_its_image_size(name):
    for recipe in load_network_recipes(name):
        model, image_size, device = build_meta_model(recipe), recipe.input.side, "meta"
        if any(isinstance(module, RCNNHead) for module in model.modules()):
            # Proposal NMS depends on values, which meta tensors lack.
            torch.manual_seed(0)
            model, device = NetworkWrapper(recipe, pretrained=False), "cpu"
        with torch.device(device):
            outputs = model.eval()(torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8))
        if model.is_detector:
            assert outputs["boxes"].shape == (1, 100, 5)
        else:
            mask = outputs["mask"]
            assert mask.shape[:2] == (1, 1) and image_size % mask.shape[2] == 0
        if device == "cpu":
            boxes, scores = outputs["boxes"][0, :, :4], outputs["boxes"][0, :, 4]
            assert 0 <= boxes.min() < boxes.max() <= 1 and (boxes[:, :2] <= boxes[:, 2:]).all()
            assert 0 < scores[0] <= 1 and (scores.diff() <= 0).all()


def draw_batch(image_size):
    """Return one image with a polyp and one without, and their target maps."""
    pairs = [render_field_of_view(index, (image_size, image_size)) for index in (6, 0)]
    targets = [np.dstack([mask, mask, mask * 0]) for _, mask in pairs]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images = np.stack([image for image, _ in pairs])
    return torch.from_numpy(images), torch.from_numpy(np.stack(targets))


def to_batch(images, targets):
    examples = [
        Example(image, target, tuple(find_instances(target[..., POLYP])))
        for image, target in zip(images.numpy(), targets.numpy(), strict=True)
    ]
    frames = [(example, {"outside": False}) for example in examples]
    return collate_examples(frames, [PackedExample.from_example(example) for example in examples])


def test_the_full_size_resunetpp_overfits_a_small_batch():
    recipe, (images, targets) = load_recipe("resunetpp"), draw_batch(32)
    trainer = Trainer(recipe, NetworkWrapper(recipe), create_accelerator("cpu", False))
    trainer.set_schedule(40, steps_per_epoch=8)
    for _ in range(40):
        trainer.train_step(to_batch(images, targets))
    assert (
        compute_mask_dice(trainer.model(images)["mask"][:, 0].detach(), targets[..., 0] > 127) > 0.9
    )


@pytest.fixture(scope="module", params=RECIPES_TO_TRAIN.values(), ids=lambda recipe: recipe.name)
def trained(request):
    """The trainer after `STEP_COUNT` steps on two small images, those images and the losses."""
    config = request.param.model_dump()
    config["input"]["side"] = image_size = 56 if config["network"]["name"] == "dino" else 64
    clip_length = config["schedule"]["frames"] = min(config["schedule"]["frames"], 2)
    recipe = Recipe(**config)
    images, targets = draw_batch(image_size)
    teachers = [
        NetworkWrapper(recipe.get_model_recipe(name), False)
        for name in recipe.get_models_with_role("teacher")
    ]
    trainer = Trainer(
        recipe, NetworkWrapper(recipe, False), create_accelerator("cpu", False), teachers
    )
    clips = images.repeat(clip_length, 1, 1, 1), targets.repeat(clip_length, 1, 1, 1)
    trainer.set_schedule(2 * STEP_COUNT)
    losses = [trainer.train_step(to_batch(*clips)) for _ in range(STEP_COUNT)]
    return trainer, images, losses


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """The ONNX file's path, and its comparison with PyTorch."""
    trainer, images, _ = trained
    path = tmp_path_factory.mktemp("network") / "model.onnx"
    probes = torch.nn.ModuleDict()
    return path, export_onnx(trainer.ema_model, probes, images.numpy(), path, has_types=True)


class TestEveryNetwork:
    def test_loss_decreases(self, trained):
        losses = trained[2]
        assert np.mean(losses[-3:]) < 0.85 * losses[0]

    def test_every_trainable_parameter_has_a_gradient(self, trained):
        parameters = trained[0].model.named_parameters()
        unused_names = [
            name
            for name, parameter in parameters
            if parameter.requires_grad and parameter.grad is None
        ]
        # Backbone blocks after the last output level receive no gradient.
        assert not [name for name in unused_names if "encoder.blocks" not in name]

    def test_onnx_export_matches_pytorch(self, exported):
        assert exported[1].max_difference < 1e-3

    def test_weights_reload_from_the_onnx_export(self, trained, exported, tmp_path):
        trainer, images, _ = trained
        path = tmp_path / "model.onnx"
        path.write_bytes(exported[0].read_bytes())
        if trainer.recipe.export.quantise:
            quantise_linear_layers(path)
            assert path.stat().st_size < exported[0].stat().st_size / 3
            quantised = OnnxBackend(path)(images.numpy())["probability"]
            unquantised = OnnxBackend(exported[0])(images.numpy())["probability"]
            assert quantised == pytest.approx(unquantised, abs=0.03)
        reloaded = NetworkWrapper(trainer.recipe, pretrained=False).eval()
        OnnxWeights(path).load_into(reloaded)
        name = "boxes" if reloaded.is_detector else "mask"
        with torch.no_grad():
            assert torch.allclose(reloaded(images)[name], trainer.ema_model(images)[name], atol=0.1)

    def test_has_a_memory_only_if_trained_on_clips(self, trained, exported):
        trainer, images, _ = trained
        network, (polyp, mucosa) = OnnxBackend(exported[0]), images.numpy()[:, None]
        memory = network(polyp).get("next_memory")
        assert (memory is not None) == (trainer.recipe.schedule.frames > 1)
        name = "boxes" if trainer.model.is_detector else "probability"
        without_memory, with_memory, repeated = (
            network(mucosa),
            network(mucosa, memory),
            network(mucosa),
        )
        assert np.array_equal(without_memory[name], with_memory[name]) == (memory is None)
        assert np.array_equal(without_memory[name], repeated[name])


def test_accurate_weights_load_at_another_image_size():
    config = load_recipe("accurate").model_dump()
    config["input"]["side"] = 224
    model = NetworkWrapper(Recipe.model_validate(config), pretrained=False).eval()
    OnnxWeights(resolve_model_directory("accurate") / WEIGHTS_NAME).load_into(model)
    image, true_mask = render_field_of_view()
    image, true_mask = (
        cv2.resize(pixels, (224, 224)) for pixels in (image, true_mask.astype(np.uint8))
    )
    with torch.no_grad():
        logits = model(torch.from_numpy(image[None]))["mask"]
    assert compute_mask_dice(cv2.resize(logits[0, 0].numpy(), (224, 224)) > 0, true_mask > 0) > 0.8


def test_accurate_weights_are_rejected_by_an_encoder_with_register_tokens():
    config = load_recipe("accurate").model_dump()
    config["network"]["encoder"] = "vit_small_patch14_reg4_dinov2.lvd142m"
    model = NetworkWrapper(Recipe.model_validate(config), pretrained=False)
    with pytest.raises(ModelError, match="do not fit"):
        OnnxWeights(resolve_model_directory("accurate") / WEIGHTS_NAME).load_into(model)


@torch.no_grad()
def test_probe_features_match_the_forward_pass():
    model = NetworkWrapper(load_recipe("accurate"), pretrained=False).eval()
    images = torch.from_numpy(cv2.resize(render_field_of_view()[0], (56, 56))[None])
    expected = {"appearance": model(images)["appearance"]}
    torch.testing.assert_close(model.extract_appearance(images), expected["appearance"])
