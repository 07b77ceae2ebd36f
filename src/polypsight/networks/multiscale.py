"""Hierarchical multi-scale attention (Tao et al., 2020) on HRNet-OCR."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polypsight.networks.layers import (
    ConvBNReLU,
    Outputs,
    apply_per_level,
    create_encoder,
    resize_like,
)


class OCRModule(nn.Module):
    """Object-contextual representations (Yuan et al., 2020): each pixel attends to the mean polyp
    and background features. Returns the new features and the auxiliary logits of those regions.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        key_channels = channels // 2
        self.regions = nn.Conv2d(channels, 1, 1)
        self.query = ConvBNReLU(channels, key_channels)
        self.key, self.value = nn.Linear(channels, key_channels), nn.Linear(channels, channels)
        self.join = ConvBNReLU(2 * channels, channels)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        aux_logits = self.regions(features)
        region_weights = torch.cat([aux_logits, -aux_logits], 1).flatten(2).softmax(2)
        objects = region_weights @ features.flatten(2).transpose(1, 2)
        affinity = self.key(objects) @ self.query(features).flatten(2) / self.key.out_features**0.5
        context = (self.value(objects).transpose(1, 2) @ affinity.softmax(1)).reshape_as(features)
        return self.join(torch.cat([features, context], 1)), aux_logits


class MultiScaleAttention(nn.Module):
    """Predicts each scale's attention weight relative to the next larger, with `width` channels.

    Training uses the two smallest `scales`. Inference chains the weights through all of them.
    """

    def __init__(
        self,
        encoder: str = "hrnet_w48.ms_in1k",
        pretrained: bool = True,
        width: int = 512,
        scales: Sequence[float] = (0.5, 1.0, 2.0),
    ) -> None:
        super().__init__()
        self.scales = sorted(map(float, scales))
        self.encoder, channels = create_encoder(encoder, pretrained, (-4, -3, -2, -1))
        self.laterals = nn.ModuleList(ConvBNReLU(count, width) for count in channels)
        self.blend = ConvBNReLU(width, width, 3)
        self.context = OCRModule(width)
        self.mask = nn.Conv2d(width, 1, 1)
        self.trust = nn.Sequential(
            ConvBNReLU(width, width // 2, 3), nn.Conv2d(width // 2, 1, 1), nn.Sigmoid()
        )

    def forward(self, images: Tensor) -> Outputs:
        *smaller_scales, largest_scale = self.scales[:2] if self.training else self.scales
        logits, aux_logits, _ = self._predict_scale(images, largest_scale)
        for scale in smaller_scales[::-1]:
            scale_logits, scale_aux_logits, features = self._predict_scale(images, scale)
            weight = resize_like(self.trust(features), logits)
            logits = logits + weight * (resize_like(scale_logits, logits) - logits)
            aux_logits = aux_logits + weight * (resize_like(scale_aux_logits, logits) - aux_logits)
        return {"mask": logits, "side_masks": aux_logits}

    def _predict_scale(self, images: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, auxiliary logits and features of `images` resized by `scale`."""
        encoded = self.encoder(F.interpolate(images, scale_factor=scale, mode="bilinear"))
        levels = apply_per_level(self.laterals, encoded)
        fused = self.blend(sum(resize_like(level, levels[0]) for level in levels))
        features, aux_logits = self.context(fused)
        return self.mask(features), aux_logits, features
