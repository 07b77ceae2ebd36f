"""A small challenge on synthetic sequences, with each type of recipe composition."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import read_json, render_screens

import polypsight
from polypsight.core.errors import InputError
from polypsight.experiments.config import StudyOptions, load_experiment
from polypsight.experiments.reproduce import reproduce
from polypsight.formats.recipe import load_recipe
from polypsight.media.synthetic import VIEW_BOX
from polypsight.training.options import TrainingOptions

SHORT_SCHEDULE = """
input = {side = 64, crop_to_view = false}
schedule = {epochs = EPOCHS, batch = 4, sides = [], validations = 1, precision = "full"}
"""
RECIPES = {
    "distilled": 'extends = "xp-net-small"\nnetwork = {encoder = "", widths = [8, 8, 8, 8, 8]}',
    "tracking": """extends = "stcn-small"
        network = {encoder = "test_resnet", value_encoder = "test_resnet", pretrained = false}""",
    "detector": """losses = [{name = "own"}]
        network = {name = "yolo", width = 0.06, depth = 0.1}
        optimiser = {learning_rate = 0.01}
        augment = {mosaic = 0.2, mixup = 0.2}
        boxes = {merge = "fusion", kalman = true, shrink = 0.02}
        models.one = {data = {without_fold = 1}, boxes = {merge = "nms", kalman = false}}
        models.two = {data = {without_fold = 2}, boxes = {merge = "soft-nms", kalman = false}}""",
}
CHALLENGE = """
title = "A <b>challenge</b>"
protocol = "endocv"
test = "Drawn"
shipped = ["fast"]
entries = [
    {recipe = "distilled.toml", team = "A", published = {dice = 0.5}},
    {recipe = "tracking.toml"},
    {recipe = "detector.toml"},
]
"""
SPLITS = ["train"] * 5 + ["val", "test"]
FRAME_COUNT = 10


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("challenge")
    rows = ["dataset,split,sequence,order,image,mask"]
    for number, split in enumerate(SPLITS):
        for order, pair in enumerate(render_screens(FRAME_COUNT)):
            names = [f"{kind}/seq{number}/{order}.png" for kind in ("images", "masks")]
            for name, pixels in zip(names, pair, strict=True):
                crop = np.rot90(pixels[VIEW_BOX.slices][::4, ::4], number)
                (directory / "data" / name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(crop[:, :: 1 if number < 4 else -1]).save(directory / "data" / name)
            rows.append(f"Drawn,{split},seq{number},{order},{','.join(names)}")
    (directory / "data/splits.csv").write_text("\n".join(rows))
    (directory / "more").mkdir()
    Image.fromarray(render_screens(FRAME_COUNT)[5][0]).save(directory / "more/unlabelled.png")
    for name, recipe in RECIPES.items():
        (directory / f"{name}.toml").write_text(
            recipe + SHORT_SCHEDULE.replace("EPOCHS", "15" if name == "detector" else "0.5")
        )
    (directory / "challenge.toml").write_text(CHALLENGE)
    return directory


def run_challenge(directory, **options):
    options = StudyOptions(threads=1, unlabelled=[directory / "more"], **options)
    return reproduce(directory / "challenge.toml", [directory / "data"], directory / "out", options)


@pytest.fixture(scope="module")
def entries(directory):
    scores = run_challenge(directory)
    ranked = {task: {row["name"] for row in rows} for task, rows in scores["rankings"].items()}
    assert ranked["detection"] == {*RECIPES, "fast"}
    assert ranked["segmentation"] == ranked["detection"] - {"detector"}
    return {entry["name"]: entry for entry in scores["entries"]}


def test_the_report_distinguishes_entry_types(directory, entries):
    assert [name for name in entries if "without_time" in entries[name]] == [
        *("tracking", "detector", "fast")
    ]
    assert all(entry["frames"] == FRAME_COUNT and not entry["leak"] for entry in entries.values())
    page = (directory / "out/report.html").read_text()
    assert "distilled*" in page and "detector*" not in page and "<b>challenge" not in page
    assert page.count("data:image/jpeg") == 4 * 5 and page.count("data:image/svg") == 2


def test_the_card_records_parent_models(directory, entries):
    distilled, tracking, detection = (
        read_json(directory / f"out/models/{n}/card.json") for n in RECIPES
    )
    assert len(distilled["earlier_training"]) == 2
    assert tracking["training"]["started_from"] == tracking["training"]["teacher"] is not None
    assert [row["frames"] for row in tracking["data"] if row["split"] == "unlabelled"] == [1]
    assert [member["name"] for member in detection["members"]] == ["one", "two"]
    assert max(row["frames"] for row in detection["data"]) < SPLITS.count("train") * FRAME_COUNT


@pytest.mark.parametrize(("name", "minutes"), [("xp-net", [6, 6, 12]), ("yolo-ensemble", [6] * 4)])
def test_the_time_budget_is_divided_among_the_models_of_a_recipe(name, minutes):
    recipe, options = load_recipe(name), TrainingOptions(minutes=24)
    budget_weights = [model.share for model in recipe.models.values()] + [1] * (name == "xp-net")
    assert [options.scale_budget(recipe, weight).minutes for weight in budget_weights] == minutes


def test_submission_scores_equal_entry_scores(directory, entries):
    submission, truth = directory / "out/submissions/fast", directory / "data"
    options = {"protocol": "endocv", "split": "test"}
    masks = polypsight.evaluate(submission / "seq6_pred", truth, **options)
    boxes = polypsight.evaluate(submission / "detections.json", truth, **options)
    assert masks["segmentation"]["dice"] == entries["fast"]["segmentation"]["dice"] > 0.5
    assert boxes["detection"]["ap"] == pytest.approx(entries["fast"]["detection"]["ap"])
    assert not list((directory / "out/submissions/detector").glob("*_pred"))


def test_results_export_as_the_same_submission(directory, entries, tmp_path):
    shutil.copytree(directory / "data/images/seq6", tmp_path / "seq6")
    settings = polypsight.Settings(sequence=True)
    polypsight.load(threads=1).predict(tmp_path / "seq6", tmp_path / "out", settings)
    polypsight.export_results(tmp_path / "out", tmp_path / "sent", "endocv", use_names=True)
    exported, submitted = tmp_path / "sent", directory / "out/submissions/fast"
    for name in ("detections.json", *(f"seq6_pred/{order}.tif" for order in range(FRAME_COUNT))):
        assert (exported / name).read_bytes() == (submitted / name).read_bytes()


@pytest.mark.parametrize("name", ["tracking", "detector"])
def test_stream_predictions_are_causal(directory, entries, name):
    detector = polypsight.load(directory / "out/models" / name, threads=1)
    crops = [screen[VIEW_BOX.slices] for screen, _ in render_screens(FRAME_COUNT)]

    def predict_maps(*indices, temporal=True):
        stream = detector.stream(temporal=temporal)
        return [stream.push(crops[index]).probability_map() for index in indices]

    first = predict_maps(4, 5, 6)
    other_past, other_future = predict_maps(0, 5), predict_maps(4, 5, 0)
    assert not np.array_equal(first[1], other_past[1])
    assert np.array_equal(first[:2], other_future[:2])
    assert np.array_equal(predict_maps(4, 5, temporal=False)[1], predict_maps(5)[0])


def test_detector_results_have_boxes_and_no_dice(directory, entries, tmp_path):
    model = shutil.copytree(
        directory / "out/models/detector",
        tmp_path / "moved",
        ignore=shutil.ignore_patterns("training"),
    )
    detector = polypsight.load(model, sensitivity=1, tta=True)
    detector.predict(directory / "data/images/seq6", tmp_path / "out")
    line = json.loads((tmp_path / "out/seq6/frames.jsonl").read_text().splitlines()[5])
    assert line["polyps"][0]["outline"] is None
    scores = polypsight.evaluate(tmp_path / "out", directory / "data", split="test")
    assert scores["segmentation"] is None
    assert scores["detection"]["ap50"] > 0.7 and scores["detection"]["ap"] > 0.4


def test_a_resumed_run_does_not_retrain(directory, entries, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", None)
    (resumed, _) = run_challenge(directory, only=["Detector"])["entries"]
    assert resumed["detection"] == entries["detector"]["detection"]


def test_missing_test_frames_raise_before_training(directory, tmp_path):
    with pytest.raises(InputError, match="needs frames of PolypGen"):
        reproduce("endocv2022", [directory / "data"], tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_endocv2022_has_nine_entries_with_small_variants():
    recipes = [entry.recipe for entry in load_experiment("EndoCV2022").entries]
    small = {
        load_recipe(StudyOptions(small=True).select_recipe_size(recipe)).name for recipe in recipes
    }
    assert len(small) == 9 and all(name.endswith("-small") for name in small)
