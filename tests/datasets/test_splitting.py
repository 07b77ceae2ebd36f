import random
from collections import Counter
from pathlib import Path

import cv2
import pytest
from dataset_files import (
    YOLO_LINE,
    create_coco,
    create_image,
    write_dataset,
    write_file,
    write_pairs,
)

from polypsight.core.errors import InputError, OutputError
from polypsight.core.execution import Progress
from polypsight.datasets.loading import load_samples
from polypsight.datasets.sample import Sample
from polypsight.datasets.splitting import (
    SplitConfig,
    parse_ratios,
    split_dataset,
    split_groups,
    split_holdout,
)


class RecordingProgress(Progress):
    def __init__(self):
        self.messages = []

    def note(self, message):
        self.messages.append(message)


def split_and_reload(root, output=None, **settings):
    manifests = split_dataset(root, output, SplitConfig(**settings), Progress())
    return {path.name: load_samples(path) for path in manifests}


def get_splits_by_stem(samples):
    return {sample.image.stem: sample.split for sample in samples}


@pytest.fixture
def grouped_manifest(tmp_path):
    """40 frames at three centres, with two sequences, a patient, an exact and a rescaled copy."""
    root = write_pairs(tmp_path / "d", range(40))
    write_file(root / "images/21.png", create_image(1000))
    write_file(root / "images/22.png", create_image(1000))
    write_file(
        root / "images/23.png", cv2.convertScaleAbs(create_image(1000, (160, 120)), alpha=0.9)
    )
    sequences = {n: f"v{n // 4}" for n in range(8)}
    rows = [
        f"images/{n}.png,masks/{n}.png,{sequences.get(n, '')},{'p' * (7 < n < 11)},C{n // 11 % 3}"
        for n in range(40)
    ]
    return write_file(root / "all.csv", "\n".join(["image,mask,sequence,patient,centre", *rows]))


RELATED_FRAMES = [range(4), range(4, 8), range(8, 11), range(21, 24)]


def assert_groups_undivided(samples):
    splits = get_splits_by_stem(samples)
    for group in RELATED_FRAMES:
        assert len({splits[str(n)] for n in group if str(n) in splits}) <= 1


def test_split_matches_its_ratios_and_is_determined_by_its_seed(grouped_manifest, tmp_path):
    results = []
    for number, seed in enumerate([0, 0, 1, 2, 3, 4]):
        [samples] = split_and_reload(
            grouped_manifest, tmp_path / f"{number}.csv", seed=seed
        ).values()
        assert Counter(sample.split for sample in samples) == {"train": 32, "val": 4, "test": 4}
        assert_groups_undivided(samples)
        results.append(get_splits_by_stem(samples))
    assert results[0] == results[1] != results[2]


def test_folds_test_every_frame_once(grouped_manifest, tmp_path):
    folds = split_and_reload(grouped_manifest, tmp_path / "folds", fold_count=4)
    test_images = [s.image for fold in folds.values() for s in fold if s.split == "test"]
    assert len(folds) == 4 and len(test_images) == len(set(test_images)) == 40
    for fold in folds.values():
        assert_groups_undivided(fold)


def test_held_out_centre_and_its_duplicates_are_excluded_from_training(grouped_manifest, tmp_path):
    splits = split_and_reload(grouped_manifest, tmp_path / "out", by_centre=True)
    assert list(splits) == ["without-C0.csv", "without-C1.csv", "without-C2.csv"]
    for name, samples in splits.items():
        assert all((sample.split == "test") == (sample.centre in name) for sample in samples)
        assert_groups_undivided(samples)
    assert "22" not in get_splits_by_stem(splits["without-C1.csv"])


@pytest.mark.parametrize("kind", ["masks", "yolo", "coco"])
def test_split_preserves_labels_and_does_not_overwrite(tmp_path, kind):
    names = [f"{number}.png" for number in range(10)]
    triangle = [[20, 16, 50, 16, 50, 40]]
    files = {
        "masks": {f"masks/{name}": create_image(0)[..., 0] for name in names},
        "yolo": {f"labels/{number}.txt": YOLO_LINE for number in range(8)},
        "coco": {"a.json": create_coco(names[:8], names[8:], segmentation=triangle)},
    }[kind]
    before = load_samples(
        write_dataset(tmp_path, [f"images/{name}" for name in names], files=files)
    )
    split_and_reload(tmp_path)
    after = load_samples(tmp_path)
    assert [(s.image, s.mask, s.boxes) for s in after] == [
        (s.image, s.mask, s.boxes) for s in before
    ]
    assert {sample.split for sample in after} == {"train", "val", "test"}
    with pytest.raises(OutputError, match="already exists"):
        split_and_reload(tmp_path, seed=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "leaves 2 groups to assign"),
        ({"fold_count": 5}, "leaves 2"),
        ({"by_centre": True}, "centre column"),
    ],
)
def test_infeasible_split_writes_no_files(tmp_path, settings, message):
    write_pairs(tmp_path, [f"{video}/{number}" for video in "ab" for number in range(3)])
    with pytest.raises(InputError, match=message):
        split_and_reload(tmp_path, **settings)
    assert not list(tmp_path.glob("*.csv"))


@pytest.mark.parametrize("text", ["80:20", "a:b:c", "0:50:50", "90:-5:15", "nan:1:1"])
def test_invalid_ratios_are_rejected(text):
    with pytest.raises(InputError, match="80:10:10"):
        parse_ratios(text)


@pytest.mark.parametrize("seed", range(20))
def test_split_groups_assigns_every_group_and_fills_every_partition(seed):
    generator = random.Random(seed)
    samples, groups = [], []
    for _ in range(generator.randint(3, 30)):
        size = generator.choice([1, 1, 2, 30, 200])
        groups.append(list(range(len(samples), len(samples) + size)))
        samples += [Sample(Path("a"), Path("m"), generator.choice("xy"))] * size
    partitions = split_groups(samples, groups, (8, 1, 1), seed)
    assert (
        all(partitions)
        and sorted(group for partition in partitions for group in partition) == groups
    )


def test_holdout_does_not_divide_groups(grouped_manifest):
    for seed in range(4):
        train, val = split_holdout(load_samples(grouped_manifest), 0.5, seed)
        held_out = {int(sample.image.stem) for sample in val}
        assert len(train) == len(val) == 20
        assert all(len({number in held_out for number in group}) == 1 for group in RELATED_FRAMES)


@pytest.mark.parametrize(
    ("names", "train", "val", "warns"),
    [
        ([f"v/{number}" for number in range(20)], range(16), range(17, 20), True),
        (["a/0", "a/1", "a/2", "b/3", "b/4"], range(3), [3, 4], False),
        (["0"], [0], [], False),
    ],
)
def test_holdout_handles_very_small_datasets(tmp_path, names, train, val, warns):
    progress = RecordingProgress()
    partitions = split_holdout(load_samples(write_pairs(tmp_path, names)), 0.15, 0, progress)
    assert [[int(s.image.stem) for s in partition] for partition in partitions] == [
        list(train),
        list(val),
    ]
    assert bool(progress.messages) == warns
