import shutil
from pathlib import Path

import numpy as np
import pytest
from support import compute_mask_dice, read_json, render_field_of_view, render_screens, run_command

import polypsight
from polypsight import Box, PolypsightError
from polypsight.core.frame import ModelOutput
from polypsight.formats.card import Card, read_trained_frames, resolve_model_directory
from polypsight.inference.ensemble import Ensemble, compute_ssim
from polypsight.inference.model import Stages
from polypsight.inference.postprocessing import PostprocessingConfig, extract_detections

TINY_MODEL = Path(__file__).parents[1] / "formats" / "released" / "model-1"
BACKGROUNDS = np.random.default_rng(0).integers(0, 256, (2, 40, 40), np.uint8)
POLYP_BOX = Box(30, 10, 20, 20)


class StubModel:
    """Its frame is a background index, and the names of the members that detect the polyp."""

    has_memory, postprocessing = False, PostprocessingConfig("one_half")

    def __init__(self, name, box=Box(20, 0, 40, 40)):  # noqa: B008
        self.name, self.box = name, box

    def with_stages(self, stages):
        return self

    def predict(self, frame, state=None):
        background_index, detecting_names = frame
        probability = np.zeros((100, 100), np.float32)
        probability[POLYP_BOX.slices] = 0.9 * (self.name in detecting_names)
        return ModelOutput(
            self.box, probability[self.box.slices], BACKGROUNDS[background_index]
        ), None


def predict_boxes(frames, weights=(1, 1, 1), **rules):
    entries = [{"name": name, "weight": w} for name, w in zip("abc", weights, strict=True)]
    card = Card(name="e", parameters=1, preprocessing={"side": 40}, threshold=0.5, members=entries)
    card = Card(**card.model_dump() | rules)
    members = [StubModel("a"), StubModel("b"), StubModel("c", Box(0, 0, 100, 100))]
    ensemble, state, boxes = Ensemble(card, members, Stages()), None, []
    for frame in frames:
        output, state = ensemble.predict(frame, state)
        candidates, _ = extract_detections(output.probability, output, ensemble.postprocessing)
        boxes.append([polyp.box for polyp in candidates if polyp.score > 0.5])
    return boxes


def test_vote_takes_a_weighted_majority_across_different_crops():
    frames, vote = [(0, "a"), (0, "bc"), (0, "c")], {"merge": "vote"}
    assert predict_boxes(frames, masks=vote) == [[], [POLYP_BOX], []]
    assert predict_boxes(frames, (1, 1, 3), masks=vote) == [[], [POLYP_BOX], [POLYP_BOX]]


def test_minority_is_retained_only_on_the_previous_mask_of_a_similar_frame():
    frames = [(0, "a"), (0, "ab"), (0, "a"), (1, "a")]
    assert predict_boxes(frames, masks={"merge": "vote", "similarity": 0.7}) == [
        [],
        [POLYP_BOX],
        [POLYP_BOX],
        [],
    ]


def test_boxes_are_fused_and_shrunk():
    rules = {"merge": "fusion", "shrink": 0.2}
    assert predict_boxes([(0, "a"), (0, "abc")], boxes=rules) == [[], [Box(32, 12, 16, 16)]]


def test_ssim_matches_scikit_image():
    metrics = pytest.importorskip("skimage.metrics", reason="needs scikit-image, an oracle")
    first, second = (render_field_of_view(index, (160, 160))[0][..., 0] for index in (5, 6))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    expected = metrics.structural_similarity(first, second, **options)
    assert compute_ssim(first, second) == pytest.approx(expected, abs=1e-6)


def test_ensemble_command_creates_a_runnable_model_that_inherits_terms(tmp_path):
    custom_model = shutil.copytree(TINY_MODEL, tmp_path / "custom")
    process = run_command(
        "ensemble", "fast", custom_model, "-o", tmp_path / "both", "--weight=3", "--weight=1"
    )
    assert process.returncode == 0, process.stderr
    shutil.rmtree(custom_model)
    screen, mask = render_screens()[6]
    result = polypsight.load(tmp_path / "both", tta=True, crf=True)(screen)
    assert compute_mask_dice(result.mask(), mask) > 0.8
    assert result.polyps[0].neoplastic is not None
    fast = resolve_model_directory("fast")
    assert read_json(tmp_path / "both/card.json")["terms"] == read_json(fast / "card.json")["terms"]
    assert read_trained_frames(tmp_path / "both") == read_trained_frames(
        fast
    ) | read_trained_frames(TINY_MODEL)


def test_single_member_ensemble_supports_the_kalman_filter(tmp_path):
    polypsight.make_ensemble(["fast"], tmp_path / "boxes", kalman=True)
    screen, mask = render_screens()[6]
    result = polypsight.load(tmp_path / "boxes")(screen)
    assert result.polyps[0].outline is None
    assert compute_mask_dice(result.mask(), mask) > 0.7
    with pytest.raises(PolypsightError, match="gives boxes"):
        polypsight.load(tmp_path / "boxes", crf=True)
    with pytest.raises(PolypsightError, match="is an ensemble"):
        polypsight.make_ensemble([tmp_path / "boxes"], tmp_path / "again")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "a weight for each"),
        ({"weights": [1, -1]}, "greater than 0"),
        ({"vote": True, "boxes": True}, "a vote requires masks"),
        ({"similarity": 70}, "less than or equal to 1"),
    ],
)
def test_invalid_options_raise_and_write_no_files(tmp_path, options, message):
    with pytest.raises(PolypsightError, match=message):
        polypsight.make_ensemble([TINY_MODEL, TINY_MODEL], tmp_path / "both", **options)
    assert not list(tmp_path.iterdir())
