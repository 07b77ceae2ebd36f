"""A YOLOv5-P6 style detector and its loss, written from the published description."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, box_convert, complete_box_iou_loss

from polypsight.networks.layers import (
    ConvBN,
    Outputs,
    apply_per_level,
    create_encoder,
    select_top_boxes,
)

_CHANNELS = (64, 128, 256, 512, 768, 1024)  # at strides 2 to 64, in the `l` size
_DEPTHS = (3, 6, 9, 3, 3)
_ANCHORS = ((2.0, 2.0), (2.5, 4.0), (4.0, 2.5))  # width and height in grid cells, at every level
_MAX_ANCHOR_RATIO = 4.0  # between the width or height of an anchor and of a box that it matches
_OBJECTNESS_WEIGHTS = (4.0, 1.0, 0.25, 0.06)  # per level, finest first
_BOX_WEIGHT = 0.05


class ConvBNSiLU(nn.Sequential):
    """`ConvBN`, then SiLU."""

    def __init__(self, in_channels: int, channels: int, kernel_size: int = 1, stride: int = 1):
        super().__init__(*ConvBN(in_channels, channels, kernel_size, stride), nn.SiLU(inplace=True))


class C3(nn.Module):
    """Cross-stage partial block: half the channels pass `depth` bottlenecks, half bypass them."""

    def __init__(self, in_channels: int, channels: int, depth: int, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = channels // 2, residual
        self.through, self.around = ConvBNSiLU(in_channels, half), ConvBNSiLU(in_channels, half)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(ConvBNSiLU(half, half), ConvBNSiLU(half, half, 3)) for _ in range(depth)
        )
        self.join = ConvBNSiLU(2 * half, channels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.through(features)
        for bottleneck in self.bottlenecks:
            hidden = hidden + bottleneck(hidden) if self.residual else bottleneck(hidden)
        return torch.as_tensor(self.join(torch.cat([hidden, self.around(features)], 1)))


class SPPF(nn.Module):
    """Fast spatial pyramid pooling: concatenates the input and three successive 5x5 max-pools."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow = ConvBNSiLU(channels, channels // 2)
        self.join = ConvBNSiLU(2 * channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.narrow(features)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return torch.as_tensor(self.join(torch.cat(pooled, 1)))


class CSPDarknet(nn.Module):
    """The default backbone. Returns feature maps at strides 8, 16 and 32."""

    def __init__(self, channels: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        self.stem = Conv2dNormActivation(3, channels[0], 6, 2, 2, activation_layer=nn.SiLU)
        self.stages = nn.ModuleList(map(_build_stage, channels, channels[1:], depths, strict=False))

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = [self.stem(images)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return levels[-3:]


class YoloP6(nn.Module):
    """`width` and `depth` multiply the channel and block counts of the `l` size.

    `encoder` may name a timm backbone to replace CSPDarknet. The image size must be a multiple
    of 64.
    """

    def __init__(
        self, width: float = 1, depth: float = 1, encoder: str = "", pretrained: bool = True
    ) -> None:
        super().__init__()
        channels = [8 * max(1, round(count * width / 8)) for count in _CHANNELS]
        depths = [max(1, round(count * depth)) for count in _DEPTHS]
        self.encoder: nn.Module
        if encoder:
            self.encoder, skip_channels = create_encoder(encoder, pretrained, (-3, -2, -1))
        else:
            self.encoder, skip_channels = CSPDarknet(channels[:5], depths), channels[2:5]
        self.sixth = nn.Sequential(
            _build_stage(skip_channels[-1], channels[5], depths[4]), SPPF(channels[5])
        )
        # The PANet neck: `narrow` and `descend` are top-down, `halve` and `ascend` bottom-up.
        pairs = list(pairwise(channels[2:]))
        self.narrow = nn.ModuleList(ConvBNSiLU(coarse, fine) for fine, coarse in pairs)
        self.descend = nn.ModuleList(
            C3(skip + fine, fine, depths[0])
            for skip, (fine, _) in zip(skip_channels, pairs, strict=True)
        )
        self.halve = nn.ModuleList(ConvBNSiLU(fine, fine, 3, 2) for fine, _ in pairs)
        self.ascend = nn.ModuleList(C3(2 * fine, coarse, depths[0]) for fine, coarse in pairs)
        self.heads = nn.ModuleList(nn.Conv2d(count, 5 * len(_ANCHORS), 1) for count in channels[2:])
        for head in self.heads:
            nn.init.constant_(head.get_parameter("bias")[4::5], -5.0)  # a low objectness prior

    def forward(self, images: Tensor, true_boxes: list[Tensor] | None = None) -> Outputs:
        encoded = self.encoder(images)
        features, laterals = self.sixth(encoded[-1]), list[Tensor]()
        for index in (2, 1, 0):
            laterals.insert(0, self.narrow[index](features))
            upsampled = F.interpolate(laterals[0], scale_factor=2.0)
            features = self.descend[index](torch.cat([upsampled, encoded[index]], 1))
        levels = [features]
        for downsample, block, lateral in zip(self.halve, self.ascend, laterals, strict=True):
            levels.append(block(torch.cat([downsample(levels[-1]), lateral], 1)))
        grids = [_decode_boxes(output.float()) for output in apply_per_level(self.heads, levels)]
        if true_boxes is not None:
            normalised_boxes = [boxes / images.shape[-1] for boxes in true_boxes]
            return {"loss": _compute_loss(grids, normalised_boxes)[None]}
        rows = torch.cat([grid.flatten(1, 3) for grid in grids], 1)
        return {"boxes": select_top_boxes(torch.cat([rows[..., :4], rows[..., 4:].sigmoid()], 2))}


def _build_stage(in_channels: int, channels: int, depth: int) -> nn.Sequential:
    downsample = ConvBNSiLU(in_channels, channels, 3, 2)
    return nn.Sequential(downsample, C3(channels, channels, depth, residual=True))


def _decode_boxes(head_output: Tensor) -> Tensor:
    """Return (batch, anchor, row, column, 5): a normalised xyxy box and an objectness logit."""
    size = int(head_output.shape[-1])
    values = head_output.reshape(-1, len(_ANCHORS), 5, size, size).permute(0, 1, 3, 4, 2)
    indices = torch.arange(size, device=values.device)
    cells = torch.stack(torch.meshgrid(indices, indices, indexing="xy"), 2)
    centres = cells + 2 * values[..., :2].sigmoid() - 0.5
    half_sizes = 2 * values[..., 2:4].sigmoid() ** 2 * values.new_tensor(_ANCHORS)[:, None, None]
    top_left, bottom_right = (centres - half_sizes) / size, (centres + half_sizes) / size
    return torch.cat([top_left, bottom_right, values[..., 4:]], 4)


def _compute_loss(grids: list[Tensor], true_boxes: list[Tensor]) -> Tensor:
    """CIoU loss on the matched anchors, plus objectness cross-entropy with CIoU as the target."""
    targets = torch.cat(true_boxes)
    image_indices = torch.cat(
        [targets.new_full((len(boxes),), index) for index, boxes in enumerate(true_boxes)]
    ).long()
    loss = targets.new_zeros(())
    for grid, weight in zip(grids, _OBJECTNESS_WEIGHTS, strict=True):
        target_indices, anchors, rows, columns = _match_anchors(targets, grid.shape[2])
        indices = image_indices[target_indices], anchors, rows, columns
        box_losses = complete_box_iou_loss(grid[indices][:, :4], targets[target_indices])
        ciou = (1 - box_losses.detach()).clamp(min=0)
        objectness_targets = torch.zeros_like(grid[..., 4]).index_put(indices, ciou)
        loss = loss + weight * F.binary_cross_entropy_with_logits(grid[..., 4], objectness_targets)
        loss = loss + _BOX_WEIGHT * box_losses.sum() / max(len(box_losses), 1)
    return loss * len(true_boxes)


def _match_anchors(targets: Tensor, grid_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return target, anchor, row and column indices: each centre cell and its two nearest."""
    centres, sizes = (box_convert(targets, "xyxy", "cxcywh") * grid_size).split(2, dim=1)
    ratios = sizes[:, None] / targets.new_tensor(_ANCHORS)
    matches, anchors = (torch.maximum(ratios, 1 / ratios).amax(2) < _MAX_ANCHOR_RATIO).nonzero().T
    cells = centres[matches].floor()
    directions = torch.where(centres[matches] - cells < 0.5, -1, 1)
    offsets = targets.new_tensor([(0, 0), (1, 0), (0, 1)])[:, None]
    columns, rows = (cells + offsets * directions).flatten(0, 1).long().clamp(0, grid_size - 1).T
    return matches.repeat(3), anchors.repeat(3), rows, columns
