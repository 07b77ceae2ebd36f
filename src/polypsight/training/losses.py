"""The losses that a recipe can name, and their weighted sum.

A mask loss is called with logits and a target from 0 to 1, both (batch, 1, h, w).
"""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from polypsight.formats.recipe import Loss
from polypsight.networks.layers import Outputs, resize_like
from polypsight.networks.maskformer import NO_OBJECT
from polypsight.networks.registry import build_component
from polypsight.training.dataset import Batch
from polypsight.training.examples import NEOPLASTIC, NON_NEOPLASTIC, POLYP

LOSSES = {
    "bce": "torch.nn:BCEWithLogitsLoss",
    "dice": "polypsight.training.losses:DiceLoss",
    "tversky": "polypsight.training.losses:TverskyLoss",
    "focal": "polypsight.training.losses:FocalLoss",
    "mse": "polypsight.training.losses:SquaredError",
    "rmi": "polypsight.training.losses:RegionMutualInformation",
    "structure": "polypsight.training.losses:StructureLoss",
    "hard_negative": "polypsight.training.losses:HardNegativeLoss",
    "presence": "polypsight.training.losses:PresenceLoss",
    "type": "polypsight.training.losses:TypeLoss",
    "scene": "polypsight.training.losses:SceneLoss",
    "imitation": "polypsight.training.distillation:ImitationLoss",
    "own": "polypsight.training.losses:DetectionLoss",
    "matched": "polypsight.training.losses:SetCriterion",
    "distil": "polypsight.training.distillation:HierarchicalDistillation",
}
_PIXEL_AXES = (1, 2, 3)


class DiceLoss(nn.Module):
    """One minus soft Dice, for each image. An empty map on an empty frame has no loss."""

    def __init__(self, smooth: float = 1.0) -> None:
        super().__init__()
        self.smooth = smooth

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        predicted = logits.sigmoid()
        intersection = 2 * (predicted * target).sum(_PIXEL_AXES) + self.smooth
        return 1 - (intersection / ((predicted + target).sum(_PIXEL_AXES) + self.smooth)).mean()


class TverskyLoss(nn.Module):
    """Dice in which a missed pixel costs `miss`, and a false one the rest (Salehi et al., 2017)."""

    def __init__(self, miss: float = 0.7, smooth: float = 1.0) -> None:
        super().__init__()
        self.miss, self.smooth = miss, smooth

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        predicted = logits.sigmoid()
        intersection = (predicted * target).sum(_PIXEL_AXES) + self.smooth
        denominator = (self.miss * target + (1 - self.miss) * predicted).sum(
            _PIXEL_AXES
        ) + self.smooth
        return 1 - (intersection / denominator).mean()


class FocalLoss(nn.Module):
    """Cross-entropy that down-weights easy pixels (Lin et al., 2017)."""

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return torch.as_tensor(sigmoid_focal_loss(logits, target, reduction="mean"))


class RegionMutualInformation(nn.Module):
    """Conditional entropy of the target's patches given the prediction's (Zhao et al., 2019)."""

    def __init__(self, radius: int = 3, pooling: int = 3) -> None:
        super().__init__()
        self.radius, self.pooling = radius, pooling

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        truth, predicted = map(self._extract_patches, (target, logits.sigmoid()))
        # Patches of a constant map have a singular covariance.
        regulariser = 5e-4 * torch.eye(self.radius**2, device=truth.device, dtype=truth.dtype)
        joint = truth @ predicted.mT
        explained = joint @ torch.linalg.solve(predicted @ predicted.mT + regulariser, joint.mT)
        entropy: Tensor = (
            torch.logdet(truth @ truth.mT - explained + regulariser) - regulariser.logdet()
        )
        return (entropy.mean() / (2 * self.radius**2)).float()

    def _extract_patches(self, probabilities: Tensor) -> Tensor:
        patches = F.unfold(F.avg_pool2d(probabilities, self.pooling), self.radius).double()
        return patches - patches.mean(2, keepdim=True)


class SquaredError(nn.Module):
    """The mean squared error of the probability, which the first ResUNet was trained on."""

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(logits.sigmoid(), target)


class StructureLoss(nn.Module):
    """Cross-entropy plus IoU, both weighted towards edges and small polyps, after F3Net.

    `window` is the fraction of the side that an edge weights: 31 pixels in 352. The IoU is
    written with distances, so a teacher's soft target minimises it.
    """

    def __init__(self, edge_weight: float = 5.0, window: float = 31 / 352, smooth: float = 2e-4):
        super().__init__()
        self.edge_weight, self.window, self.smooth = edge_weight, window, smooth

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        radius = round(self.window * target.shape[-1] / 2)
        row_means = F.avg_pool2d(
            target, (1, 2 * radius + 1), 1, (0, radius), count_include_pad=False
        )
        local_means = F.avg_pool2d(
            row_means, (2 * radius + 1, 1), 1, (radius, 0), count_include_pad=False
        )
        weight = 1 + self.edge_weight * (local_means - target).abs()
        entropy = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="none")
        predicted = logits.sigmoid()
        difference = (weight * (predicted - target).abs()).mean(_PIXEL_AXES)
        union = ((weight * (predicted + target)).mean(_PIXEL_AXES) + difference) / 2
        # On an empty frame IoU is all or nothing, so there it only counts a sizeable false area.
        smooth = torch.where(target.amax(_PIXEL_AXES) > 0.5, self.smooth, 100 * self.smooth)
        return (
            entropy.sum(_PIXEL_AXES) / weight.sum(_PIXEL_AXES) + difference / (union + smooth)
        ).mean()


class HardNegativeLoss(nn.Module):
    """Cross-entropy on the `share` of each image that scores highest, away from any polyp.

    That is where stool, bubbles, folds, instruments and glare lie, which a mean over all pixels
    would dilute.
    """

    def __init__(self, share: float = 0.01, cells: int = 16) -> None:
        super().__init__()
        self.share, self.cells = share, cells

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        near_polyp = F.max_pool2d(F.adaptive_max_pool2d(target, self.cells), 3, 1, 1)
        costs = (F.softplus(logits) * (F.interpolate(near_polyp, logits.shape[2:]) < 0.1)).flatten(
            1
        )
        return costs.topk(max(1, round(self.share * costs.shape[1])), sorted=False).values.mean()


class HeadLoss(nn.Module):
    """A loss that takes every output and the whole target map, for heads beside the mask."""


class PresenceLoss(HeadLoss):
    """Cross-entropy on whether the image holds a polyp."""

    def forward(self, outputs: Outputs, targets: Tensor) -> Tensor:
        peak = F.avg_pool2d(targets[:, POLYP, None], 4).amax(_PIXEL_AXES)
        present = (4 * peak - 1).clamp(0.01, 0.99)
        return F.binary_cross_entropy_with_logits(outputs["presence"], present)


class TypeLoss(HeadLoss):
    """Cross-entropy on neoplastic or not, pooled over each image's polyps of known type."""

    def forward(self, outputs: Outputs, targets: Tensor) -> Tensor:
        logits = outputs["neoplastic"]
        type_masks = F.interpolate(
            targets[:, [NEOPLASTIC, NON_NEOPLASTIC]], logits.shape[2:], mode="area"
        )
        area = type_masks.sum((2, 3))
        pooled = (logits * type_masks).sum((2, 3)) / area.clamp(min=1e-3)
        truth = pooled.new_tensor([0.97, 0.03]).expand_as(pooled)
        is_known = (area > 0.25).float()
        return F.binary_cross_entropy_with_logits(pooled, truth, is_known, reduction="sum") / len(
            area
        )


class SceneLoss(nn.Module):
    """Cross-entropy on partial frame-level labels, summed over the classes.

    `labels` is (batch, len(FRAME_LABELS)), with -1 for an unknown label, which costs nothing. The
    last column, `polyp`, supervises the `presence` output. An absent head is skipped.
    """

    def __init__(self, smoothing: float = 0.002) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, outputs: Outputs, labels: Tensor) -> Tensor:
        loss = labels.new_zeros(())
        for name, columns in (("scene_logits", labels[:, :-1]), ("presence", labels[:, -1])):
            if name in outputs:
                loss = loss + self._sum_known_losses(outputs[name], columns) / len(labels)
        return loss

    def _sum_known_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        expected, is_known = labels.clamp(self.smoothing, 1 - self.smoothing), (labels >= 0).float()
        return F.binary_cross_entropy_with_logits(logits, expected, is_known, reduction="sum")


class DetectionLoss(HeadLoss):
    """The loss that a detector computes itself, since it depends on its anchors and proposals."""

    def forward(self, outputs: Outputs, targets: Tensor) -> Tensor:
        return outputs["loss"].mean()


class SetCriterion(HeadLoss):
    """MaskFormer's loss, after every decoder layer, on queries paired by Hungarian matching."""

    def __init__(self, focal_weight: float = 20.0, unmatched_weight: float = 0.1) -> None:
        super().__init__()
        self.focal_weight, self.unmatched_weight = focal_weight, unmatched_weight

    def forward(self, outputs: Outputs, targets: Tensor) -> Tensor:
        losses = []
        predictions = outputs["query_classes"], outputs["query_masks"].flatten(3)
        for classes, masks, polyp in zip(*predictions, targets[:, POLYP].flatten(1), strict=True):
            segments = torch.stack([1 - polyp, polyp])
            labels = (segments.amax(1) > 0.5).nonzero()[:, 0]
            for layer in zip(classes, masks, strict=True):
                losses.append(self._compute_layer_loss(*layer, labels, segments[labels]))
        return torch.stack(losses).mean()

    def _compute_layer_loss(
        self, classes: Tensor, masks: Tensor, labels: Tensor, segments: Tensor
    ) -> Tensor:
        with torch.no_grad():
            costs = self._compute_mask_costs(masks, segments) - classes.softmax(1)[:, labels]
        queries, matches = map(torch.from_numpy, linear_sum_assignment(costs.cpu().numpy()))
        target_classes = labels.new_full((len(classes),), NO_OBJECT)
        target_classes[queries] = labels[matches]
        entropy = F.cross_entropy(classes, target_classes, reduction="none")
        weights = torch.where(target_classes == NO_OBJECT, self.unmatched_weight, 1.0)
        focal = (weights * (1 - (-entropy).exp()) ** 2 * entropy).sum() / weights.sum()
        return focal + self._compute_mask_costs(masks[queries], segments[matches]).diagonal().mean()

    def _compute_mask_costs(self, masks: Tensor, segments: Tensor) -> Tensor:
        """The loss of each mask as each segment."""
        positive_costs = sigmoid_focal_loss(masks, torch.ones_like(masks)) @ segments.T
        negative_costs = sigmoid_focal_loss(masks, torch.zeros_like(masks)) @ (1 - segments).T
        probabilities = masks.sigmoid()
        dice = (2 * probabilities @ segments.T + 1) / (
            probabilities.sum(1)[:, None] + segments.sum(1) + 1
        )
        return torch.as_tensor(
            self.focal_weight * (positive_costs + negative_costs) / masks.shape[1] + 1 - dice
        )


class Objective(nn.Module):
    """A loss on the mask is also taken on a network's `side_masks`, and their mean is added."""

    def __init__(self, losses: list[Loss]) -> None:
        super().__init__()
        self.settings = losses
        self.terms = nn.ModuleList(
            build_component("loss", loss.name, LOSSES, loss.options) for loss in losses
        )

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Frames without a mask count only in the scene loss, unless an online teacher ran."""
        outputs = {name: output.float() for name, output in outputs.items()}
        targets = batch.targets.permute(0, 3, 1, 2).float() / 255
        if "mask" in outputs:
            targets = F.interpolate(targets, outputs["mask"].shape[2:], mode="area")
        masked_outputs = outputs
        if "teacher_probability" in outputs:
            teacher_map = resize_like(outputs["teacher_probability"], targets)[:, 0]
            targets[:, POLYP].lerp_(teacher_map, batch.teacher_weights.view(-1, 1, 1))
        elif len(indices := batch.has_mask.nonzero()[:, 0]) < len(targets):
            masked_outputs = {
                name: output[indices] if len(output) == len(targets) else output
                for name, output in outputs.items()
            }
            targets = targets[indices]
        values = [0 * next(iter(outputs.values())).mean()]  # keeps the graph if no loss applies
        for loss, term in zip(self.settings, self.terms, strict=True):
            if isinstance(term, SceneLoss):
                values.append(loss.weight * term(outputs, batch.labels))
            elif len(targets):
                values.append(loss.weight * _compute_term(term, masked_outputs, targets))
        return torch.stack(values).sum()


def _compute_term(term: nn.Module, outputs: Outputs, targets: Tensor) -> Tensor:
    if isinstance(term, HeadLoss):
        return torch.as_tensor(term(outputs, targets))
    polyp = targets[:, POLYP, None].contiguous()
    value: Tensor = term(outputs["mask"], polyp)
    if "side_masks" in outputs:
        aux_logits = outputs["side_masks"].split(1, dim=1)
        value = value + torch.stack([term(logits, polyp) for logits in aux_logits]).mean()
    return value
