import pytest
import torch
from support import render_field_of_view

from polypsight.core.execution import Progress
from polypsight.formats.recipe import Recipe
from polypsight.networks.wrapper import ExportWrapper, NetworkWrapper, create_probe_layers
from polypsight.training.examples import Example, PackedExample
from polypsight.training.probes import fit_probes


@pytest.mark.parametrize("has_scene_head", [True, False])
@torch.no_grad()
def test_an_out_of_body_output_that_would_hide_a_polyp_frame_is_lowered(has_scene_head):
    torch.manual_seed(0)
    recipe = Recipe(name="t", network={"name": "lumen", "scene_head": has_scene_head})
    model = NetworkWrapper(recipe, pretrained=False).eval()
    image, mask = render_field_of_view(size=(64, 64))
    examples = [PackedExample.from_example(Example(image, mask[..., None].repeat(3, axis=2)))]
    images, inherited = torch.from_numpy(examples[0].unpack().image[None]), {}
    if has_scene_head:
        model.network.scene_head.decide.bias += 50
    else:
        inherited = {
            "outside.weight": torch.ones_like(model(images)["scene"]),
            "outside.bias": torch.tensor([50.0]),
        }

    def predict_outside(weights):
        return ExportWrapper(model, create_probe_layers(weights), ["outside"])(images)[0].item()

    assert predict_outside(inherited) > 0
    assert predict_outside(fit_probes(model, examples, examples, inherited, Progress())) < -0.99
