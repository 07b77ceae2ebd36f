"""XP-Net (team Arrah_htic): U-Net teachers with pyramid attention, and a separable student."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timm.layers.squeeze_excite import SEModule
from torch import Tensor, nn

from polypsight.networks.layers import ConvBNReLU, Outputs, apply_per_level, create_encoder
from polypsight.networks.unet import DoubleConv, UNet

# Output keys of the decoder's activation maps, each (batch, 1, h, w), finest first.
LEVEL_KEYS = ("level_0", "level_1", "level_2", "level_3")
_KERNEL_SIZES = (3, 5, 7, 9)


class PyramidSqueezeAttention(nn.Module):
    """PSA: a branch per kernel size, weighted by a softmax over one shared SE module's gates."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        branch_channels = channels // len(_KERNEL_SIZES)
        self.branches = nn.ModuleList(
            nn.Conv2d(channels, branch_channels, size, padding=size // 2) for size in _KERNEL_SIZES
        )
        self.excite = SEModule(branch_channels, rd_channels=max(2, branch_channels // 4))
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, features: Tensor) -> Tensor:
        scales, se = [branch(features) for branch in self.branches], self.excite
        means = (scale.mean((2, 3), keepdim=True) for scale in scales)
        gates = torch.stack([se.gate(se.fc2(se.act(se.fc1(mean)))) for mean in means])
        weighted = [scale * weight for scale, weight in zip(scales, gates.softmax(0), strict=True)]
        return F.relu(self.norm(torch.cat(weighted, 1)))


class XPNet(UNet):
    """`widths` are five channel counts. `teacher` selects full convolutions and adds PSA.

    The image size must be a multiple of 16, or of 32 if `encoder` names a timm backbone.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256, 512),
        teacher: bool = False,
        encoder: str = "",
        pretrained: bool = True,
    ) -> None:
        super().__init__(widths, DoubleConv if teacher else _build_separable_block)
        nn.init.constant_(self.mask.bias, -2.5)  # type: ignore[arg-type]
        self.encoder, in_channels = None, 3
        if encoder:  # `stem` and `down` then only project the backbone's outputs to `widths`
            self.encoder, (in_channels, *deeper) = create_encoder(encoder, pretrained, range(-5, 0))
            self.stem = _build_separable_block(in_channels, widths[0])
            self.down = nn.ModuleList(map(ConvBNReLU, deeper, widths[1:], strict=True))
        if teacher:
            attention = PyramidSqueezeAttention(widths[0])
            self.stem = nn.Sequential(ConvBNReLU(in_channels, widths[0], 3), attention)

    def run_encoder(self, images: Tensor) -> list[Tensor]:
        if self.encoder is None:
            return super().run_encoder(images)
        return apply_per_level((self.stem, *self.down), self.encoder(images))

    def forward(self, images: Tensor) -> Outputs:
        levels = self.run_decoder(self.run_encoder(images))
        # Teacher and student channels do not correspond, so distillation uses spatial activations.
        activations = (F.instance_norm(level.square().mean(1, keepdim=True)) for level in levels)
        return dict(zip(LEVEL_KEYS, activations, strict=True)) | {"mask": self.mask(levels[0])}


def _build_separable_block(in_channels: int, channels: int) -> nn.Module:
    """Depthwise 1x5 and 5x1 convolutions, each followed by a pointwise one."""
    return nn.Sequential(
        _build_depthwise_conv(in_channels, (1, 5)),
        ConvBNReLU(in_channels, channels),
        _build_depthwise_conv(channels, (5, 1)),
        ConvBNReLU(channels, channels),
    )


def _build_depthwise_conv(channels: int, kernel_size: tuple[int, int]) -> nn.Module:
    """Initialised near the identity, because a stack of random filters loses localisation."""
    padding = kernel_size[0] // 2, kernel_size[1] // 2
    layer = nn.Conv2d(channels, channels, kernel_size, 1, padding, groups=channels, bias=False)
    layer.weight.data.mul_(0.3).view(channels, -1)[:, 2] += 1
    return layer
