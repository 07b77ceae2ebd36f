"""The fraction of a CPU training step that is spent creating its batch, for docs/performance.md.

python benchmarks/loader.py DATASET [--recipe NAME...]
"""

import argparse
import time
from pathlib import Path

import cv2
import torch

from polypsight.core.execution import Progress, count_usable_cpus, disable_malloc_trimming
from polypsight.datasets.loading import load_samples
from polypsight.formats.recipe import load_recipe
from polypsight.networks.wrapper import NetworkWrapper
from polypsight.training.accelerator import create_accelerator
from polypsight.training.dataset import BatchDataset
from polypsight.training.examples import STORAGE_SCALE, SampleReader, prepare_examples
from polypsight.training.sampling import select_evenly
from polypsight.training.trainer import Trainer

FRAME_COUNT, STEP_COUNT = 100, 10


def measure_loading(recipe, samples):
    image_size = round(STORAGE_SCALE * recipe.input.side)
    examples = prepare_examples(
        samples, SampleReader(samples, None), recipe, image_size, 1, Progress()
    )
    batches = BatchDataset(examples, [1.0] * len(examples), recipe, STEP_COUNT)
    accelerator = create_accelerator("cpu", recipe.schedule.precision == "auto")
    trainer = Trainer(recipe, NetworkWrapper(recipe, pretrained=False), accelerator)
    trainer.set_schedule(STEP_COUNT + 1)
    trainer.train_step(batches[STEP_COUNT - 1])  # allocates memory
    loading, started = 0.0, time.perf_counter()
    for step in range(STEP_COUNT):
        before = time.perf_counter()
        batch = batches[step]
        loading += time.perf_counter() - before
        trainer.train_step(batch)
    total = time.perf_counter() - started
    print(f"{recipe.name}: {total / STEP_COUNT:.2f} s a step, {loading / total:.1%} of it loading")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--recipe", nargs="+", default=["fast", "accurate", "resunetpp-small"])
    options = parser.parse_args()
    torch.set_num_threads(count_usable_cpus())
    cv2.setNumThreads(1)
    disable_malloc_trimming()
    samples = [sample for sample in load_samples(options.dataset) if sample.split in ("train", "")]
    for name in options.recipe:
        measure_loading(load_recipe(name), select_evenly(samples, FRAME_COUNT))
