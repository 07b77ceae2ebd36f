"""Polyp-PVT (Dong et al., 2021) with team lswang's boundary aggregation gate."""

import torch
import torch.nn.functional as F
from timm.layers.cbam import CbamModule
from torch import Tensor, nn

from polypsight.networks.layers import (
    ConvBN,
    ConvBNReLU,
    Outputs,
    PartialDecoder,
    apply_per_level,
    create_encoder,
    resize_like,
)


class BoundaryGate(nn.Module):
    """Scales the features by 1 plus a predicted boundary attention map."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        layers = ConvBNReLU(in_channels, channels, 3), ConvBNReLU(channels, channels, 3)
        self.weigh = nn.Sequential(*layers, nn.Conv2d(channels, 1, 1), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return torch.as_tensor(features * (1 + self.weigh(features)))


class SimilarityAggregation(nn.Module):
    """SAM: projects `features` onto `grid_size ** 2` graph nodes, guided by the low-level
    `detail`, applies a graph convolution, and projects the result back.
    """

    def __init__(self, channels: int, grid_size: int = 4) -> None:
        super().__init__()
        self.grid_size, node_channels = grid_size, channels // 2
        self.state = nn.Conv2d(channels, node_channels, 1)
        self.key = nn.Conv2d(channels, node_channels, 1)
        self.across_nodes = nn.Conv1d(grid_size**2, grid_size**2, 1)
        self.across_channels = nn.Conv1d(node_channels, node_channels, 1, bias=False)
        self.widen = nn.Conv2d(node_channels, channels, 1, bias=False)

    def forward(self, features: Tensor, detail: Tensor) -> Tensor:
        keys = self.key(features)
        masked_keys = keys * resize_like(detail, features).softmax(1)[:, 1:2]
        # The anchors are the interior of a pooled grid. Resizing first makes the pooling
        # non-adaptive, which ONNX requires.
        size = 4 * (self.grid_size + 2)
        pooled = F.avg_pool2d(F.interpolate(masked_keys, (size, size), mode="bilinear"), 4)
        anchors = pooled[..., 1:-1, 1:-1].flatten(2).transpose(1, 2)
        projection = (anchors @ keys.flatten(2)).softmax(1)
        nodes = self.state(features).flatten(2) @ projection.transpose(1, 2)
        nodes = self.across_nodes(nodes.transpose(1, 2)).transpose(1, 2) - nodes
        nodes = F.relu(self.across_channels(nodes))
        return torch.as_tensor(features + self.widen((nodes @ projection).reshape_as(keys)))


class PolypPVT(nn.Module):
    """`encoder` is any timm backbone with strides 4 to 32. The decoder has `width` channels."""

    def __init__(self, encoder: str = "pvt_v2_b2.in1k", pretrained: bool = True, width: int = 32):
        super().__init__()
        self.encoder, channels = create_encoder(encoder, pretrained, (-4, -3, -2, -1))
        self.gate = BoundaryGate(channels[3], 2 * width)
        self.laterals = nn.ModuleList(ConvBN(count, width) for count in channels)
        self.camouflage = CbamModule(channels[0], rd_channels=max(4, channels[0] // 16))
        self.fusion = PartialDecoder(width)
        self.similarity = SimilarityAggregation(width)
        self.fused_mask, self.detailed_mask = nn.Conv2d(width, 1, 1), nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Outputs:
        finest, fine, middle, coarse = self.encoder(images)
        encoded = self.camouflage(finest), fine, middle, self.gate(coarse)
        detail, *levels = apply_per_level(self.laterals, encoded)
        fused = self.fusion(*levels)
        logits = [self.fused_mask(fused), self.detailed_mask(self.similarity(fused, detail))]
        aux_logits = F.interpolate(torch.cat(logits, 1), scale_factor=4.0, mode="bilinear")
        return {"mask": aux_logits.sum(1, keepdim=True), "side_masks": aux_logits}
