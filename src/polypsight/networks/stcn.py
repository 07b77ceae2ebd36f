"""STCN (Cheng et al., 2021) as team He_HIK used it, initialised by a single-frame network."""

import torch
from torch import Tensor, nn

from polypsight.networks.layers import ConvBNReLU, Outputs, create_encoder, resize_like, upsample_2x

_NEW_OBJECT_LOGIT = 2.0  # single-frame logits above this threshold start a new track


class STCN(nn.Module):
    """Propagates masks by reading the `top` nearest of the stored keys, of `key_width` channels.

    With `tracks` false it is the single-frame network, whose weights initialise the full one.

    The memory is (batch, slots, key_width + 2 * width + 1, h, w). The last slot holds the previous
    frame, and the others every `interval`th frame before it. The last channel is a frame counter
    that cycles from 1 to `interval`, so 0 marks an empty slot.
    """

    def __init__(
        self,
        encoder: str = "resnet50.a1_in1k",
        value_encoder: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        tracks: bool = True,
        width: int = 256,
        key_width: int = 64,
        slots: int = 8,
        interval: int = 5,
        top: int = 20,
    ) -> None:
        super().__init__()
        self.tracks, self.key_width = tracks, key_width
        self.slots, self.interval, self.top = slots, interval, top
        self.encoder, channels = create_encoder(encoder, pretrained, (-4, -3, -2))
        self.compress = ConvBNReLU(channels[2], 2 * width, 3)
        self.descend = nn.ModuleList(
            ConvBNReLU(in_channels, width, 3) for in_channels in (2 * width, width, width)
        )
        self.skips = nn.ModuleList(ConvBNReLU(count, width) for count in channels[1::-1])
        self.mask = nn.Conv2d(width, 1, 3, padding=1)
        if tracks:
            self.key = nn.Conv2d(channels[2], key_width, 3, padding=1)
            self.value_encoder, channels = create_encoder(value_encoder, pretrained, (-2,), 4)
            self.value = ConvBNReLU(channels[0] + 2 * width, 2 * width)
            self.read = nn.Conv2d(2 * width, 2 * width, 1, bias=False)

    def forward(self, images: Tensor, memory: Tensor | None = None) -> Outputs:
        *skips, coarse = self.encoder(images)
        features = self.compress(coarse)
        if not self.tracks:
            return {"mask": self._decode_mask(features, skips)}
        keys = self.key(coarse)
        if memory is None:
            template = torch.cat([keys, features, keys[:, :1]], 1)[:, None]
            memory = torch.zeros_like(template).repeat(1, self.slots, 1, 1, 1)
        readout = features + self.read(self._read_memory(memory, keys).reshape_as(features))
        # One decoder pass, over a doubled batch: without the memory, then with it.
        skips = [torch.cat([skip, skip]) for skip in skips]
        logits = self._decode_mask(torch.cat([features, readout]), skips)
        single_frame, propagated = logits.reshape(2, -1, *logits.shape[1:]).unbind(0)
        mask = torch.where(memory[:, -1, -1:, :1, :1] > 0, propagated, single_frame)
        if not self.training:  # a polyp that appears later is not in the memory
            is_new_object = single_frame > _NEW_OBJECT_LOGIT
            mask = torch.where(is_new_object, torch.maximum(single_frame, mask), mask)
        image_and_mask = torch.cat([images, resize_like(mask, images).sigmoid()], 1)
        values = self.value(torch.cat([self.value_encoder(image_and_mask)[0], features], 1))
        memory = self._write_memory(memory, keys, values)
        return {"mask": mask, "side_masks": single_frame, "memory": memory}

    def _decode_mask(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        features = self.descend[0](features)
        for index, skip in enumerate(skips[::-1]):
            features = self.descend[index + 1](upsample_2x(features) + self.skips[index](skip))
        return upsample_2x(self.mask(features))

    def _read_memory(self, memory: Tensor, keys: Tensor) -> Tensor:
        """Return, per position in `keys`, the softmax-weighted values of the `top` nearest keys."""
        entries = memory.transpose(1, 2).flatten(2)
        stored_keys, values = entries[:, : self.key_width], entries[:, self.key_width : -1]
        # Negative squared L2 distance, without the query's norm, which cancels in the softmax.
        queries = keys.flatten(2).transpose(1, 2)
        affinity = 2 * queries @ stored_keys - stored_keys.square().sum(1, True)
        affinity = affinity.float() / self.key_width**0.5 - 1e4 * (entries[:, -1:] == 0)
        top_affinity, indices = affinity.topk(min(self.top, int(entries.shape[2])), dim=2)
        weights = torch.zeros_like(affinity).scatter(2, indices, top_affinity.softmax(2))
        return values @ weights.transpose(1, 2)

    def _write_memory(self, memory: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Append a frame. The previous frame is retained only if its counter is 1."""
        counter = memory[:, -1, -1:]
        entry = torch.cat([keys, values, counter * (counter < self.interval) + 1], 1)[:, None]
        is_retained = counter[:, None, :, :1, :1] == 1
        return torch.cat([torch.where(is_retained, memory[:, 1:], memory[:, :-1]), entry], 1)
