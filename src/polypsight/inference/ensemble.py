"""Ensembles, which merge their members' probability maps or boxes, and their model directories."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import cv2
import numpy as np

from polypsight.core.errors import ModelError
from polypsight.core.frame import Frame, ModelOutput
from polypsight.core.geometry import Box, FloatArray, ImageArray
from polypsight.formats.card import (
    CARD_NAME,
    MEMBERS_NAME,
    TRAINED_FRAMES_NAME,
    WEIGHTS_NAME,
    Card,
    compute_model_fingerprint,
    read_card,
    read_trained_frames,
    resolve_model_directory,
    write_trained_frames,
)
from polypsight.formats.documents import validate_document, write_document
from polypsight.formats.recipe import MaskRules
from polypsight.formats.study import reserve_output
from polypsight.inference.boxes import apply_nms, create_box_output, fuse_boxes
from polypsight.inference.model import Model, Stages
from polypsight.inference.postprocessing import PostprocessingConfig, extract_detections

_FUSION_IOU_THRESHOLD = 0.55
_MINORITY_PROBABILITY = 0.6  # assigned to an outvoted region that is retained


class Ensemble(Model):
    """Each member has its own state. A merged map uses the first one's heads and calibration."""

    def __init__(self, card: Card, members: Sequence[Model], stages: Stages) -> None:
        self.card, self.stages, self.batch_size = card, stages, 1
        self.members = [member.with_stages(stages) for member in members]
        self.weights = [member.weight for member in card.members]
        self.mask_rules = card.masks or MaskRules()
        is_stateful = card.boxes.kalman if card.boxes else self.mask_rules.similarity is not None
        self.has_memory = is_stateful or any(member.has_memory for member in members)

    @property
    def postprocessing(self) -> PostprocessingConfig:
        return self.members[0].postprocessing

    def with_stages(self, stages: Stages) -> Self:
        return type(self)(self.card, self.members, stages)

    def predict(self, frame: Frame, state: Any = None) -> tuple[ModelOutput, Any]:
        member_states, merge_state = state or ([None] * len(self.members), None)
        predictions = [
            member.predict(frame, member_state)
            for member, member_state in zip(self.members, member_states, strict=True)
        ]
        outputs, member_states = zip(*predictions, strict=True)
        merge = self._merge_boxes if self.card.boxes else self._merge_maps
        merged, merge_state = merge(outputs, merge_state)
        # A member without an out-of-body classifier always reports endoscopy, so any veto decides.
        merged = replace(merged, is_endoscopy=all(output.is_endoscopy for output in outputs))
        return merged, (member_states, merge_state) if self.has_memory else None

    def _merge_boxes(self, outputs: Sequence[ModelOutput], tracks: Any) -> tuple[ModelOutput, Any]:
        rules, member_boxes = self.card.boxes, []
        assert rules is not None
        for member, output in zip(self.members, outputs, strict=True):
            candidates, _ = extract_detections(output.probability, output, member.postprocessing)
            rows = [(*polyp.box.edges, polyp.score) for polyp in candidates]
            member_boxes.append(np.reshape(rows, (-1, 5)))
        if rules.merge == "fusion":
            boxes = fuse_boxes(member_boxes, self.weights, rules.overlap)
        else:
            boxes = apply_nms(np.vstack(member_boxes), rules.overlap, rules.merge == "soft-nms")
        return create_box_output(boxes, tracks, rules, outputs[0].box, outputs[0].grey)

    def _merge_maps(self, outputs: Sequence[ModelOutput], previous: Any) -> tuple[ModelOutput, Any]:
        """Average or vote. `previous` is the previous frame's greyscale thumbnail and mask."""
        first, size = outputs[0], max(len(output.probability) for output in outputs)
        maps = np.stack([_resample_probability(output, first.box, size) for output in outputs])
        if self.mask_rules.merge == "vote":
            maps = maps > 0.5
        merged = np.average(maps, axis=0, weights=self.weights).astype(np.float32)
        min_ssim = self.mask_rules.similarity
        if min_ssim is not None and previous and compute_ssim(previous[0], first.grey) >= min_ssim:
            merged = _retain_minority_regions(merged, previous[1])
        return replace(first, probability=merged), (first.grey, merged > 0.5)


def _resample_probability(output: ModelOutput, box: Box, size: int) -> FloatArray:
    """Return `output`'s map as (size, size) over `box`; members may or may not crop to the view."""
    cells_per_pixel = np.divide(output.probability.shape[::-1], output.box[2:])
    step = cells_per_pixel * box[2:] / size
    start = cells_per_pixel * np.subtract(box[:2], output.box[:2]) + step / 2 - 0.5
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border = cv2.BORDER_REPLICATE if box == output.box else cv2.BORDER_CONSTANT
    matrix = np.column_stack([np.diag(step), start])
    return cv2.warpAffine(output.probability, matrix, (size, size), flags=flags, borderMode=border)


def _retain_minority_regions(votes: FloatArray, previous_mask: ImageArray) -> FloatArray:
    """Raise `votes` above 0.5 in each outvoted region that intersects `previous_mask`."""
    labels = cv2.connectedComponents((votes > 0).view(np.uint8))[1]
    retained = np.setdiff1d(labels[previous_mask & (votes > 0)], labels[votes > 0.5])
    return np.where(np.isin(labels, retained), np.float32(_MINORITY_PROBABILITY), votes)


def compute_ssim(first: ImageArray, second: ImageArray) -> float:
    """Return the mean Gaussian-window SSIM (Wang et al., 2004) of two 8-bit greyscale images."""
    x, y = first / 255, second / 255
    moments = cv2.GaussianBlur(np.dstack([x, y, x * x + y * y, x * y]), (11, 11), 1.5)[5:-5, 5:-5]
    mean_x, mean_y, mean_squares, mean_product = np.moveaxis(moments, 2, 0)
    squared_means, product_of_means = mean_x**2 + mean_y**2, mean_x * mean_y
    luminance = (2 * product_of_means + 0.01**2) / (squared_means + 0.01**2)
    covariance, variances = mean_product - product_of_means, mean_squares - squared_means
    return float(np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)))


def make_ensemble(
    models: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    weights: Sequence[float] = (),
    *,
    vote: bool = False,
    similarity: float | None = None,
    boxes: bool = False,
    kalman: bool = False,
    shrink: float = 0.0,
) -> Card:
    """Copy `models` into the new ensemble directory `output`, and return its card.

    Their maps are averaged under `weights`, or merged by majority if `vote` or `similarity` is
    set. With `boxes`, `kalman`, `shrink` or a detector in `models`, their boxes are fused instead.
    """
    directories = [
        resolve_model_directory(model if isinstance(model, str) else Path(model))
        for model in models
    ]
    output, cards = Path(output), [read_card(directory) for directory in directories]
    if not cards or len(weights) not in (0, len(cards)):
        raise ModelError(f"{output}: give one or more models, and a weight for each or for none")
    rules: dict[str, Any] = {"masks": {"merge": "mean"}}
    if vote or similarity is not None:
        rules = {"masks": {"merge": "vote", "similarity": similarity}}
    if boxes or kalman or shrink or any(card.boxes for card in cards):
        if rules["masks"]["merge"] == "vote":
            raise ModelError(f"{output}: a vote requires masks, but this ensemble outputs boxes")
        merge = {"merge": "fusion", "overlap": _FUSION_IOU_THRESHOLD}
        rules = {"boxes": merge | {"kalman": kalman, "shrink": shrink}}
    members = [
        {"name": str(number), "weight": weight}
        for number, weight in enumerate(weights or [1.0] * len(cards), 1)
    ]
    fields = {"name": output.resolve().name, "members": members} | rules
    fields["description"] = f"An ensemble of {', '.join(card.name for card in cards)}"
    card = create_ensemble_card(directories, fields)
    with reserve_output(output):
        copy_members(directories, card, output)
        write_document(output / CARD_NAME, card)
    return card


def create_ensemble_card(directories: Sequence[Path], fields: dict[str, Any]) -> Card:
    """Return a card with `fields`, which inherits the rest from the members in `directories`."""
    cards = [read_card(directory) for directory in directories]
    for directory, card in zip(directories, cards, strict=True):
        if card.members:
            message = f"is an ensemble; name the directories in its {MEMBERS_NAME}"
            raise ModelError(f"{directory}: {message}")
        compute_model_fingerprint(directory)  # raises if the weights are missing
    first, has_boxes = cards[0], bool(fields.get("boxes"))
    mean_threshold = round(fmean(card.threshold for card in cards), 4)
    inherited = {
        "parameters": sum(card.parameters for card in cards),
        "preprocessing": first.preprocessing,
        "outline": first.outline,
        "steady": not has_boxes and all(card.steady for card in cards),
        # The first member's calibration scores the instances of a merged map.
        "threshold": mean_threshold if has_boxes else first.threshold,
        "data": list({use.model_dump_json(): use for card in cards for use in card.data}.values()),
        "terms": list(dict.fromkeys(term for card in cards for term in card.terms)),
    }
    return validate_document(Card, inherited | fields, fields["name"], ModelError)


def copy_members(directories: Sequence[Path], card: Card, output: Path) -> None:
    """Write every file of the ensemble directory `output` except `card` itself."""
    for directory, member in zip(directories, card.members, strict=True):
        target = output / MEMBERS_NAME / member.name
        target.mkdir(parents=True, exist_ok=True)
        for name in (WEIGHTS_NAME, CARD_NAME):
            shutil.copyfile(directory / name, target / name)
    # A list without one member's frames would hide train-test leakage.
    if all((directory / TRAINED_FRAMES_NAME).exists() for directory in directories):
        write_trained_frames(output, set[str]().union(*map(read_trained_frames, directories)))
