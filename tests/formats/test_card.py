import json
import shutil
from pathlib import Path

import pytest
from support import compute_mask_dice, render_field_of_view

import polypsight
from polypsight.core.errors import ModelError
from polypsight.formats.card import CARD_VERSION, Calibration
from polypsight.inference.postprocessing import apply_calibration

RELEASED_MODEL = Path(__file__).parent / "released" / "model-1"  # trained on synthetic images


@pytest.mark.parametrize("version", range(1, CARD_VERSION + 1))
def test_every_card_version_loads_losslessly_and_predicts(version):
    directory = RELEASED_MODEL.with_name(f"model-{version}")
    detector = polypsight.load(directory)
    stored = json.loads((directory / "card.json").read_text())
    assert stored["format_version"] == version
    assert stored == detector.card.model_dump(mode="json", exclude_unset=True)
    image, mask = render_field_of_view()
    assert compute_mask_dice(detector(image).mask(), mask) > 0.5


def test_version_1_calibration_defaults_to_the_logit_scale():
    calibration = Calibration.model_validate({"slope": 2, "intercept": 0, "rivalry": 1})
    assert apply_calibration(calibration, 0.75, 0.75) == 0.9  # odds of 3, squared
    assert apply_calibration(calibration, 0.5, 0.75) == 0.25


def test_newer_card_version_is_rejected(tmp_path):
    card = shutil.copytree(RELEASED_MODEL, tmp_path / "model") / "card.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format_version": 99}))
    with pytest.raises(ModelError, match="newer polypsight"):
        polypsight.load(card.parent)
