"""MaskFormer (Cheng et al., 2021) at team UCU's size: each query predicts a class and a mask."""

import torch
from torch import Tensor, nn
from torchvision.ops import MLP

from polypsight.networks.layers import (
    ConvBNReLU,
    Outputs,
    apply_per_level,
    create_encoder,
    encode_positions,
    upsample_2x,
)

BACKGROUND, POLYP, NO_OBJECT = range(3)


class MaskFormer(nn.Module):
    """The transformer decoder has `depth` layers of `width` channels, and the pixel decoder has
    `mask_width` channels. The image size must be a multiple of 32.

    Also returns `query_classes`, (batch, layers, queries, 3), and `query_masks`, (batch, layers,
    queries, h, w): logits of every decoder layer in training, otherwise of the last.
    """

    def __init__(
        self,
        encoder: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        width: int = 256,
        queries: int = 50,
        mask_width: int = 64,
        feed_forward: int = 1024,
        depth: int = 6,
    ) -> None:
        super().__init__()
        self.encoder, channels = create_encoder(encoder, pretrained, (-4, -3, -2, -1))
        self.laterals = nn.ModuleList(ConvBNReLU(count, mask_width) for count in channels)
        self.descend = nn.ModuleList(ConvBNReLU(mask_width, mask_width, 3) for _ in channels[1:])
        self.pixels = nn.Conv2d(mask_width, mask_width, 1)
        self.narrow = nn.Conv2d(channels[-1], width, 1)
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, max(1, width // 32), feed_forward, 0.0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.classes = nn.Linear(width, NO_OBJECT + 1)
        self.embed = MLP(width, [width, width, mask_width])

    def forward(self, images: Tensor) -> Outputs:
        encoded = self.encoder(images)
        *skips, features = apply_per_level(self.laterals, encoded)
        for block in self.descend:
            features = block(upsample_2x(features) + skips.pop())
        pixel_embeddings = self.pixels(features)
        tokens = self.narrow(encoded[-1]).flatten(2).transpose(1, 2)
        tokens = tokens + encode_positions(encoded[-1], tokens.shape[2])
        states = [self.queries.expand(images.shape[0], -1, -1)]
        for layer in self.layers:
            states.append(layer(states[-1], tokens))
        queries = self.norm(torch.stack(states[1:] if self.training else states[-1:], 1))
        classes = self.classes(queries)
        masks = torch.einsum("blqc,bchw->blqhw", self.embed(queries), pixel_embeddings)
        # Semantic inference: sum over queries of class probability times mask probability.
        scores = torch.einsum("bqk,bqhw->bkhw", classes[:, -1].softmax(2), masks[:, -1].sigmoid())
        log_scores = (scores.float() + 1e-4).log()
        mask = log_scores[:, POLYP, None] - log_scores[:, BACKGROUND, None]
        return {"mask": mask, "query_classes": classes, "query_masks": masks}
