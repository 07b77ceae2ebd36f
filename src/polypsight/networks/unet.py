"""U-Net (Ronneberger et al., 2015), and its configuration by nnU-Net (Isensee et al., 2021)."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polypsight.networks.layers import ConvBNReLU, Outputs, resize_like

_MIN_FEATURE_SIZE = 4  # of nnU-Net's coarsest level
_AUX_LEVEL_COUNT = 2  # nnU-Net's levels with deep supervision, besides the finest


class DoubleConv(nn.Sequential):
    """U-Net's block: two 3x3 `ConvBNReLU` layers."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__(ConvBNReLU(in_channels, channels, 3), ConvBNReLU(channels, channels, 3))


class UNet(nn.Module):
    """The ResUNet++ paper's baseline. `block` is called with input and output channel counts.

    `widths` are the levels' channel counts. The paper gives only a parameter count, which the last
    width approximates. The image size must be a multiple of `2 ** (len(widths) - 1)`.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256, 288),
        block: Callable[[int, int], nn.Module] = DoubleConv,
    ) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.stem = block(3, widths[0])
        self.down = nn.ModuleList(block(fine, coarse) for fine, coarse in pairs)
        self.widen = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in pairs[::-1]
        )
        self.up = nn.ModuleList(block(2 * fine, fine) for fine, _ in pairs[::-1])
        self.mask = nn.Conv2d(widths[0], 1, 1)

    def forward(self, images: Tensor) -> Outputs:
        return {"mask": self.mask(self.run_decoder(self.run_encoder(images))[0])}

    def run_encoder(self, images: Tensor) -> list[Tensor]:
        """Return the encoder's feature maps for `images`, finest first."""
        levels = [self.stem(images)]
        for block in self.down:
            levels.append(block(F.max_pool2d(levels[-1], 2)))
        return levels

    def run_decoder(self, encoded: list[Tensor]) -> list[Tensor]:
        """Return the decoder's feature maps, finest first, from those of `run_encoder`."""
        *skips, features = encoded
        levels = list[Tensor]()
        for upsample, block in zip(self.widen, self.up, strict=True):
            features = block(torch.cat([upsample(features), skips.pop()], 1))
            levels.insert(0, features)
        return levels


class NNUNet(nn.Module):
    """Adds levels while the image size `side` can be halved. The channel count starts at `width`
    and doubles at each level, up to `widest`.
    """

    def __init__(self, side: int = 512, width: int = 32, widest: int = 512) -> None:
        super().__init__()
        widths = [width]
        while side % 2 == 0 and side >= 2 * _MIN_FEATURE_SIZE:
            side //= 2
            widths.append(min(2 * widths[-1], widest))
        pairs = list(pairwise(widths))
        self.stem = _build_nnunet_block(3, width, 1)
        self.down = nn.ModuleList(_build_nnunet_block(fine, coarse, 2) for fine, coarse in pairs)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(_build_nnunet_block(2 * fine, fine, 1) for fine, _ in pairs)
        self.masks = nn.ModuleList(
            nn.Conv2d(channels, 1, 1) for channels in widths[: 1 + _AUX_LEVEL_COUNT]
        )

    def forward(self, images: Tensor) -> Outputs:
        levels = [self.stem(images)]
        for block in self.down:
            levels.append(block(levels[-1]))
        for index in reversed(range(len(self.up))):
            upsampled = self.widen[index](levels[index + 1])
            levels[index] = self.up[index](torch.cat([upsampled, levels[index]], 1))
        mask, *coarse_masks = (head(level) for head, level in zip(self.masks, levels, strict=False))
        aux_logits = torch.cat([resize_like(logits, mask) for logits in coarse_masks], 1)
        return {"mask": mask, "side_masks": aux_logits}


def _build_nnunet_block(in_channels: int, channels: int, stride: int) -> nn.Sequential:
    """Two 3x3 convolutions with instance normalisation and leaky ReLU; the first has `stride`."""
    layers: list[nn.Module] = []
    for layer_channels, layer_stride in ((in_channels, stride), (channels, 1)):
        layers += [nn.Conv2d(layer_channels, channels, 3, layer_stride, 1, bias=False)]
        layers += [nn.GroupNorm(channels, channels), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)
