"""Team WürzVision's detector: Faster R-CNN with Temporal RoI Align (Gong et al., 2021)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from polypsight.networks.layers import (
    ConvBNReLU,
    Outputs,
    apply_per_level,
    create_encoder,
    shift_memory,
    upsample_2x,
)
from polypsight.networks.rcnn import ROI_SIZE, RCNNHead

_STRIDE = 16


class TemporalRoiAlign(nn.Module):
    """Matches each RoI position to its `top_k` most similar positions in every past frame, then
    averages over the frames with multi-head attention.
    """

    def __init__(self, channels: int, top_k: int = 2, head_count: int = 4) -> None:
        super().__init__()
        self.channels, self.top_k, self.head_count = channels, top_k, head_count
        self.embed = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, features: Tensor, past: Tensor, boxes: list[Tensor]) -> Tensor:
        return torch.cat(
            [
                self._pool_rois(features[index, None], past[index], image_boxes)
                for index, image_boxes in enumerate(boxes)
            ]
        )

    def _pool_rois(self, features: Tensor, past: Tensor, boxes: Tensor) -> Tensor:
        """Pool one image's `boxes` from `features`, (1, c, h, w), and `past`, (frames, c, h, w)."""
        rois = roi_align(features, [boxes], ROI_SIZE, 1 / _STRIDE, 2, aligned=True)
        queries, keys = rois.permute(0, 2, 3, 1).reshape(-1, self.channels), past.flatten(2)
        similarity = F.normalize(queries, dim=1) @ F.normalize(keys, dim=1)
        top_similarity, indices = similarity.topk(self.top_k, dim=2)
        weights = torch.zeros_like(similarity).scatter(2, indices, top_similarity.softmax(2))
        past_count, head_channels = int(past.shape[0]), self.channels // self.head_count
        matches = weights @ keys.transpose(1, 2)
        matches = matches.reshape(past_count, -1, ROI_SIZE, ROI_SIZE, self.channels)
        clip = torch.cat([rois[None], matches.permute(0, 1, 4, 2, 3)])
        head_shape = past_count + 1, -1, self.head_count, head_channels, ROI_SIZE, ROI_SIZE
        embeddings = self.embed(clip.flatten(0, 1)).reshape(head_shape)
        attention = ((embeddings * embeddings[:1]).sum(3, True) / head_channels**0.5).softmax(0)
        pooled: Tensor = (attention * clip.reshape(head_shape)).sum(0)
        return pooled.flatten(1, 2)


class TemporalRoiDetector(nn.Module):
    """Uses one stride-16 feature map of `width` channels, with a memory of `past_frames` frames.

    `side`, the image size in pixels, sets the anchor sizes. `hidden` is the box head's hidden
    size, and `regions` the proposal count per image.
    """

    def __init__(
        self,
        encoder: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        side: int = 512,
        width: int = 512,
        hidden: int = 1024,
        regions: int = 256,
        past_frames: int = 2,
    ) -> None:
        super().__init__()
        self.past_frames = past_frames
        self.encoder, channels = create_encoder(encoder, pretrained, (-2, -1))
        self.laterals = nn.ModuleList(ConvBNReLU(count, width) for count in channels)
        self.blend = ConvBNReLU(width, width, 3)
        self.align = TemporalRoiAlign(width)
        anchor_sizes = [(side // 12, side // 6, side // 3, 2 * side // 3)]
        self.stages = RCNNHead(width, anchor_sizes, (0.5,), hidden, regions)

    def forward(
        self, images: Tensor, memory: Tensor | None = None, true_boxes: list[Tensor] | None = None
    ) -> Outputs:
        fine, coarse = apply_per_level(self.laterals, self.encoder(images))
        features = self.blend(fine + upsample_2x(coarse)).float()
        past, memory = shift_memory(memory, features, self.past_frames)
        pool_rois = partial(self.align, features, past)
        outputs: Outputs = self.stages(images, {"features": features}, pool_rois, true_boxes)
        return outputs | {"memory": memory}
