"""Frames without masks, frame-level labels and online distillation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import render_field_of_view

import polypsight
from polypsight.core.errors import RecipeError
from polypsight.formats.card import compute_frame_key, read_trained_frames
from polypsight.formats.recipe import Loss, Recipe
from polypsight.metrics.probability_maps import compute_auc
from polypsight.training.dataset import Batch, BatchDataset
from polypsight.training.distillation import ImitationLoss
from polypsight.training.examples import Example, PackedExample
from polypsight.training.losses import Objective, SceneLoss
from polypsight.training.options import TrainingOptions
from polypsight.training.run import train

IMAGE, MASK = render_field_of_view(size=(96, 96))
POLYP = PackedExample.from_example(Example(IMAGE, np.dstack([MASK, MASK * 0, MASK * 0])))


def create_empty_example(labels, has_mask=True):
    return replace(PackedExample.from_example(Example(IMAGE, IMAGE * 0), labels), has_mask=has_mask)


def draw_batch(example, augment):
    """A batch of `example` alone, with `POLYP` as a donor."""
    recipe = Recipe(name="t", network={"name": "lumen"}, input={"side": 96}, augment=augment)
    return BatchDataset([example, POLYP], [16, 0], recipe, step_count=1)[0]


def test_a_crop_makes_positive_scene_labels_unknown_and_keeps_the_others():
    example = create_empty_example({"outside": False, "caecum": True, "instrument": False})
    assert draw_batch(example, {}).labels.unique(dim=0).tolist() == [[0, 1, -1, 0, -1]]
    cropped = draw_batch(example, {"beside_polyp": 1})
    assert cropped.labels.unique(dim=0).tolist() == [[0, -1, -1, 0, -1]]
    photograph = draw_batch(create_empty_example({"outside": True}), {"beside_polyp": 1})
    assert photograph.labels[:, 0].eq(1).all()


def test_polyps_are_pasted_only_onto_endoscopy_with_a_known_mask():
    augment = {"paste_on_negative": 1, "copy_paste": 1}
    pasted = draw_batch(create_empty_example({"polyp": False}), augment)
    has_polyp = pasted.targets.flatten(1).bool().any(1)
    assert has_polyp.sum() > 12 and pasted.labels[has_polyp, -1].eq(-1).all()
    for example in (
        create_empty_example({"outside": True}),
        create_empty_example({}, has_mask=False),
    ):
        assert not draw_batch(example, augment).targets.any()


def test_an_inset_removes_the_target_that_it_covers():
    white = np.full((96, 96, 3), 255, np.uint8)
    for name in ("inset", "corner_mask"):
        batch = draw_batch(PackedExample.from_example(Example(white, white)), {name: 1})
        assert torch.equal(batch.targets[..., 0] > 0, batch.images.amin(3) > 250)
        assert not batch.targets.flatten(1).all(1).any()


def test_an_unknown_label_has_no_gradient():
    outputs = {
        "scene_logits": torch.zeros(1, 4, requires_grad=True),
        "presence": torch.zeros(1, requires_grad=True),
    }
    SceneLoss()(outputs, torch.tensor([[0.0, 1, -1, -1, 1]])).backward()
    assert outputs["scene_logits"].grad.sign().tolist() == [[1, -1, 0, 0]]
    assert outputs["presence"].grad < 0


def compute_mask_gradients(has_mask, teacher_weights=(0, 0), **teacher_outputs):
    """The gradient on each of two empty frames, at probability 0.5."""
    logits, pixels = torch.zeros(2, 1, 1, 1, requires_grad=True), torch.zeros(2, 8, 8, 3)
    batch = Batch(
        pixels,
        pixels,
        torch.zeros(2, 0, 4),
        -torch.ones(2, 5),
        torch.tensor(has_mask),
        torch.tensor(teacher_weights).float(),
    )
    Objective([Loss(name="bce")])({"mask": logits, **teacher_outputs}, batch).backward()
    return logits.grad.flatten().tolist()


def test_a_frame_without_a_mask_is_not_taken_as_polyp_free():
    assert compute_mask_gradients([True, False]) == [0.5, 0]
    assert compute_mask_gradients([False, False]) == [0, 0]


def test_an_online_teacher_sets_its_fraction_of_the_target():
    gradients = compute_mask_gradients(
        [True, False], [0.25, 1], teacher_probability=torch.ones(2, 1, 4, 4)
    )
    assert gradients == pytest.approx([(0.5 - 0.25) / 2, (0.5 - 1) / 2])


@pytest.mark.parametrize("name", ["features", "neoplastic", "scene_logits"])
def test_the_imitation_loss_prefers_the_teachers_output(name):
    torch.manual_seed(0)
    loss, targets = ImitationLoss(4, 4), torch.ones(2, 3, 8, 8)
    student = 5 * torch.randn(
        {"features": (2, 4, 4, 4), "neoplastic": (2, 1, 4, 4)}.get(name, (2, 4))
    )
    expected = loss.projection(student) if name == "features" else student
    same, opposite = (
        loss({name: student, f"teacher_{name}": sign * expected}, targets) for sign in (1, -1)
    )
    assert same < 0.3 and opposite > 1.5
    assert loss({name: student}, targets) == 0


def test_auc_counts_ordered_pairs_and_half_of_the_ties():
    assert compute_auc([3, 2, 0], [2, 1]) == pytest.approx(3.5 / 6)


@pytest.fixture
def scene_directory(tmp_path):
    """Noise images, which are green for `outside` and blue for `caecum`."""
    random = np.random.default_rng(0)
    for name, maximum in (("outside", (60, 255, 60)), ("caecum", (200, 90, 255))):
        for split, count in (("train", 95), ("val", 4), ("test", 2)):
            (directory := tmp_path / "scenes" / name / split).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(0, maximum, (48, 48, 3), np.uint8)
                Image.fromarray(pixels).save(directory / f"{index}.png")
    return tmp_path / "scenes"


def test_scene_heads_are_trained_exported_and_scored(data, recipe, scene_directory, tmp_path):
    recipe.write_text(
        recipe.read_text()
        .replace('Tiny", width = 12', 'TinyWithScenes"')
        .replace('{name = "dice"}', '{name = "dice"}, {name = "scene"}')
        + """
        [data.groups]
        outside = {frames = ["*/outside"], share = 1, labels = {outside = true}}
        caecum = {frames = ["*/caecum"], share = 1, labels = {caecum = true}}
        colon = {frames = ["*/images"], share = 3, labels = {caecum = false}}
        """
    )
    options = TrainingOptions(recipe, steps=200, threads=1, scenes=[scene_directory])
    card = train([data], tmp_path / "model", options)
    assert {score.scene: score.auc for score in card.scene_scores} == {"outside": 1, "caecum": 1}
    held_out = {compute_frame_key(path) for path in scene_directory.glob("*/[vt][ae]*/*.png")}
    assert len(held_out) == 12 and not held_out & read_trained_frames(tmp_path / "model")
    detector = polypsight.load(tmp_path / "model")
    assert detector(scene_directory / "outside/test/0.png").status == "not_endoscopy"
    assert detector(scene_directory / "caecum/test/0.png").status == "ok"
    assert detector(data / "images/1.png").status == "ok"


def test_scene_frames_that_no_group_matches_are_refused(data, recipe, scene_directory, tmp_path):
    with pytest.raises(RecipeError, match="matches the scene frames 'scenes/caecum'"):
        train(
            [data], tmp_path / "model", TrainingOptions(recipe, steps=1, scenes=[scene_directory])
        )


def test_an_online_teacher_changes_only_the_steps_after_its_start(data, recipe, tmp_path):
    text = recipe.read_text() + "data = {teacher_online = true, teacher_start = START}"

    def train_weights(name, start, teacher):
        recipe.write_text(text.replace("START", str(start)))
        train([data], tmp_path / name, TrainingOptions(recipe, steps=4, threads=1, teacher=teacher))
        return torch.load(tmp_path / name / "training/checkpoint.pt")["model"]["network.0.weight"]

    untaught = train_weights("untaught", 0.5, None)
    assert torch.equal(train_weights("late", 1.0, "fast"), untaught)
    assert not torch.equal(train_weights("taught", 0.5, "fast"), untaught)
