"""A recipe's network, wrapped to take uint8 images, and wrapped again for the ONNX export."""

import inspect
from annotationlib import Format
from collections.abc import Callable

import torch
from torch import Tensor, nn

from polypsight.core.errors import RecipeError
from polypsight.core.frame import SCENES
from polypsight.formats.card import NEXT_MEMORY_NAME
from polypsight.formats.recipe import Recipe
from polypsight.networks import NETWORKS
from polypsight.networks.layers import Outputs
from polypsight.networks.registry import build_component, resolve_component

OUTSIDE_OFFSET = "outside_offset.bias"  # the probe weight that is added to the `outside` logit


class NetworkWrapper(nn.Module):
    """Takes uint8 RGB of (batch, size, size, 3), and returns the network's outputs by name.

    With `pretrained` false, no encoder is downloaded.
    """

    offset: Tensor
    gain: Tensor

    def __init__(self, recipe: Recipe, pretrained: bool = True) -> None:
        super().__init__()
        name, options = recipe.network.name, recipe.network.options
        constructor_parameters = _get_parameter_names(resolve_component("network", name, NETWORKS))
        if "pretrained" in constructor_parameters and not pretrained:
            options["pretrained"] = False
        if "side" in constructor_parameters:
            options["side"] = recipe.input.side
        self.network: nn.Module = build_component("network", name, NETWORKS, options)
        forward_parameters = _get_parameter_names(self.network.forward)
        self.takes_memory = "memory" in forward_parameters
        self.is_detector = "true_boxes" in forward_parameters
        if self.is_detector != bool(recipe.boxes):
            reason = "needs a" if self.is_detector else "takes no `true_boxes`, so it can have no"
            raise RecipeError(f"the network '{name}' {reason} [boxes] table in its recipe")
        self.clip_length = recipe.schedule.frames
        mean, std = (
            torch.tensor(values).view(1, 3, 1, 1)
            for values in (recipe.input.mean, recipe.input.std)
        )
        self.register_buffer("offset", -mean / std, persistent=False)
        self.register_buffer("gain", 1 / (255 * std), persistent=False)

    def forward(
        self, images: Tensor, memory: Tensor | None = None, boxes: Tensor | None = None
    ) -> Outputs:
        """With `boxes`, the arguments are a training `Batch`'s, whose clips run frame by frame."""
        if boxes is None:
            return self._run_network(images, memory, None)
        steps = []
        for frames, frame_boxes in zip(
            images.chunk(self.clip_length), boxes.chunk(self.clip_length), strict=True
        ):
            steps.append(self._run_network(frames, memory, frame_boxes))
            memory = steps[-1].pop("memory", None)
        return {name: torch.cat([step[name] for step in steps]) for name in steps[0]}

    def extract_appearance(self, images: Tensor) -> Tensor:
        """Return the `appearance` output, by the network's `probe_features` if it has that."""
        probe_features = getattr(self.network, "probe_features", None)
        outputs: Outputs = (
            probe_features(self._normalise_images(images)) if probe_features else self(images)
        )
        return outputs["appearance"]

    def train(self, mode: bool = True) -> NetworkWrapper:
        """As `Module.train`, but frozen layers keep their running statistics too."""
        super().train(mode)
        for module in self.network.modules():
            parameters = list(module.parameters())
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                module.eval()
        return self

    def _run_network(self, images: Tensor, memory: Tensor | None, boxes: Tensor | None) -> Outputs:
        arguments: dict[str, object] = {"memory": memory} if self.takes_memory else {}
        if self.is_detector and boxes is not None:
            arguments["true_boxes"] = [rows[rows[:, 2] > rows[:, 0]] for rows in boxes]
        outputs = self.network(self._normalise_images(images), **arguments)
        # Users' own networks mostly return the bare logits.
        return {"mask": outputs} if isinstance(outputs, Tensor) else dict(outputs)

    def _normalise_images(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).float() * self.gain + self.offset


class ExportWrapper(nn.Module):
    """Returns the ONNX outputs that `docs/models.md` describes, in the order of `names`."""

    def __init__(self, segmenter: NetworkWrapper, probes: nn.ModuleDict, names: list[str]) -> None:
        super().__init__()
        self.segmenter, self.probes, self.names = segmenter, probes, names

    def forward(self, images: Tensor, memory: Tensor | None = None) -> tuple[Tensor, ...]:
        outputs = {name: output.float() for name, output in self.segmenter(images, memory).items()}
        if "mask" in outputs:
            outputs["probability"] = compute_probability(outputs)
        if "scene_logits" in outputs:
            outputs |= dict(zip(SCENES, outputs["scene_logits"].unbind(1), strict=True))
        if "outside_offset" in self.probes:
            outputs["outside"] = outputs["outside"] + self.probes.get_parameter(OUTSIDE_OFFSET)
        if "neoplastic" in outputs:
            outputs["neoplastic"] = outputs["neoplastic"][:, 0]
        if "memory" in outputs:
            outputs[NEXT_MEMORY_NAME] = outputs["memory"]
        if "appearance" in self.probes:
            outputs["appearance"] = self.probes["appearance"](outputs["appearance"])
        if "outside" in self.probes:
            outputs["outside"] = self.probes["outside"](outputs["scene"])[:, 0]
        return tuple(outputs[name] for name in self.names)


def compute_probability(outputs: Outputs) -> Tensor:
    """Return the (batch, h, w) polyp probability: the mask's, times the presence head's if any."""
    probability = outputs["mask"][:, 0].float().sigmoid()
    if "presence" in outputs:
        return probability * outputs["presence"].float().sigmoid()[:, None, None]
    return probability


def create_probe_layers(weights: dict[str, Tensor]) -> nn.ModuleDict:
    """Return the layers that `training.probes` fits, and a version 1 or 2 model's `outside`."""
    probes = nn.ModuleDict()
    if "appearance.weight" in weights:
        output_width, input_width = weights["appearance.weight"].shape[:2]
        probes["appearance"] = nn.Conv2d(input_width, output_width, 1)
    if "outside.weight" in weights:
        probes["outside"] = nn.Linear(weights["outside.weight"].shape[1], 1)
    if OUTSIDE_OFFSET in weights:
        probes["outside_offset"] = nn.ParameterDict({"bias": nn.Parameter(torch.zeros(1))})
    probes.load_state_dict(weights)
    return probes


def count_parameters(module: nn.Module) -> int:
    """Return the number of weights in `module`, frozen ones included."""
    return sum(parameter.numel() for parameter in module.parameters())


def _get_parameter_names(function: Callable[..., object]) -> set[str]:
    """A user's annotations may name types that only a type checker imports."""
    return set(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)
