"""Agreement with reference implementations, on generated and on real data."""

import warnings

import numpy as np
import pytest
from metrics.mask_cases import SHAPE, generate_pairs, make_square_mask, read_real_pairs
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.ndimage import distance_transform_edt
from scipy.stats import mannwhitneyu

from polypsight.metrics import probability_maps
from polypsight.metrics.detection import RankedBoxes, extract_mask_boxes, match_boxes
from polypsight.metrics.segmentation import (
    compute_confusion,
    compute_overlap_scores,
    compute_surface_scores,
)


@pytest.fixture(params=["generated", "real"])
def pairs(request):
    if request.param == "generated":
        return list(generate_pairs())
    return list(read_real_pairs(request.getfixturevalue("real_data")))


def assert_close(actual, expected):
    assert actual == pytest.approx(float(expected), rel=1e-6, abs=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_overlap_and_surface_scores_equal_monai(pairs, monkeypatch):
    import torch

    # MONAI 1.6 fails to import without this decorator, which PyTorch has dropped.
    monkeypatch.setattr(torch.jit, "interface", lambda kind: kind, raising=False)
    monai = pytest.importorskip("monai.metrics")

    for probability, truth in pairs:
        predicted = probability > 127
        actual = compute_surface_scores(predicted, truth, 2)
        actual |= compute_overlap_scores(compute_confusion(predicted, truth))
        tensors = [torch.from_numpy(mask)[None, None] for mask in (predicted, truth)]
        directed = [
            monai.compute_average_surface_distance(*masks, include_background=True)
            for masks in (tensors, tensors[::-1])
        ]
        assert_close(actual["masd"], sum(directed) / 2)
        assert_close(actual["nsd"], monai.compute_surface_dice(*tensors, [2], True))
        assert_close(actual["dice"], monai.compute_dice(*tensors))
        assert_close(actual["jaccard"], monai.compute_iou(*tensors))


def test_average_hausdorff_equals_scipy_distance_transform(pairs):
    for probability, truth in pairs:
        mask = probability > 127
        directed = [distance_transform_edt(~a)[b].mean() for a, b in ((mask, truth), (truth, mask))]
        assert_close(compute_surface_scores(mask, truth)["hausdorff"], sum(directed) / 2)


def test_roc_auc_equals_the_mann_whitney_statistic(pairs):
    for probability, truth in pairs[::3]:
        values = probability.astype(float)
        expected = mannwhitneyu(values[truth], values[~truth]).statistic
        expected /= truth.sum() * (~truth).sum()
        histogram = probability_maps.compute_histogram(probability, truth)
        assert_close(probability_maps.compute_roc_auc(histogram), expected)


@pytest.mark.parametrize("normalise", [True, False])
def test_structure_scores_equal_pysodmetrics(pairs, normalise):
    sod = pytest.importorskip("py_sod_metrics")
    empty_mask, full_mask = np.zeros(SHAPE, bool), np.ones(SHAPE, bool)
    blob_map, zero_map = next(generate_pairs())[0], np.zeros(SHAPE, np.uint8)
    edge_cases = [(blob_map, empty_mask), (blob_map, full_mask), (zero_map, empty_mask)]
    edge_cases += [(zero_map, make_square_mask(9, 9, 9)), (blob_map, make_square_mask(30, 30, 1))]
    for probability, truth in [*pairs, *edge_cases]:
        with warnings.catch_warnings(action="ignore"):
            references = sod.Smeasure(), sod.WeightedFmeasure(), sod.MAE(), sod.Emeasure()
        inputs = (probability, truth * 255) if normalise else (probability / 255, truth)
        for scorer in references:
            scorer.step(*inputs, normalise)
        expected = {name: value for s in references for name, value in s.get_results().items()}
        quadrants = probability_maps.compute_quadrant_histograms(probability, truth)
        histogram, levels = quadrants.sum(axis=0), probability_maps.LINEAR_LEVELS
        if normalise:
            levels = probability_maps.compute_min_max_levels(histogram)
        wfm = probability_maps.compute_weighted_f_measure(probability, truth, histogram, levels)
        assert_close(wfm, expected["wfm"])
        assert_close(probability_maps.compute_s_measure(quadrants, levels), expected["sm"])
        assert_close(probability_maps.compute_mae(histogram, levels), expected["mae"])
        sweep = probability_maps.sweep_thresholds(histogram, levels)
        curve = probability_maps.compute_e_measures(sweep)
        np.testing.assert_allclose(curve, expected["em"]["curve"], atol=1e-6)


def compute_coco_scores(frames, size_thresholds):
    """Return the scores and curves of pycocotools for `frames` of (predicted, true) boxes."""
    datasets = []
    for column in (1, 0):
        boxes = [(i, box) for i, frame in enumerate(frames) for box in frame[column].tolist()]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i} for i in range(len(frames))],
            "categories": [{"id": 1}],
            "annotations": [
                {"id": n, "image_id": i, "category_id": 1, "iscrowd": 0}
                | {"bbox": box[:4], "area": box[2] * box[3], "score": box[-1]}
                for n, (i, box) in enumerate(boxes, 1)
            ],
        }
        coco.createIndex()
        datasets.append(coco)
    scorer = COCOeval(*datasets, "bbox")
    small, large = np.square(size_thresholds)
    scorer.params.areaRng = [[0, 1e10], [0, small], [small, large], [large, 1e10]]
    scorer.params.iouThrs = np.append(0.25, scorer.params.iouThrs)
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"][:, :, 0, :, -1]
    by_size = precision[1:].mean(axis=(0, 1))
    scores = dict(zip(["ap", "ap_small", "ap_medium", "ap_large"], by_size, strict=True))
    curves = {"ap25": precision[0, :, 0], "ap50": precision[1, :, 0], "ap75": precision[6, :, 0]}
    scores |= {name: curve.mean() for name, curve in curves.items()}
    return {name: None if value < 0 else float(value) for name, value in scores.items()}, curves


def make_random_frames(seed):
    """Return frames with many boxes, jittered copies, tied scores, and areas on bin boundaries."""
    generator, frames = np.random.default_rng(seed), []
    for index in range(25):
        count = generator.integers(0, 4)
        sizes = generator.choice([20, 32, 60, 96, 100, 150, 200, 230], (count, 1)).repeat(2, axis=1)
        truth = np.hstack([generator.integers(0, 60, (count, 2)), sizes]).astype(float)
        jittered = truth.repeat(2, axis=0) * generator.normal(1, 0.12, (2 * count, 4))
        unrelated_count = 110 if index == seed else generator.integers(0, 3)
        unrelated = generator.uniform(5, 220, (unrelated_count, 4))
        boxes = np.vstack([jittered, truth[:1], unrelated])
        boxes = np.column_stack([boxes, generator.random(len(boxes)).round(1)])
        frames.append((boxes[generator.random(len(boxes)) < (1 if index == seed else 0.7)], truth))
    return frames


def assert_matches_coco(frames, size_thresholds):
    actual = RankedBoxes([match_boxes(*frame, size_thresholds) for frame in frames])
    scores, curves = compute_coco_scores(frames, size_thresholds)
    assert actual.compute_ap_scores() == pytest.approx(scores, rel=1e-6, abs=1e-6)
    for name, curve in curves.items():
        np.testing.assert_allclose(actual.compute_curves()[name], curve, atol=1e-6)


@pytest.mark.parametrize("size_thresholds", [(32, 96), (100, 200)])
@pytest.mark.parametrize("seed", range(4))
def test_ap_equals_pycocotools(seed, size_thresholds):
    assert_matches_coco(make_random_frames(seed), size_thresholds)


def test_ap_of_real_maps_equals_pycocotools(real_data):
    frames = [
        (extract_mask_boxes(probability > 127, probability), extract_mask_boxes(truth))
        for probability, truth in read_real_pairs(real_data, 25)
    ]
    assert_matches_coco(frames, (100, 200))


def test_a_frame_weight_equals_repeating_the_frame():
    generator = np.random.default_rng(0)
    frames = make_random_frames(99)
    for boxes, _ in frames:
        boxes[:, 4] = generator.random(len(boxes))
    matches = [match_boxes(*frame) for frame in frames]
    weights = generator.integers(0, 3, (4, len(frames)))
    expected = [RankedBoxes(np.repeat(matches, row)).compute_ap_scores()["ap"] for row in weights]
    np.testing.assert_allclose(RankedBoxes(matches).compute_ap(weights * 1.0), expected)
