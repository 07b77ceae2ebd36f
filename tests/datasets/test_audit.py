import json

import cv2
import numpy as np
import pytest
from dataset_files import (
    create_coco,
    create_image,
    create_mask,
    write_dataset,
    write_file,
    write_pairs,
)
from typer.testing import CliRunner

from polypsight.cli.app import data_app
from polypsight.core.execution import Progress
from polypsight.datasets.audit import audit_dataset


def run_audit(path):
    return audit_dataset(path, Progress())


def list_files(issues):
    return [issue.file for issue in issues]


def run_cli(*arguments):
    return CliRunner().invoke(data_app, list(map(str, arguments)))


def test_invalid_files_are_reported_and_fail_the_command(tmp_path):
    write_pairs(tmp_path, "abcdefgh")
    write_file(tmp_path / "images/a.png", "not an image")
    write_file(tmp_path / "masks/b.png", "")
    write_file(tmp_path / "masks/c.png", create_mask()[:50])
    (tmp_path / "masks/d.png").unlink()
    (tmp_path / "images/e.png").unlink()
    write_file(tmp_path / "masks/f.png", 255 - create_mask())
    write_file(tmp_path / "extra/x.png", create_image(0))
    audit = run_audit(tmp_path)
    assert list_files(audit.unreadable) == ["images/a.png", "masks/b.png"]
    assert list_files(audit.mis_sized) == ["masks/c.png"]
    assert list_files(audit.unpaired) == ["images/d.png", "masks/e.png"]
    assert list_files(audit.doubtful) == ["masks/f.png"] and list_files(audit.unused) == [
        "extra/x.png"
    ]
    assert (audit.total.negative, audit.total.unlabelled) == (0, 2)
    result = run_cli("check", tmp_path, "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["mis_sized"]


def test_boxes_are_validated_against_their_images(tmp_path):
    labels = create_coco(["a.png", "b.png"], bbox=[60, 10, 50, 20])
    labels["images"][1]["width"] = 640
    audit = run_audit(write_dataset(tmp_path, ["a.png", "b.png"], files={"labels.json": labels}))
    assert (list_files(audit.doubtful), list_files(audit.mis_sized)) == (["a.png"], ["b.png"])


def test_duplicates_and_leaks_are_detected(tmp_path):
    write_pairs(tmp_path, "abcdefghij")
    image = create_image(7, (320, 256))
    padded = np.pad(cv2.convertScaleAbs(image, alpha=0.9), ((20, 20), (150, 10), (0, 0)))
    for name, pixels in {
        "a": create_image(1),
        "b": create_image(1),
        "c": image,
        "d": padded,
    }.items():
        write_file(tmp_path / f"images/{name}.png", pixels)
    rows = "a,train,,, b,test,,, c,,,, d,val,,, e,train,v,1, f,train,v,9, g,test,v,7, "
    rows += "h,val,,,p i,test,,,p"
    lines = [f"images/{row[0]}.png,{row[2:]}" for row in rows.split()]
    write_file(tmp_path / "splits.csv", "\n".join(["image,split,sequence,order,patient", *lines]))
    audit = run_audit(tmp_path)
    assert audit.duplicates == [["images/a.png", "images/b.png"]]
    assert audit.near_duplicates == [["images/c.png", "images/d.png"]]
    assert [(leak.kind, leak.file[7], leak.other_file[7], leak.gap) for leak in audit.leaks] == [
        ("duplicate", "b", "a", None),
        ("near-duplicate", "d", "c", None),
        ("sequence", "g", "f", 2),
        ("patient", "i", "h", None),
    ]
    assert list_files(audit.unused) == ["images/j.png", "masks/j.png"]


def test_duplicates_fail_the_command_only_with_strict(tmp_path):
    assert "No faults found." in run_cli("check", write_pairs(tmp_path, "ab"), "--strict").stdout
    write_dataset(
        tmp_path, files={"images/a.png": create_image(0), "images/b.png": create_image(0)}
    )
    assert [run_cli("check", tmp_path, *flag).exit_code for flag in ([], ["--strict"])] == [0, 1]


def test_polyp_counts_and_sizes_are_reported_by_centre(tmp_path):
    mask = np.zeros((400, 400), np.uint8)
    mask[:99, :99] = mask[110:210, :100] = mask[:200, 150:350] = mask[390:393, 390:393] = 255
    for index, (name, pixels) in enumerate({"C1/a": mask, "C1/b": mask * 0, "C2/a": mask}.items()):
        write_file(tmp_path / f"images/{name}.png", create_image(index, (400, 400)))
        write_file(tmp_path / f"masks/{name}.png", pixels)
    first, second = run_audit(tmp_path).by_centre
    assert (first.part, first.positive, first.negative, second.part) == ("C1", 1, 1, "C2")
    assert first.polyps_per_frame == {0: 1, 3: 1}
    assert first.sizes == {"small": 1, "medium": 1, "large": 1}


@pytest.mark.parametrize("count", [1, 2, 6])
def test_html_report_escapes_text_and_does_not_overwrite(tmp_path, count):
    rows = [f"images/{index}.png,<script>x</script>" for index in range(count)]
    write_file(
        write_pairs(tmp_path, range(count)) / "splits.csv", "\n".join(["image,centre", *rows])
    )
    html_path = tmp_path / "out/check.html"
    assert run_cli("check", tmp_path, "--html", html_path).exit_code == 0
    html = html_path.read_text(encoding="utf-8")
    assert "<script" not in html and "&lt;script" in html and html.count("<circle") == 2 * count
    assert "nan" not in html
    assert "already exists" in str(run_cli("check", tmp_path, "--html", html_path).exception)


def test_real_datasets_have_known_duplicates_and_leaks(real_data):
    colon, clinic = run_audit(real_data / "CVC-ColonDB"), run_audit(real_data / "CVC-ClinicDB")
    assert sum(len(group) - 1 for group in colon.duplicates) == 34
    assert [(leak.split, leak.gap) for leak in clinic.leaks] == [("test", 1)] * 62
    assert run_audit(real_data / "samples/CVC-ClinicDB").total.positive == 2
