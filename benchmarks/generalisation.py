"""Evaluate training choices on sources that short runs of `fast` never see, for docs/models.md.

python benchmarks/generalisation.py DATA -o DIRECTORY [--steps 1000] [--batch 16]

The validation frames share hospitals with the training frames, so they cannot show this. No test
frame is read. Finished runs are kept in DIRECTORY, so the same command carries on after a stop.

Short runs are noisy, so the choices are not varied one index a time. Each is on in eight of sixteen
runs, balanced against the others and against every pair of them, and all sixteen measure it.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from scipy import linalg, stats

from polypsight.core.execution import Progress, disable_malloc_trimming
from polypsight.datasets.loading import load_samples
from polypsight.formats.recipe import Recipe, load_recipe
from polypsight.metrics.segmentation import compute_dice
from polypsight.networks.wrapper import NetworkWrapper, compute_probability
from polypsight.training.accelerator import create_accelerator
from polypsight.training.dataset import BatchDataset
from polypsight.training.examples import POLYP, STORAGE_SCALE, SampleReader, prepare_examples
from polypsight.training.sampling import (
    compute_sequence_weights,
    select_evenly,
    subsample_sequences,
)
from polypsight.training.trainer import Trainer

HELD_OUT_DATASETS = ("CVC-ClinicDB", "BKAI-IGH-NeoPolyp")
POLYP_FREE, VIDEO = "PolypGen-negative", "PolypGen"
IMAGE_SIZE, EVALUATION_FRAME_COUNT, FALSE_POSITIVE_RATE = 192, 400, 0.05
AUGMENTATIONS = {
    "Colour transfer": ["colour_transfer"],
    "Scales from tiny to view-filling": ["close_up", "far_away"],
    "Copy-paste, with decoys": ["copy_paste", "decoy"],
    "Crops beside a polyp": ["beside_polyp"],
    "Blur, glare, compression and interlacing": ["blur", "glare", "compression", "interlace"],
}
MINING, VIDEO_FRAMES = "Hard-negative mining", "PolypGen's polyp sequences"
CHOICES = (*AUGMENTATIONS, MINING, VIDEO_FRAMES)
IS_ON = np.vstack([linalg.hadamard(8), -linalg.hadamard(8)])[:, 1:] > 0  # (run, choice)


def create_recipe(chosen, seed, batch):
    tables = load_recipe("fast").model_dump()
    tables["input"]["side"], tables["seed"] = IMAGE_SIZE, seed
    tables["schedule"] |= {"sides": [], "batch": batch}
    for choice in AUGMENTATIONS.keys() - chosen:
        tables["augment"] |= dict.fromkeys(AUGMENTATIONS[choice], 0)
    if MINING not in chosen:
        tables["losses"] = [loss for loss in tables["losses"] if loss["name"] != "hard_negative"]
    return Recipe.model_validate(tables)


class AblationStudy:
    """The frames that every run is trained and evaluated on."""

    def __init__(self, data):
        samples = [sample for sample in load_samples(data) if sample.split != "test"]
        base, reader = load_recipe("fast"), SampleReader(samples, None)
        cap = base.data.sequence_cap
        training = [s for s in samples if s.split == "train" and s.dataset not in HELD_OUT_DATASETS]
        evaluation = subsample_sequences(
            [s for s in samples if s.split == "val" and s.dataset == POLYP_FREE], cap
        )
        for source in HELD_OUT_DATASETS:
            evaluation += select_evenly(
                [s for s in samples if s.dataset == source], EVALUATION_FRAME_COUNT
            )
        side = round(STORAGE_SCALE * IMAGE_SIZE)
        examples = prepare_examples(training, reader, base, side, 1, Progress())
        self.training = list(
            zip(training, examples, compute_sequence_weights(training, cap), strict=True)
        )
        self.evaluation = prepare_examples(evaluation, reader, base, IMAGE_SIZE, 1, Progress())
        self.is_unseen = np.array([sample.dataset in HELD_OUT_DATASETS for sample in evaluation])

    def run_trial(self, run_index, options):
        """The scores of the run's averaged weights, then of its last ones."""
        chosen = {choice for choice, is_on in zip(CHOICES, IS_ON[run_index], strict=True) if is_on}
        recipe = create_recipe(chosen, run_index, options.batch)
        kept = [
            entry for entry in self.training if VIDEO_FRAMES in chosen or entry[0].dataset != VIDEO
        ]
        _, examples, weights = zip(*kept, strict=True)
        torch.manual_seed(recipe.seed)
        trainer = Trainer(recipe, NetworkWrapper(recipe), create_accelerator("auto", True))
        trainer.set_schedule(options.steps)
        for batch in BatchDataset(examples, weights, recipe, options.steps).create_loader(
            0, options.loaders
        ):
            trainer.train_step(batch)
        device = trainer.accelerator.device
        return [self.score_model(model, device) for model in (trainer.ema_model, trainer.model)]

    @torch.no_grad()
    def score_model(self, model, device):
        """Unseen Dice with every frame outlined, and with only those above a quiet threshold."""
        model.eval()
        peaks, dices = np.zeros((2, len(self.evaluation)))
        for index, packed in enumerate(self.evaluation):
            example = packed.unpack()
            probability = compute_probability(
                model(torch.from_numpy(example.image[None]).to(device))
            )[0]
            probability = cv2.resize(probability.cpu().numpy(), (IMAGE_SIZE, IMAGE_SIZE))
            peaks[index] = probability.max()
            dices[index] = compute_dice(
                probability >= peaks[index] / 2, example.target[..., POLYP] > 127
            )
        is_shown = peaks > np.quantile(peaks[~self.is_unseen], 1 - FALSE_POSITIVE_RATE)
        return dices[self.is_unseen].mean(), (dices * is_shown)[self.is_unseen].mean()


def estimate_effects(scores):
    """What each choice adds to (run, measure) scores, and the half-width of a 95% interval."""
    design = np.column_stack([np.ones(len(IS_ON)), IS_ON])
    fitted, squares, rank, _ = np.linalg.lstsq(design, scores)
    freedom = len(design) - rank
    error = np.sqrt(squares / freedom * 4 / len(design))
    return fitted[1:], stats.t.ppf(0.975, freedom) * error


def print_report(scores):
    def print_row(name, gains, margins):
        cells = (f"{gain:+.3f} ± {margin:.3f}" for gain, margin in zip(gains, margins, strict=True))
        print("|", " | ".join([name, *cells]), "|")

    averaged, last = scores.swapaxes(0, 1)
    print(f"| Choice | Every frame outlined | At {FALSE_POSITIVE_RATE:.0%} false positives |")
    print("|---|---|---|")
    gains, margins = estimate_effects(averaged)
    for choice, entry in zip(CHOICES, gains, strict=True):
        print_row(choice, entry, margins)
    paired = averaged - last
    margins = stats.t.ppf(0.975, len(paired) - 1) * stats.sem(paired)
    print_row("Weight averaging", paired.mean(0), margins)
    print("| Dice of the mean run | {:.3f} | {:.3f} |".format(*averaged.mean(0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--loaders", type=int, default=0, help="processes that feed a GPU")
    options = parser.parse_args()
    disable_malloc_trimming()
    cv2.setNumThreads(1)
    options.output.mkdir(parents=True, exist_ok=True)
    study, scores = AblationStudy(options.data), []
    for run_index in range(len(IS_ON)):
        path = options.output / f"{options.steps}x{options.batch}-{run_index}.txt"
        if not path.exists():
            np.savetxt(path, study.run_trial(run_index, options))
        scores.append(np.loadtxt(path))
        print(f"Run {run_index + 1} of {len(IS_ON)}: {scores[-1][0].round(3)}", flush=True)
    print_report(np.array(scores))


if __name__ == "__main__":
    main()
