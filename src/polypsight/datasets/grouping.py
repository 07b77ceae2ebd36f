"""Group the frames that are not independent: duplicates, sequences and patients."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress, count_usable_cpus, map_with_progress
from polypsight.core.geometry import FloatArray, ImageArray
from polypsight.core.image import RgbImage
from polypsight.core.limits import MAX_COMPARED_FRAMES
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.field_of_view.detection import detect_field_of_view

DEFAULT_SIMILARITY = 0.9  # the minimum descriptor correlation of near-duplicates
# Frames of one dataset with equal values in any of these columns show the same patient.
PATIENT_COLUMNS = ("patient", "patient_id", "case", "case_id", "procedure", "recording", "group")
_DCT_SIZE = 12
# Every endoscopy frame is bright in the centre, so low frequencies get less weight.
_DCT_WEIGHTS = np.hypot(*np.mgrid[:_DCT_SIZE, :_DCT_SIZE]).astype(np.float32)
_MIN_DESCRIPTOR_NORM = 150  # a lower norm is noise on a uniform image
_MAX_BLOCK_ELEMENTS = 4_000_000  # similarities in memory at once

GroupIds = NDArray[np.intp]  # (frames,): each frame's group id
Group = list[int]  # the sample indices of one group


class Signature(NamedTuple):
    digest: bytes  # of the decoded pixels, so independent of file format and tags
    descriptor: FloatArray  # unit norm, or zero for a featureless frame


Signatures = Sequence[Signature | None]  # None for an unreadable frame


def crop_thumbnail(rgb: ImageArray) -> ImageArray:
    """Return the field of view's centre as (32, 32, 3), without panels, borders or dark corners."""
    image = RgbImage(rgb)
    return image.crop(detect_field_of_view(image).box, (40, 40))[4:-4, 4:-4]


def compute_signature(rgb: ImageArray, thumbnail: ImageArray) -> Signature:
    """Hash `rgb`, and describe `thumbnail` robustly to scale, compression and brightness."""
    digest = hashlib.sha256(str(rgb.shape).encode())
    digest.update(np.ascontiguousarray(rgb).data)
    coefficients = cv2.dct(thumbnail.mean(axis=2, dtype=np.float32))[:_DCT_SIZE, :_DCT_SIZE]
    descriptor = (coefficients * _DCT_WEIGHTS).ravel()
    norm = float(np.linalg.norm(descriptor))
    descriptor = descriptor / norm if norm > _MIN_DESCRIPTOR_NORM else descriptor * 0
    return Signature(digest.digest(), descriptor)


def read_signatures(samples: Sequence[Sample], progress: Progress) -> list[Signature | None]:
    """Decode `samples` in parallel and return their signatures, with None for unreadable frames."""
    return map_with_progress(
        _read_signature, samples, count_usable_cpus(), progress, "Looking for duplicates"
    )


def group_related_frames(
    samples: Sequence[Sample], signatures: Signatures, similarity: float = DEFAULT_SIMILARITY
) -> GroupIds:
    """Group the frames that must be in one split: by sequence, duplication and patient."""
    return merge_groupings(
        group_by_sequence(samples),
        group_exact_duplicates(samples, signatures),
        group_near_duplicates(samples, signatures, similarity),
        *(group_by_column(samples, column) for column in PATIENT_COLUMNS),
    )


def group_exact_duplicates(samples: Sequence[Sample], signatures: Signatures) -> GroupIds:
    """Group frames with identical pixels, except featureless (such as black) video frames."""
    return group_by_key(
        signature.digest if signature and (signature.descriptor.any() or not s.sequence) else None
        for s, signature in zip(samples, signatures, strict=True)
    )


def group_near_duplicates(
    samples: Sequence[Sample], signatures: Signatures, similarity: float
) -> GroupIds:
    """Group frames of different sequences whose descriptors correlate at `similarity` or more."""
    group_ids = np.arange(len(samples))
    compared = [(i, signature.descriptor) for i, signature in enumerate(signatures) if signature]
    compared = compared[:: max(1, -(-len(compared) // MAX_COMPARED_FRAMES))]
    if not compared or similarity >= 1:
        return group_ids
    indices = np.array([index for index, _ in compared])
    descriptors = np.stack([descriptor for _, descriptor in compared])
    sequence_ids = group_by_sequence(samples)[indices]
    step = max(1, _MAX_BLOCK_ELEMENTS // len(indices))
    for start in range(0, len(indices), step):
        is_similar = descriptors[start : start + step] @ descriptors[start:].T >= similarity
        is_similar &= sequence_ids[start : start + step, None] != sequence_ids[start:]
        rows, columns = np.nonzero(is_similar)
        if len(rows):
            group_ids = _union_groups(group_ids, indices[start + rows], indices[start + columns])
    return group_ids


def group_by_sequence(samples: Iterable[Sample]) -> GroupIds:
    """Group the frames of each sequence. Each still image is a singleton."""
    return group_by_key((s.dataset, s.sequence) if s.sequence else None for s in samples)


def group_by_column(samples: Iterable[Sample], column: str) -> GroupIds:
    """Group the frames of one dataset that have the same non-empty value in `column`."""
    keys = ((s.dataset, s.columns[column]) if s.columns.get(column) else None for s in samples)
    return group_by_key(keys)


def group_by_key(keys: Iterable[Hashable | None]) -> GroupIds:
    """Group frames with equal `keys`. A frame whose key is None is a singleton."""
    first_indices: dict[Hashable, int] = {}
    ids = [i if key is None else first_indices.setdefault(key, i) for i, key in enumerate(keys)]
    return np.array(ids, np.intp)


def merge_groupings(group_ids: GroupIds, *others: GroupIds) -> GroupIds:
    """Return the finest grouping that splits no group of `group_ids` or `others`."""
    for other in others:
        order = np.argsort(other)
        is_same = other[order[1:]] == other[order[:-1]]
        group_ids = _union_groups(group_ids, order[1:][is_same], order[:-1][is_same])
    return group_ids


def list_groups(group_ids: GroupIds) -> list[Group]:
    """Return each group's sample indices, with groups in order of first appearance."""
    groups = defaultdict(list)
    for index, group_id in enumerate(group_ids.tolist()):
        groups[group_id].append(index)
    return list(groups.values())


def _read_signature(sample: Sample) -> Signature | None:
    try:
        rgb = read_picture(sample)
    except InputError:
        return None
    return compute_signature(rgb, crop_thumbnail(rgb))


def _union_groups(group_ids: GroupIds, left: NDArray[np.intp], right: NDArray[np.intp]) -> GroupIds:
    """Merge the groups of frames `left[i]` and `right[i]`, for every i."""
    edges = np.ones(len(left), bool), (group_ids[left], group_ids[right])
    _, components = connected_components(coo_array(edges, (len(group_ids),) * 2), directed=False)
    return np.asarray(components, np.intp)[group_ids]
