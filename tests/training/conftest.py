import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from polypsight.media.synthetic import render_scene

RECIPE = """
network = {name = "own_parts:Tiny", width = 12}
input = {side = 48}
losses = [{name = "own_parts:Fatal"}, {name = "dice"}]
optimiser = {learning_rate = 0.02}
schedule = {batch = 4, validations = 3}
augment = {flip = 1, zoom = 0.5, blur = 0.2, copy_paste = 0.2, elastic = 0.3, rgb_shift = 0.3}
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Twenty different crops of the drawn colon, of which four hold no polyp."""
    directory, random = tmp_path_factory.mktemp("drawn"), np.random.default_rng(0)
    scene = render_scene()
    for index in range(20):
        x, y = (
            random.integers((800, 120), (990, 300)) if index % 5 else (150 + 12 * index, 20 * index)
        )
        for kind, pixels in zip(("images", "masks"), scene, strict=True):
            (directory / kind).mkdir(exist_ok=True)
            crop = np.rot90(pixels[y : y + 380 : 4, x : x + 380 : 4], index)
            Image.fromarray(crop).save(directory / kind / f"{index}.png")
    return directory


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("own_parts.py"), tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tiny.toml").write_text(RECIPE)
    return tmp_path / "tiny.toml"
