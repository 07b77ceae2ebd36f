import json
import shutil
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from support import (
    compute_mask_dice,
    read_frame_records,
    read_json,
    render_field_of_view,
    render_moving_frames,
    write_video,
)

import polypsight
from polypsight.cli.evaluate import run_benchmark
from polypsight.cli.predict import run_predict
from polypsight.core.errors import InputError, ModelError
from polypsight.core.frame import Frame
from polypsight.core.geometry import Box
from polypsight.core.image import RgbImage
from polypsight.inference import postprocessing
from polypsight.inference.crf import CRF_FORMS, DEFAULT_CRF_FORM, compute_marginals
from polypsight.inference.loading import load_model
from polypsight.inference.model import Stages
from polypsight.inference.postprocessing import extract_instances, refine_probability
from polypsight.inference.tta import average_flips, stack_flips
from polypsight.pipeline.frame_processor import FrameProcessor

BLACK_IMAGE = np.zeros((160, 160, 3), np.uint8)


def copy_model(detector, directory, **card_fields):
    shutil.copytree(detector.folder, directory)
    (directory / "card.json").write_text(
        json.dumps(read_json(directory / "card.json") | card_fields)
    )
    return directory


def test_tta_runs_one_batch_and_unflips_every_map():
    image, batch_sizes = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8), []

    def run_network(images):
        batch_sizes.append(len(images))
        planes = images.astype(np.float32).transpose(0, 3, 1, 2)
        return {
            "map": planes[:, 0],
            "maps": planes,
            "one": planes[:, 0, 0, 0],
            "row": planes[..., 0, 0],
        }

    outputs = {name: average_flips(rows) for name, rows in run_network(stack_flips(image)).items()}
    corners = image[[0, 0, -1], [0, -1, 0]].mean(axis=0)
    assert batch_sizes == [3]
    assert (outputs["map"] == image[..., 0]).all()
    assert (outputs["maps"] == image.transpose(2, 0, 1)).all()
    assert outputs["one"] == pytest.approx(corners[0]) and outputs["row"] == pytest.approx(corners)


def test_tta_is_the_mean_of_three_plain_runs(detector, tmp_path):
    settings = {"side": detector.card.preprocessing.side, "crop_to_view": False}
    plain = polypsight.load(copy_model(detector, tmp_path / "m", preprocessing=settings))
    image = render_field_of_view(size=(settings["side"],) * 2)[0]
    flips = np.s_[:], np.s_[:, ::-1], np.s_[::-1]
    maps = [plain(image[flip]).probability[0][flip].astype(float) for flip in flips]
    averaged = plain.with_stages(tta=True)(image).probability[0]
    assert np.abs(averaged - np.mean(maps, axis=0)).max() < 2 < np.abs(averaged - maps[0]).max()


@pytest.mark.parametrize("rule", ["half_peak", "one_half"])
@pytest.mark.parametrize("scale", [1, 2])
def test_crf_refines_confident_components_and_preserves_scores(rule, scale):
    box, probability = Box(0, 0, 640, 640), np.zeros((80, 80), np.float32)
    probability[10:30, 10:30], probability[45:70, 30:55], probability[5:7, 70:72] = 0.3, 0.8, 0.7
    probability[57, 55:70] = 0.8  # a thin protrusion
    probability = np.kron(probability, np.ones((scale, scale), np.float32))
    refined = refine_probability(probability, BLACK_IMAGE, rule, CRF_FORMS["spatial"])
    protruding, small, weak = extract_instances(probability, box, rule)
    strong, unchanged = extract_instances(probability, box, rule, refined)
    assert (protruding.score, small.score, strong.score) == (0.8, 0.7, 0.8)
    assert protruding.box.width > 315 and 195 < strong.box.width < 215
    assert unchanged.score == weak.score and (unchanged.outline == weak.outline).all()


def test_crf_preserves_the_area_of_a_low_confidence_polyp():
    probability = cv2.GaussianBlur(
        cv2.circle(np.zeros((160, 160), "f"), (80, 80), 30, 0.6, -1), (0, 0), 9
    )
    refined = refine_probability(probability, BLACK_IMAGE, "half_peak", CRF_FORMS["colour"])
    assert (
        compute_mask_dice(refined > 0.5, probability > 0.3)
        > 0.95
        > 0.8
        > compute_mask_dice(probability > 0.5, probability > 0.3)
    )


@pytest.mark.parametrize("form", CRF_FORMS)
def test_crf_preserves_smoothed_scores_and_track_ids(detector, form):
    streams = detector.stream(), detector.with_stages(crf=form).stream()
    for index, frame in enumerate(render_moving_frames(6, (320, 256))):
        plain, refined = (stream.push(frame, index / 25) for stream in streams)
        assert [(polyp.score, polyp.track) for polyp in refined.polyps] == [
            (polyp.score, polyp.track) for polyp in plain.polyps
        ]
    assert plain.polyps[0].score != detector(frame).polyps[0].score
    assert 0.9 < compute_mask_dice(refined.mask(), plain.mask()) < 1
    assert compute_mask_dice(refined.probability_map() > 127, refined.mask()) > 0.97


@pytest.mark.parametrize(
    ("card_stages", "overrides", "expected"),
    [
        ([], {}, Stages()),
        ([], {"tta": True, "crf": True}, Stages(True, DEFAULT_CRF_FORM)),
        ([], {"crf": "Color"}, Stages(False, "colour")),
        (["crf", "tta"], {}, Stages(True, DEFAULT_CRF_FORM)),
        (["crf", "tta"], {"tta": False, "crf": False}, Stages()),
        (["crf-colour"], {"crf": True}, Stages(False, "colour")),
    ],
)
def test_arguments_override_the_card_stages(detector, tmp_path, card_stages, overrides, expected):
    directory = copy_model(detector, tmp_path / "m", stages=card_stages)
    assert polypsight.load(directory, **overrides).stages == expected


def test_invalid_stage_options_are_rejected(detector, tmp_path):
    with pytest.raises(ModelError, match=r"card\.json: unknown stage 'ttta'"):
        polypsight.load(copy_model(detector, tmp_path / "m", stages=["ttta"]))
    with pytest.raises(InputError, match="unknown CRF form 'dense'; choose from colour, spatial"):
        detector.predict("a.png", tmp_path / "out", polypsight.Settings(crf="dense"))
    with pytest.raises(InputError, match="--no-crf"):
        run_predict(["a.png"], tmp_path / "out", crf=False, crf_form="colour")


def test_settings_and_flags_run_the_same_stages_and_record_them(detector, tmp_path):
    video = write_video(tmp_path / "a.mp4", render_moving_frames(4))
    run_predict([str(video)], tmp_path / "flags", tta=True, crf_form="colour", threads=2)
    detector.predict(video, tmp_path / "settings", polypsight.Settings(tta=True, crf="colour"))
    detector.predict(video, tmp_path / "plain")
    directories = [tmp_path / name / "a" for name in ("flags", "settings", "plain")]
    recorded = [polypsight.read_run(directory).settings for directory in directories]
    assert [(run["tta"], run["crf"]) for run in recorded] == [(True, "colour")] * 2 + [
        (False, False)
    ]
    assert (
        read_frame_records(directories[0])
        == read_frame_records(directories[1])
        != read_frame_records(directories[2])
    )


def test_benchmark_appends_the_stages_to_the_model_name(tmp_path, capsys):
    for name, pixels in zip(
        ("images", "masks"), render_field_of_view(size=(160, 128)), strict=True
    ):
        (tmp_path / name).mkdir()
        cv2.imwrite(
            str(tmp_path / name / "a.png"), pixels[..., ::-1] if pixels.ndim > 2 else pixels
        )
    run_benchmark([tmp_path], as_json=True, tta=True, crf=True)
    (cell,) = json.loads(capsys.readouterr().out)["cells"]
    assert (
        cell["model"] == f"fast +TTA +CRF ({DEFAULT_CRF_FORM})"
        and cell["segmentation"]["dice"] > 0.5
    )


@pytest.mark.parametrize("temporal", [False, True])
def test_crf_runs_once_per_frame_for_any_worker_count(detector, monkeypatch, temporal):
    model = load_model(detector.folder).with_stages(Stages(crf="spatial"))
    frames = [Frame(index, RgbImage(image)) for index, image in enumerate(render_moving_frames(4))]
    expected = list(map(FrameProcessor(model, 0.5, temporal).process_frame, frames))
    monkeypatch.setattr(postprocessing, "compute_marginals", spy := Mock(wraps=compute_marginals))
    assert list(FrameProcessor(model, 0.5, temporal).process_frames(frames, 3)) == expected
    assert len(spy.call_args_list) == len(frames) and expected[-1].polyps
