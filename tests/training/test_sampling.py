from pathlib import Path

import numpy as np
import pytest

from polypsight.core.execution import Progress
from polypsight.datasets.sample import Sample
from polypsight.formats.recipe import Data, load_recipe
from polypsight.training.sampling import compute_sampling_weights, get_frame_labels
from polypsight.training.splits import load_splits

DATA = Data(
    groups={
        "valve": {"frames": ["gastro*/VALVE"], "share": 1, "labels": {"caecum": True}},
        "rest": {"frames": ["Gastro*/*"], "share": 3},
        "absent": {"frames": ["other/*"], "share": 50},
    }
)


def create_samples(dataset, directory, count):
    return [Sample(Path(directory, f"{index}.png"), None, dataset) for index in range(count)]


def test_groups_divide_the_draws_by_share_and_other_frames_keep_their_weight():
    samples = create_samples("Gastro", "valve", 2) + create_samples("Gastro", "wall", 18)
    weights = compute_sampling_weights(samples + create_samples("mine", "images", 7), DATA)
    assert [sum(weights[:2]), sum(weights[2:20])] == pytest.approx([5, 15])
    assert weights[20:] == [1] * 7


def test_labels_are_partial_and_a_class_column_overrides_the_directory():
    by_column = Sample(Path("images/a.png"), None, "Gastro", columns={"class": "valve"})
    assert get_frame_labels(by_column, DATA) == {"outside": False, "caecum": True}
    assert get_frame_labels(create_samples("mine", "valve", 1)[0], DATA) == {"outside": False}


def test_the_shipped_recipe_holds_out_c5_and_draws_a_quarter_negatives(real_data):
    recipe = load_recipe("fast-release")
    scenes = [real_data / "GastroVision", real_data / "Not-endoscopy"]
    splits, _ = load_splits([real_data], [], scenes, recipe, Progress())
    assert {sample.split for sample in splits.trained} == {"train"}
    assert len({sample.path for sample in splits.trained}) == len(splits.trained)
    assert not any(sample.centre == "C5" for sample in splits.trained)
    assert sum(sample.dataset == "PolypGen-stills C5" for sample in splits.val) == 206
    weights = compute_sampling_weights(splits.trained, recipe.data)
    is_negative = [sample.label == "empty" for sample in splits.trained]
    assert np.average(is_negative, weights=weights) == pytest.approx(0.25, abs=0.02)
