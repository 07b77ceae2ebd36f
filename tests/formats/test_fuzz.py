"""Mutate valid files at random. Each must parse to valid data or raise an error naming it."""

import json
import math
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from dataset_files import (
    BOX,
    CORNERS,
    HEIGHT,
    POLYPGEN_LINE,
    VOC_XML,
    WIDTH,
    YOLO_LINE,
    create_coco,
    create_image,
    write_file,
)

from polypsight import PolypsightError, read_frames
from polypsight.datasets.annotations import ShapeMask
from polypsight.datasets.annotations.reader import read_annotations
from polypsight.datasets.loading import load_samples
from polypsight.datasets.masks import rasterise_shapes
from polypsight.formats.decisions import read_review
from polypsight.formats.results import FrameIndex
from polypsight.formats.tables import read_table

ROUND_COUNT = int(os.environ.get("POLYPSIGHT_FUZZ_ROUNDS", 300))
RELEASED = Path(__file__).parent / "released"
TOKEN = re.compile(r'"[^"\n]*"|-?[\d.]+|\w+|\s+|.', re.S)
EDGE_CASE_VALUES = [
    *'null true 0 -1 0.5 1e308 -1e308 1e999 NaN nan inf "" "7" [] {} [[]] [null] [1,2,3]'.split(),
    *("9" * 30, "9" * 5000, '"\\ud800"', '"\\u0000"', '"../x"', "\u0663", "\u00b2"),
]
PUNCTUATION = [*",;\t\n\r\"'[]{}<>/\\&%#\x00 ", ""]


def mutate_text(text, seed):
    """Return `text` with a few values or punctuation marks replaced, and sometimes truncated."""
    generator, tokens = random.Random(seed), TOKEN.findall(text)
    if text.startswith("{") and seed % 2:  # replacing whole subtrees keeps the JSON valid
        return "\n".join(
            json.dumps(mutate_json(json.loads(document), generator))
            for document in (text.splitlines() if text.startswith('{"frame') else [text])
        )
    value_indices = [i for i, token in enumerate(tokens) if re.search(r"\w", token)]
    for _ in range(generator.randint(1, 3)):
        if generator.random() < 0.7:
            tokens[generator.choice(value_indices)] = generator.choice(
                [*EDGE_CASE_VALUES, generator.choice(tokens)]
            )
        else:
            tokens[generator.randrange(len(tokens))] = generator.choice(PUNCTUATION)
    return "".join(
        tokens[: generator.randrange(len(tokens))] if generator.random() < 0.1 else tokens
    )


def mutate_json(content, generator, depth=0):
    if not (content and isinstance(content, dict | list)) or (depth and generator.random() < 0.25):
        return generator.choice(
            [None, -1, 10**30, 1e308, math.nan, 0.5, "", "a", [], {}, [[1]], True]
        )
    key = generator.choice(list(content) if isinstance(content, dict) else range(len(content)))
    content[key] = mutate_json(content[key], generator, depth + 1)
    return content


def fuzz_file(path, read_and_validate):
    original, rejection_count = path.read_text(encoding="utf-8"), 0
    read_and_validate()
    for seed in range(ROUND_COUNT):
        path.write_text(mutate_text(original, seed), encoding="utf-8")
        try:
            read_and_validate()
        except PolypsightError as error:
            assert Path(str(error).split(": ")[0]).is_absolute(), f"seed {seed}"
            rejection_count += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {path.read_text(encoding='utf-8')[:600]}")
            raise
    assert 0 < rejection_count < ROUND_COUNT


ANNOTATION_FILES = {
    "polypgen.txt": POLYPGEN_LINE * 2,
    "yolo.txt": YOLO_LINE + "0 .25 .25 .625 .25 .625 .625 .4 3\n",
    "counted.txt": "2\n20 16 50 40\n1 2 3 4\n",
    "sun.txt": "a.jpg 20,16,50,40,0 1,2,3,4,0\nb.jpg\n",
    "voc.xml": VOC_XML,
    "polygons.json": create_coco(["a.jpg"], segmentation=[[20, 16, 50, 16, 50, 40]]),
    "runs.json": create_coco(
        ["a.jpg"], segmentation={"size": [HEIGHT, WIDTH], "counts": [20, 5100]}
    ),
    "packed.json": create_coco(
        ["a.jpg"], segmentation={"size": [HEIGHT, WIDTH], "counts": "d0\\o4"}
    ),
    "results.json": [{"image_id": 4, "category_id": 1, "bbox": BOX, "score": 0.6}],
    "kvasir.json": {"a": {"width": WIDTH, "height": HEIGHT, "bbox": [CORNERS]}},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ANNOTATION_FILES)
def test_mutated_annotation_files_parse_or_raise(tmp_path, name):
    path = write_file(tmp_path / name, ANNOTATION_FILES[name])

    def read_and_validate():
        for frame in read_annotations(path, {}):
            size = frame.size or (WIDTH, HEIGHT)
            for box in (box.to_pixels(size) for box in frame.boxes):
                assert all(map(math.isfinite, box.xywh)) and min(box.width, box.height) >= 0
                if box.shapes:
                    assert rasterise_shapes(ShapeMask(path, size, box.shapes)).shape == size[::-1]

    fuzz_file(path, read_and_validate)


def test_mutated_tables_parse_or_raise(tmp_path):
    path = write_file(tmp_path / "a.csv", 'Scores\n\nteam;dice\n"a; b";0,5\nc;12%\nd;\n')

    def read_and_validate():
        numbers = read_table(path, ["team", "dice"]).parse_numbers("dice")
        assert all(number is None or math.isfinite(number) for number in numbers)

    fuzz_file(path, read_and_validate)


def test_mutated_manifests_parse_or_raise(tmp_path):
    for name in "abc":
        write_file(tmp_path / f"{name}.png", create_image(1))
    write_file(tmp_path / "a.txt", POLYPGEN_LINE)
    rows = "image,mask,boxes,split,sequence,order", "a.png,,a.txt,train,s,1", "b.png,c.png,,val,t,2"
    path = write_file(tmp_path / "splits.csv", "\n".join(rows))

    def read_and_validate():
        assert all(sample.split in ("", "train", "val", "test") for sample in load_samples(path))

    fuzz_file(path, read_and_validate)


@pytest.mark.parametrize("name", ["frames.jsonl", "run.json", "findings.json", "decisions.json"])
def test_mutated_result_directories_parse_or_raise(tmp_path, name):
    directory = shutil.copytree(RELEASED / "decisions-1", tmp_path / "a")

    def read_and_validate():
        for result in read_frames(directory):
            assert result.time is None or math.isfinite(result.time)
            assert result.size is None or result.mask().shape == result.size[::-1]
        for finding in read_review(directory).findings:
            assert all(span.first_frame <= span.last_frame for span in finding.spans)
        index = FrameIndex(directory / "frames.jsonl", is_partial=False)
        assert [index.read_result(i).frame for i in range(len(index))] == list(range(len(index)))

    fuzz_file(directory / name, read_and_validate)
