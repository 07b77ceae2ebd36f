"""ResUNet (Zhang et al., 2018) and its extension, ResUNet++ (Jha et al., 2019 and 2021)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polypsight.networks.layers import Outputs


class PreActivationConv(nn.Sequential):
    """Batch normalisation and ReLU, then a 3x3 convolution."""

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        convolution = nn.Conv2d(in_channels, channels, 3, stride, 1)
        super().__init__(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), convolution)


class ResidualBlock(nn.Module):
    """Two `PreActivationConv` layers and a 1x1 shortcut. `is_stem` omits the first activation."""

    def __init__(
        self,
        in_channels: int,
        channels: int,
        stride: int = 1,
        is_stem: bool = False,
        norm_shortcut: bool = True,
    ) -> None:
        super().__init__()
        self.stride = stride
        first = PreActivationConv(in_channels, channels, stride)
        second = PreActivationConv(channels, channels)
        self.body = nn.Sequential(first[-1] if is_stem else first, second)
        norm = nn.BatchNorm2d(channels) if norm_shortcut else nn.Identity()
        self.shortcut = nn.Sequential(nn.Conv2d(in_channels, channels, 1), norm)

    def forward(self, features: Tensor) -> Tensor:
        # Equals a strided 1x1 convolution, whose CPU gradient kernel crashes with few channels.
        strided = features[..., :: self.stride, :: self.stride] if self.stride > 1 else features
        output: Tensor = self.body(features) + self.shortcut(strided)
        return output


class ResUNet(nn.Module):
    """A U-Net of residual blocks. Halving `widths` gives the ResUNet++ paper's ResUNet-mod.

    `widths` are the levels' channel counts. The image size must be a multiple of
    `2 ** (len(widths) - 1)`.
    """

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.stem = ResidualBlock(3, widths[0], is_stem=True)
        self.down = nn.ModuleList(
            ResidualBlock(fine, coarse, stride=2, norm_shortcut=False) for fine, coarse in pairs
        )
        self.up = nn.ModuleList(
            ResidualBlock(coarse + fine, fine, norm_shortcut=False) for fine, coarse in pairs[::-1]
        )
        self.mask = nn.Conv2d(widths[0], 1, 1)

    def forward(self, images: Tensor) -> Outputs:
        features, skips = self.stem(images), []
        for block in self.down:
            skips.append(features)
            features = block(features)
        for block in self.up:
            features = block(_concat_skip(features, skips.pop()))
        return {"mask": self.mask(features)}


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation. Unlike timm's and torchvision's, its weights are linear layers."""

    def __init__(self, channels: int, reduction: int = 8) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(channels, channels // reduction, bias=False),
            nn.ReLU(inplace=True),
            nn.Linear(channels // reduction, channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        gates: Tensor = self.gate(features.mean((2, 3)))
        return features * gates[..., None, None]


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: a 1x1 over the sum of dilated convolutions, with no ReLU."""

    def __init__(self, in_channels: int, channels: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, channels, 3, padding=dilation, dilation=dilation),
                nn.BatchNorm2d(channels),
            )
            for dilation in dilations
        )
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        first, *others = (branch(features) for branch in self.branches)
        output: Tensor = self.mix(sum(others, first))
        return output


class AttentionDecoderBlock(nn.Module):
    """Weights `coarse` by attention from `skip`, with no sigmoid, then concatenates the two."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        skip_layers = PreActivationConv(skip_channels, in_channels)
        self.from_skip = nn.Sequential(*skip_layers, nn.MaxPool2d(2))
        self.from_coarse = PreActivationConv(in_channels, in_channels)
        self.attention = PreActivationConv(in_channels, in_channels)
        self.block = _build_se_block(in_channels + skip_channels, channels)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        attention = self.attention(self.from_skip(skip) + self.from_coarse(coarse))
        output: Tensor = self.block(_concat_skip(attention * coarse, skip))
        return output


class ResUNetPlusPlus(nn.Module):
    """ResUNet with squeeze-and-excitation, decoder attention and ASPP at `dilations`.

    `widths` are the channel counts of the stem, the three encoder blocks and the bridge. The image
    size must be a multiple of 8.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256, 512),
        dilations: Sequence[int] = (1, 6, 12, 18),
    ) -> None:
        super().__init__()
        if len(widths) != 5 or min(widths) < 8:
            raise ValueError(f"widths must be five numbers, each 8 or more, not {list(widths)}")
        self.stem = _build_se_block(3, widths[0], is_stem=True)
        self.down = nn.ModuleList(_build_se_block(*pair, stride=2) for pair in pairwise(widths[:4]))
        self.bridge = ASPP(widths[3], widths[4], dilations)
        self.up = nn.ModuleList(
            AttentionDecoderBlock(widths[level + 2], widths[level], widths[level + 1])
            for level in (2, 1, 0)
        )
        self.pyramid = ASPP(widths[1], widths[0], dilations)
        self.mask = nn.Conv2d(widths[0], 1, 1)

    def forward(self, images: Tensor) -> Outputs:
        features, skips = self.stem(images), []
        for block in self.down:
            skips.append(features)
            features = block(features)
        features = self.bridge(features)
        for block in self.up:
            features = block(features, skips.pop())
        return {"mask": self.mask(self.pyramid(features))}


def _build_se_block(
    in_channels: int, channels: int, stride: int = 1, is_stem: bool = False
) -> nn.Module:
    residual = ResidualBlock(in_channels, channels, stride, is_stem)
    return nn.Sequential(residual, SqueezeExcite(channels))


def _concat_skip(coarse: Tensor, skip: Tensor) -> Tensor:
    """Upsample `coarse` 2x by nearest neighbour, and append the channels of `skip`."""
    return torch.cat([F.interpolate(coarse, scale_factor=2.0), skip], 1)
