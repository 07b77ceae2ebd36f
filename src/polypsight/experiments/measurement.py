"""Scoring of one model on one test set in each TTA and CRF variant, cached for resumed runs."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
from pydantic import BaseModel

from polypsight.core.errors import OutputError
from polypsight.core.execution import Progress, map_in_order
from polypsight.core.frame import Frame
from polypsight.core.geometry import Box, ImageArray
from polypsight.core.image import RgbImage
from polypsight.core.result import FrameResult
from polypsight.core.version import VERSION
from polypsight.datasets.masks import MaskEncoding
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.evaluation.aggregation import ScoredFrames
from polypsight.evaluation.cases import draw_cases
from polypsight.evaluation.evaluate import describe_frames
from polypsight.evaluation.predictions import Prediction
from polypsight.evaluation.protocols import ScoringOptions
from polypsight.experiments.config import Experiment, Variant
from polypsight.field_of_view.detection import detect_field_of_view
from polypsight.formats.card import (
    compute_frame_key,
    compute_model_fingerprint,
    read_card,
    read_trained_frames,
)
from polypsight.formats.documents import read_versioned_document, write_document
from polypsight.inference.loading import load_model
from polypsight.inference.model import Model, Stages
from polypsight.inference.postprocessing import refine_probability
from polypsight.media.images import read_image, write_image
from polypsight.training.plan import compute_samples_fingerprint

MEASUREMENT_VERSION = 1
_SCORES_NAME = "scores.json"
_PANELS = ("truth", "prediction")


class Measurement(BaseModel):
    """The schema of `scores.json`."""

    format_version: int = MEASUREMENT_VERSION
    made_from: list[str]  # the cache key
    steps: int
    kin_frames: int  # test frames with a frame of the same video, or a near duplicate, in training
    trained_frames: int  # test frames whose identical file was in training
    variants: dict[str, dict[str, Any]] = {}  # the `evaluate` summary of each variant
    cases: list[dict[str, str]] = []  # the best and worst frames of the first variant

    def load_cases(self, directory: Path) -> Iterator[dict[str, Any]]:
        """Yield each of `cases` with its panel images, read from `directory`."""
        for index, case in enumerate(self.cases):
            yield case | {name: read_image(directory / f"{index}-{name}.jpg") for name in _PANELS}


def measure_model(
    experiment: Experiment,
    model_directory: Path,
    samples: list[Sample],
    count_related_frames: Callable[[], int],
    output_directory: Path,
    threads: int,
    progress: Progress,
) -> Measurement:
    """Score a model on `samples`, unless `output_directory` already holds that measurement."""
    scores_path, map_directory = output_directory / _SCORES_NAME, output_directory / "maps"
    cache_key = [
        VERSION,
        compute_model_fingerprint(model_directory),
        compute_samples_fingerprint(samples),
    ]
    cache_key += [experiment.protocol, experiment.crf, *experiment.variants]
    if scores_path.exists():
        cached = read_versioned_document(Measurement, scores_path, MEASUREMENT_VERSION, OutputError)
        if cached.made_from == cache_key:
            return cached
        scores_path.unlink()
    # The papers binarise the network's map at 0.5, whatever rule the recipe specifies.
    card = read_card(model_directory).model_copy(update={"outline": "one_half"})
    trained_keys = read_trained_frames(model_directory)
    stills = [sample.image for sample in samples if sample.image and sample.frame is None]
    measurement = Measurement(
        made_from=cache_key,
        steps=card.training.steps if card.training else 0,
        kin_frames=count_related_frames(),
        trained_frames=sum(compute_frame_key(image) in trained_keys for image in stills),
    )
    predictor = _VariantPredictor(load_model(model_directory, card), experiment)
    options = ScoringOptions(experiment.protocol, workers=threads)
    map_directory.mkdir(parents=True, exist_ok=True)
    progress.start(f"Predicting {samples[0].dataset}", len(samples))
    for variant, maps in predictor.write_maps(samples, map_directory, threads, progress).items():
        progress.start(f"Scoring {samples[0].dataset}, {variant}", len(samples))
        scored = ScoredFrames(samples, maps, options, progress)
        if not measurement.variants:
            measurement.cases = list(_write_cases(scored, output_directory))
        measurement.variants[variant] = describe_frames(scored)
    shutil.rmtree(map_directory)
    write_document(scores_path, measurement)
    return measurement


def _write_cases(scored: ScoredFrames, directory: Path) -> Iterator[dict[str, str]]:
    for index, case in enumerate(draw_cases(scored)):
        for name in _PANELS:
            write_image(directory / f"{index}-{name}.jpg", case.pop(name))
        yield case


class _VariantPredictor:
    """Predicts raw maps: no out-of-body classifier, temporal smoothing or instance scores."""

    def __init__(self, model: Model, experiment: Experiment) -> None:
        self._variants = experiment.variants
        self._models = {
            tta: model.with_stages(Stages(tta, experiment.crf))
            for tta in {"TTA" in variant for variant in self._variants}
        }

    def write_maps(
        self, samples: Sequence[Sample], directory: Path, threads: int, progress: Progress
    ) -> dict[Variant, list[Prediction]]:
        """Write each variant's 8-bit map of each of `samples` to `directory`."""
        predictions: dict[Variant, list[Prediction]] = {variant: [] for variant in self._variants}
        images, encoding = map(read_picture, samples), MaskEncoding("grey map")
        for index, maps in enumerate(map_in_order(self._predict_maps, images, threads)):
            for variant, grey in maps.items():
                path = directory / f"{index} {variant}.png"
                write_image(path, grey)
                prediction = Prediction(samples[index].path, grey=path, encoding=encoding)
                predictions[variant].append(prediction)
            progress.advance()
        return predictions

    def _predict_maps(self, image: ImageArray) -> dict[Variant, ImageArray]:
        """Run the network once per TTA setting; the CRF variants refine those outputs."""
        picture = RgbImage(image)
        frame = Frame(0, picture, view=detect_field_of_view(picture))
        outputs = {tta: model.predict(frame)[0] for tta, model in self._models.items()}
        maps = {}
        for variant in self._variants:
            output, config = (
                outputs["TTA" in variant],
                self._models["TTA" in variant].postprocessing,
            )
            assert output.image is not None and config.crf is not None
            probability = output.probability
            if "CRF" in variant:
                probability = refine_probability(probability, output.image, config.rule, config.crf)
            grey = cv2.convertScaleAbs(probability, alpha=255)
            if output.box != Box(0, 0, *picture.size):
                result = FrameResult(0, size=picture.size, probability=(grey, output.box))
                grey = result.probability_map()
            maps[variant] = grey
        return maps
