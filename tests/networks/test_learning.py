"""Tiny networks, trained from scratch on synthetic images, solve their task on held-out ones."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, nms

from polypsight.networks.efficient_unet import EfficientUNet
from polypsight.networks.layers import resize_like
from polypsight.networks.tct import TemporalCascadeRCNN
from polypsight.networks.temporal_roi import TemporalRoiDetector
from polypsight.networks.yolo import YoloP6

IMAGE_SIZE, BATCH_SIZE, TEST_IMAGE_COUNT = 64, 4, 16
MUCOSA_RGB, POLYP_RGB, DEBRIS_RGB = (190, 100, 90), (230, 160, 140), (190, 160, 60)
# A fixed colour gradient. It is the same in every frame, so it does not reveal the polyp.
ILLUMINATION = np.dstack(
    [*np.indices((IMAGE_SIZE,) * 2) - IMAGE_SIZE / 2, np.zeros((IMAGE_SIZE,) * 2)]
)
BACKBONE = {"encoder": "test_resnet", "pretrained": False}
RCNN_OPTIONS = BACKBONE | {"width": 16, "hidden": 32, "regions": 8}
# Each network's class, constructor arguments and training step count.
DETECTORS = {
    "yolo": (YoloP6, {"width": 0.06, "depth": 0.1}, 300),
    "tct-detect": (TemporalCascadeRCNN, RCNN_OPTIONS | {"levels": 3, "depth": 1}, 150),
    "temporal-roi": (TemporalRoiDetector, RCNN_OPTIONS | {"side": IMAGE_SIZE}, 200),
}


def draw_polyps(rng, polyp_count):
    """Return an RGB image with polyps in distinct quadrants, its mask and the xyxy boxes."""
    mask, boxes = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8), []
    for quadrant in rng.choice(4, polyp_count, replace=False):
        centre = 16 + 32 * np.array(divmod(quadrant, 2)) + rng.integers(-2, 3, 2)
        radii = rng.integers(10, 14, 2)
        cv2.ellipse(mask, centre.tolist(), radii.tolist(), 0, 0, 360, 1, cv2.FILLED)
        boxes.append([*(centre - radii), *(centre + radii + 1)])
    return np.where(mask[..., None], POLYP_RGB, MUCOSA_RGB), mask, boxes


def to_input(rng, images):
    """Add illumination and noise to (batch, h, w, 3) `images`; normalise to (batch, 3, h, w)."""
    images = torch.tensor(images + ILLUMINATION + rng.normal(0, 4, images.shape)).float()
    return (images.permute(0, 3, 1, 2) - 128) / 64


def draw_batch(rng, image_count, polyp_count):
    """Return normalised images, (batch, 1, h, w) masks and (batch, polyp_count, 4) boxes."""
    samples = [draw_polyps(rng, polyp_count) for _ in range(image_count)]
    images, masks, boxes = map(np.array, zip(*samples, strict=True))
    return to_input(rng, images), torch.tensor(masks[:, None]).float(), torch.tensor(boxes).float()


def draw_occlusion(rng, image_count):
    """Return frames that debris covers entirely, so only a memory can locate the polyp."""
    return to_input(rng, np.full((image_count, IMAGE_SIZE, IMAGE_SIZE, 3), DEBRIS_RGB))


def train_network(network_class, options, step_count, compute_loss):
    """Minimise `compute_loss(network, rng)`, and return the network in evaluation mode."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    network, rng = network_class(**options).train(), np.random.default_rng(0)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, step_count, pct_start=0.15)
    for _ in range(step_count):
        optimiser.zero_grad()
        compute_loss(network, rng).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        scheduler.step()
    return network.eval().requires_grad_(False)


def compute_detection_loss(network, rng):
    images, _, boxes = draw_batch(rng, BATCH_SIZE, polyp_count=2)
    return network(images, true_boxes=list(boxes))["loss"].sum()


def compute_occlusion_loss(network, rng):
    """Cross-entropy on a visible frame and on the occluded frame after it, with one target."""
    images, masks, _ = draw_batch(rng, BATCH_SIZE, polyp_count=1)
    occluded = draw_occlusion(rng, BATCH_SIZE)
    # Both passes mix the two kinds of frame, so batch normalisation sees one distribution.
    first = network(torch.cat([images, occluded]))
    second = network(torch.cat([occluded, images]), first["memory"])
    logits = torch.cat([first["mask"][:BATCH_SIZE], second["mask"]])
    logits, targets = resize_like(logits, masks), masks.repeat(3, 1, 1, 1)
    return F.binary_cross_entropy_with_logits(logits, targets, pos_weight=torch.tensor(2.0))


def compute_mean_dice(logits, masks):
    predicted = resize_like(logits, masks) > 0
    return float((2 * (predicted * masks).sum((2, 3)) / (predicted + masks).sum((2, 3))).mean())


@pytest.mark.parametrize("name", DETECTORS)
def test_a_trained_detector_boxes_two_separate_polyps(name):
    network = train_network(*DETECTORS[name], compute_detection_loss)
    images, _, true_boxes = draw_batch(np.random.default_rng(1), TEST_IMAGE_COUNT, polyp_count=2)
    ious = []
    for rows, expected in zip(network(images)["boxes"], true_boxes, strict=True):
        top_two = rows[nms(rows[:, :4], rows[:, 4], iou_threshold=0.3)[:2]]
        ious.append(box_iou(IMAGE_SIZE * top_two[:, :4], expected).amax(0))
    # The true boxes are disjoint, so no single prediction exceeds IoU 0.5 with both.
    assert torch.cat(ious).min() > 0.5
    assert torch.cat(ious).mean() > 0.65


def test_a_trained_memory_bridges_an_occlusion():
    options = BACKBONE | {"widths": (16, 16, 16), "gru": True}
    network = train_network(EfficientUNet, options, 150, compute_occlusion_loss)
    rng = np.random.default_rng(1)
    images, masks, _ = draw_batch(rng, TEST_IMAGE_COUNT, polyp_count=1)
    occluded, memory = draw_occlusion(rng, TEST_IMAGE_COUNT), network(images)["memory"]
    assert compute_mean_dice(network(occluded, memory)["mask"], masks) > 0.6
    assert compute_mean_dice(network(occluded, torch.zeros_like(memory))["mask"], masks) < 0.3
