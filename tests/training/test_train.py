import math
import os
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import compute_mask_dice, read_json, render_field_of_view, run_command

import polypsight
from polypsight.core.errors import ModelError, OutputError, PolypsightError
from polypsight.datasets.loading import load_samples
from polypsight.formats.card import compute_frame_key, read_trained_frames
from polypsight.formats.recipe import load_recipe
from polypsight.training.model_export import RESEARCH_ONLY
from polypsight.training.options import TrainingOptions
from polypsight.training.plan import fit_to_budget
from polypsight.training.run import train

create_options = partial(
    TrainingOptions, threads=1
)  # threads that wait on each other crawl under load


def test_a_users_own_network_learns_and_predicts(data, recipe, tmp_path):
    card = train([data], tmp_path / "model", create_options(recipe, steps=200))
    assert {use.split for use in card.data} == {"train", "val"}
    assert sum(use.frames for use in card.data) == 20
    assert RESEARCH_ONLY not in card.terms
    assert list((tmp_path / "model/training/tensorboard").iterdir())
    shutil.rmtree(tmp_path / "model/training")
    result = polypsight.load(tmp_path / "model")(data / "images/1.png")
    assert compute_mask_dice(result.mask(), np.asarray(Image.open(data / "masks/1.png"))) > 0.7


def test_a_killed_run_resumes_to_the_very_same_model(data, recipe, tmp_path):
    def run_training(output, **environment):
        arguments = ["train", data, "-o", output, "--recipe", recipe, "--steps", 40, "--threads", 1]
        return run_command(*arguments, cwd=tmp_path, env=os.environ | environment)

    assert run_training("killed", DIE_AFTER="27").returncode == 9
    resumed = run_training("killed")
    assert "Resuming at step 21 " in resumed.stderr
    train([data], tmp_path / "whole", create_options(recipe, steps=40))
    assert (tmp_path / "killed/model.onnx").read_bytes() == (
        tmp_path / "whole/model.onnx"
    ).read_bytes()


def test_a_failed_export_loses_nothing_and_minutes_become_steps_once(
    data, recipe, tmp_path, monkeypatch
):
    output, options = tmp_path / "model", create_options(recipe, minutes=0.01)
    monkeypatch.setenv("BREAK_EXPORT", "1")
    with pytest.raises(ModelError, match="ONNX and PyTorch differ"):
        train([data], output, options)
    assert not (output / "card.json").exists()
    steps = read_json(output / "training/plan.json")["steps"]
    checkpoint = (output / "training/checkpoint.pt").read_bytes()
    monkeypatch.delenv("BREAK_EXPORT")
    assert train([data], output, options).training.steps == steps > 0
    assert (output / "training/checkpoint.pt").read_bytes() == checkpoint
    with pytest.raises(OutputError, match="recipe differed"):
        train([data], output, create_options(recipe, seed=5))


def test_a_stalled_run_stops_at_the_same_step_even_if_interrupted(
    data, recipe, tmp_path, monkeypatch
):
    recipe.write_text(recipe.read_text().replace("validations = 3", "patience = 3"))
    dices = [0.1, 0.5, 0.5, KeyboardInterrupt, 0.2, 0.4, 0.9]

    def validate(*_, **__):
        if (score := dices.pop(0)) is KeyboardInterrupt:
            raise score
        return score, {"dice/drawn": score}

    monkeypatch.setattr("polypsight.training.run.validate_network", validate)
    options = create_options(recipe, steps=500)
    with pytest.raises(KeyboardInterrupt):
        train([data], tmp_path / "model", options)
    card = train([data], tmp_path / "model", options)
    assert card.training.steps == math.ceil(5 * card.data[0].frames / 4)
    assert dices == [0.9]


def test_a_recipe_can_set_test_frames_aside(data, recipe, tmp_path):
    recipe.write_text(recipe.read_text() + "data = {val_share = 0.1, test_share = 0.1}")
    card = train([data], tmp_path / "model", create_options(recipe, steps=1))
    test_samples = load_samples(tmp_path / "model/training/test.csv")
    assert [use.frames for use in card.data] + [len(test_samples)] == [16, 2, 2]
    assert not read_trained_frames(tmp_path / "model") & {
        compute_frame_key(s.image) for s in test_samples
    }


def test_a_manifest_above_the_directory_keeps_test_frames_out(data, recipe, tmp_path):
    shutil.copytree(data, tmp_path / "all/set")
    splits = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
    rows = [f"set,{split},,,set/images/{i}.png,set/masks/{i}.png" for i, split in enumerate(splits)]
    (tmp_path / "all/splits.csv").write_text(
        "\n".join(["dataset,split,sequence,order,image,mask", *rows])
    )
    train([tmp_path / "all/set"], tmp_path / "model", create_options(recipe, steps=2))
    assert read_trained_frames(tmp_path / "model") == {
        compute_frame_key(data / f"images/{i}.png") for i in range(12)
    }


def test_fine_tuning_a_shipped_model_inherits_its_terms(data, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # nothing may be fetched
    card = train([data], tmp_path / "model", create_options(start="fast", steps=2))
    assert (card.name, card.training.started_from) == ("fast-tuned", "fast")
    assert RESEARCH_ONLY in card.terms
    image, truth = render_field_of_view()
    assert compute_mask_dice(polypsight.load(tmp_path / "model")(image).mask(), truth) > 0.8


def test_fine_tuning_keeps_the_small_sides_that_save_time():
    tuning = create_options(start="accurate").resolve_recipe()
    assert min(tuning.schedule.sides) < tuning.schedule.sides[-1] == tuning.input.side


def test_a_teacher_labels_the_unlabelled_frames(data, recipe, tmp_path):
    (tmp_path / "extra").mkdir()
    Image.fromarray(render_field_of_view()[0]).save(tmp_path / "extra/a.png")
    options = create_options(
        recipe, steps=2, teacher="fast", unlabelled=[tmp_path / "extra", data / "images"]
    )
    card = train([data], tmp_path / "model", options)
    assert (card.data[-1].split, card.data[-1].frames) == ("unlabelled", 1)
    assert RESEARCH_ONLY in card.terms


def test_a_teacher_teaches_only_a_recipes_final_model(data, recipe, tmp_path):
    recipe.write_text(recipe.read_text() + 'models.first = {roles = ["start"]}')
    card = train([data], tmp_path / "model", create_options(recipe, steps=4, teacher="fast"))
    assert (card.training.teacher, card.training.started_from) == ("fast", "tiny-first")
    assert [earlier.teacher for earlier in card.earlier_training] == [None]


@pytest.mark.parametrize("role", ["member", "labeller"])
def test_a_teacher_that_a_recipe_would_ignore_is_refused(recipe, role):
    recipe.write_text(recipe.read_text() + f'models.first = {{roles = ["{role}"]}}')
    with pytest.raises(PolypsightError, match="leave out --teacher"):
        create_options(recipe, teacher="fast").resolve_recipe()


def test_timing_a_budget_leaves_the_run_as_it_would_have_been(data, recipe, tmp_path):
    steps = train([data], tmp_path / "timed", create_options(recipe, minutes=0.01)).training.steps
    train([data], tmp_path / "counted", create_options(recipe, steps=steps))
    timed, counted = (
        torch.load(tmp_path / name / "training/checkpoint.pt")["model"]
        for name in ("timed", "counted")
    )
    assert all(torch.equal(timed[name], counted[name]) for name in counted)


def test_a_budget_counts_loading_only_where_it_holds_the_network_up(monkeypatch):
    now = [0.0]

    def create_timed_stub(seconds):
        return lambda *_: now.append(now[-1] + seconds) or ()

    monkeypatch.setattr("polypsight.training.plan.time.perf_counter", lambda: now[-1])
    trainer = Mock(
        recipe=load_recipe("fast"), preserve_state=nullcontext, train_step=create_timed_stub(1)
    )
    dataset = Mock(create_batch=create_timed_stub(4))
    steps = [fit_to_budget(trainer, dataset, 1000, 1e-6, workers)[0] for workers in (0, 2, 8)]
    assert steps == pytest.approx([200, 500, 1000], abs=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("own_parts:Tiny", "unet2"), "unknown network 'unet2'; choose from"),
        (("own_parts:Tiny", "absent:Net"), "cannot import"),
        (("own_parts:Tiny", "builtins:print"), "not a subclass"),
        (("width", "breadth"), "cannot build"),
        (('"dice"', '"presence"'), "need an output 'presence'"),
        (("blur", "smudge"), "unknown augmentation"),
    ],
)
def test_a_bad_recipe_gets_a_plain_error_and_can_be_fixed(data, recipe, tmp_path, change, message):
    valid_text = recipe.read_text()
    recipe.write_text(valid_text.replace(*change))
    with pytest.raises(PolypsightError, match=message):
        train([data], tmp_path / "model", create_options(recipe, steps=1))
    recipe.write_text(valid_text)
    assert train([data], tmp_path / "model", create_options(recipe, steps=1)).training.steps == 1


def test_a_directory_with_other_files_is_left_alone(data, recipe):
    with pytest.raises(OutputError, match="other files"):
        train([data], data, create_options(recipe))


def test_two_processes_train_one_model_under_torchrun(data, recipe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    command += ["-m", "polypsight", "train", data, "-o", "model", "--recipe", recipe]
    command += ["--steps=200", "--threads=1", "--device=cpu"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Wrote model") == 1
    card = read_json(tmp_path / "model/card.json")
    assert card["training"]["hardware"].startswith("2 x CPU")
    assert card["scores"][0]["dice"] > 0.6
