import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from polypsight.core.geometry import Box, compute_box_ious

boxes = st.builds(Box, *[st.integers(0, 20)] * 2, *[st.integers(1, 20)] * 2)


def rasterise_box(box):
    mask = np.zeros((40, 40), bool)
    mask[box.slices] = True
    return mask


@settings(derandomize=True, deadline=None)
@given(boxes, boxes)
def test_box_operations_match_rasterised_masks(first, second):
    intersection = rasterise_box(first) & rasterise_box(second)
    union = rasterise_box(first) | rasterise_box(second)
    assert np.array_equal(rasterise_box(first.intersection(second)), intersection)
    assert rasterise_box(first.union(second))[union].all()
    assert compute_box_ious([first], [second]).item() == intersection.sum() / union.sum()
