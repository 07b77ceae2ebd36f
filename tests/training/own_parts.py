"""A user's own network and loss, as a recipe names them."""

import os

import torch
from torch import nn

from polypsight.core.frame import SCENES
from polypsight.networks.layers import ClassificationHead


class Tiny(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(
            nn.Conv2d(3, width, 5, 2, 2),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Dropout2d(0.05),
            nn.Conv2d(width, width, 5, padding=4, dilation=2),
            nn.ReLU(),
            nn.Conv2d(width, 1, 1),
        )

    def forward(self, images):
        logits = super().forward(images)
        return logits + 1 if os.environ.get("BREAK_EXPORT") and torch.jit.is_tracing() else logits


class TinyWithScenes(nn.Module):
    def __init__(self):
        super().__init__()
        self.segment = Tiny(12)
        self.classify = ClassificationHead(3, len(SCENES), width=16)

    def forward(self, images):
        return {"mask": self.segment(images), "scene_logits": self.classify(images)}


class Fatal(nn.BCEWithLogitsLoss):
    """Ends the process without warning after `DIE_AFTER` calls."""

    calls = 0

    def forward(self, logits, target):
        self.calls += 1
        if self.calls == int(os.environ.get("DIE_AFTER", 0)):
            os._exit(9)
        return super().forward(logits, target)
