import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polypsight import Box, FrameResult, FrameStatus, InputError, Polyp, read_frames, read_run
from polypsight.formats.results import FrameIndex, make_image_stems, serialise_frame

RELEASED = Path(__file__).parent / "released" / "results-1"
coordinates = st.integers(0, 8000)
polyps = st.builds(
    Polyp,
    st.builds(Box, coordinates, coordinates, coordinates, coordinates),
    st.floats(0, 1),
    st.none() | st.lists(st.tuples(coordinates, coordinates), min_size=3, max_size=9).map(np.array),
    st.none() | coordinates,
    st.none() | st.just("low_score"),
    st.none() | st.floats(0, 1),
)
results = st.builds(
    FrameResult,
    coordinates,
    st.none() | st.text(),
    st.none() | st.floats(0, 1e5),
    st.sampled_from(FrameStatus),
    *[st.lists(polyps, max_size=3).map(tuple)] * 2,
    st.none() | st.tuples(coordinates, coordinates),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("results") / "a")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(result=results)
def test_frame_result_round_trips(directory, result):
    (directory / "frames.jsonl").write_text(serialise_frame(result), encoding="ascii")
    (restored,) = read_frames(directory)
    assert restored == result
    assert serialise_frame(restored) == serialise_frame(result)


def test_released_lines_are_serialised_byte_for_byte():
    directory = RELEASED.with_name("decisions-1")
    lines = [serialise_frame(result) for result in read_frames(directory)]
    assert "".join(lines) == (directory / "frames.jsonl").read_text()


def test_index_accepts_surrogates_and_numpy_scalars(tmp_path):
    polyp = Polyp(Box(1, 2, 3, 4), np.float64(0.5), neoplastic=0.0)
    result = FrameResult(0, "\udcff.png", polyps=(polyp,), cause="\udcff.png: truncated")
    (tmp_path / "frames.jsonl").write_text(serialise_frame(result))
    index = FrameIndex(tmp_path / "frames.jsonl", is_partial=False)
    assert index.names == [result.name] and index.read_result(0) == result
    assert [(d.box, d.score, d.neoplastic) for d in index.detections] == [(polyp.box, 0.5, 0.0)]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from("a.png a.PNG A.jpg a.jpg.png a.jpg b.png a.png.bmp".split()), unique=True
    )
)
def test_image_stems_are_unique(names):
    assert len({stem.casefold() for stem in make_image_stems(names)}) == len(names)


def test_format_version_1_is_readable():
    assert read_run(RELEASED).counts.frames == 3
    frames = list(read_frames(RELEASED))
    assert [len(frame.polyps) for frame in frames] == [1, 1, 1]
    assert frames[1].mask().sum() > 5000


def test_truncated_line_and_newer_version_raise_input_error(tmp_path):
    directory = shutil.copytree(RELEASED, tmp_path / "a")
    run = json.loads((directory / "run.json").read_text())
    (directory / "frames.jsonl").write_bytes((RELEASED / "frames.jsonl").read_bytes()[:-40])
    with pytest.raises(InputError, match="line 3"):
        list(read_frames(directory))
    (directory / "run.json").write_text(json.dumps(run | {"status": "partial"}))
    assert len(list(read_frames(directory))) == 2
    (directory / "run.json").write_text(json.dumps(run | {"format_version": 99}))
    with pytest.raises(InputError, match="newer polypsight"):
        read_run(directory)
