"""A U-Net on EfficientNet, with an optional ConvGRU at its bottleneck (team SDS-RBS)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from polypsight.networks.layers import ConvBNReLU, Outputs, create_encoder, upsample_2x
from polypsight.networks.unet import DoubleConv


class ConvGRU(nn.Module):
    """A GRU cell with 3x3 convolutions. Returns the next hidden state."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(2 * channels, 2 * channels, 3, padding=1)
        self.propose = nn.Conv2d(2 * channels, channels, 3, padding=1)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        update, reset = self.gates(torch.cat([features, state], 1)).sigmoid().chunk(2, 1)
        candidate = self.propose(torch.cat([features, reset * state], 1)).tanh()
        return torch.as_tensor(state + update * (candidate - state))


class EfficientUNet(nn.Module):
    """`widths` are the decoder's channel counts, from stride 32 to 2. `gru` adds a memory."""

    def __init__(
        self,
        encoder: str = "tf_efficientnet_b5.ns_jft_in1k",
        pretrained: bool = True,
        widths: Sequence[int] = (256, 256, 128, 64, 32),
        gru: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, channels = create_encoder(encoder, pretrained, range(-len(widths), 0))
        self.narrow = ConvBNReLU(channels[-1], widths[0])
        self.gru = ConvGRU(widths[0]) if gru else None
        self.up = nn.ModuleList(
            DoubleConv(coarse + skip, fine)
            for coarse, skip, fine in zip(widths[:-1], channels[-2::-1], widths[1:], strict=True)
        )
        self.mask = nn.Conv2d(widths[-1], 1, 1)

    def forward(self, images: Tensor, memory: Tensor | None = None) -> Outputs:
        *skips, coarse = self.encoder(images)
        features, outputs = self.narrow(coarse), {}
        if self.gru:
            state = torch.zeros_like(features) if memory is None else memory
            outputs["memory"] = self.gru(features, state)
            features = features + outputs["memory"]
        for block in self.up:
            features = block(torch.cat([upsample_2x(features), skips.pop()], 1))
        return outputs | {"mask": self.mask(features)}
