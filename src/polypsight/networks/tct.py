"""Team iMED's temporal context transformer (TCT), on a PraNet and on a Cascade R-CNN."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from polypsight.networks.layers import (
    ConvBN,
    ConvBNReLU,
    Outputs,
    PartialDecoder,
    apply_per_level,
    create_encoder,
    encode_positions,
    resize_like,
    shift_memory,
)
from polypsight.networks.rcnn import ROI_SIZE, RCNNHead


class TemporalContextTransformer(nn.Module):
    """Encodes the tokens of the current and `past_frames` previous frames, and decodes with the
    current frame's tokens as queries. Returns the updated features and the next memory.
    """

    def __init__(self, in_channels: int, width: int, past_frames: int, depth: int) -> None:
        super().__init__()
        self.past_frames = past_frames
        self.narrow = ConvBNReLU(in_channels, width)
        self.times = nn.Parameter(0.1 * torch.randn(past_frames + 1, 1, width))
        self.transformer = nn.Transformer(
            width, 2 * max(1, width // 64), depth, depth, 2 * width, dropout=0.0, batch_first=True
        )
        self.widen = nn.Conv2d(width, in_channels, 1)

    def forward(self, features: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        current = self.narrow(features)
        past, memory = shift_memory(memory, current, self.past_frames)
        clip = torch.cat([past, current[:, None]], 1).flatten(3).transpose(2, 3)
        tokens = clip + self.times + encode_positions(current, clip.shape[3])
        decoded = self.transformer(tokens.flatten(1, 2), tokens[:, -1])
        return features + self.widen(decoded.transpose(1, 2).reshape_as(current)), memory


class RFB(nn.Module):
    """Receptive field block: concatenated branches of increasing dilation, plus a shortcut."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList([ConvBNReLU(in_channels, channels)])
        for size in (3, 5, 7):
            self.branches.append(
                nn.Sequential(
                    ConvBNReLU(in_channels, channels),
                    nn.Conv2d(channels, channels, (1, size), padding=(0, size // 2), bias=False),
                    nn.Conv2d(channels, channels, (size, 1), padding=(size // 2, 0), bias=False),
                    nn.Conv2d(channels, channels, 3, padding=size, dilation=size, bias=False),
                    nn.BatchNorm2d(channels),
                )
            )
        self.join, self.shortcut = ConvBN(4 * channels, channels, 3), ConvBN(in_channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        fused = self.join(torch.cat([branch(features) for branch in self.branches], 1))
        return F.relu(fused + self.shortcut(features))


class TemporalPraNet(nn.Module):
    """PraNet (Fan et al., 2020) with `width` decoder channels. Its TCT has `depth` layers of
    `context_width` channels, and a memory of `past_frames` frames.
    """

    def __init__(
        self,
        encoder: str = "res2net50_26w_4s.in1k",
        pretrained: bool = True,
        width: int = 32,
        context_width: int = 256,
        past_frames: int = 2,
        depth: int = 2,
    ) -> None:
        super().__init__()
        self.encoder, channels = create_encoder(encoder, pretrained, (-3, -2, -1))
        self.context = TemporalContextTransformer(channels[2], context_width, past_frames, depth)
        self.fields = nn.ModuleList(RFB(count, width) for count in channels)
        self.fusion, self.mask = PartialDecoder(width), nn.Conv2d(width, 1, 1)
        self.reversals = nn.ModuleList(
            nn.Sequential(
                ConvBNReLU(in_channels, 2 * width),
                ConvBNReLU(2 * width, 2 * width, 3),
                ConvBNReLU(2 * width, 2 * width, 3),
                nn.Conv2d(2 * width, 1, 3, padding=1),
            )
            for in_channels in channels[::-1]
        )

    def forward(self, images: Tensor, memory: Tensor | None = None) -> Outputs:
        levels = self.encoder(images)
        levels[2], next_memory = self.context(levels[2], memory)
        masks = [self.mask(self.fusion(*apply_per_level(self.fields, levels)))]
        # Reverse attention: each level predicts a residual from the previous mask's background.
        for residual_head, features in zip(self.reversals, levels[::-1], strict=True):
            logits = resize_like(masks[-1], features)
            masks.append(logits + residual_head(features * (1 - logits.sigmoid())))
        mask = F.interpolate(masks.pop(), scale_factor=4.0, mode="bilinear")
        aux_logits = torch.cat([resize_like(logits, mask) for logits in masks], 1)
        return {"mask": mask, "side_masks": aux_logits, "memory": next_memory}


class TemporalCascadeRCNN(nn.Module):
    """Cascade R-CNN with an FPN of `width` channels on the backbone's coarsest `levels` outputs.

    `hidden` is the box heads' hidden size, and `regions` the proposal count per image. The TCT has
    `depth` layers and a memory of `past_frames` frames.
    """

    def __init__(
        self,
        encoder: str = "resnest50d.in1k",
        pretrained: bool = True,
        levels: int = 4,
        width: int = 256,
        hidden: int = 1024,
        regions: int = 512,
        past_frames: int = 2,
        depth: int = 2,
    ) -> None:
        super().__init__()
        self.encoder, channels = create_encoder(encoder, pretrained, range(-levels, 0))
        self.context = TemporalContextTransformer(channels[-1], width, past_frames, depth)
        self.pyramid = FeaturePyramidNetwork(channels, width)
        strides = [32 >> level for level in reversed(range(levels))]
        self.level_names = [str(stride) for stride in strides]
        self.align = MultiScaleRoIAlign(self.level_names, ROI_SIZE, 2, canonical_scale=96)
        anchor_sizes = [(3 * stride, 6 * stride) for stride in strides]
        self.stages = RCNNHead(width, anchor_sizes, (0.5, 0.6, 0.7), hidden, regions)

    def forward(
        self, images: Tensor, memory: Tensor | None = None, true_boxes: list[Tensor] | None = None
    ) -> Outputs:
        levels = self.encoder(images)
        levels[-1], next_memory = self.context(levels[-1], memory)
        pyramid = self.pyramid(OrderedDict(zip(self.level_names, levels, strict=True)))
        features = {name: level.float() for name, level in pyramid.items()}
        image_sizes = [tuple(map(int, images.shape[2:]))] * len(images)
        outputs: Outputs = self.stages(
            images, features, lambda boxes: self.align(features, boxes, image_sizes), true_boxes
        )
        return outputs | {"memory": next_memory}
