"""Write small ground truths and predictions to disk."""

import json
import os

import numpy as np
from PIL import Image

from polypsight import Box, FrameResult, FrameStatus, Polyp
from polypsight.formats.results import serialise_frame

SIZE = (64, 48)
POLYP, HALF, DISJOINT = (10, 10, 20, 20), (10, 10, 10, 20), (40, 30, 12, 12)


def make_mask(box=None, value=255, size=SIZE):
    pixels = np.zeros((*size[::-1], *np.shape(value)), np.uint8)
    if box:
        pixels[Box(*box).slices] = value
    return pixels


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_masks(directory, boxes, suffix=".png", value=255):
    """Write a mask for each name in `boxes`. A box of None gives an empty mask."""
    for name, box in boxes.items():
        save_image(directory / f"{name}{suffix}", make_mask(box, value))
    return directory


def write_dataset(directory, rows):
    """Write a manifest, images and masks. Each of `rows` has a name, a box and other columns."""
    columns = [column for column in rows[0] if column not in ("name", "box")]
    lines = [",".join([*columns, "image", "mask"])]
    for row in rows:
        files = [f"{row['dataset']}/{kind}/{row['name']}.png" for kind in ("images", "masks")]
        save_image(directory / files[0], make_mask((0, 0, *SIZE), (180, 90, 70)))
        save_image(directory / files[1], make_mask(row["box"]))
        lines.append(",".join([*(str(row[column]) for column in columns), *files]))
    (directory / "splits.csv").write_text("\n".join(lines), encoding="utf-8")
    return directory


def make_result(frame, name=None, box=None, track=None, time=None, candidate_box=None, size=SIZE):
    polyps = (Polyp(Box(*box), 0.9, track=track),) if box else ()
    candidates = (Polyp(Box(*candidate_box), 0.2, reason="low_score"),) if candidate_box else ()
    status = FrameStatus.OK if size else FrameStatus.UNREADABLE
    return FrameResult(frame, name, time, status, polyps, candidates, size)


def write_results(directory, source, results, kind="stills", findings=None):
    directory.mkdir(parents=True)
    path = os.path.relpath(source, directory)
    run = {
        "format_version": 1,
        "software": "polypsight 0",
        "status": "complete",
        "input": {"name": source.name, "path": path, "kind": kind, "fingerprint": ""},
        "model": {"name": "test", "fingerprint": ""},
        "settings": {},
    }
    (directory / "run.json").write_text(json.dumps(run))
    (directory / "frames.jsonl").write_text("".join(map(serialise_frame, results)))
    if findings is not None:
        records = [{"track": track, "first_frame": 0, "last_frame": 9} for track in findings]
        (directory / "findings.json").write_text(
            json.dumps({"format_version": 1, "findings": records})
        )
    return directory
