"""What `polypsight benchmark` does not measure about a model, as Markdown for docs/models.md.

python benchmarks/models.py DATA MEASURE... [--model fast] [--every N]
"""

import argparse
from collections import Counter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from matplotlib.figure import Figure

import polypsight
from polypsight.core.execution import Progress
from polypsight.core.frame import SCENES
from polypsight.core.geometry import resize_antialiased
from polypsight.core.polyp import classify_polyp_type, rasterise_polyps
from polypsight.datasets.loading import load_samples, load_scene_samples
from polypsight.datasets.pairing import pair_names
from polypsight.formats.card import WEIGHTS_NAME
from polypsight.formats.recipe import load_recipe
from polypsight.inference.loading import load_model
from polypsight.media.images import read_image
from polypsight.metrics.probability_maps import compute_auc
from polypsight.metrics.segmentation import compute_dice
from polypsight.networks.onnx_weights import load_export_wrapper
from polypsight.training.augmentation.overlays import SCOPE_GUIDE_COLOUR, draw_scope_mask
from polypsight.training.calibration import SMALL_POLYP_FRACTION
from polypsight.training.examples import SampleReader
from polypsight.training.export import export_onnx
from polypsight.training.model_export import WORKSPACE_NAME
from polypsight.training.sampling import get_frame_labels
from polypsight.training.trainer import CHECKPOINT_NAME
from polypsight.training.validation import predict_samples, score_scenes

SUBSET_DATASETS = {"cvc-300": "CVC-ColonDB", "kvasir-sessile": "Kvasir-SEG"}
# Colour matrices that no model is trained on.
LIGHT_MODES = {
    "as recorded": np.eye(3),
    "like narrow-band": np.array([[0, 1.1, 0], [0, 0.15, 1], [0, 0, 1]]),
    "like blue dye": np.array([[0.45, 0, 0], [0.1, 0.75, 0], [0.5, 0, 0.6]]),
}


def select_samples(options, *splits):
    return [sample for sample in load_samples(options.data) if sample.split in splits]


def predict_stills(detector, samples, directory=None):
    model = load_model(directory or detector.folder, detector.card)
    return predict_samples(model, samples, SampleReader(samples), detector.threads, Progress())


def measure_subsets(detector, options):
    """Test Dice on the stills that DATA/lists names, and on small polyps."""
    samples = [
        sample
        for sample in select_samples(options, "test")
        if sample.mask and sample.dataset != "PolypGen"
    ]
    records = predict_stills(detector, samples)
    subsets = {
        "small polyps": [
            record for record in records if 0 < record.true_fraction < SMALL_POLYP_FRACTION
        ]
    }
    for name, dataset in SUBSET_DATASETS.items():
        stems = (options.data / "lists" / f"{name}.txt").read_text().split()
        indices = pair_names(
            stems, [sample.path for sample in samples if sample.dataset == dataset]
        )
        candidates = [record for record in records if record.dataset == dataset]
        subsets[name] = [candidates[index] for index in indices if index is not None]
    for name, subset in subsets.items():
        mean_dice = fmean(record.compute_dice(detector.threshold) for record in subset)
        print(f"| {name} | {len(subset)} | {mean_dice:.3f} |")


def measure_sensitivity(detector, options):
    """The effect of `--sensitivity` on validation frames, each taken as a still."""
    records = predict_stills(detector, select_samples(options, "val"))
    print("| Sensitivity | Threshold | Polyp frames hit | Their Dice | Polyp-free frames marked |")
    for sensitivity in (0.1, 0.3, 0.5, 0.7, 0.9):
        threshold = polypsight.load(detector.folder, sensitivity=sensitivity).threshold
        scores = [record.compute_dice(threshold) for record in records if record.true_area]
        marked = fmean(record.top_score >= threshold for record in records if not record.true_area)
        hit = fmean(score >= 0.1 for score in scores)
        print(
            f"| {sensitivity} | {threshold:.2f} | {hit:.1%} | {fmean(scores):.3f} | {marked:.1%} |"
        )


def plot_reliability(detector, _options):
    """Plot the card's reliability diagram into the working directory."""
    points, figure = detector.card.reliability, Figure((4.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Score", ylabel="Fraction of regions on a polyp")
    axes.set_title(f"{detector.card.name}, validation regions (counts beside the points)", size=10)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot([point.score for point in points], [point.on_a_polyp for point in points], "o-")
    for point in points:
        position = point.score, point.on_a_polyp
        axes.annotate(point.regions, position, (-6, 6), textcoords="offset points", ha="right")
        print(f"| {point.score:.2f} | {point.on_a_polyp:.2f} | {point.regions} |")
    figure.savefig("reliability.png", dpi=130)


def print_validation_curve(detector, _options):
    """The card's validation metrics against the number of images seen."""
    curve = detector.card.training.validation_curve
    for index, point in enumerate(curve):
        if index == 0:
            print("| Images | Score |", " | ".join(point.metrics), "|")
        cells = (f"{value:.3f}" for value in (point.score, *point.metrics.values()))
        print(f"| {point.images:,} |", " | ".join(cells), "|")


def measure_types(detector, options):
    """The type estimate of each BKAI test polyp that a shown outline half covers."""
    estimates, miss_count = {"neoplastic": [], "non-neoplastic": []}, 0
    for sample in select_samples(options, "test"):
        if not sample.dataset.startswith("BKAI"):
            continue
        result, colours = detector(sample.image), read_image(sample.mask) > 127
        shown = [
            (rasterise_polyps([polyp], result.size) > 0, polyp.neoplastic)
            for polyp in result.polyps
        ]
        for channel, values in enumerate(estimates.values()):
            type_mask = colours[..., channel] & ~colours[..., 1 - channel]
            count, labels = cv2.connectedComponents(type_mask.view(np.uint8))
            for region in (labels == label for label in range(1, count)):
                if region.sum() > 100:
                    matches = [value for mask, value in shown if mask[region].mean() > 0.5]
                    values += matches[:1]
                    miss_count += not matches
    counts, auc = [len(values) for values in estimates.values()], compute_auc(*estimates.values())
    print(f"AUC {auc:.3f} over {counts[0]} + {counts[1]} polyps; {miss_count} more were not found")
    for truth, values in estimates.items():
        print(f"{truth}: called", dict(Counter(map(classify_polyp_type, values))))


def measure_gate(detector, options):
    """The quality verdicts on labelled polyp frames outside `train`, in each light mode."""
    samples = [sample for sample in select_samples(options, "val", "test") if sample.mask][
        :: options.every
    ]
    verdicts = {name: Counter() for name in LIGHT_MODES}
    for image, mask in map(SampleReader(samples).read, samples):
        for name, matrix in LIGHT_MODES.items() if mask.any() else ():
            verdicts[name][str(detector(cv2.transform(image.pixels, matrix)).quality)] += 1
    for name, counts in verdicts.items():
        print(f"{name}: {counts.total()} frames,", dict(counts))


def measure_scenes(detector, options):
    """Test figures: photographs in a scope-shaped mask, and GastroVision's classes."""
    photographs, frames = (
        [sample for sample in load_scene_samples(options.data / name) if sample.split == "test"]
        for name in ("Not-endoscopy", "GastroVision")
    )
    random, rejected_count = np.random.default_rng(0), 0
    for sample in photographs:
        image = cv2.copyTo(
            resize_antialiased(read_image(sample.image), (400, 400)), draw_scope_mask(400, random)
        )
        rejected_count += detector(image).status == "not_endoscopy"
    print(f"Photographs rejected: {rejected_count} of {len(photographs)}")
    labels = [get_frame_labels(sample, load_recipe("fast").data) for sample in frames]
    records = predict_stills(detector, frames)
    scores = [
        record.top_score
        for record, frame in zip(records, labels, strict=True)
        if frame.get("polyp")
    ]
    marked_count = sum(score >= detector.threshold for score in scores)
    print(f"Polyp frames marked: {marked_count} of {len(scores)}")
    for score in score_scenes(records, labels):
        print(
            f"{score.scene}: AUC {score.auc:.3f} over {score.positives} + {score.negatives} frames"
        )


def measure_insets(detector, options):
    """Validation Dice on stills, without and with a box in a lower-left corner free of polyp."""
    samples = [
        sample for sample in select_samples(options, "val") if sample.mask and not sample.sequence
    ][:: options.every]
    scores = {"no box": [], "green box": [], "black box": []}
    for image, mask in map(SampleReader(samples).read, samples):
        corner = np.s_[round(0.68 * len(mask)) :, : round(0.32 * mask.shape[1])]
        if mask.any() and not mask[corner].any():
            for values, colour in zip(scores.values(), (None, SCOPE_GUIDE_COLOUR, 0), strict=True):
                pixels = image.pixels.copy()
                pixels[corner] = pixels[corner] if colour is None else colour
                values.append(compute_dice(detector(pixels).mask(), mask > 0))
    for name, values in scores.items():
        print(f"{name}: Dice {fmean(values):.3f} on {len(values)} frames")


def measure_quantisation(detector, options):
    """Validation Dice against the unquantised weights, which the model's `training/` must hold."""
    samples, wrapper = (
        select_samples(options, "val")[:: options.every],
        load_export_wrapper(detector.folder),
    )
    checkpoint = torch.load(detector.folder / WORKSPACE_NAME / CHECKPOINT_NAME, map_location="cpu")
    wrapper.segmenter.network.load_state_dict(checkpoint["state"]["best_weights"])
    size, scores = detector.card.preprocessing.side, {}
    scenes = [name for name in wrapper.names if name in SCENES and name not in wrapper.probes]
    with TemporaryDirectory() as exact:
        images = np.zeros((1, size, size, 3), np.uint8)
        export_onnx(
            wrapper.segmenter, wrapper.probes, images, Path(exact, WEIGHTS_NAME), False, scenes
        )
        for name, directory in {"float32": Path(exact), "8-bit": detector.folder}.items():
            records = predict_stills(detector, samples, directory)
            scores[name] = np.array([record.compute_dice(detector.threshold) for record in records])
            print(f"{name}: Dice {scores[name].mean():.4f} on {len(records)} frames", flush=True)
    loss = scores["float32"] - scores["8-bit"]
    print(f"Lost: {loss.mean():.4f}; {np.sum(abs(loss) > 0.1)} frames moved by more than 0.1")


MEASURES = {
    "subsets": measure_subsets,
    "sensitivity": measure_sensitivity,
    "reliability": plot_reliability,
    "curve": print_validation_curve,
    "types": measure_types,
    "gate": measure_gate,
    "scenes": measure_scenes,
    "insets": measure_insets,
    "quantisation": measure_quantisation,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--model", default="fast")
    parser.add_argument("--every", type=int, default=1, help="gate, insets, quantisation: stride")
    arguments = parser.parse_args()
    for measure in arguments.measures:
        MEASURES[measure](polypsight.load(arguments.model), arguments)
