"""Augmented batches. Each depends only on the seed and its step, which makes resuming exact."""

import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from polypsight.core.frame import FRAME_LABELS
from polypsight.formats.recipe import Recipe
from polypsight.training.augmentation import Augmenter
from polypsight.training.augmentation.geometric import jitter_affine
from polypsight.training.examples import Example, PackedExample
from polypsight.training.sampling import FrameLabels

_FRAME_SKIP_PROBABILITY = 0.3


class Batch(NamedTuple):
    """One step's frames: every clip's first frame, then every clip's second, and so on."""

    images: Tensor  # uint8 (batch, size, size, 3)
    targets: Tensor  # uint8 (batch, size, size, 3)
    boxes: Tensor  # float (batch, n, 4): left, top, right and bottom in pixels, padded with zeros
    labels: Tensor  # float (batch, len(FRAME_LABELS)): 0, 1, or -1 if unknown
    has_mask: Tensor  # bool (batch,)
    teacher_weights: Tensor  # float (batch,): an online teacher's fraction of the target


def collate_examples(
    frames: Sequence[tuple[Example, FrameLabels]], sources: Sequence[PackedExample]
) -> Batch:
    """Stack augmented `frames` and their labels. `sources` holds each frame's original."""
    examples, labels = zip(*frames, strict=True)
    boxes = (
        [(*points.min(0), *points.max(0)) for points in example.instances] for example in examples
    )
    padded = pad_sequence(
        [torch.tensor(rows).float().view(-1, 4) for rows in boxes], batch_first=True
    )
    return Batch(
        torch.from_numpy(np.stack([example.image for example in examples])),
        torch.from_numpy(np.stack([example.target for example in examples])),
        padded * len(examples[0].image),
        torch.tensor([[float(frame.get(name, -1)) for name in FRAME_LABELS] for frame in labels]),
        torch.tensor([source.has_mask for source in sources]),
        torch.tensor([source.teacher_weight for source in sources]),
    )


class BatchDataset(Dataset[Batch]):
    """The batches of a run, indexed by step.

    `weights` gives each example's expected draws in an epoch. `previous_indices` gives the index of
    the frame before each in its sequence, or its own. Each process `rank` draws its own batches.
    """

    def __init__(
        self,
        examples: Sequence[PackedExample],
        weights: Sequence[float],
        recipe: Recipe,
        step_count: int,
        previous_indices: Sequence[int] = (),
        rank: int = 0,
        process_count: int = 1,
    ) -> None:
        self.examples, self.weights, self.recipe = examples, tuple(weights), recipe
        self.step_count, self.rank = step_count, rank
        self.previous_indices = previous_indices or range(len(examples))
        self.steps_per_epoch = sum(weights) / (recipe.schedule.batch * process_count)
        self._epoch_length = max(1, round(sum(weights)))
        self._augment = Augmenter(recipe, examples)

    def __len__(self) -> int:
        return self.step_count

    def __getitem__(self, step: int) -> Batch:
        sizes = self.recipe.schedule.sides or [self.recipe.input.side]
        is_multi_scale = self.recipe.schedule.mix_sides
        index = step % len(sizes) if is_multi_scale else step * len(sizes) // self.step_count
        return self.create_batch(step, sizes[index])

    def create_loader(self, first_step: int, worker_count: int) -> Iterable[Batch]:
        """Return the batches from `first_step` on, prefetched by `worker_count` processes."""
        return DataLoader(
            self,
            batch_size=None,
            sampler=range(first_step, self.step_count),
            num_workers=worker_count,
            pin_memory=worker_count > 0 and torch.cuda.is_available(),
            # Python's default start method would copy every example into each process.
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        )

    def create_batch(self, step: int, image_size: int) -> Batch:
        """Return the batch of `step`, at `image_size` pixels."""
        batch_size, seed = self.recipe.schedule.batch, self.recipe.seed
        random = np.random.default_rng([seed, self.rank, step])
        indices = []
        for position in range(step * batch_size, (step + 1) * batch_size):
            epoch, offset = divmod(position, self._epoch_length)
            order = _sample_epoch(self.weights, self._epoch_length, (seed, self.rank, epoch))
            indices.append(int(order[offset]))
        clips = [self._create_clip(index, image_size, random) for index in indices]
        frames = [frame for frames in zip(*clips, strict=True) for frame in frames]
        sources = [self.examples[index] for index in indices] * self.recipe.schedule.frames
        return collate_examples(frames, sources)

    def _create_clip(
        self, index: int, image_size: int, random: Generator
    ) -> list[tuple[Example, FrameLabels]]:
        """Return a frame after its predecessors, all augmented alike. A still is jittered."""
        source = self.examples[index]
        frames = [source.unpack()]
        while len(frames) < self.recipe.schedule.frames:
            previous = self.previous_indices[index]
            if random.random() < _FRAME_SKIP_PROBABILITY:
                previous = self.previous_indices[previous]
            frame = self.examples[previous].unpack()
            frames.insert(0, frame if previous != index else jitter_affine(frame, random))
            index = previous
        seed = random.integers(2**63)
        return [
            self._augment(frame, source, image_size, np.random.default_rng(seed))
            for frame in frames
        ]


@lru_cache(maxsize=2)
def _sample_epoch(
    weights: tuple[float, ...], length: int, seed: tuple[int, ...]
) -> NDArray[np.intp]:
    """Return `length` shuffled indices. Systematic sampling gives each its weight's fraction."""
    random = np.random.default_rng([*seed, 1])
    positions = (np.arange(length) + random.random()) * sum(weights) / length
    return random.permutation(
        np.searchsorted(np.cumsum(weights), positions).clip(max=len(weights) - 1)
    )
