"""Pair images with masks, annotation files or predictions by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from polypsight.core.errors import InputError
from polypsight.media.filesystem import IMAGE_SUFFIXES

_EXTENSIONS = IMAGE_SUFFIXES | {".txt", ".xml", ".json", ".gif"}
_MASK_WORDS = r"masks?|gt|ground[ _-]?truth|seg|segmentations?|labels?|annotations?"
_WORDS = rf"{_MASK_WORDS}|preds?|predictions?|predicted|probs?|outputs?|bbox|images?|imgs?"
_AFFIXES = re.compile(rf"^(?:{_WORDS})[ _.-]+(?=.)|^p(?=\d+$)|(?<=.)(?:[ _.-]+(?:{_WORDS}))+$")
_MASK_AFFIXES = re.compile(rf"^(?:{_MASK_WORDS})[ _.-]|^p\d+$|[ _.-](?:{_MASK_WORDS})$")
_IMAGE_WORDS = r"images?|imgs?|frames?|originals?|jpegimages"
_FILE_TYPE_DIRECTORY = re.compile(rf"{_WORDS}|{_IMAGE_WORDS}|probabilities")


class _ParsedPath(NamedTuple):
    position: int  # index in the caller's sequence
    path: PurePath | str
    name: str
    stem: str
    key: str
    directories: tuple[str, ...]


_Bucket = tuple[list[_ParsedPath], list[_ParsedPath]]  # queries and candidates
_KeyFunction = Callable[[_ParsedPath], Hashable]


def normalise_name(name: str) -> str:
    """Return the pairing key of a file name: `P12_Mask.PNG` and `12.jpg` both give `12`."""
    return _AFFIXES.sub("", _AFFIXES.sub("", _fold_case(_strip_extensions(name))))


def is_mask_name(name: str) -> bool:
    """Return whether `name` has a mask affix, as `a_mask.png` and `p12.tif` do."""
    return bool(_MASK_AFFIXES.search(_fold_case(_strip_extensions(name))))


def is_file_type_directory(name: str) -> bool:
    """Return whether a directory `name` denotes only a type of file, as `images` and `GT` do."""
    return bool(_FILE_TYPE_DIRECTORY.fullmatch(normalise_name(name)))


def is_image_directory(name: str) -> bool:
    """Return whether a directory `name` denotes images rather than labels."""
    return bool(re.fullmatch(_IMAGE_WORDS, name, re.IGNORECASE))


def pair_names(
    queries: Sequence[PurePath | str], candidates: Sequence[PurePath | str]
) -> list[int | None]:
    """Return, for each name or path in `queries`, the index of its match in `candidates`, or None.

    Extensions, case, leading zeros and affixes such as `_mask` may differ. Directory names that
    occur in both sequences must agree, so `seq1/7.jpg` never matches `seq2_pred/7.png`. An
    ambiguous match raises InputError.
    """
    left, right = _parse_paths(queries), _parse_paths(candidates)
    common = {name for path in left for name in path.directories}
    common &= {name for path in right for name in path.directories}
    buckets: dict[tuple[str, ...], _Bucket] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((left, right)):
        for path in paths:
            directories = tuple(dict.fromkeys(name for name in path.directories if name in common))
            buckets[directories][side].append(path._replace(directories=directories))
    # Directories without a counterpart, such as a flat directory of predictions, pair by name only.
    remainder: _Bucket = [], []
    for bucket in buckets.values():
        if not all(bucket):
            remainder[0].extend(bucket[0])
            remainder[1].extend(bucket[1])
    matches: list[int | None] = [None] * len(left)
    for bucket in [*filter(all, buckets.values()), remainder]:
        for query, candidate in _pair_paths(*bucket):
            first, second = set(query.directories), set(candidate.directories)
            if first <= second or second <= first:
                matches[query.position] = candidate.position
    return matches


def _strip_extensions(name: str) -> str:
    """Strip known extensions only: `a.jpg.png` gives `a`, and `case.12` is unchanged."""
    stem, dot, extension = name.rpartition(".")
    return _strip_extensions(stem) if stem and dot + extension.lower() in _EXTENSIONS else name


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold().strip()  # macOS stores names as NFD


def _parse_paths(paths: Sequence[PurePath | str]) -> list[_ParsedPath]:
    parsed = []
    for index, path in enumerate(paths):
        directory, _, name = str(path).replace("\\", "/").rpartition("/")
        stem, key = _strip_extensions(name), normalise_name(name)
        parsed.append(_ParsedPath(index, path, name, stem, key, _parse_directories(directory)))
    return parsed


@lru_cache(maxsize=4096)
def _parse_directories(directory: str) -> tuple[str, ...]:
    keys = map(normalise_name, directory.split("/"))
    return tuple(key for key in keys if key.strip(".") and not _FILE_TYPE_DIRECTORY.fullmatch(key))


def _strip_leading_zeros(path: _ParsedPath) -> str:
    return re.sub(r"(?<![\d.])0+(?=\d)", "", path.key).removesuffix(".0")


# Query and candidate keys, from strictest to loosest. The first pairs `a.jpg` with `a.jpg.png`.
_KEY_FUNCTIONS: list[tuple[_KeyFunction, _KeyFunction]] = [
    (lambda path: path.name, lambda path: path.name.rpartition(".")[0]),
    (lambda path: path.name, lambda path: path.name),
    (lambda path: path.stem, lambda path: path.stem),
    (lambda path: path.key, lambda path: path.key),
    (_strip_leading_zeros, _strip_leading_zeros),
]


def _pair_paths(
    left: list[_ParsedPath], right: list[_ParsedPath]
) -> list[tuple[_ParsedPath, _ParsedPath]]:
    pairs: list[tuple[_ParsedPath, _ParsedPath]] = []
    for key_functions in _KEY_FUNCTIONS:
        buckets: dict[Hashable, _Bucket] = defaultdict(lambda: ([], []))
        for side, paths in enumerate((left, right)):
            for path in paths:
                buckets[key_functions[side](path)][side].append(path)
        left, right = [], []
        for bucket in buckets.values():
            if not all(bucket):
                left += bucket[0]
                right += bucket[1]
                continue
            for side, paths in enumerate(bucket):
                if len(paths) > 1:
                    raise _create_ambiguity_error(bucket[1 - side][0], paths[0], paths[1])
            pairs.append((bucket[0][0], bucket[1][0]))
    for side, unpaired in enumerate((left, right)):
        pairs_by_key = {pair[side].key: pair for pair in pairs}
        for path in unpaired:
            if pair := pairs_by_key.get(path.key):
                raise _create_ambiguity_error(pair[1 - side], pair[side], path)
    return pairs


def _create_ambiguity_error(subject: _ParsedPath, *matches: _ParsedPath) -> InputError:
    paths = " and ".join(str(match.path) for match in matches)
    return InputError(f"{subject.path}: pairs with both {paths}; rename or move one of them")
