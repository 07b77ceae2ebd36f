import math

import numpy as np
import pytest
import torch
from support import render_field_of_view

from polypsight.networks.maskformer import NO_OBJECT
from polypsight.networks.xpnet import LEVEL_KEYS
from polypsight.training import losses
from polypsight.training.distillation import HierarchicalDistillation

MASK = render_field_of_view(size=(128, 128))[1]
TARGET = torch.from_numpy(np.stack([MASK > 127, MASK < 0])).float()[:, None]
HALF_POLYP = torch.tensor([1.0, 1, 0, 0]).view(1, 1, 2, 2)


@pytest.mark.parametrize(
    "loss",
    [
        losses.DiceLoss,
        losses.StructureLoss,
        losses.TverskyLoss,
        losses.FocalLoss,
        losses.RegionMutualInformation,
        losses.HardNegativeLoss,
    ],
)
def test_a_mask_loss_prefers_the_truth(loss):
    correct = 40 * TARGET - 20
    floor = 0.2 if loss is losses.RegionMutualInformation else 0.01  # its regulariser leaves a rest
    assert loss()(correct, TARGET) < floor < 0.3 < loss()(correct.roll(50, 2), TARGET)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.DiceLoss(smooth=0), 1 - 2 * 1.5 / (3 + 2)),
        (losses.TverskyLoss(miss=0.7, smooth=0), 1 - 1.5 / (1.5 + 0.7 * 0.5 + 0.3 * 1.5)),
        (losses.SquaredError(), (0.25**2 + 0.75**2) / 2),
        (
            losses.FocalLoss(),
            (0.25 * 0.25**2 * -math.log(0.75) + 0.75 * 0.75**2 * -math.log(0.25)) / 2,
        ),
    ],
)
def test_a_mask_loss_equals_its_formula_at_probability_three_quarters(loss, expected):
    assert loss(torch.full_like(HALF_POLYP, math.log(3)), HALF_POLYP).item() == pytest.approx(
        expected
    )


def test_the_hard_negative_loss_ignores_errors_beside_a_polyp():
    target = torch.zeros(1, 1, 64, 64)
    target[..., 8:16, 8:16] = 1
    near, far = (torch.full_like(target, -20) for _ in range(2))
    near[..., 16:20, 4:20], far[..., 48:52, 4:20] = 5, 5
    loss = losses.HardNegativeLoss()
    assert loss(near, target) < 1e-6 and loss(far, target).item() == pytest.approx(5, abs=0.01)


def test_the_presence_loss_takes_its_labels_from_the_masks():
    correct, wrong = (
        losses.PresenceLoss()({"presence": torch.tensor([sign, -sign]) * 4.0}, TARGET)
        for sign in (1, -1)
    )
    assert correct < 0.1 and wrong > 3


def test_the_type_loss_counts_only_polyps_of_known_type():
    logits, empty = torch.full((2, 1, 16, 16), 3.0), torch.zeros_like(TARGET)
    neoplastic, benign, unknown = (
        losses.TypeLoss()({"neoplastic": logits}, torch.cat([TARGET, *channels], 1))
        for channels in ((TARGET, empty), (empty, TARGET), (empty, empty))
    )
    assert unknown == 0 < neoplastic < 0.1 and benign > 1.4


def test_the_detection_loss_averages_the_networks_own():
    assert losses.DetectionLoss()({"loss": torch.tensor([1.0, 3])}, TARGET) == 2


def test_the_set_criterion_does_not_depend_on_the_order_of_the_queries():
    polyp = TARGET[:1]
    masks = 40 * torch.cat([1 - polyp, polyp, 0 * polyp], 1)[:, None] - 20
    classes = 20 * torch.eye(3)[[0, 1, NO_OBJECT]][None, None]

    def compute_loss(mask_order, class_order):
        outputs = {
            "query_masks": masks[:, :, mask_order],
            "query_classes": classes[:, :, class_order],
        }
        return losses.SetCriterion()(outputs, polyp)

    assert max(compute_loss([0, 1, 2], [0, 1, 2]), compute_loss([2, 0, 1], [2, 0, 1])) < 0.01
    assert compute_loss([0, 1, 2], [1, 0, 2]) > 1


def test_adversarial_distillation_moves_a_student_towards_its_teacher():
    torch.manual_seed(0)
    sizes = {"mask": 16} | {name: 16 >> level for level, name in enumerate(LEVEL_KEYS)}
    student = {
        name: torch.full((2, 1, size, size), -1.0, requires_grad=True)
        for name, size in sizes.items()
    }
    teacher = {f"taught_{name}": torch.ones_like(output) for name, output in student.items()}
    loss = HierarchicalDistillation(width=8)
    optimiser = torch.optim.Adam([*loss.parameters(), *student.values()], 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        loss(student | teacher | {"image": torch.zeros(2, 3, 16, 16)}, TARGET).backward()
        optimiser.step()
    assert student[LEVEL_KEYS[-1]].mean() > -0.7
