"""The head of Faster R-CNN and Cascade R-CNN: a region proposal network, then box heads."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import box_iou, clip_boxes_to_image, generalized_box_iou_loss

from polypsight.networks.layers import Outputs, select_top_boxes

ROI_SIZE = 7
# Maps each image's xyxy boxes, in pixels, to (total box count, channels, ROI_SIZE, ROI_SIZE).
RoiPooler = Callable[[list[Tensor]], Tensor]


class BoxHead(nn.Module):
    """Returns each RoI's logit and regressed box. RoIs with IoU >= `min_iou` are its positives."""

    def __init__(self, channels: int, hidden_size: int, min_iou: float, stage: int) -> None:
        super().__init__()
        self.min_iou = min_iou
        self.coder = BoxCoder(tuple((stage + 1) * weight for weight in (10.0, 10.0, 5.0, 5.0)))
        self.describe = TwoMLPHead(channels * ROI_SIZE**2, hidden_size)
        self.score, self.move = nn.Linear(hidden_size, 1), nn.Linear(hidden_size, 4)
        nn.init.normal_(self.move.weight, std=1e-3)

    def forward(self, rois: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        features = self.describe(rois)
        return self.score(features)[:, 0], self.coder.decode_single(self.move(features), boxes)


class ScaledRPNHead(RPNHead):  # type: ignore[misc]
    """Scales logits down at inference, where they only rank, so no sigmoid saturates into ties."""

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, deltas = super().forward(features)
        return logits if self.training else [level / 16 for level in logits], deltas


class RCNNHead(nn.Module):
    """Returns `loss` if given `true_boxes`, otherwise `boxes`, as docs/recipes.md specifies.

    `anchor_sizes` holds each feature level's sizes in pixels, `iou_thresholds` has one entry per
    cascade stage, and `proposal_count` is per image.
    """

    def __init__(
        self,
        channels: int,
        anchor_sizes: Sequence[tuple[int, ...]],
        iou_thresholds: Sequence[float],
        hidden_size: int,
        proposal_count: int,
    ) -> None:
        super().__init__()
        generator = AnchorGenerator(tuple(anchor_sizes), ((0.5, 1.0, 2.0),) * len(anchor_sizes))
        self.proposer = RegionProposalNetwork(
            generator,
            ScaledRPNHead(channels, generator.num_anchors_per_location()[0]),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 4 * proposal_count, "testing": 4 * proposal_count},
            post_nms_top_n={"training": 2 * proposal_count, "testing": proposal_count},
            nms_thresh=0.7,
        )
        self.sampler = BalancedPositiveNegativeSampler(proposal_count, 0.25)
        self.heads = nn.ModuleList(
            BoxHead(channels, hidden_size, iou, stage) for stage, iou in enumerate(iou_thresholds)
        )

    def forward(
        self,
        images: Tensor,
        features: dict[str, Tensor],
        pool_rois: RoiPooler,
        true_boxes: list[Tensor] | None,
    ) -> Outputs:
        size = int(images.shape[-1])
        image_list = ImageList(images, [(size, size)] * len(images))
        targets = [{"boxes": boxes} for boxes in true_boxes or ()]
        # bfloat16 has too few mantissa bits for pixel coordinates.
        with torch.autocast(images.device.type, enabled=False):
            proposals, rpn_losses = self.proposer(image_list, features, targets)
            if true_boxes is None:
                return {"boxes": self._predict_boxes(proposals, pool_rois, size)}
            head_loss = self._compute_loss(proposals, true_boxes, pool_rois, size)
            return {"loss": (sum(rpn_losses.values()) + head_loss)[None]}

    def _predict_boxes(self, boxes: list[Tensor], pool_rois: RoiPooler, size: int) -> Tensor:
        """Return the last stage's boxes, divided by the image `size`, with the mean stage score."""
        stage_scores = []
        for head in self.heads:
            logits, regressed = head(pool_rois(boxes), torch.cat(boxes))
            stage_scores.append(logits.sigmoid())
            boxes = _split_by_image(clip_boxes_to_image(regressed, (size, size)), boxes)
        rows = torch.cat([torch.cat(boxes) / size, torch.stack(stage_scores).mean(0)[:, None]], 1)
        return torch.cat([select_top_boxes(chunk[None]) for chunk in _split_by_image(rows, boxes)])

    def _compute_loss(
        self, boxes: list[Tensor], true_boxes: list[Tensor], pool_rois: RoiPooler, size: int
    ) -> Tensor:
        """Sum cross-entropy and GIoU loss over the stages, halving the weight at each stage."""
        losses = []
        for stage, head in enumerate(self.heads):
            assert isinstance(head, BoxHead)
            pairs = zip(boxes, true_boxes, strict=True)
            samples = [self._sample_proposals(*pair, head.min_iou) for pair in pairs]
            boxes = [sample[0] for sample in samples]
            proposals, targets, is_positive = map(torch.cat, zip(*samples, strict=True))
            logits, regressed = head(pool_rois(boxes), proposals)
            box_loss = generalized_box_iou_loss(regressed[is_positive], targets[is_positive], "sum")
            class_loss = F.binary_cross_entropy_with_logits(logits, is_positive.float())
            losses.append((class_loss + box_loss / is_positive.sum().clamp(min=1)) / 2**stage)
            boxes = _split_by_image(clip_boxes_to_image(regressed.detach(), (size, size)), boxes)
        return torch.stack(losses).sum()

    def _sample_proposals(
        self, proposals: Tensor, true_boxes: Tensor, min_iou: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return sampled proposals, their highest-IoU true boxes, and whether IoU >= `min_iou`."""
        proposals = torch.cat([proposals, true_boxes])
        true_boxes = F.pad(true_boxes, (0, 0, 0, 1))  # so that `max` works on a polyp-free image
        iou, indices = box_iou(proposals, true_boxes).nan_to_num().max(1)
        (positives,), (negatives,) = self.sampler([(iou >= min_iou).long()])
        is_sampled = (positives | negatives).bool()
        return proposals[is_sampled], true_boxes[indices[is_sampled]], iou[is_sampled] >= min_iou


def _split_by_image(rows: Tensor, boxes: list[Tensor]) -> list[Tensor]:
    """Split `rows` into chunks with the lengths of the per-image tensors in `boxes`."""
    # Tracing a split would record the proposal count as a constant, but it varies by image.
    return [rows] if len(boxes) == 1 else list(rows.split(list(map(len, boxes))))
