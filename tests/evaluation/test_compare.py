"""`compare` and `rank`."""

import pytest
from evaluation.scoring_files import HALF, POLYP, write_masks

from polypsight import InputError, compare, evaluate, rank, save_report

# The segmentation entries of the EndoCV2022 paper's Tables 3 and 4.
CHALLENGE = """team,score,fps
Arrah_htic,0.481,120
He_HIK,0.765,9
IMED,0.568,104
lswang,0.787,1.25
SDS_RBS,0.754,0.71
UCU,0.550,8.33
"""


def rank_teams(tmp_path, text, **options):
    (tmp_path / "teams.csv").write_text(text, encoding="utf-8")
    return rank(tmp_path / "teams.csv", **options)["teams"]


@pytest.mark.parametrize(
    "text",
    [
        CHALLENGE,
        "Results\n\n" + CHALLENGE.replace(",", ";").replace(".", ",").replace("fps", "FPS"),
    ],
)
def test_endocv2022_entries_are_ranked_by_the_published_formula(tmp_path, text):
    assert [(t["team"], t["rank"], t["weighted_rank"]) for t in rank_teams(tmp_path, text)] == [
        ("lswang", 1, 2.0),
        ("He_HIK", 2, 2.25),
        ("IMED", 3, 3.5),
        ("SDS_RBS", 4, 3.75),
        ("UCU", 5, 4.75),
        ("Arrah_htic", 5, 4.75),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "lists no team"),
        ("a,0.5,", "line 2: fps is blank"),
        ("a,0.5,3\nTotal,0.5,3", "looks like a summary"),
        ("a,0.5,0", "above 0"),
        ("a,high,3", "not a number"),
        ("a,0.5,3\nA,0.6,3", "listed twice"),
        ("a,0.5,3\nb,0.6,3\nc,55,3", "line 4: score is a percentage"),
    ],
)
def test_an_invalid_table_raises(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        rank_teams(tmp_path, f"team,score,fps\n{rows}")


@pytest.fixture
def methods(tmp_path):
    """Of twelve frames, `good` has errors in none, `one_error` in one, and `poor` in all."""
    error_counts = {"truth": 0, "good": 0, "one_error": 1, "poor": 12}
    return {
        name: write_masks(
            tmp_path / name, {f"f{n}": HALF if n < count else POLYP for n in range(12)}
        )
        for name, count in error_counts.items()
    }


def test_compare_reports_paired_differences(methods):
    truth = methods.pop("truth")
    scores = compare(list(methods.values()), truth)
    dice = {
        (d["method"], d["baseline"]): d for d in scores["differences"] if d["measure"] == "dice"
    }
    assert dice["poor", "good"]["interval"] == pytest.approx((-1 / 3, -1 / 3))
    assert dice["one_error", "good"]["difference"] == pytest.approx(-1 / 36)
    assert [difference["is_clear"] for difference in dice.values()] == [False, True, True]
    assert [method["rank"] for method in scores["methods"]] == [1, 2, 3]


def test_methods_are_compared_on_the_same_frames(methods):
    (methods["one_error"] / "f0.png").unlink()
    pair = [methods["good"], methods["one_error"]]
    with pytest.raises(InputError, match="one_error: 1 of 12"):
        compare(pair, methods["truth"])
    scores = compare(pair, methods["truth"], missing="skip")
    assert [method["frames"] for method in scores["methods"]] == [11, 11]


def test_rank_estimates_stability_from_per_frame_scores(tmp_path, methods):
    truth, rows = methods.pop("truth"), ["team,score,fps,frames"]
    for name, directory in methods.items():
        scores = evaluate(directory, truth)
        save_report(scores, tmp_path / "scores" / name / "frames.csv")
        rows.append(f"{name},{scores['segmentation']['dice']},10,scores/{name}")
    good, one_error, poor = (team["stability"] for team in rank_teams(tmp_path, "\n".join(rows)))
    assert good["keeps_rank"] == poor["keeps_rank"] == 1
    # It ties for first in each resample that omits its error.
    assert one_error["ranks_first"] == pytest.approx((11 / 12) ** 12, abs=0.05)
    with pytest.raises(InputError, match="another order"):
        rank_teams(tmp_path, "\n".join(rows), measure="mae")
