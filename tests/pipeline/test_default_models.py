"""With no model named, stills use `accurate` and videos use `fast`."""

import pytest
from PIL import Image
from support import read_json, render_field_of_view, render_moving_frames, run_command, write_video

import polypsight


@pytest.fixture
def inputs(tmp_path):
    (directory := tmp_path / "inputs").mkdir()
    Image.fromarray(render_field_of_view()[0]).save(directory / "still.png")
    write_video(directory / "video.mp4", render_moving_frames(2))
    return directory


def read_model_names(output_directory):
    runs = map(read_json, output_directory.glob("*/run.json"))
    return {run["input"]["kind"]: run["model"]["name"] for run in runs}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), {"stills": "accurate", "video": "fast"}),
        (("--model", "fast"), {"stills": "fast", "video": "fast"}),
        (("--sequence",), {"sequence": "fast", "video": "fast"}),
    ],
)
def test_command_selects_a_model_for_each_input_kind(inputs, tmp_path, flags, expected):
    assert run_command("predict", inputs, "-o", tmp_path / "out", *flags).returncode == 0
    assert read_model_names(tmp_path / "out") == expected


def test_python_api_selects_the_same_models_and_keeps_its_stages(inputs, tmp_path):
    def get_score_and_outline(result):
        return result.polyps[0].score, result.polyps[0].outline.tolist()

    still = inputs / "still.png"
    default, accurate, fast = (
        polypsight.load(name).with_stages(crf=True) for name in (None, "accurate", "fast")
    )
    assert (
        get_score_and_outline(default(still))
        == get_score_and_outline(accurate(still))
        != get_score_and_outline(fast(still))
    )
    assert get_score_and_outline(next(default.images(inputs))) == get_score_and_outline(
        accurate(still)
    )
    default.predict(still, tmp_path / "out")
    assert read_model_names(tmp_path / "out") == {"image": "accurate"}
