"""Commands reject input that exceeds a limit, while under memory and CPU-time rlimits."""

import json
import os
import shutil
import struct
import sys
import zlib
from pathlib import Path

import pytest
from dataset_files import create_coco, create_image, write_file
from support import run_command

from polypsight.core import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the rlimits are Linux-specific")
RESULTS = Path(__file__).parent / "formats" / "released" / "results-1"
RESOURCE_LIMITS = {"RLIMIT_DATA": 600 * 2**20, "RLIMIT_CPU": 15}


def set_resource_limits():
    import resource

    for name, limit in RESOURCE_LIMITS.items():
        resource.setrlimit(getattr(resource, name), (limit, limit))


def create_sparse_file(path, size):
    """Create a sparse file of `size` + 1 bytes."""
    path.touch()
    os.truncate(path, size + 1)
    return path


def prepare_oversized_image(directory):
    data = bytearray(write_file(directory / "a.png", create_image(0)).read_bytes())
    data[16:24] = struct.pack(">II", 16_000, 16_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (directory / "a.png").write_bytes(data)
    return "predict", "a.png", "-o", "out", "--threads", 1


def prepare_oversized_video(directory):
    (directory / "a.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 Ip C420\nFRAME\n" + bytes(99))
    (directory / "a.y4m").rename(directory / "a.avi")
    return "predict", "a.avi", "-o", "out", "--threads", 1


def prepare_oversized_manifest(directory):
    return "data", "check", create_sparse_file(directory / "splits.csv", limits.MAX_TABLE_BYTES)


def prepare_wide_manifest(directory):
    header = ",".join(["image", *(f"c{number}" for number in range(12_000))])
    return "data", "check", write_file(directory / "splits.csv", header + "\na.png" * 100_000)


def prepare_oversized_label_file(directory):
    return "data", "check", create_sparse_file(directory / "a.json", limits.MAX_TABLE_BYTES)


def prepare_nested_label_file(directory):
    return "data", "check", write_file(directory / "a.json", "[" * 2_000_000)


def prepare_complex_polygon(directory):
    labels = create_coco(["a.png"], segmentation=[[0, 0, 1, 8000] * 100_000])
    labels["images"][0] |= {"width": 80, "height": 8000}
    write_file(directory / "a.png", create_image(0, (80, 8000)))
    return "benchmark", write_file(directory / "a.json", labels), "--model", "fast", "--threads", 1


def prepare_oversized_card(directory):
    create_sparse_file(directory / "card.json", limits.MAX_SETTINGS_BYTES)
    return (
        "predict",
        write_file(directory / "a.png", create_image(0)),
        "-o",
        "out",
        "--model",
        directory,
    )


def prepare_oversized_result_frame(directory):
    path = shutil.copytree(RESULTS, directory / "a") / "frames.jsonl"
    line = json.loads(path.read_text().splitlines()[0]) | {"size": [10**6, 10**6]}
    path.write_text(json.dumps(line) + "\n")
    return "export", "a", "--format", "coco", "-o", "out"


def prepare_oversized_result_line(directory):
    create_sparse_file(shutil.copytree(RESULTS, directory / "a") / "frames.jsonl", 2**33)
    return "report", "a", "-o", "out"


@pytest.mark.parametrize(
    ("prepare_command", "message"),
    [
        (prepare_oversized_image, "limit"),
        (prepare_oversized_video, "limit of 64 megapixels"),
        (prepare_oversized_manifest, "limit of 1024 MB"),
        (prepare_wide_manifest, "limit of 1,000 columns"),
        (prepare_oversized_label_file, "limit of 1024 MB"),
        (prepare_nested_label_file, "nested too deeply"),
        (prepare_complex_polygon, "limit of 4,000,000 pixels"),
        (prepare_oversized_card, "limit of 64 MB"),
        (prepare_oversized_result_frame, "limit of 64 megapixels"),
        (prepare_oversized_result_line, "line 4 is not a frame's result"),
    ],
)
def test_command_rejects_input_over_limit(tmp_path, prepare_command, message):
    # Each idle thread of a numerical library reserves memory that counts towards RLIMIT_DATA.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = run_command(
        *prepare_command(tmp_path), cwd=tmp_path, preexec_fn=set_resource_limits, env=environment
    )
    assert process.returncode == 1
    assert message in process.stderr + process.stdout and "Traceback" not in process.stderr
