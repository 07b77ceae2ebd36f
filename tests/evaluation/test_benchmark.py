"""`benchmark`."""

import json
import shutil

import pytest
from evaluation.scoring_files import POLYP, write_dataset

from polypsight import benchmark, evaluate, load, save_report
from polypsight.datasets.sample import Sample
from polypsight.evaluation.aggregation import find_video_datasets
from polypsight.formats.card import TRAINED_FRAMES_NAME, compute_frame_key, resolve_model_directory


def test_benchmark_classifies_settings_and_flags_leakage(tmp_path):
    rows = [
        {"dataset": dataset, "split": split, "name": split, "box": POLYP}
        for dataset in ("Seen", "Unseen")
        for split in ("train", "test")
    ]
    data = write_dataset(tmp_path / "data", rows)
    unseen_image = data / "Unseen" / "images" / "test.png"
    unseen_image.write_bytes(unseen_image.read_bytes() + b"other")
    models = {"clean": "0" * 12, "leaky": compute_frame_key(data / "Seen" / "images" / "test.png")}
    for name, key in models.items():
        directory = shutil.copytree(resolve_model_directory("fast"), tmp_path / name)
        card = json.loads((directory / "card.json").read_text(encoding="utf-8"))
        card["data"] = [{"dataset": "seen", "split": "train", "frames": 1}]
        (directory / "card.json").write_text(json.dumps(card))
        (directory / TRAINED_FRAMES_NAME).write_text(key)
    scores = benchmark([tmp_path / name for name in models], [data], threads=1)
    assert [(c["model"], c["dataset"], c["setting"], c["leak"]) for c in scores["cells"]] == [
        ("clean", "Seen", "same-dataset", None),
        ("clean", "Unseen", "cross-dataset", None),
        ("leaky", "Seen", "same-dataset", "trained on 1 of these 1 frames"),
        ("leaky", "Unseen", "cross-dataset", None),
    ]
    assert [model["gap"] for model in scores["models"]] == [0, None]
    save_report(scores, tmp_path / "report")
    assert "leaky (!)" in (tmp_path / "report" / "scores.md").read_text(encoding="utf-8")
    train_cells = benchmark([tmp_path / "clean"], [data], threads=1, split="train")["cells"]
    assert [bool(benchmarked["leak"]) for benchmarked in train_cells] == [True, False]


def test_benchmark_agrees_with_predict_and_evaluate(tmp_path, real_data):
    only = ["sequence=seq16", "dataset=PolypGen"]
    images = real_data / "PolypGen" / "sequenceData" / "positive" / "seq16" / "images_seq16"
    load("fast", threads=1).predict(images, tmp_path)
    evaluated = evaluate(tmp_path, real_data, only=only)
    scores = benchmark(["fast"], [real_data], only=only, split="val", temporal=False, threads=1)
    cell = scores["cells"][0]
    assert cell["segmentation"]["dice"] == evaluated["segmentation"]["dice"] > 0.5
    assert cell["detection"] == evaluated["detection"]


@pytest.mark.parametrize(
    ("dataset", "frames", "is_video"),
    [("Clips", 20, True), ("Clips", 2, False), ("CVC-ClinicDB", 20, False)],
)
def test_stills_sampled_from_videos_are_not_video_datasets(dataset, frames, is_video):
    samples = [Sample(None, None, dataset, sequence="s", order=order) for order in range(frames)]
    assert bool(find_video_datasets(samples)) == is_video
