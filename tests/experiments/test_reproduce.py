import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import compute_mask_dice, read_json
from typer.testing import CliRunner

import polypsight
from polypsight.cli.app import app
from polypsight.core.errors import OutputError, PolypsightError
from polypsight.datasets.loading import load_samples
from polypsight.experiments.config import StudyOptions
from polypsight.experiments.reproduce import reproduce
from polypsight.formats.card import compute_frame_key, read_trained_frames
from polypsight.media.synthetic import render_scene

RECIPE = """
network = {name = "resunet", widths = [8, 8]}
input = {side = 80, crop_to_view = false}
losses = [{name = "dice"}, {name = "bce"}]
optimiser = {learning_rate = 0.04}
export = {threshold = 0.5, outline = "one_half"}
schedule = {batch = 4, precision = "full", validations = 1}
"""
EXPERIMENT = """
title = "A <b>study</b>"
recipe = "tiny.toml"
measures = ["dice", "mean_iou", "roc_auc"]
variants = ["plain", "+CRF", "+TTA", "+TTA +CRF"]

[[runs]]
name = "alone"
train = ["Home"]
split = "random"
[[runs.tests]]
title = "Own"
dataset = "Home"
published = {"tiny +TTA".dice = 0.789, Rival.dice = 0.5}

[[runs]]
name = "across"
train = ["Home"]
split = "whole"
tests = [{title = "Abroad", dataset = "Away"}, {title = "Far", dataset = "ETIS-Larib"}]
"""
STEPS = 50


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Two synthetic datasets, a recipe, and an experiment on them."""
    directory, generator, scene = (
        tmp_path_factory.mktemp("study"),
        np.random.default_rng(0),
        render_scene(),
    )
    for dataset, count in (("home", 20), ("away", 5)):
        for index in range(count):
            x, y = generator.integers((800, 120), (990, 300))
            for kind, pixels in zip(("images", "masks"), scene, strict=True):
                (directory / "data" / dataset / kind).mkdir(parents=True, exist_ok=True)
                crop = np.rot90(pixels[y : y + 380 : 4, x : x + 380 : 4], index)
                Image.fromarray(crop).save(directory / "data" / dataset / kind / f"{index}.png")
    (directory / "tiny.toml").write_text(RECIPE)
    (directory / "study.toml").write_text(EXPERIMENT)
    return directory


def run_study(directory, output="out", **options):
    options = StudyOptions(**{"steps": STEPS, "threads": 1} | options)
    return reproduce(directory / "study.toml", [directory / "data"], directory / output, options)


@pytest.fixture(scope="module")
def scores(directory):
    return run_study(directory)


def test_tables_with_data_are_built_and_the_others_are_listed_as_skipped(directory, scores):
    same_dataset, cross_dataset = scores["tables"]
    assert (same_dataset["frames"], cross_dataset["frames"]) == (2, 5)
    assert scores["skipped"] == [{"title": "Far", "needs": "ETIS-Larib"}]
    assert [row["published"] for row in same_dataset["rows"]] == [{}, {}, {"dice": 0.789}, {}]
    page = (directory / "out/report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("0.789", "Rival", "ROC, Abroad", "Worst", "A &lt;b&gt;"))


def test_training_excludes_test_frames_and_a_whole_split_uses_all_frames(directory, scores):
    samples = load_samples(directory / "out/alone/seed-0/frames.csv")
    keys = {
        s: {compute_frame_key(f.image) for f in samples if f.split == s} for s in ("train", "test")
    }
    assert (len(keys["train"]), len(keys["test"]), len(samples)) == (16, 2, 20)
    assert read_trained_frames(directory / "out/alone/seed-0/tiny") == keys["train"]
    assert len(read_trained_frames(directory / "out/across/seed-0/tiny")) == 20


@pytest.mark.parametrize("index", range(4))
def test_variant_scores_equal_those_of_api_predictions(directory, scores, index):
    row, target_directory = scores["tables"][1]["rows"][index], directory / "data/away"
    model = polypsight.load(
        directory / "out/across/seed-0/tiny",
        tta="TTA" in row["name"],
        crf="CRF" in row["name"] and scores["crf"],
    )
    expected = [
        compute_mask_dice(
            model(image).probability_map() > 127,
            np.asarray(Image.open(target_directory / "masks" / image.name)) > 127,
        )
        for image in (target_directory / "images").iterdir()
    ]
    assert 0.3 < row["mean"]["dice"] == pytest.approx(np.mean(expected), abs=1e-3)


def test_a_resumed_run_reuses_models_and_scores(directory, scores, monkeypatch):
    monkeypatch.setattr("polypsight.training.run.Trainer", None)
    monkeypatch.setattr("polypsight.experiments.measurement.load_model", None)
    arguments = [
        directory / "study.toml",
        directory / "data",
        "-o",
        directory / "out",
        "--steps",
        STEPS,
    ]
    result = CliRunner().invoke(app, ["reproduce", *map(str, arguments), "--json"])
    assert json.loads(result.stdout) == json.loads(json.dumps(scores))
    assert json.loads(result.stdout) == read_json(directory / "out/scores.json")


def test_added_recipes_and_seeds_extend_the_table(directory, scores):
    shutil.copytree(directory / "out", directory / "more")
    (directory / "mine.toml").write_text('extends = "tiny.toml"\ninput = {crop_to_view = true}')
    (table,) = run_study(directory, "more", add=[directory / "mine.toml"], seeds=2, only=["ALONE"])[
        "tables"
    ]
    rows = table["rows"]
    assert [row["name"] for row in rows[::4]] == ["tiny", "mine"]
    first, second = (seed["dice"] for seed in rows[0]["seeds"])
    assert first == scores["tables"][0]["rows"][0]["mean"]["dice"] != second
    assert rows[0]["mean"]["dice"] == pytest.approx((first + second) / 2)
    assert rows[0]["sd"]["dice"] == pytest.approx(abs(first - second) / 2**0.5)
    assert "±" in (directory / "more/scores.md").read_text(encoding="utf-8")


def test_a_changed_budget_or_a_non_empty_directory_raises(directory, scores):
    with pytest.raises(OutputError, match="--steps differed"):
        run_study(directory, steps=STEPS + 1)
    with pytest.raises(OutputError, match="other files"):
        run_study(directory, "data")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["along"]}, "choose from across, alone"),
        ({"minutes": 1}, "not both"),
        ({"add": ["lost.toml"]}, "lost.toml"),
        ({"add": ["other/tiny.toml"]}, "another method is named"),
        ({"add": ["escape.toml"]}, "set its `name`"),
    ],
)
def test_invalid_options_raise_before_any_output(directory, monkeypatch, options, message):
    monkeypatch.chdir(directory)
    Path("other").mkdir(exist_ok=True)
    Path("other/tiny.toml").write_text(RECIPE.replace("8, 8", "8, 16"))
    Path("escape.toml").write_text(f'name = "../up"\n{RECIPE}')
    with pytest.raises(PolypsightError, match=message):
        run_study(directory, "refused", **options)
    assert not Path("refused").exists()


def test_data_that_matches_no_table_raises(directory):
    with pytest.raises(PolypsightError, match=r"needs Kvasir-SEG(.|\n)*away, home"):
        reproduce("resunet++", [directory / "data"], directory / "none")
