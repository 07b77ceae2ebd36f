import random

import pytest

from polypsight.core.errors import InputError
from polypsight.datasets.pairing import pair_names


@pytest.mark.parametrize(
    ("queries", "candidates", "matches"),
    [
        ("a.jpg b.jpg c.jpg", "B.PNG a.tif", [1, 0, None]),
        ("a.jpg b.jpg c.jpg d.jpg", "a_mask.png b-GT.png mask_c.png d_pred_mask.jpg", [0, 1, 2, 3]),
        ("a_mask.png", "a.png", [0]),
        ("1.tif 11.tif", "p11.tif p1.tif", [1, 0]),
        ("1.png p1.png", "p1.png 1.png", [1, 0]),
        ("frame_7.jpg 0.jpg", "000000.png frame_007.png", [1, 0]),
        ("01.jpg 1.jpg", "1.png 01.png", [1, 0]),
        ("a.jpg a.png", "a.png.png a.jpg.png", [1, 0]),
        ("case.1.jpg case.2.jpg", "case.2.png case.1.png", [1, 0]),
        ("caf\u00e9.jpg", "cafe\u0301.png", [0]),
        ("image_1.jpg image_2.jpg", "mask_2.png mask_1.png", [1, 0]),
        ("seq1/images/7.jpg seq2/images/7.jpg", "o/seq2_pred/7.png o/seq1_pred/7.png", [1, 0]),
        ("seq1/7.jpg seq2/7.jpg", "seq2\\7.png", [None, 0]),
        ("seq1/7.jpg seq2/8.jpg", "seq2/7.png seq1/8.png", [None, None]),
        ("d/Clinic/images/1.jpg", "o/Colon/masks/1.png o/Clinic/masks/1.png", [1]),
        ("A/images/x.jpg B/images/y.jpg", "out/y.png out/x.png", [1, 0]),
    ],
)
def test_names_pair_with_the_expected_candidates(queries, candidates, matches):
    assert pair_names(queries.split(), candidates.split()) == matches


@pytest.mark.parametrize(
    ("queries", "candidates"),
    [
        ("a.jpg", "a.png a.tif"),
        ("a.jpg", "a.png a_mask.png"),
        ("a.jpg a.png", "a.png"),
        ("A/1.jpg B/1.jpg", "out/1.png"),
    ],
)
def test_ambiguous_match_is_rejected(queries, candidates):
    with pytest.raises(InputError, match="pairs with both"):
        pair_names(queries.split(), candidates.split())


def test_pairing_is_independent_of_order():
    frames = [(video, number) for video in range(12) for number in range(40)]
    shuffled = random.Random(0).sample(frames, 400)
    matches = pair_names(
        [f"Images/{video}/{number:04d}.jpg" for video, number in frames],
        [f"out/{video}/masks/{number}_mask.png" for video, number in shuffled],
    )
    assert matches == [shuffled.index(frame) if frame in shuffled else None for frame in frames]
