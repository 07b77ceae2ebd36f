from dataclasses import replace

import cv2
import numpy as np
import pytest

from polypsight.core.geometry import resize_antialiased
from polypsight.inference.crf import CRF_FORMS, CrfConfig, PermutohedralLattice, compute_marginals
from polypsight.media.images import read_image

STRONG_CRF = CrfConfig(
    iterations=5, confidence=None, colour_weight=5, colour_distance=30, colour_sigma=13
)
parametrize_forms = pytest.mark.parametrize("crf", CRF_FORMS.values(), ids=CRF_FORMS)


@pytest.fixture
def oracle():
    pytest.importorskip("pydensecrf.densecrf", reason="needs pydensecrf2; see docs/stages.md")
    import crf_oracle

    return crf_oracle


def create_noisy_case(seed, size=(176, 144)):
    """Return an image with coloured blobs, often at its border, and a noisy map of them."""
    random = np.random.default_rng(seed)

    def sample_noise(grid_size):
        coarse = random.standard_normal((grid_size, grid_size), np.float32)
        return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)

    field = sample_noise(4)
    field -= np.quantile(field, 0.75)
    image = (
        np.where(field[..., None] > 0, (200, 120, 90), (170, 90, 80))
        + 3 * sample_noise(40)[..., None]
    )
    return image.astype(np.uint8), 1 / (1 + np.exp(-8 * field - 2.5 * sample_noise(30)))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dimensions", [2, 5])
def test_lattice_approximates_an_exact_gaussian_filter(seed, dimensions):
    features = np.random.default_rng(seed).uniform(-2, 2, (dimensions, 1500)).astype(np.float32)
    values, lattice = np.sin(features.sum(axis=0) / 2), PermutohedralLattice(features)
    kernel = np.exp(-((features[:, None] - features[..., None]) ** 2).sum(axis=0) / 2)
    error = lattice(values) / lattice(np.ones_like(values)) - kernel @ values / kernel.sum(axis=1)
    assert np.abs(error).mean() < 0.04 < np.abs(values - kernel @ values / kernel.sum(1)).mean() / 2


@pytest.mark.parametrize("crf", [*CRF_FORMS.values(), STRONG_CRF], ids=[*CRF_FORMS, "strong"])
def test_marginals_match_pydensecrf_on_noisy_maps(oracle, crf):
    cases = [create_noisy_case(seed) for seed in range(6)]
    expected = [oracle.compute_reference_marginals(crf, *case) for case in cases]
    assert (
        oracle.compute_pooled_iou([compute_marginals(crf, *case) for case in cases], expected)
        > 0.99
    )
    assert oracle.compute_pooled_iou([case[1] for case in cases], expected) < 0.95


@parametrize_forms
def test_marginals_match_pydensecrf_on_real_maps(oracle, crf, real_data, detector):
    cases = []
    for path in sorted((real_data / "Kvasir-SEG" / "images").iterdir())[:6]:
        pair = read_image(path), detector(path).probability_map() / np.float32(255)
        cases.append([resize_antialiased(array, (256, 256)) for array in pair])
    expected = [oracle.compute_reference_marginals(crf, *case) for case in cases]
    assert (
        oracle.compute_pooled_iou([compute_marginals(crf, *case) for case in cases], expected)
        > 0.995
    )


@parametrize_forms
def test_crf_removes_small_components_and_fills_holes(crf):
    disc = cv2.circle(np.zeros((96, 128), np.uint8), (50, 48), 25, 1, cv2.FILLED) > 0
    probability = np.where(disc, 0.8, 0.1).astype(np.float32)
    probability[46:49, 48:51], probability[10:13, 110:113] = 0.2, 0.8
    mask = compute_marginals(crf, np.full((96, 128, 3), 120, np.uint8), probability) > 0.5
    assert mask[46:49, 48:51].all() and not mask[:, 90:].any()
    assert (mask ^ disc).sum() < 0.02 * disc.sum()


def test_bilateral_term_aligns_the_boundary_with_an_image_edge():
    image = np.full((64, 96, 3), 90, np.uint8)
    image[:, :48] = 200, 120, 90
    ramp = np.tile(1 / (1 + np.exp((np.arange(96, dtype=np.float32) - 49.5) / 3)), (64, 1))
    colour = CRF_FORMS["colour"]
    assert (compute_marginals(colour, image, ramp)[32] > 0.5).sum() == 48
    assert (compute_marginals(replace(colour, colour_weight=0), image, ramp)[32] > 0.5).sum() == 50


@parametrize_forms
@pytest.mark.parametrize("shape", [(1, 1), (2, 40), (40, 33)])
@pytest.mark.parametrize("value", [0, 0.3, 0.7, 1])
def test_constant_map_keeps_its_label(crf, shape, value):
    result = compute_marginals(
        crf, np.zeros((*shape, 3), np.uint8), np.full(shape, value, np.float32)
    )
    assert result.shape == shape and result.dtype == np.float32
    assert ((result > 0.5) == (value > 0.5)).all() and 0 <= result.min() <= result.max() <= 1
