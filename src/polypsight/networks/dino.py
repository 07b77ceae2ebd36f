"""DinoSegmenter, the `accurate` model: a self-supervised ViT with a convolutional decoder."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers.pos_embed import resample_abs_pos_embed
from torch import Tensor, nn

from polypsight.core.frame import SCENES
from polypsight.networks.layers import (
    ClassificationHead,
    ConvBNReLU,
    Outputs,
    SeparableConv,
    apply_per_level,
    freeze_modules,
    upsample_2x,
)


class DinoSegmenter(nn.Module):
    """Tokens from the ViT blocks at indices `taps` localise a polyp. A shallow branch on the
    pixels refines its boundary, for which a 14-pixel patch is too coarse.

    `side`, the image size in pixels, must be a multiple of the patch size. `width` is the
    decoder's channel count. The embeddings and the first `frozen_blocks` blocks are frozen.
    """

    def __init__(
        self,
        encoder: str = "vit_small_patch14_dinov2.lvd142m",
        pretrained: bool = True,
        side: int = 336,
        frozen_blocks: int = 4,
        taps: tuple[int, ...] = (3, 7, 11),
        width: int = 128,
        drop_path: float = 0.1,
        scene_head: bool = False,
    ) -> None:
        super().__init__()
        vit = timm.create_model(
            encoder, pretrained, img_size=side, dynamic_img_size=True, drop_path_rate=drop_path
        )
        if not isinstance(vit, timm.models.VisionTransformer):
            raise TypeError(f"encoder '{encoder}' is not a plain vision transformer")
        vit.norm = nn.Identity()  # `self.norms` has one per tap
        if frozen_blocks:
            vit.requires_grad_(False)
            vit.blocks.requires_grad_(True)
            freeze_modules(list(vit.blocks)[:frozen_blocks])
        self.encoder = vit
        self.taps = list(taps)
        self.norms = nn.ModuleList(nn.LayerNorm(vit.embed_dim) for _ in taps)
        self.fuse = nn.Sequential(
            ConvBNReLU(len(taps) * vit.embed_dim, width), ConvBNReLU(width, width, 3)
        )
        self.split = nn.Sequential(ConvBNReLU(width, 4 * 48), nn.PixelShuffle(2))
        self.middle = ConvBNReLU(48, 32, 3)
        self.detail = nn.Sequential(ConvBNReLU(3, 16, 3, 2), ConvBNReLU(16, 32, 3))
        self.refine = nn.Sequential(SeparableConv(32, 32), SeparableConv(32, 32))
        self.mask = nn.Conv2d(32, 1, 1)
        self.coarse_mask = nn.Conv2d(width, 1, 1)
        self.neoplastic = nn.Conv2d(width, 1, 1)
        self.presence = ClassificationHead(width)
        self.scene_head = ClassificationHead(vit.embed_dim, len(SCENES)) if scene_head else None
        nn.init.constant_(self.mask.bias, -2.0)  # type: ignore[arg-type]
        vit.register_load_state_dict_pre_hook(_resample_position_embedding)

    def forward(self, images: Tensor) -> Outputs:
        levels: Any = self.encoder.forward_intermediates(images, self.taps, intermediates_only=True)
        tokens = apply_per_level(self.norms, (level.permute(0, 2, 3, 1) for level in levels))
        features = self.fuse(torch.cat(tokens, 3).permute(0, 3, 1, 2))
        detail_size = [8 * int(grid_size) for grid_size in features.shape[2:]]
        detail = self.detail(F.interpolate(images, detail_size, mode="bilinear"))
        fine = self.refine(upsample_2x(self.middle(self.split(features))) + detail)
        coarse = F.interpolate(self.coarse_mask(features), scale_factor=4.0, mode="bilinear")
        middle_tokens = tokens[len(tokens) // 2]
        outputs = {
            "mask": upsample_2x(self.mask(fine) + coarse),
            "presence": self.presence(features)[:, 0],
            "neoplastic": self.neoplastic(features),
            "appearance": middle_tokens.permute(0, 3, 1, 2),
            "features": features,
        }
        if self.scene_head:
            return outputs | {"scene_logits": self.scene_head(tokens[-1].permute(0, 3, 1, 2))}
        return outputs | {"scene": middle_tokens.mean((1, 2))}

    def probe_features(self, images: Tensor) -> Outputs:
        """Return only `appearance` for `images`, skipping the last blocks and the decoder."""
        middle_index = len(self.taps) // 2
        levels: Any = self.encoder.forward_intermediates(
            images, [self.taps[middle_index]], stop_early=True, intermediates_only=True
        )
        tokens = self.norms[middle_index](levels[0].permute(0, 2, 3, 1))
        return {"appearance": tokens.permute(0, 3, 1, 2)}


def _resample_position_embedding(
    vit: timm.models.VisionTransformer, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Load hook: interpolate a `pos_embed` that was trained at another image size."""
    if (key := f"{prefix}pos_embed") in state_dict:
        prefix_token_count = 0 if vit.no_embed_class else vit.num_prefix_tokens
        state_dict[key] = resample_abs_pos_embed(
            state_dict[key], list(vit.patch_embed.grid_size), num_prefix_tokens=prefix_token_count
        )
