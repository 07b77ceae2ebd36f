"""LumenNet, the `fast` model: a mobile backbone, global self-attention and an FPN decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polypsight.core.frame import SCENES
from polypsight.networks.layers import (
    ClassificationHead,
    ConvBNReLU,
    Outputs,
    SeparableConv,
    apply_per_level,
    create_encoder,
    freeze_modules,
    upsample_2x,
)


class SelfAttention2d(nn.Module):
    """Residual multi-head self-attention, which compares a polyp with all the other mucosa."""

    def __init__(self, channels: int, head_count: int = 4) -> None:
        super().__init__()
        self.head_count = head_count
        self.project = nn.Conv2d(channels, 3 * channels, 1)
        self.merge = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)  # the block starts as the identity

    def forward(self, features: Tensor) -> Tensor:
        _, channels, height, width = features.shape
        head_channels = channels // self.head_count
        qkv = self.project(features).reshape(-1, 3, self.head_count, head_channels, height * width)
        query, key, value = qkv.unbind(1)
        attention = (key.transpose(2, 3) @ query * head_channels**-0.5).softmax(2)
        context = (value @ attention).reshape(-1, channels, height, width)
        output: Tensor = features + self.norm(self.merge(context))
        return output


class LumenNet(nn.Module):
    """`encoder` is any timm backbone with strides 4 to 32, and `frozen` names its frozen modules.

    `widths` are the decoder's channel counts at those strides. The image size must be a multiple
    of 32. `drop_last_stage` removes a MobileNet's final expansion, which serves its classifier.
    """

    def __init__(
        self,
        encoder: str = "mobilenetv4_conv_small.e2400_r224_in1k",
        pretrained: bool = True,
        drop_last_stage: bool = False,
        frozen: tuple[str, ...] = (),
        widths: tuple[int, int, int, int] = (32, 64, 96, 128),
        scene_head: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, _ = create_encoder(encoder, pretrained, (-4, -3, -2, -1))
        if drop_last_stage:
            self.encoder.get_submodule("blocks")[-1] = nn.Identity()  # type: ignore[operator]
        freeze_modules(self.encoder.get_submodule(name) for name in frozen)
        with torch.no_grad():
            channels = [level.shape[1] for level in self.encoder.eval()(torch.zeros(1, 3, 64, 64))]
        self.laterals = nn.ModuleList(map(ConvBNReLU, channels, widths, strict=True))
        self.attention = SelfAttention2d(widths[3])
        self.descend = nn.ModuleList(map(SeparableConv, widths[1:], widths[:3], strict=True))
        self.refine = nn.ModuleList(SeparableConv(width, width) for width in widths[:3])
        self.mask = nn.Conv2d(widths[0], 1, 1)
        self.coarse_mask = nn.Conv2d(widths[2], 1, 1)
        self.neoplastic = nn.Conv2d(widths[2], 1, 1)
        self.presence = ClassificationHead(widths[2])
        self.scene_head = ClassificationHead(widths[3], len(SCENES)) if scene_head else None
        nn.init.constant_(self.mask.bias, -2.0)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Outputs:
        encoded = self.encoder(images)
        levels = apply_per_level(self.laterals, encoded)
        levels[3] = self.attention(levels[3])
        for index in (2, 1, 0):
            top_down = F.interpolate(self.descend[index](levels[index + 1]), scale_factor=2.0)
            levels[index] = self.refine[index](levels[index] + top_down)
        # The stride-16 logits localise the polyp; the stride-4 head only predicts a residual.
        coarse = F.interpolate(self.coarse_mask(levels[2]), scale_factor=4.0, mode="bilinear")
        outputs = {
            "mask": upsample_2x(self.mask(levels[0]) + coarse),
            "presence": self.presence(levels[2])[:, 0],
            "neoplastic": self.neoplastic(levels[2]),
            "appearance": encoded[2],
            "features": levels[2],
        }
        if self.scene_head:
            return outputs | {"scene_logits": self.scene_head(levels[3])}
        return outputs | {"scene": torch.cat([level.mean((2, 3)) for level in encoded[1:]], 1)}
