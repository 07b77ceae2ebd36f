import csv
import json
import re

import numpy as np
import pytest
from evaluation.scoring_files import HALF, POLYP, make_mask, save_image, write_dataset, write_masks
from typer.testing import CliRunner

from polypsight import compare, evaluate, rank, save_report
from polypsight.cli.app import app
from polypsight.core.errors import OutputError

SPECIAL_CHARACTERS = r"=1+1 <script>[/b] $x^$ a|b & 5%"


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("scores")
    boxes = {"a": POLYP, "b": POLYP, "c": None}
    rows = [
        {
            "dataset": "D",
            "centre": SPECIAL_CHARACTERS if name == "a" else "C2",
            "name": name,
            "box": box,
        }
        for name, box in boxes.items()
    ]
    truth = write_dataset(root / "data", rows)
    return (
        write_masks(root / "p", dict.fromkeys(boxes, HALF)),
        write_masks(root / "q", boxes),
        truth,
    )


@pytest.fixture(scope="module")
def report_texts(directories, tmp_path_factory):
    scores = evaluate(directories[0], directories[2], protocol="endocv", unseen="C2")
    paths = save_report(scores, tmp_path_factory.mktemp("report"))
    return {path.name: path.read_text(encoding="utf-8-sig") for path in paths}


def test_every_file_names_protocol_and_omits_paths(report_texts, directories):
    assert len(report_texts) == 6
    for text in report_texts.values():
        assert "endocv" in text
        assert directories[0].parent.name not in text


def test_dice_is_equal_in_every_format(report_texts):
    dice = json.loads(report_texts["scores.json"])["segmentation"]["dice"]
    summary, frames = (
        list(csv.DictReader(report_texts[name].splitlines()))
        for name in ("scores.csv", "frames.csv")
    )
    assert dice == pytest.approx(4 / 9) == float(summary[0]["dice"])
    assert float(summary[0]["dice_low"]) < dice < float(summary[0]["dice_high"])
    assert np.mean([float(row["dice"]) for row in frames]) == pytest.approx(dice)
    assert "| Dice | 0.444 |" in report_texts["scores.md"]
    assert "Dice & 0.444 &" in report_texts["scores.tex"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("report.html", "&lt;script&gt;"),
        ("scores.md", r"\<script\>\[/b\] \$x^\$ a\|b"),
        ("scores.tex", r"\$x\textasciicircum{}\$ a\textbar{}b \& 5\%"),
        ("scores.csv", ",'=1+1"),
        ("frames.csv", ",'=1+1"),
    ],
)
def test_user_text_is_escaped(report_texts, name, expected):
    assert expected in report_texts[name]


def test_html_page_is_self_contained(report_texts):
    sources = re.findall(r'(?:src|href)="([^,"]*)', report_texts["report.html"])
    assert sources == ["data:image/svg+xml;base64"] * 2 + ["data:image/jpeg;base64"] * 6
    assert report_texts["report.html"].count("not a medical device") == 1


def test_speeds_add_speed_plot(directories, tmp_path):
    (tmp_path / "teams.csv").write_text(f"team,score,fps\n{SPECIAL_CHARACTERS},0.5,1\nb,0.4,100")
    comparison = compare(
        {SPECIAL_CHARACTERS: directories[0], "q": directories[1]}, directories[2], speeds=[5, 9]
    )
    for name, scores in (("both", comparison), ("teams", rank(tmp_path / "teams.csv"))):
        page = save_report(scores, tmp_path / name)[0]
        assert "Accuracy against speed" in page.read_text(encoding="utf-8")


def test_case_images_exclude_side_panel(tmp_path):
    size = 640, 360
    image = make_mask((240, 10, 390, 340), (200, 90, 70), size)
    image[10:350, 240:630] += np.random.default_rng(0).integers(0, 40, (340, 390, 3), np.uint8)
    image[40:300:12, 20:180] = (255, 0, 255)  # lines of text
    save_image(tmp_path / "data" / "images" / "a.png", image)
    for directory in (tmp_path / "data" / "masks", tmp_path / "p"):
        save_image(directory / "a.png", make_mask((400, 100, 60, 60), size=size))
    (case,) = evaluate(tmp_path / "p", tmp_path / "data").cases()
    for panel in (case["truth"], case["prediction"]):
        assert panel.shape[1] / panel.shape[0] == pytest.approx(390 / 340, abs=0.03)
        assert not ((panel[..., 2] > 150) & (panel[..., 1] < 50)).any()


@pytest.mark.parametrize("output", ["", "scores.md", "scores.md/inside", "scores.xlsx"])
def test_existing_files_are_not_overwritten(directories, tmp_path, output):
    (tmp_path / "scores.md").write_text("existing")
    with pytest.raises(OutputError):
        save_report(evaluate(*directories[1:]), tmp_path / output)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_evaluate_compare_and_rank_commands(directories, tmp_path):
    scores = json.loads(
        invoke_cli("evaluate", directories[1], directories[2], "--json", "--tolerance", "2")
    )
    assert scores["frames"] == 3
    assert (scores["segmentation"]["dice"], scores["detection"]["ap"]) == (1, 1)
    assert scores["protocol"]["nsd_tolerance"] == 2
    table = invoke_cli("evaluate", directories[0], directories[2], "-o", tmp_path / "a.tex")
    assert SPECIAL_CHARACTERS in table and (tmp_path / "a.tex").is_file()
    assert re.search(r"False alarms, empty frames +100.0%", table)
    assert re.search(r"q - p +Dice +\+0.556", invoke_cli("compare", *directories))
    (tmp_path / "teams.csv").write_text("team,score,fps\na,0.5,1\nb,0.7,1")
    teams = json.loads(invoke_cli("rank", tmp_path / "teams.csv", "--json"))
    assert [(team["team"], team["rank"]) for team in teams] == [("b", 1), ("a", 2)]
