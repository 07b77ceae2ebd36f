"""Distillation from teachers that run on each augmented batch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from polypsight.core.errors import RecipeError
from polypsight.formats.card import read_card
from polypsight.networks.layers import Outputs, resize_like
from polypsight.networks.onnx_weights import load_export_wrapper
from polypsight.networks.wrapper import NetworkWrapper, compute_probability
from polypsight.networks.xpnet import LEVEL_KEYS
from polypsight.training.examples import POLYP
from polypsight.training.losses import HeadLoss


class OnlineTeacher(nn.Module):
    """Resizes a uint8 batch to `image_size`, and returns outputs named `teacher_NAME`."""

    def __init__(self, model: NetworkWrapper, image_size: int) -> None:
        super().__init__()
        self.model, self.image_size = model.eval(), image_size

    @torch.no_grad()
    def forward(self, images: Tensor) -> Outputs:
        if images.shape[1] != self.image_size:
            channels_first = images.permute(0, 3, 1, 2).float()
            resized = F.interpolate(channels_first, self.image_size, mode="bilinear")
            images = resized.permute(0, 2, 3, 1)
        outputs = self.model(images)
        outputs["probability"] = compute_probability(outputs)[:, None]
        return {f"teacher_{name}": output for name, output in outputs.items()}


def load_online_teacher(model_directory: Path) -> OnlineTeacher:
    """Load a single segmentation network as a teacher."""
    card = read_card(model_directory)
    if card.members:
        raise RecipeError(f"{model_directory}: an ensemble cannot teach with data.teacher_online")
    return OnlineTeacher(load_export_wrapper(model_directory).segmenter, card.preprocessing.side)


class ImitationLoss(HeadLoss):
    """Match the online teacher's decoder features, type map and scene logits.

    `student_width` and `teacher_width` are the channel counts of the two `features` outputs. The
    loss is 0 without a teacher, and each term needs its output from both networks.
    """

    def __init__(self, student_width: int, teacher_width: int = 128) -> None:
        super().__init__()
        self.projection = nn.Conv2d(student_width, teacher_width, 1)

    def forward(self, outputs: Outputs, targets: Tensor) -> Tensor:
        loss = targets.new_zeros(())
        shared = {name for name in outputs if f"teacher_{name}" in outputs}
        if "features" in shared:
            projected = self.projection(outputs["features"])
            expected = resize_like(outputs["teacher_features"], projected)
            loss = loss + 1 - F.cosine_similarity(projected, expected).mean()
        if "neoplastic" in shared:
            logits = outputs["neoplastic"]
            coverage = F.interpolate(targets[:, POLYP, None], logits.shape[2:], mode="area")
            weights = coverage / (coverage.sum((2, 3), keepdim=True) + 1) / len(logits)
            expected = resize_like(outputs["teacher_neoplastic"], logits).sigmoid()
            type_loss = F.binary_cross_entropy_with_logits(
                logits, expected, weights, reduction="sum"
            )
            loss = loss + 0.5 * type_loss
        if "scene_logits" in shared:
            expected = outputs["teacher_scene_logits"].sigmoid()
            loss = loss + F.binary_cross_entropy_with_logits(outputs["scene_logits"], expected)
        return loss


class Discriminator(nn.Module):
    """Classifies student against teacher, from the image, the mask and each decoder level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(1 + (width if level else 4), width, 4, 2, 1)
            for level in range(len(LEVEL_KEYS))
        )
        self.classifier = nn.Conv2d(width, 1, 1)

    def forward(self, image: Tensor, mask: Tensor, *levels: Tensor) -> Tensor:
        features = torch.cat([image, mask.sigmoid()], 1)
        for layer, level in zip(self.layers, levels, strict=True):
            features = F.leaky_relu(layer(torch.cat([features, level], 1)), 0.2)
        return torch.as_tensor(self.classifier(features))


class HierarchicalDistillation(HeadLoss):
    """XP-Net's LSGAN loss. Each side's term freezes the other, so one sum trains both."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.discriminator = Discriminator(width)

    def forward(self, outputs: Outputs, targets: Tensor) -> Tensor:
        image, names = resize_like(outputs["image"], outputs["mask"]), ("mask", *LEVEL_KEYS)
        student = [outputs[name] for name in names]
        teacher = [outputs[f"taught_{name}"] for name in names]
        real = self.discriminator(image.repeat(len(teacher[0]) // len(image), 1, 1, 1), *teacher)
        fake = self.discriminator(image, *(features.detach() for features in student))
        frozen_weights = {
            name: weight.detach() for name, weight in self.discriminator.named_parameters()
        }
        student_scores = functional_call(self.discriminator, frozen_weights, (image, *student))
        discriminator_loss = ((real - 1).square().mean() + fake.square().mean()) / 2
        return torch.as_tensor(discriminator_loss + (student_scores - 1).square().mean())
