from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from study_files import (
    FIELD_OF_VIEW,
    MISSED_BOX,
    MISSED_FRAME,
    POLYP_FREE,
    SIZE,
    TRACKS,
    add_decision,
    decode_frame_index,
    make_frame_polyps,
    make_track_polyp,
    write_stills_results,
    write_video_results,
)

from polypsight.core.geometry import Box
from polypsight.core.polyp import Polyp, rasterise_polyps
from polypsight.datasets.loading import load_samples
from polypsight.exports.dataset import find_negative_crop
from polypsight.exports.export import export_results
from polypsight.formats.decisions import Missed, Verdict
from polypsight.media.images import read_image


def test_dataset_loads_with_each_frames_label_source(get_export):
    samples = load_samples(get_export("dataset"))
    assert Counter((sample.columns["label_source"], sample.label) for sample in samples) == {
        ("accepted", "mask"): 7,
        ("model-labelled", "mask"): 8,  # three of these frames also contain the accepted polyp
        ("drawn", "boxes"): 1,
        ("polyp-free", "empty"): len(POLYP_FREE),
        ("rejected", "empty"): len(TRACKS[3]),
    }
    assert len({sample.columns["recording"] for sample in samples}) == 1
    for sample in (sample for sample in samples if sample.sequence):
        assert decode_frame_index(read_image(sample.image)) == sample.order
        if sample.mask:
            expected = rasterise_polyps(make_frame_polyps(sample.order), SIZE)[
                FIELD_OF_VIEW.box.slices
            ]
            np.testing.assert_array_equal(read_image(sample.mask)[..., 0], expected)
    (drawn_box,) = next(sample.boxes for sample in samples if sample.order == MISSED_FRAME)
    expected_box = MISSED_BOX._replace(x=MISSED_BOX.x - FIELD_OF_VIEW.box.x)
    assert drawn_box.to_pixels(FIELD_OF_VIEW.box[2:]).xywh == pytest.approx(expected_box, abs=1e-3)


def test_rejected_regions_are_exported_as_crops(get_export):
    crops = [read_image(path) for path in sorted(get_export("dataset").glob("images/*rejected*"))]
    assert [decode_frame_index(crop) for crop in crops] == list(TRACKS[3])
    assert all(crop[..., 0].size <= FIELD_OF_VIEW.box.area / 2 for crop in crops)


def test_hard_negatives_exclude_frames_with_possible_polyps(tmp_path):
    def add_overlapping_polyp(result):
        other = Polyp(make_track_polyp(3, 30).box._replace(width=5), 0.9, track=9)
        return replace(result, polyps=(*result.polyps, other)) if result.frame == 30 else result

    directory = write_video_results(tmp_path, add_overlapping_polyp)
    add_decision(directory, Verdict, "3", status="rejected")
    add_decision(
        directory, Missed, frame=44, box=MISSED_BOX
    )  # within one second of frames 34 and 35
    add_decision(directory, Missed, frame=32, box=MISSED_BOX, input="an earlier copy")
    summary = export_results(directory, tmp_path / "data", "dataset")
    crops = tmp_path.glob("data/images/*rejected*")
    assert sorted(int(path.stem.split("_")[1]) for path in crops) == [31, 33]
    assert summary.left_out["rejected regions that are tiny or touch another polyp"] == 1
    assert summary.left_out["rejected regions that a polyp may lie beside"] == 3


def test_drawn_box_over_rejected_region_prevents_hard_negative(tmp_path):
    directory = write_stills_results(tmp_path, 7)
    for label in "12":
        add_decision(directory, Verdict, label, status="rejected")
    add_decision(directory, Missed, frame=5, box=make_track_polyp(1, 5).box)
    export_results(directory, tmp_path / "data", "dataset")
    names = sorted(path.stem.split("_", 1)[1] for path in tmp_path.glob("data/images/*"))
    assert names == ["000005", "000006_rejected0"]


def test_negative_crop_contains_region_and_overlaps_no_polyp():
    rng, field_of_view, crop_count = np.random.default_rng(0), Box(50, 20, 400, 300), 0
    for _ in range(500):
        boxes = np.hstack(
            [rng.integers((50, 20), (440, 310), (3, 2)), rng.integers(1, 200, (3, 2))]
        )
        region, *polyps = (Box(*box).intersection(field_of_view) for box in boxes.tolist())
        if crop := find_negative_crop(region, field_of_view, polyps):
            crop_count += 1
            assert crop.intersection(field_of_view) == crop and crop.intersection(region) == region
            assert not any(crop.intersection(polyp).area for polyp in polyps)
        else:
            assert min(region[2:]) < 16 or any(region.intersection(p).area for p in polyps)
    assert 200 < crop_count < 500


def test_exported_dataset_fine_tunes_shipped_model(get_export, tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    from polypsight.training.options import TrainingOptions
    from polypsight.training.run import train

    options = TrainingOptions(start="fast", steps=1, threads=1)
    card = train([get_export("dataset")], tmp_path / "model", options)
    assert {use.split for use in card.data if use.dataset == "reviewed"} == {"train", "val"}
