import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from dicom_files import PATIENT_NAME, create_dataset, save_dataset, write_dicom, write_dicom_stream
from pydicom import uid
from pydicom.fileset import FileSet
from support import read_frame_records, read_json, render_moving_frames, run_command

from polypsight.core.errors import DamagedInputError, InputError, LimitError
from polypsight.formats.inputs import find_inputs
from polypsight.media.frame_reader import estimate_frame_count, read_video
from polypsight.media.images import read_image, write_image

PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
UNCOMPRESSED, JPEG = uid.ExplicitVRLittleEndian, uid.JPEGBaseline8Bit
ENCODINGS = [  # transfer syntax, colour model, other settings, and tolerance of the mean error
    (UNCOMPRESSED, "RGB", {}, 0),
    (uid.ImplicitVRLittleEndian, "RGB", {"PlanarConfiguration": 1}, 0),
    (UNCOMPRESSED, "YBR_FULL", {}, 1),
    (UNCOMPRESSED, "YBR_FULL_422", {}, 3),
    (JPEG, "YBR_FULL_422", {}, 4),
    (JPEG, "YBR_FULL_422", {"fragments": 3}, 4),
    (JPEG, "RGB", {}, 4),  # mistagged, as in real archives: the JFIF marker takes precedence
    (uid.JPEGLosslessSV1, "RGB", {}, 0),
    (uid.JPEGLosslessSV1, "YBR_FULL", {}, 1),
    (uid.JPEGLSLossless, "RGB", {}, 0),
    (uid.JPEG2000Lossless, "YBR_RCT", {"fragments": 2}, 0),
]
STREAMS = [
    (uid.MPEG2MPML, "mpeg2video", ".mpg", 1),
    (uid.MPEG2MPHL, "mpeg2video", ".m2v", 1),
    (uid.MPEG4HP41, "libx264", ".mp4", 1),
    (uid.MPEG4HP41F, "libx264", ".mp4", 7),
    (uid.MPEG4HP422DF, "libx264", ".ts", 3),
    (uid.HEVCMP51, "libx265", ".mp4", 1),
]


@pytest.fixture(scope="module")
def frames():
    return render_moving_frames(8, (96, 80))


def compute_mean_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


def read_until_error(path):
    decoded = []
    with pytest.raises(InputError) as caught:
        for frame in read_video(path):
            decoded.append(frame)
    return decoded, caught.value


@pytest.mark.parametrize(("syntax", "model", "settings", "tolerance"), ENCODINGS)
def test_each_encoding_decodes_as_image_and_video(
    tmp_path, frames, syntax, model, settings, tolerance
):
    still = write_dicom(tmp_path / "IM0001", frames[:1], syntax, model, **settings)
    assert compute_mean_error(read_image(still), frames[0]) <= tolerance
    clip = write_dicom(tmp_path / "a.dcm", frames[:3], syntax, model, FrameTime=40, **settings)
    decoded = list(read_video(clip))
    assert [frame.time for frame in decoded] == [0, 0.04, 0.08] and estimate_frame_count(clip) == 3
    assert all(
        compute_mean_error(frame.picture.get_rgb(), frames[frame.index]) <= tolerance
        for frame in decoded
    )


@pytest.mark.parametrize(("syntax", "codec", "suffix", "fragments"), STREAMS)
def test_embedded_streams_decode(tmp_path, frames, syntax, codec, suffix, fragments):
    path = write_dicom_stream(
        tmp_path / "1.2.840.7", frames, syntax, codec, suffix, fragments, FrameTime=50
    )
    decoded = list(read_video(path))
    assert [frame.time for frame in decoded] == pytest.approx(np.arange(8) * 0.05)
    assert all(
        compute_mean_error(frame.picture.get_rgb(), frames[frame.index]) < 6 for frame in decoded
    )
    assert [source.kind for source in find_inputs(tmp_path)] == ["video"]


def test_stream_without_timing_tags_uses_its_timestamps(tmp_path, frames):
    path = write_dicom_stream(tmp_path / "a", frames, uid.MPEG4HP41, "libx264", ".mp4", rate=10)
    assert [frame.time for frame in read_video(path)] == pytest.approx(np.arange(8) / 10)


@pytest.mark.parametrize(
    ("tags", "times"),
    [
        ({"FrameTime": "33.367", "CineRate": 30}, [0, 0.033367, 0.066734]),
        ({"FrameTimeVector": [0, 40, 100], "CineRate": 30}, [0, 0.04, 0.14]),
        ({"FrameTimeVector": [0, 10], "FrameTime": 40}, [0, 0.01, 0.05]),
        (
            {"FrameTimeVector": [0, 1, 1], "FrameTime": 40, "FrameIncrementPointer": 0x181063},
            [0, 0.04, 0.08],
        ),
        ({"FrameTime": 0, "CineRate": 50}, [0, 0.02, 0.04]),
        ({"FrameTime": None, "RecommendedDisplayFrameRate": 10}, [0, 0.1, 0.2]),
        ({}, [None] * 3),
    ],
)
def test_cine_tags_set_frame_times(tmp_path, frames, tags, times):
    path = write_dicom(tmp_path / "a", frames[:3], **tags)
    assert [frame.time for frame in read_video(path)] == times


@pytest.mark.parametrize(
    ("name", "reference_name", "tolerance"),
    [
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm", 0),
        ("SC_rgb_rle_16bit.dcm", "SC_rgb_rle.dcm", 1),
        ("SC_rgb_gdcm_KY.dcm", "SC_rgb_rle.dcm", 1),
        ("SC_rgb_jls_lossy_line.dcm", "SC_rgb_rle.dcm", 3),
        ("SC_rgb_jpeg_lossy_gdcm.dcm", "SC_rgb_rle.dcm", 6),
        *[
            (f"SC_rgb_dcmtk_+eb+{kind}.dcm", "SC_rgb_rle.dcm", 12)
            for kind in ("cr", "cy+n1", "cy+n2", "cy+np", "cy+s2", "cy+s4")
        ],
        ("SC_ybr_full_422_uncompressed.dcm", "SC_rgb_rle.dcm", 6),
        ("SC_rgb_small_odd_big_endian.dcm", "SC_rgb_small_odd.dcm", 0),
        ("SC_jpeg_no_color_transform.dcm", None, 1),
        ("SC_rgb_jpeg_app14_dcmd.dcm", None, 1),
        ("SC_rgb_rle.dcm", None, 0),
        ("examples_jpeg2k.dcm", None, 0),
        ("ExplVR_BigEnd.dcm", None, 0),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_third_party_files_decode(name, reference_name, tolerance):
    expected = pydicom.dcmread(PYDICOM_FILES / (reference_name or name)).pixel_array
    assert compute_mean_error(read_image(PYDICOM_FILES / name), expected) <= tolerance


def test_scanner_clip_and_palette_image_decode():
    path = PYDICOM_FILES / "examples_ybr_color.dcm"
    dataset, decoded = pydicom.dcmread(path), list(read_video(path))
    assert (
        compute_mean_error(
            np.stack([frame.picture.get_rgb() for frame in decoded]), dataset.pixel_array
        )
        < 1
    )
    assert decoded[1].time == pytest.approx(dataset.FrameTime / 1000, abs=1e-6)
    dataset = pydicom.dcmread(PYDICOM_FILES / "examples_palette.dcm")
    colours = pydicom.pixels.apply_color_lut(dataset.pixel_array, dataset)
    assert compute_mean_error(read_image(PYDICOM_FILES / "examples_palette.dcm"), colours / 257) < 1


def test_reader_handles_bit_depth_inversion_aspect_and_missing_preamble(tmp_path, frames):
    grey = frames[0][..., 0]
    high_depth = [np.rint(grey * (1023 / 255)).astype(np.uint16)]
    path = write_dicom(tmp_path / "a", high_depth, model="MONOCHROME1", BitsStored=10)
    assert compute_mean_error(read_image(path)[..., 1], 255 - grey) == 0
    path = write_dicom(tmp_path / "b", frames[:1], PixelAspectRatio=[2, 3])
    assert read_image(path).shape == (80, 144, 3)
    dataset = pydicom.dcmread(write_dicom(tmp_path / "c", frames[:1]))
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(tmp_path / "bare", implicit_vr=True)
    assert compute_mean_error(read_image(tmp_path / "bare"), frames[0]) == 0


@pytest.mark.parametrize("kind", ["plain", "jpeg", "stream"])
def test_truncated_clip_yields_frames_then_raises(tmp_path, frames, kind):
    path = tmp_path / "a"
    if kind == "stream":
        write_dicom_stream(path, frames, uid.MPEG2MPML, "mpeg2video", ".m2v")
    else:
        write_dicom(path, frames, UNCOMPRESSED if kind == "plain" else JPEG)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    decoded, error = read_until_error(path)
    assert isinstance(error, DamagedInputError) and "cut off" in str(error)
    intact = [frame for frame in decoded if frame.status == "ok"]
    assert 0 < len(intact) < 8
    assert all(
        compute_mean_error(frame.picture.get_rgb(), frames[frame.index]) < 6 for frame in intact
    )


def test_corrupt_frame_keeps_its_index(tmp_path, frames):
    path = write_dicom(tmp_path / "a", frames[:3], JPEG, FrameTime=40)
    first, second, *rest = path.read_bytes().split(b"\xff\xd8\xff")
    path.write_bytes(first + b"\xff\xd8\xff" + second + b"\0\0\0" + b"\xff\xd8\xff".join(rest))
    decoded, error = read_until_error(path)
    assert [(frame.status, frame.time) for frame in decoded] == [
        ("ok", 0),
        ("unreadable", 0.04),
        ("ok", 0.08),
    ]
    assert "from frame 1" in str(error)


@pytest.mark.parametrize(
    ("count", "settings", "error_type", "message"),
    [
        (2, {}, InputError, "several frames"),
        (2, {"NumberOfFrames": 1}, InputError, "several frames"),
        (2, {"NumberOfFrames": 1, "syntax": JPEG}, InputError, "several frames"),
        (1, {"Rows": 60000, "Columns": 60000}, LimitError, "megapixels"),
        (1, {"Rows": 8, "syntax": JPEG}, InputError, "damaged"),
        (1, {"Rows": 0}, InputError, "damaged"),
        (1, {"syntax": uid.HTJ2K}, InputError, "cannot decode High-Throughput"),
        (1, {"syntax": uid.DeflatedExplicitVRLittleEndian}, InputError, "cannot decode Deflated"),
        (1, {"model": PATIENT_NAME.upper()}, InputError, "colour model"),
    ],
)
def test_invalid_image_is_rejected_without_patient_data(
    tmp_path, frames, count, settings, error_type, message
):
    with pytest.raises(error_type, match=message) as caught:
        read_image(write_dicom(tmp_path / "a", frames[:count], **settings))
    assert PATIENT_NAME.lower() not in str(caught.value).lower()


@pytest.mark.filterwarnings("ignore")
def test_corrupt_header_yields_frames_or_raises_input_error(tmp_path, frames):
    path = write_dicom(tmp_path / "a", [frame[:8, :8] for frame in frames[:2]], FrameTime=40)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    header_length, rejected_count = len(content) - 2 * 192, 0
    for trial in range(400):
        offset = int(rng.integers(132, header_length))
        rest = b"" if trial % 4 == 0 else bytes([rng.integers(256)]) + content[offset + 1 :]
        path.write_bytes(content[:offset] + rest)
        (source,) = find_inputs(tmp_path)
        assert rest or not isinstance(source, InputError), "a truncated image was skipped"
        try:
            list(read_video(path))
        except InputError as error:
            rejected_count += 1
            assert PATIENT_NAME not in str(error) and error.__cause__ is None
    assert 100 <= rejected_count < 400


def test_predict_processes_archive_export_without_patient_data(tmp_path, frames):
    disc = tmp_path / "disc"
    disc.mkdir()
    FileSet().write(disc)
    series = disc / "DICOM" / "SE0"
    write_dicom(series / "IM0", frames[:1], JPEG, "YBR_FULL_422")
    write_dicom(series / "IM1.DCM", frames[:1])
    write_dicom(series / "IM2", frames[:3], FrameTime=100)
    save_dataset(series / "SR0.dcm", create_dataset(sop_class=uid.BasicTextSRStorage))
    save_dataset(series / "XX0", create_dataset(sop_class="1.3.46.1"))
    (disc / "README").write_text("not DICOM")
    # pydicom's warning about an invalid value quotes that value.
    invalid_path = write_dicom(series / "IM3", frames[:1], SpecificCharacterSet="ISO_IR 100")
    invalid_path.write_bytes(
        invalid_path.read_bytes().replace(b"ISO_IR 100", PATIENT_NAME.encode() * 2)
    )
    process = run_command("predict", disc, "-o", tmp_path / "out", "--threads", 1)
    assert process.returncode == 0, process.stderr
    stills, clip = sorted((tmp_path / "out").iterdir(), key=lambda path: "IM2" in path.name)
    assert [line["name"] for line in read_frame_records(stills)] == ["IM0", "IM1.DCM", "IM3"]
    assert [line["time"] for line in read_frame_records(clip)] == [0, 0.1, 0.2]
    assert read_json(clip / "run.json")["input"]["kind"] == "video"
    written = b"".join(
        path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()
    )
    assert (
        PATIENT_NAME not in process.stdout + process.stderr and PATIENT_NAME.encode() not in written
    )
    with pytest.raises(InputError, match="holds no image; pass its directory"):
        read_image(disc / "DICOMDIR")


def test_pydicom_is_not_imported_for_other_formats(tmp_path, frames):
    write_image(tmp_path / "a.png", frames[0])
    (tmp_path / "notes").write_text("x" * 200)
    script = (
        "import sys, pathlib; from polypsight.formats.inputs import find_inputs;"
        "from polypsight.media.images import read_image;"
        "read_image(find_inputs(pathlib.Path(sys.argv[1]))[0].images[0]);"
        "sys.exit('pydicom' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
