"""Layers and tensor operations that several architectures share.

Feature maps are (batch, c, h, w). Throughout this package, submodule attribute names are weight
names in `model.onnx` and a network's constructor parameters are recipe keys: rename neither.
"""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A network's outputs. `mask` holds logits, (batch, 1, h, w) at any stride. The rest are optional:
#   presence      (batch,) logits that the frame contains a polyp
#   neoplastic    (batch, 1, h, w) logits
#   scene_logits  (batch, 4), in the order of `core.frame.SCENES`
#   appearance    (batch, c, h, w) encoder features, for re-identification
#   features      (batch, c, h, w) decoder features, for distillation
#   side_masks    (batch, k, h, w) auxiliary logits, for deep supervision
#   scene         (batch, c) global features, for the `outside` layer of a version 1 or 2 model
# docs/recipes.md describes `memory`, `boxes` and `loss`.
Outputs = dict[str, Tensor]


class ConvBN(nn.Sequential):
    """Convolution with "same" padding and no bias, then batch normalisation."""

    def __init__(self, in_channels: int, channels: int, kernel_size: int = 1, stride: int = 1):
        super().__init__(
            nn.Conv2d(in_channels, channels, kernel_size, stride, kernel_size // 2, bias=False),
            nn.BatchNorm2d(channels),
        )


class ConvBNReLU(nn.Sequential):
    """`ConvBN`, then ReLU."""

    def __init__(self, in_channels: int, channels: int, kernel_size: int = 1, stride: int = 1):
        super().__init__(*ConvBN(in_channels, channels, kernel_size, stride), nn.ReLU(inplace=True))


class SeparableConv(nn.Sequential):
    """A 3x3 depthwise convolution, then a pointwise `ConvBNReLU`."""

    def __init__(self, in_channels: int, channels: int) -> None:
        depthwise = nn.Conv2d(in_channels, in_channels, 3, 1, 1, groups=in_channels, bias=False)
        super().__init__(depthwise, *ConvBNReLU(in_channels, channels))


class ClassificationHead(nn.Module):
    """Frame-level logits, (batch, class_count), from max-pooled and mean-pooled local features."""

    def __init__(self, in_channels: int, class_count: int = 1, width: int = 96) -> None:
        super().__init__()
        self.local = ConvBNReLU(in_channels, width)
        self.decide = nn.Linear(2 * width, class_count)

    def forward(self, features: Tensor) -> Tensor:
        local = self.local(features).flatten(2)
        logits: Tensor = self.decide(torch.cat([local.amax(2), local.mean(2)], 1))
        return logits


class PartialDecoder(nn.Module):
    """The cascaded partial decoder (Wu et al., 2019) of PraNet and Polyp-PVT.

    Fuses three levels of `channels` channels top-down, by multiplication and then concatenation.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gates = nn.ModuleList(ConvBN(channels, channels, 3) for _ in range(4))
        self.join_middle = nn.Sequential(*(ConvBN(2 * channels, 2 * channels, 3) for _ in range(2)))
        self.join_fine = ConvBN(3 * channels, 3 * channels, 3)
        self.narrow = ConvBNReLU(3 * channels, channels, 3)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        to_middle, to_fine, middle_to_fine, shortcut = self.gates
        upsampled = resize_like(coarse, middle)
        fine = fine * to_fine(resize_like(coarse, fine)) * middle_to_fine(resize_like(middle, fine))
        middle = torch.cat([middle * to_middle(upsampled), shortcut(upsampled)], 1)
        fine = torch.cat([fine, resize_like(self.join_middle(middle), fine)], 1)
        return torch.as_tensor(self.narrow(self.join_fine(fine)))


def create_encoder(
    name: str, pretrained: bool, out_indices: Sequence[int], in_channels: int = 3
) -> tuple[nn.Module, list[int]]:
    """Return the timm backbone `name` and its channel counts at `out_indices` (-1 is stride 32)."""
    # timm warns that the classifier's weights are unused, which is intended.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    encoder = timm.create_model(
        name, pretrained, in_chans=in_channels, features_only=True, out_indices=tuple(out_indices)
    )
    return encoder, list(encoder.feature_info.channels())  # type: ignore[union-attr, operator]


def freeze_modules(modules: Iterable[nn.Module]) -> None:
    """Disable gradients of `modules`. The wrapper's `train` also freezes their batch statistics."""
    for module in modules:
        module.requires_grad_(False)


def apply_per_level(layers: Iterable[nn.Module], levels: Iterable[Tensor]) -> list[Tensor]:
    """Apply each of `layers` to the feature map at the same index in `levels`."""
    return [layer(features) for layer, features in zip(layers, levels, strict=True)]


def upsample_2x(features: Tensor) -> Tensor:
    """Double the height and width of `features` by bilinear interpolation."""
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    """Resize `features` bilinearly to the height and width of `reference`."""
    return F.interpolate(features, reference.shape[2:], mode="bilinear")


def encode_positions(features: Tensor, channels: int) -> Tensor:
    """Return the sinusoidal position encoding of the grid of `features`, (h * w, channels)."""
    rows, columns = ((torch.arange(int(size)) + 0.5) / int(size) for size in features.shape[2:])
    frequencies = torch.tensor(np.geomspace(1, 16, channels // 4))
    angles = torch.pi * (torch.cartesian_prod(rows, columns)[..., None] * frequencies)
    return torch.cat([angles.sin(), angles.cos()], 2).flatten(1).to(features)


def shift_memory(
    memory: Tensor | None, features: Tensor, frame_count: int
) -> tuple[Tensor, Tensor]:
    """Push `features` into a FIFO `memory`, whose last channel is 1 in the occupied slots.

    Returns the previous frames' features, (batch, frame_count, c, h, w), with `features` in
    place of any empty slot, and the next memory, (batch, frame_count, c + 1, h, w).
    """
    entry = torch.cat([features, torch.ones_like(features[:, :1])], 1)[:, None]
    if memory is None:
        memory = torch.zeros_like(entry).repeat(1, frame_count, 1, 1, 1)
    past = torch.where(memory[:, :, -1:] > 0, memory[:, :, :-1], features[:, None])
    return past, torch.cat([memory[:, 1:], entry], 1)


def select_top_boxes(boxes: Tensor, count: int = 100) -> Tensor:
    """Sort (batch, n, 5) xyxy-and-score `boxes` by descending score; cut or zero-pad to `count`."""
    boxes = F.pad(boxes, (0, 0, 0, count))
    indices = boxes[..., 4].topk(count, dim=1).indices
    return boxes.gather(1, indices[..., None].expand(-1, -1, 5))
