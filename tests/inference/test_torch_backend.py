"""The GPU backend. Without a GPU, it runs on PyTorch's CPU device."""

import json
from itertools import islice

import numpy as np
import pytest
import torch

import polypsight
from polypsight.core.errors import PolypsightError
from polypsight.core.geometry import Box, compute_box_ious
from polypsight.core.image import RgbImage
from polypsight.field_of_view.preprocessing import preprocess_image
from polypsight.formats.card import read_card, resolve_model_directory
from polypsight.inference import loading, torch_backend
from polypsight.media.frame_reader import read_video
from polypsight.media.images import write_image
from polypsight.media.synthetic import generate_synthetic_frames, write_synthetic_clip
from polypsight.pipeline.frame_processor import FrameProcessor


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(loading, "GPU_BATCH_SIZE", 4)
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch_backend, "DEVICE", "cpu")
        monkeypatch.setattr(
            torch_backend, "AUTOCAST_DTYPE", torch.float32
        )  # a CPU only emulates float16
        monkeypatch.setattr(loading, "_find_missing_gpu_requirement", lambda: None)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return list(islice(read_video(write_synthetic_clip(tmp_path_factory.mktemp("clip"))), 40, 49))


@pytest.mark.parametrize("size", [96, 320, 800])
def test_device_resizing_matches_the_cpu(gpu, frames, size):
    box, planar = Box(151, 23, 411, 333), frames[0].picture
    for picture in (planar, RgbImage(planar.get_rgb())):
        resized = torch_backend._convert_crops([picture.crop_planes(box)] * 2, size).cpu().numpy()
        assert np.abs(resized.astype(int) - preprocess_image(picture, box, size)).max() <= 3


@pytest.mark.parametrize(("name", "tta"), [("fast", False), ("fast", True), ("accurate", False)])
def test_detections_match_the_cpu(gpu, name, tta):
    image = list(generate_synthetic_frames(8))[6][0]
    (actual,), (expected,) = (
        polypsight.load(name, tta=tta, device=device)(image).polyps for device in ("auto", "cpu")
    )
    assert compute_box_ious([actual.box], [expected.box]).item() > 0.95
    assert actual.score == pytest.approx(expected.score, abs=0.03)
    assert actual.embedding @ expected.embedding > 0.97


def test_result_is_independent_of_the_batch_index(gpu, frames):
    model = loading.load_model(resolve_model_directory("fast"), device="cuda", batched=True)
    uninterrupted, resumed = (
        list(FrameProcessor(model, 0.5, temporal=False).process_frames(subset, 2))
        for subset in (frames, frames[3:])
    )
    assert [result.frame for result in uninterrupted] == [frame.index for frame in frames]
    for first, second in zip(uninterrupted[3:], resumed, strict=True):
        assert np.array_equal(first.probability[0], second.probability[0])


def test_results_are_not_reused_across_devices(gpu, frames, tmp_path):
    write_image(image := tmp_path / "a.png", frames[0].picture.get_rgb())
    for device in ("cpu", "cuda"):
        (outcome,) = polypsight.load(device=device).predict(image, tmp_path / "out")
        assert not outcome.kept
        assert json.loads((outcome.folder / "run.json").read_text())["model"]["device"] == device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_is_an_error_only_if_requested():
    assert polypsight.load(device=" Auto").device == "cpu"
    with pytest.raises(PolypsightError, match="CUDA was requested, but"):
        polypsight.load(device="CUDA")
    with pytest.raises(PolypsightError, match="auto, cpu, cuda"):
        polypsight.load(device="tpu")


@pytest.mark.parametrize(
    "network", [{"name": "this:Class"}, {"name": "lumen", "encoder": "hf-hub:some/model"}, None]
)
def test_card_cannot_trigger_an_import_or_download(gpu, tmp_path, network):
    card = read_card(resolve_model_directory("fast"))
    card.recipe["network"] = network
    (tmp_path / "card.json").write_text(card.model_dump_json())
    assert loading.select_device("auto", tmp_path) == "cpu"
    with pytest.raises(PolypsightError, match="only on the CPU"):
        loading.select_device("cuda", tmp_path)
