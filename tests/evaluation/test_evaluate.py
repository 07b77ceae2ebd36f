import json

import numpy as np
import pytest
from evaluation.scoring_files import (
    DISJOINT,
    HALF,
    POLYP,
    SIZE,
    make_mask,
    make_result,
    save_image,
    write_dataset,
    write_masks,
    write_results,
)

from polypsight import InputError, evaluate
from polypsight.evaluation import scoring

TRUTH = {"a": POLYP, "b": POLYP, "c": None, "d": None}
PREDICTIONS = {"a": POLYP, "b": HALF, "c": None, "d": DISJOINT}
EXPECTED_DICE = (1 + 2 / 3 + 1 + 0) / 4


@pytest.fixture
def truth(tmp_path):
    return write_masks(tmp_path / "truth", TRUTH)


@pytest.fixture
def predictions(tmp_path):
    return write_masks(tmp_path / "predictions", PREDICTIONS)


@pytest.mark.parametrize(
    ("suffix", "value"),
    [(".png", 255), (".png", 1), ("_mask.jpg", 255), (".TIF", 255), ("_pred.png", (255, 0, 0))],
)
def test_any_encoding_and_suffix_scores_the_same(tmp_path, truth, suffix, value):
    scores = evaluate(write_masks(tmp_path / "p", PREDICTIONS, suffix, value), truth)
    segmentation = scores["segmentation"]
    assert (scores["frames"], scores["empty_frames"], scores["protocol"]["name"]) == (
        4,
        2,
        "default",
    )
    assert (
        segmentation["dice"],
        segmentation["polyp_dice"],
        segmentation["false_alarms"],
    ) == pytest.approx((EXPECTED_DICE, 5 / 6, 0.5))
    assert scores["spread"]["dice"]["sd"] == pytest.approx(np.std([1, 2 / 3, 1, 0], ddof=1))


@pytest.mark.parametrize(
    ("protocol", "polyp_dice", "empty_dice"),
    [("default", 0, 1), ("endocv", 1, 1), ("pranet", (255 + 800 / 3472) / 256, 0)],
)
def test_protocols_differ_on_a_low_probability_map_and_an_empty_frame(
    tmp_path, protocol, polyp_dice, empty_dice
):
    truth = write_masks(tmp_path / "t", {"faint": POLYP, "none": None, "sure": POLYP})
    write_masks(tmp_path / "p", {"faint": POLYP, "none": None}, value=100)
    scores = evaluate(write_masks(tmp_path / "p", {"sure": POLYP}), truth, protocol=protocol)
    assert [row["dice"] for row in scores.frame_rows()][:2] == pytest.approx(
        [polyp_dice, empty_dice]
    )


def test_resunetpp_scores_at_256_and_endocv_normalises_by_the_maximum(tmp_path):
    truth = write_masks(tmp_path / "t", {"a": POLYP, "b": POLYP})
    missed = write_masks(tmp_path / "missed", {"a": None, "b": None})
    near = write_masks(tmp_path / "near", {"a": HALF, "b": POLYP})
    resized_scores = evaluate(missed, truth, protocol="ResUNet++")
    assert resized_scores["segmentation"]["masd"] == pytest.approx(256 * 2**0.5)
    assert evaluate(near, truth, protocol="endocv")["segmentation"]["normalised_hausdorff"] == 0.5


@pytest.mark.parametrize(
    ("policy", "frames", "dice", "false_positive_rate"),
    [("worst", 4, 5 / 12, 1), ("empty", 4, EXPECTED_DICE, 0.5), ("skip", 3, 5 / 9, 1)],
)
def test_a_missing_prediction_raises_or_adds_a_note(
    truth, predictions, policy, frames, dice, false_positive_rate
):
    (predictions / "c.png").unlink()
    with pytest.raises(InputError, match=r"1 of 4 frames have no prediction: truth/c"):
        evaluate(predictions, truth)
    scores = evaluate(predictions, truth, missing=policy)
    segmentation = scores["segmentation"]
    assert (scores["frames"], scores["missing"], segmentation["false_alarms"]) == (
        frames,
        1,
        false_positive_rate,
    )
    assert segmentation["dice"] == pytest.approx(dice)
    assert any("no prediction" in note for note in scores["notes"])


def test_a_scaled_mask_is_resized_with_a_note_but_a_transposed_mask_raises(truth, predictions):
    save_image(predictions / "a.png", make_mask(POLYP).repeat(2, axis=0).repeat(3, axis=1))
    scores = evaluate(predictions, truth)
    assert (scores["resized"], scores["segmentation"]["dice"]) == (1, pytest.approx(EXPECTED_DICE))
    assert any("resized" in note for note in scores["notes"])
    save_image(predictions / "a.png", make_mask(POLYP).T)
    with pytest.raises(InputError, match="48x64 but the truth"):
        evaluate(predictions, truth)


def test_a_corrupt_mask_raises(truth, predictions):
    (predictions / "c.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"c\.png"):
        evaluate(predictions, truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "coco"}, "choose from default, endocv"),
        ({"split": "test"}, "does not say which split"),
        ({"only": "C6"}, "COLUMN=VALUE"),
        ({"by": "maker"}, "unknown column 'maker'"),
        ({"unseen": "C9"}, "unknown centre or dataset"),
        ({"frame_rate": 0}, "frame rate"),
        ({"tolerance": float("nan")}, "tolerance"),
    ],
)
def test_invalid_options_raise(truth, predictions, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(predictions, truth, **options)


def test_absent_empty_or_unpaired_predictions_raise(tmp_path, truth):
    (tmp_path / "nothing").mkdir()
    write_masks(tmp_path / "others", {"x": POLYP})
    messages = {"absent": "no such file", "nothing": "holds no", "others": "no prediction is named"}
    for directory, message in messages.items():
        with pytest.raises(InputError, match=message):
            evaluate(tmp_path / directory, truth)


def test_photos_are_not_scored_as_masks(tmp_path, truth):
    for name in TRUTH:
        photo = np.random.default_rng(0).normal((190, 90, 60), 30, (*SIZE[::-1], 3))
        save_image(tmp_path / "photos" / f"{name}.jpg", photo.clip(0, 255).astype(np.uint8))
    with pytest.raises(InputError, match="looks like a photo"):
        evaluate(tmp_path / "photos", truth)


def test_results_are_scored_from_polygons_and_candidates_count_only_for_ap(tmp_path, truth):
    frames = [make_result(0, "a.jpg", POLYP), make_result(1, "b.jpg", candidate_box=POLYP)]
    write_results(tmp_path / "out" / "one", tmp_path / "gone", frames)
    write_results(
        tmp_path / "out" / "two",
        tmp_path / "lost",
        [make_result(0, "c.jpg"), make_result(1, "d.jpg")],
    )
    scores = evaluate(tmp_path / "out", truth)
    assert (scores["segmentation"]["dice"], scores["detection"]["ap"]) == (0.75, 1)
    assert scores["segmentation"]["roc_auc"] == 1


def test_an_unreadable_frame_is_never_a_true_negative(tmp_path, truth):
    frames = [
        make_result(index, f"{name}.jpg", box) for index, (name, box) in enumerate(TRUTH.items())
    ]
    frames[3] = make_result(3, "d.jpg", size=None)
    output_directory = write_results(tmp_path / "out", tmp_path / "images", frames)
    with pytest.raises(InputError, match="1 of 4 frames have no prediction"):
        evaluate(output_directory, truth)
    assert evaluate(output_directory, truth, missing="empty")["segmentation"]["false_alarms"] == 0.5


def make_coco_document(boxes, has_scores):
    images = [
        {"id": index + 7, "file_name": f"{name}.jpg", "width": SIZE[0], "height": SIZE[1]}
        for index, name in enumerate(boxes)
    ]
    annotations = [
        {"id": index, "image_id": index + 7, "category_id": 1, "bbox": box}
        | ({"score": 0.9 - index / 10} if has_scores else {})
        for index, box in enumerate(boxes.values())
        if box
    ]
    return {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "polyp"}],
    }


def format_box_file(box_format, box, score):
    if not box:
        return "<annotation/>" if box_format == "voc" else ""
    x, y, width, height = box
    if box_format == "yolo":
        return (
            f"0 {(x + width / 2) / 64} {(y + height / 2) / 48} {width / 64} {height / 48} {score}"
        )
    if box_format == "polypgen":
        return f"polyp {score} {x} {y} {x + width} {y + height}"
    edges = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in edges.items())
    elements = f"<name>polyp</name><score>{score}</score><bndbox>{corners}</bndbox>"
    return f"<annotation><object>{elements}</object></annotation>"


@pytest.mark.parametrize("box_format", ["coco", "list", "yolo", "polypgen", "voc"])
def test_every_box_format_gives_the_same_ap(tmp_path, truth, box_format):
    boxes = PREDICTIONS | {"b": (10, 10, 12.5, 20)}  # an IoU of .625 passes three of ten thresholds
    directory = tmp_path / "boxes"
    directory.mkdir()
    if box_format == "coco":
        (directory / "p.json").write_text(json.dumps(make_coco_document(boxes, has_scores=True)))
    elif box_format == "list":
        (directory / "p.json").write_text(
            json.dumps(make_coco_document(boxes, has_scores=True)["annotations"])
        )
        with pytest.raises(InputError, match="COCO ids"):
            evaluate(directory, truth)
        truth = tmp_path / "truth.json"
        truth.write_text(json.dumps(make_coco_document(TRUTH, has_scores=False)))
    else:
        for index, (name, box) in enumerate(boxes.items()):
            path = directory / f"{name}.{'xml' if box_format == 'voc' else 'txt'}"
            path.write_text(format_box_file(box_format, box, 0.9 - index / 10))
    scores = evaluate(directory, truth)
    assert (scores["frames"], scores["segmentation"]) == (4, None)
    assert scores["detection"]["ap"] == pytest.approx((3 + 7 * 51 / 101) / 10)
    assert scores["detection"]["box_false_alarms"] == 0.5
    assert [case["kind"] for case in scores.cases()] == ["Worst", "Best", "Largest false alarms"]


def test_masks_against_true_boxes_give_only_detection_metrics(tmp_path, predictions):
    (tmp_path / "t.json").write_text(json.dumps(make_coco_document(TRUTH, has_scores=False)))
    scores = evaluate(predictions, tmp_path / "t.json")
    assert (scores["segmentation"], scores["detection"]["ap50"]) == (None, 1)


@pytest.fixture
def two_datasets(tmp_path):
    """Datasets with equal stems. North's boxes are POLYP, and South's are DISJOINT."""
    rows = [
        {"dataset": dataset, "split": "train" if number == 5 else "test", "centre": centre}
        | {"scope": "AB"[number % 2], "name": number, "box": box}
        for dataset, centre, box in (("North", "C1", POLYP), ("South", "C2", DISJOINT))
        for number in range(1, 6)
    ]
    return write_dataset(tmp_path / "data", rows)


def test_only_splits_with_a_prediction_are_scored_with_a_note(tmp_path, two_datasets):
    write_masks(tmp_path / "p" / "North", dict.fromkeys("1234", POLYP))
    scores = evaluate(tmp_path / "p", two_datasets)
    assert (scores["frames"], scores["segmentation"]["dice"]) == (4, 1)
    assert "North train (1), South (5)" in scores["notes"][0]


def test_ambiguous_stems_require_a_dataset_filter(tmp_path, two_datasets):
    flat_directory = write_masks(tmp_path / "p", dict.fromkeys("12345", DISJOINT))
    with pytest.raises(InputError, match="--only dataset=NAME"):
        evaluate(flat_directory, two_datasets)
    scores = evaluate(flat_directory, two_datasets, only="dataset=south", split="Test")
    assert (scores["frames"], scores["segmentation"]["dice"]) == (4, 1)
    assert any("1 predictions belong to no scored frame" in note for note in scores["notes"])


def test_results_pair_by_source_path(tmp_path, two_datasets):
    frames = [make_result(index, f"{index + 1}.png", DISJOINT) for index in range(5)]
    write_results(tmp_path / "out" / "images", two_datasets / "South" / "images", frames)
    assert evaluate(tmp_path / "out", two_datasets)["segmentation"]["dice"] == 1
    write_results(tmp_path / "out" / "again", two_datasets / "South" / "images", frames)
    with pytest.raises(InputError, match="has results in both"):
        evaluate(tmp_path / "out", two_datasets)


def test_options_produce_breakdowns_and_the_generalisation_gap(tmp_path, two_datasets):
    for dataset in ("North", "South"):
        write_masks(tmp_path / "p" / dataset, dict.fromkeys("1234", POLYP))
    list_path = tmp_path / "flat.txt"
    list_path.write_text("\ufeff1.jpg\r\n\r\n2\r\n99\r\n", encoding="utf-8")
    with pytest.raises(InputError, match="--list DATASET="):
        evaluate(tmp_path / "p", two_datasets, lists=list_path)
    scores = evaluate(
        tmp_path / "p", two_datasets, by="Scope", lists=f"North={list_path}", unseen="c2"
    )
    actual = {
        column: [(g["group"], g["frames"], g["segmentation"]["dice"]) for g in groups]
        for column, groups in scores["breakdowns"].items()
    }
    assert actual == {
        "dataset": [("North", 4, 1), ("South", 4, 0)],
        "centre": [("C1", 4, 1), ("C2", 4, 0)],
        "scope": [("A", 4, 0.5), ("B", 4, 0.5)],
        "list": [("flat", 2, 1)],
    }
    assert scores["generalisation"]["gap"]["dice"] == {"difference": 1, "interval": (1, 1)}
    assert scores["generalisation"]["deviation"] == pytest.approx(0.9)


@pytest.mark.parametrize("first_number", [0, 1])
def test_video_results_are_scored_with_timestamps_and_findings(tmp_path, first_number):
    truth = write_masks(
        tmp_path / "t", {first_number + n: POLYP if n >= 4 else None for n in range(12)}
    )
    displayed = {1: (DISJOINT, 1), 2: (DISJOINT, 9)} | dict.fromkeys((6, 7, 9, 10, 11), (POLYP, 2))
    frames = [make_result(n, None, *displayed.get(n, ()), time=n / 4) for n in range(12)]
    output_directory = write_results(
        tmp_path / "out", tmp_path / "clip.mp4", frames, "video", findings=[1, 2]
    )
    video = evaluate(output_directory, truth)["video"]
    expected = {"polyps_found": 1, "seconds_to_first_detection": 0.5, "flickers": 2}
    expected |= {"false_alerts_per_minute": 20, "false_findings": 1, "findings_per_polyp": 1}
    assert {name: video[name] for name in expected} == pytest.approx(expected)


def test_external_masks_of_a_sequence_get_video_metrics(tmp_path):
    rows = [
        {"dataset": "D", "sequence": "s", "order": n, "name": 9 - n, "box": POLYP} for n in range(6)
    ]
    truth = write_dataset(tmp_path / "data", rows[::-1])
    masks = write_masks(tmp_path / "p", {9 - n: POLYP if n >= 2 else None for n in range(6)})
    untimed, timed = (evaluate(masks, truth, frame_rate=rate) for rate in (None, 10))
    assert untimed["video"]["frames_to_first_detection"] == 2
    assert untimed["video"]["minutes"] is untimed["spread"]["dice"]["interval"] is None
    assert timed["video"]["seconds_to_first_detection"] == 0.2


def test_process_pool_scores_equal_single_thread_scores(truth, predictions, monkeypatch):
    monkeypatch.setattr(scoring, "_MIN_FRAMES_PER_PROCESS", 2)
    assert evaluate(predictions, truth, workers=2, processes=True) == evaluate(
        predictions, truth, workers=1
    )


def test_pranet_maps_reproduce_the_published_scores_on_cvc_clinicdb(real_data):
    maps, truth = real_data / "PraNet-maps" / "CVC-ClinicDB", real_data / "CVC-ClinicDB"
    scores = evaluate(maps, truth, protocol="pranet")
    published = {
        "dice": 0.899,
        "jaccard": 0.849,
        "weighted_f": 0.896,
        "s_measure": 0.936,
        "mae": 0.009,
    }
    assert {name: round(scores["segmentation"][name], 3) for name in published} == published
    assert (scores["frames"], scores["video"]) == (62, None)
