"""Accuracy floors of the shipped models, on validation frames."""

import json
import shutil
from statistics import fmean

import numpy as np
import pytest

import polypsight
from polypsight.datasets.loading import load_samples
from polypsight.media.images import read_image
from polypsight.metrics.segmentation import compute_dice

SCOPE_GUIDE_COLOUR = (20, 165, 135)


@pytest.fixture(scope="module")
def val_samples(real_data):
    return [sample for sample in load_samples(real_data) if sample.split == "val"]


def select_samples(samples, dataset, stride):
    return [sample for sample in samples if sample.dataset == dataset][::stride]


def read_mask(sample):
    return read_image(sample.mask).max(axis=2) > 127


@pytest.mark.parametrize(("model", "min_dice"), [("fast", 0.85), ("accurate", 0.87)])
def test_mean_dice_meets_its_floor(val_samples, model, min_dice):
    samples = select_samples(val_samples, "Kvasir-SEG", 4) + select_samples(
        val_samples, "BKAI-IGH-NeoPolyp", 7
    )
    detector = polypsight.load(model, threads=1)
    scores = [compute_dice(detector(sample.image).mask(), read_mask(sample)) for sample in samples]
    assert len(scores) == 30 and fmean(scores) >= min_dice


@pytest.mark.parametrize(("model", "max_count"), [("fast", 7), ("accurate", 7)])
def test_false_positives_stay_under_their_ceiling(val_samples, model, max_count):
    samples = select_samples(val_samples, "PolypGen-negative", 15) + select_samples(
        val_samples, "GastroVision-negative", 10
    )
    results = [*map(polypsight.load(model, threads=1), (sample.image for sample in samples))]
    assert len(results) == 39 and all(result.status == "ok" for result in results)
    assert sum(bool(result.polyps) for result in results) <= max_count


def test_a_blanked_green_inset_scores_as_a_black_one(val_samples, tmp_path):
    card_path = shutil.copytree(polypsight.load("fast").folder, tmp_path / "model") / "card.json"
    card = json.loads(card_path.read_text())
    card["preprocessing"]["blank_insets"] = True
    card_path.write_text(json.dumps(card))
    detector, differences = polypsight.load(card_path.parent, threads=1), []
    for sample in select_samples(val_samples, "BKAI-IGH-NeoPolyp", 2):
        image, mask = read_image(sample.image), read_mask(sample)
        corner = np.s_[round(0.68 * len(mask)) :, : round(0.32 * mask.shape[1])]
        if not mask[corner].any():
            green, black = image.copy(), image.copy()
            green[corner], black[corner] = SCOPE_GUIDE_COLOUR, 0
            green_dice, black_dice = (
                compute_dice(detector(pixels).mask(), mask) for pixels in (green, black)
            )
            differences.append(abs(green_dice - black_dice))
    assert len(differences) >= 20 and fmean(differences) < 0.01
