"""A run with `schedule.decay` can be lengthened or shortened."""

import os

import pytest
import torch
from support import run_command

from polypsight.core.errors import OutputError
from polypsight.formats.card import read_card
from polypsight.training.options import TrainingOptions
from polypsight.training.run import train


@pytest.fixture
def train_for(data, recipe, tmp_path):
    """Train into a named directory, and return the last weights."""
    schedule = "validations = 3, decay = 0.25, warm_up = 0, averaging = 0"
    recipe.write_text(recipe.read_text().replace("validations = 3", schedule))

    def run(name, steps):
        train([data], tmp_path / name, TrainingOptions(recipe, steps=steps, threads=1))
        return torch.load(tmp_path / name / "training/checkpoint.pt")["model"]["network.0.weight"]

    return run


def test_a_lengthened_run_equals_one_planned_at_that_length(train_for, tmp_path):
    train_for("lengthened", 16)
    first_curve = read_card(tmp_path / "lengthened").training.validation_curve
    assert torch.equal(train_for("lengthened", 40), train_for("planned", 40))
    training = read_card(tmp_path / "lengthened").training
    assert (training.steps, training.images) == (40, 160)
    assert (
        training.validation_curve[:3] == first_curve and training.validation_curve[-1].images == 160
    )


def test_a_killed_run_can_decay_from_its_checkpoint(train_for, data, recipe, tmp_path):
    arguments = ["train", data, "-o", "killed", "--recipe", recipe, "--steps", 40, "--threads", 1]
    killed = run_command(*arguments, cwd=tmp_path, env=os.environ | {"DIE_AFTER": "23"})
    assert killed.returncode == 9
    with pytest.raises(OutputError, match=r"taken 2\d steps .* not 20"):
        train_for("killed", 20)
    assert torch.equal(train_for("killed", 32), train_for("planned", 32))


def test_a_checkpoint_of_another_release_is_refused(train_for, tmp_path):
    train_for("model", 4)
    torch.save({"step": 4}, tmp_path / "model/training/checkpoint.pt")
    with pytest.raises(OutputError, match="another release wrote this checkpoint"):
        train_for("model", 8)
