import os
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from support import (
    compute_mask_dice,
    read_files,
    read_frame_records,
    read_json,
    render_moving_frames,
    render_screens,
    write_video,
)

from polypsight import InputError, Progress, Settings, read_frames
from polypsight.media.frame_reader import read_video
from polypsight.media.synthetic import VIEW_BOX

SCREEN, GROUND_TRUTH = render_screens()[6]
ALL_OUTPUTS = Settings(masks=True, probabilities=True, overlay=True)


def save_image(path, pixels=SCREEN):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def list_names(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != ".lock")


def test_writes_all_outputs_for_a_directory_of_stills(detector, tmp_path):
    for name in ("f10.PNG", "f2.png", "f2.jpg", "名 前.bmp"):
        save_image(tmp_path / "in" / name)
    for name in ("Thumbs.db", "._f2.png", "notes.txt"):
        (tmp_path / "in" / name).write_text("x")
    (outcome,) = detector.predict(tmp_path / "in", tmp_path / "out", ALL_OUTPUTS)
    directory = tmp_path / "out" / "in"
    assert (outcome.is_complete, outcome.folder) == (True, directory)
    assert [record["name"] for record in read_frame_records(directory)] == [
        "f2.jpg",
        "f2.png",
        "f10.PNG",
        "名 前.bmp",
    ]
    stems = ["f10", "f2.jpg", "f2.png", "名 前"]
    for kind, suffix in (("masks", ".png"), ("probabilities", ".png"), ("overlay", ".jpg")):
        assert list_names(directory / kind) == [stem + suffix for stem in stems]
    mask = np.asarray(Image.open(directory / "masks" / "f10.png"))
    assert set(np.unique(mask)) == {0, 255}
    assert compute_mask_dice(mask, GROUND_TRUTH) > 0.85
    assert np.array_equal(mask > 0, list(read_frames(directory))[2].mask())
    assert (
        compute_mask_dice(
            np.asarray(Image.open(directory / "probabilities" / "f10.png")) > 127, mask
        )
        > 0.95
    )
    assert (
        np.asarray(Image.open(directory / "overlay" / "f10.jpg"))[:, : VIEW_BOX.x - 16].max() == 0
    )


def test_overlay_keeps_timestamps_and_omits_patient_data(detector, tmp_path):
    ticks = [0, 40, 60, 200, 240, 900]
    path = write_video(tmp_path / "plain.mkv", [SCREEN] * 6, ticks=ticks)
    with av.open(str(path)) as source, av.open(str(tmp_path / "a.mkv"), "w") as destination:
        destination.metadata["title"] = "NAME-OF-PATIENT"
        stream = destination.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            destination.mux(packet)
    (outcome,) = detector.predict(tmp_path / "a.mkv", tmp_path / "out", ALL_OUTPUTS)
    frames = list(read_video(outcome.folder / "overlay.mp4"))
    assert [frame.time for frame in frames] == [tick / 1000 for tick in ticks]
    assert all(frame.picture.get_rgb()[:, : VIEW_BOX.x - 16].max() < 8 for frame in frames)
    assert list_names(outcome.folder / "masks") == [f"00000{index}.png" for index in range(6)]
    output_paths = [path for path in outcome.folder.rglob("*") if path.is_file()]
    assert not any(b"NAME-OF-PATIENT" in path.read_bytes() for path in output_paths)


def test_repeated_runs_write_identical_files(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", render_moving_frames(8))
    for output in ("one", "two"):
        detector.predict(path, tmp_path / output)
    first_files, second_files = read_files(tmp_path / "one"), read_files(tmp_path / "two")
    assert len(first_files) >= 4
    assert first_files == second_files


def test_inputs_with_one_stem_get_distinct_stable_directories(detector, tmp_path):
    paths = [save_image(tmp_path / name) for name in ("x/a.png", "x/a.jpg", "y/a.png")]
    first = [outcome.folder for outcome in detector.predict(paths[:2], tmp_path / "out")]
    repeated = [outcome.folder for outcome in detector.predict(paths[::-1], tmp_path / "out")]
    assert repeated[:0:-1] == first
    save_image(paths[0], SCREEN[::-1].copy())  # a recorder that reuses its file names
    (changed,) = detector.predict(paths[0], tmp_path / "out")
    assert len({*repeated, changed.folder}) == 4


def test_results_are_excluded_from_inputs(detector, tmp_path):
    save_image(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", render_moving_frames(3))
    for _ in range(2):
        outcomes = detector.predict(tmp_path, tmp_path, ALL_OUTPUTS)
        assert [outcome.counts.frames for outcome in outcomes] == [1, 3]
    for result_path in ("b", "b/masks", "b/overlay.mp4", "b/masks/000000.png"):
        with pytest.raises(InputError, match="earlier results"):
            detector.predict(tmp_path / result_path, tmp_path / "elsewhere")


def test_user_files_are_never_overwritten(detector, tmp_path):
    image = save_image(tmp_path / "a.png")
    user_file = save_image(tmp_path / "out/a/masks/a.png", GROUND_TRUTH)
    (tmp_path / "out/a/run.json").write_text('{"theirs": true}')
    before = user_file.read_bytes()
    (first,) = detector.predict(image, tmp_path / "out", ALL_OUTPUTS)
    assert user_file.read_bytes() == before

    (first.folder / "masks/notes.txt").write_text("mine")
    (second,) = detector.predict(image, tmp_path / "out", Settings(masks=True))
    assert second.folder == first.folder
    assert list_names(first.folder) == ["frames.jsonl", "masks", "run.json"]
    assert list_names(first.folder / "masks") == ["a.png", "notes.txt"]

    corrected = shutil.copy(user_file, first.folder / "masks/a.png")
    os.utime(corrected, (0, corrected.stat().st_mtime + 5))
    (third,) = detector.predict(image, tmp_path / "out", ALL_OUTPUTS)
    assert third.folder != first.folder
    assert corrected.read_bytes() == before


def test_invalid_inputs_are_reported_and_the_others_complete(detector, tmp_path):
    truncated = write_video(tmp_path / "cut.mkv", render_moving_frames(40), gop_size=5)
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "void").mkdir()
    save_image(tmp_path / "mixed/good.png")
    (tmp_path / "mixed/bad.jpg").write_text("text")
    names = ["cut.mkv", "empty.mp4", "missing.avi", "void", "mixed"]
    inputs = [*(tmp_path / name for name in names), save_image(tmp_path / "fine.png")]
    *failed, succeeded = detector.predict(inputs, tmp_path / "out", ALL_OUTPUTS)
    assert succeeded.is_complete
    assert all(name in outcome.problems[0] for name, outcome in zip(names, failed, strict=True))
    for name, cause in (("cut", "cut off"), ("empty", "empty"), ("mixed", "1 of 2 images")):
        run = read_json(tmp_path / "out" / name / "run.json")
        assert run["status"] == "partial"
        assert cause in run["cause"]
    frame_count = len(read_frame_records(tmp_path / "out/cut"))
    assert 5 < frame_count == len(list(read_video(tmp_path / "out/cut/overlay.mp4")))
    assert [record["status"] for record in read_frame_records(tmp_path / "out/mixed")] == [
        "unreadable",
        "ok",
    ]
    assert list_names(tmp_path / "out/mixed/masks") == ["good.png"]


def test_interrupted_run_is_marked_partial(detector, tmp_path):
    class InterruptingProgress(Progress):
        def advance(self, detail=""):
            raise KeyboardInterrupt

    path = write_video(tmp_path / "a.mp4", render_moving_frames(20))
    with pytest.raises(KeyboardInterrupt):
        detector.predict(path, tmp_path / "out", ALL_OUTPUTS, InterruptingProgress())
    assert read_json(tmp_path / "out/a/run.json")["status"] == "partial"
    (outcome,) = detector.predict(path, tmp_path / "out")
    assert (outcome.folder.name, len(read_frame_records(outcome.folder))) == ("a", 20)
