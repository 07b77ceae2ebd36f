import json

import pytest
from PIL import Image
from support import read_frame_records, read_json, render_screens, run_command


def test_demo_generates_a_synthetic_clip_and_detects_its_polyp(tmp_path):
    process = run_command("demo", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "drawn" in process.stdout
    result_directory = tmp_path / "out" / "drawn-clip"
    assert read_json(result_directory / "run.json")["status"] == "complete"
    assert (result_directory / "overlay.mp4").stat().st_size
    polyp_counts = [len(line["polyps"]) for line in read_frame_records(result_directory)]
    assert polyp_counts[55:95] == [1] * 40


def test_input_error_prints_one_line_and_exits_with_status_1(tmp_path):
    Image.fromarray(render_screens()[6][0]).save(tmp_path / "good [red].png")
    (tmp_path / "bad.mp4").write_text("text")
    process = run_command("predict", "bad.mp4", "good [red].png", "-o", "out", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr == "error: bad.mp4: not a video that can be read\n"
    assert "good [red].png: 1 frame, 1 with polyps, on the " in process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-o", "out", "--model", "nope"], "nope: not a model"), (["-o", "a.png"], "cannot write")],
)
def test_invalid_option_prints_one_line(tmp_path, arguments, message):
    Image.fromarray(render_screens()[6][0]).save(tmp_path / "a.png")
    process = run_command("predict", "a.png", *arguments, cwd=tmp_path)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert message in process.stderr


def test_recipes_lists_parameter_counts():
    recipes = {row["name"]: row for row in json.loads(run_command("recipes", "--json").stdout)}
    assert recipes["fast"]["parameters"] < recipes["accurate"]["parameters"]


def test_predict_detects_polyps_in_a_real_recording(real_data, tmp_path):
    process = run_command("predict", real_data / "samples/screen-1080p.mp4", "-o", tmp_path)
    assert process.returncode == 0, process.stderr
    lines = read_frame_records(tmp_path / "screen-1080p")
    assert len(lines) == 253
    ((left, *_),) = {tuple(line["view"]["box"]) for line in lines}
    assert 540 <= left <= 570
    assert sum(bool(line["polyps"]) for line in lines) > 100
    assert sum(bool(line["polyps"]) for line in lines[:36]) <= 3  # these frames hold no polyp
