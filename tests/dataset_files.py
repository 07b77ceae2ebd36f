"""Small synthetic datasets on disk, generated from a seed."""

import json
import zlib

import cv2
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 80, 64
BOX = (20, 16, 30, 24)
CORNERS = {"label": "polyp", "xmin": 20, "ymin": 16, "xmax": 50, "ymax": 40}
POLYPGEN_LINE = "polyp 20 16 50 40\n"
YOLO_LINE = f"0 {35 / WIDTH} {28 / HEIGHT} {30 / WIDTH} {24 / HEIGHT}\n"
VOC_XML = (
    "<annotation><filename>stale.jpg</filename><size><width>80</width><height>64</height></size>"
    "<object><name>lesion</name><unique_id>v_1</unique_id><bndbox><xmin>20</xmin><xmax>50</xmax>"
    "<ymin>16</ymin><ymax>40</ymax></bndbox></object></annotation>"
)


def create_image(seed, size=(WIDTH, HEIGHT)):
    """Return a smooth pink RGB image that is no near-duplicate of any other seed's."""
    colours = np.random.default_rng(seed).uniform(0.45, 1, (12, 12, 1)) * (240, 150, 130)
    return cv2.resize(colours.astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)


def create_mask():
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[16:40, 20:50] = 255
    return mask


def write_file(path, content):
    """Write `content` as an image (array), text (string) or JSON (anything else)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        text = content if isinstance(content, str) else json.dumps(content)
        path.write_text(text, encoding="utf-8")
    return path


def write_dataset(root, images=(), masks=(), files=None):
    """Write a distinct image per name in `images`, and the same mask per name in `masks`."""
    for name in images:
        write_file(root / name, create_image(zlib.crc32(name.encode())))
    for name in masks:
        write_file(root / name, create_mask())
    for name, content in (files or {}).items():
        write_file(root / name, content)
    return root


def write_pairs(root, names):
    """Write a dataset with `images/<name>.png` and `masks/<name>.png`."""
    return write_dataset(
        root, [f"images/{n}.png" for n in names], [f"masks/{n}.png" for n in names]
    )


def create_coco(names, empty_names=(), **annotation_fields):
    """Return a COCO dataset with BOX in each of `names`, and no box in `empty_names`."""
    return {
        "images": [
            {"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT}
            for index, name in enumerate([*names, *empty_names])
        ],
        "annotations": [
            {"id": index, "image_id": index, "category_id": 1, "bbox": BOX, **annotation_fields}
            for index in range(len(names))
        ],
        "categories": [{"id": 1, "name": "polyp"}],
    }
