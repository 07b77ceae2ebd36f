"""Experiment definitions, dataset discovery and splits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress
from polypsight.datasets.sample import Sample
from polypsight.experiments.available_datasets import find_available_datasets
from polypsight.experiments.config import StudyOptions, load_experiment
from polypsight.experiments.splits import SplitBuilder

RESUNETPP, PRANET = load_experiment("resunetpp"), load_experiment("PraNet")
RUNS = {run.name: run for run in RESUNETPP.runs}
KVASIR_STEMS = [f"cju{index:022d}" for index in range(6)]


def write_dataset(directory, stems, image_directory_name="images"):
    for kind, value in ((image_directory_name, 90), ("masks", 255)):
        (directory / kind).mkdir(parents=True, exist_ok=True)
        for stem in stems:
            Image.fromarray(np.full((8, 8), value, np.uint8)).save(directory / kind / f"{stem}.png")


def make_stills(dataset, count):
    return [Sample(Path(f"{index}.png"), Path(f"m{index}.png"), dataset) for index in range(count)]


def make_builder(samples, group_by_video=False):
    return SplitBuilder(samples, RESUNETPP.shares, group_by_video, Progress())


def make_video_frames(names, length=10):
    frames = make_stills("ASU-Mayo", len(names) * length)
    return [
        replace(s, sequence=names[index // length], order=index) for index, s in enumerate(frames)
    ]


def test_resunetpp_defines_all_tables_in_four_variants():
    test_sets = [test_set for run in RESUNETPP.runs for test_set in run.tests]
    assert len(test_sets) == 7 + 2 + 5 + 5
    for test_set in test_sets:
        assert sum(name.startswith("resunetpp") for name in test_set.published) == 4
    methods = StudyOptions(small=True).list_methods(RESUNETPP, RUNS["kvasir"])
    assert all(method.name == f"{method.published_name}-small" for method in methods)
    assert {method.published_name for method in methods} <= test_sets[0].published.keys()


@pytest.mark.parametrize("seed", range(5))
def test_a_random_split_partitions_frames_in_the_configured_ratios(seed):
    count, run = 50 + 137 * seed, RUNS["kvasir"]
    builder = make_builder({"Kvasir-SEG": make_stills("Kvasir-SEG", count)})
    splits = builder.build_training_splits(run, seed)
    subsets = splits.train, splits.val, builder.build_test_set(run, run.tests[0], seed)
    assert (
        len({sample.image for subset in subsets for sample in subset})
        == sum(map(len, subsets))
        == count
    )
    assert list(map(len, subsets)) == pytest.approx([0.8 * count, 0.1 * count, 0.1 * count], abs=1)
    assert (
        builder.build_training_splits(run, seed)
        == splits
        != builder.build_training_splits(run, seed + 1)
    )


@pytest.mark.parametrize(("group_by_video", "leaked_count"), [(False, 20), (True, 0)])
def test_frames_leaked_from_training_videos_are_counted(group_by_video, leaked_count):
    run = RUNS["asu-mayo"]
    builder = make_builder(
        {"ASU-Mayo": make_video_frames([f"ShortVD_wp_{index}" for index in range(20)])},
        group_by_video,
    )
    assert len(builder.build_test_set(run, run.tests[0], 0)) == 20
    assert builder.count_leaked_frames(run, run.tests[0], 0) == leaked_count


def test_a_cross_dataset_run_trains_on_all_frames_and_tests_on_polyp_videos():
    run, asu_mayo_frames = RUNS["from-kvasir"], make_video_frames(["ShortVD_np_1", "shortVD_wp_2"])
    test_samples = [replace(sample, split="test") for sample in make_stills("Kvasir-SEG", 30)]
    builder = make_builder({"Kvasir-SEG": test_samples, "ASU-Mayo": asu_mayo_frames})
    assert len(builder.build_training_splits(run, 0).train) == 30
    assert builder.build_test_set(run, run.tests[-1], 0) == asu_mayo_frames[10:]


def test_the_pranet_bundle_is_separated_into_datasets(tmp_path):
    write_dataset(tmp_path / "TrainDataset", [*KVASIR_STEMS[:4], "1", "2", "3"], "image")
    for name, stems in (
        ("Kvasir", KVASIR_STEMS[4:]),
        ("CVC-ClinicDB", "4"),
        ("ETIS-LaribPolypDB", "12"),
    ):
        write_dataset(tmp_path / "TestDataset" / name, stems)
    run = PRANET.runs[0]
    for paths in ([tmp_path], sorted(tmp_path.iterdir())):
        builder = make_builder(
            find_available_datasets(paths, PRANET.load_dataset_configs()).samples
        )
        assert len(builder.build_training_splits(run, 0).train) == 7
        sizes = [
            builder.describe_missing_data(run, t) or len(builder.build_test_set(run, t, 0))
            for t in run.tests
        ]
        assert sizes == [2, 1, "CVC-ColonDB", "CVC-300", 2]


def test_the_pranet_protocol_requires_a_given_split():
    builder = make_builder({name: make_stills(name, 9) for name in PRANET.runs[0].train})
    assert "divided into" in builder.describe_missing_data(PRANET.runs[0], PRANET.runs[0].tests[0])


def test_a_list_selects_a_subset_and_a_duplicate_dataset_raises(tmp_path):
    write_dataset(tmp_path / "kvasir_seg", KVASIR_STEMS)
    names = f"\ufeff{KVASIR_STEMS[1]}.jpg\r\n\r\nimages\\{KVASIR_STEMS[4].upper()}\r\n"
    (tmp_path / "Kvasir Sessile.txt").write_text(names, encoding="utf-8", newline="")
    available = find_available_datasets([tmp_path], RESUNETPP.load_dataset_configs())
    assert [sample.path.stem for sample in available.samples["Kvasir-Sessile"]] == KVASIR_STEMS[
        1::3
    ]
    assert "Kvasir-SEG has 6 labelled frames here, and 1000 as published." in available.notes
    write_dataset(tmp_path / "Kvasir", KVASIR_STEMS[:2])
    with pytest.raises(InputError, match="give one copy"):
        find_available_datasets([tmp_path], RESUNETPP.load_dataset_configs())


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (('"random"', '"whole"'), "cannot be tested on it"),
        (("dice", "dsc"), "unknown measure 'dsc'"),
        (("0.5", "50"), "less than or equal to 1"),
        (('"one"', '"../one"'), "runs.0.name"),
        (("= 1", "= 2"), "format_version"),
        (("_wp_", "("), "regular expression"),
    ],
)
def test_an_invalid_experiment_raises_a_specific_error(tmp_path, replacement, message):
    text = """format_version = 1\ntitle = "t"\nrecipe = "unet"
        [[runs]]\nname = "one"\ntrain = ["A"]\nsplit = "random"
        [[runs.tests]]\ntitle = "t"\ndataset = "A"\nsequences = "_wp_"\npublished.x.dice = 0.5"""
    (tmp_path / "mine.toml").write_text(text.replace(*replacement))
    with pytest.raises(InputError, match=message):
        load_experiment(tmp_path / "mine.toml")


def test_public_datasets_are_identified(real_data):
    datasets = find_available_datasets([real_data], RESUNETPP.load_dataset_configs()).samples
    assert [len(datasets[name]) for name in ("Kvasir-Sessile", "CVC-300")] == [196, 60]
    assert len(make_builder(datasets).build_training_splits(PRANET.runs[0], 0).train) == 1450
