"""A recipe's data groups: how often each frame is drawn, and its frame-level labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from polypsight.core.frame import FrameLabel
from polypsight.datasets.sample import Sample
from polypsight.formats.recipe import Data

FrameLabels = dict[FrameLabel, bool]  # an absent key is an unknown label


def find_group(sample: Sample, data: Data) -> str | None:
    """Return the name of the first group with a pattern that matches `dataset/class`.

    The class is the sample's `class` column, or else the name of its directory.
    """
    key = f"{sample.dataset}/{sample.columns.get('class', sample.path.parent.name)}".lower()
    matches = (
        name
        for name, group in data.groups.items()
        if any(fnmatchcase(key, pattern.lower()) for pattern in group.frames)
    )
    return next(matches, None)


def get_frame_labels(sample: Sample, data: Data) -> FrameLabels:
    """Return a sample's known labels. `outside` is false unless its group sets it."""
    name = find_group(sample, data)
    return {"outside": False, **(data.groups[name].labels if name else {})}


def compute_sampling_weights(samples: Sequence[Sample], data: Data) -> list[float]:
    """Return each sample's expected number of draws in one epoch.

    Frames in no group keep their weight from `compute_sequence_weights`. The groups that have
    frames divide the rest of the epoch in the ratio of their `share`.
    """
    weights = compute_sequence_weights(samples, data.sequence_cap)
    names = [find_group(sample, data) for sample in samples]
    totals = defaultdict[str, float](float)
    for name, weight in zip(names, weights, strict=True):
        if name:
            totals[name] += weight
    share_sum, weight_sum = sum(data.groups[name].share for name in totals), sum(totals.values())
    factors = {
        name: data.groups[name].share / share_sum * weight_sum / total
        for name, total in totals.items()
    }
    return [
        weight * factors[name] if name else weight
        for name, weight in zip(names, weights, strict=True)
    ]


def compute_sequence_weights(samples: Sequence[Sample], cap: int | None) -> list[float]:
    """Return 1 for a still. The frames of a longer sequence, which show one polyp, share `cap`."""
    lengths = Counter((sample.dataset, sample.sequence) for sample in samples)
    return [
        min(1, cap / lengths[sample.dataset, sample.sequence]) if cap and sample.sequence else 1.0
        for sample in samples
    ]


def subsample_sequences(samples: Sequence[Sample], cap: int | None) -> list[Sample]:
    """Return every still, and at most about `cap` evenly spaced frames of each sequence."""
    marks = np.floor(np.cumsum([0, *compute_sequence_weights(samples, cap)]) + 1e-9)
    return [sample for sample, kept in zip(samples, np.diff(marks), strict=True) if kept]


def select_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def find_previous_frames(samples: Sequence[Sample]) -> list[int]:
    """Return the index of each sample's predecessor in its sequence, or else its own index."""
    previous, latest = list(range(len(samples))), dict[tuple[str, str], int]()
    in_sequences = (index for index, sample in enumerate(samples) if sample.sequence)
    for index in sorted(in_sequences, key=lambda index: samples[index].order or 0):
        sequence = samples[index].dataset, samples[index].sequence
        previous[index], latest[sequence] = latest.get(sequence, index), index
    return previous
