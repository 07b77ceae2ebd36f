"""Weights that are fitted after training, and exported with the network.

`appearance` whitens the encoder's features, so that the cosine of two polyps' embeddings says
whether they are the same polyp. `outside_offset` lowers the out-of-body logit, because hiding a
frame of endoscopy is the worse error.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polypsight.core.execution import Progress, map_with_progress
from polypsight.core.frame import SCENES
from polypsight.core.geometry import FloatArray, ImageArray, resize_antialiased
from polypsight.media.synthetic import VIEW_BOX, generate_synthetic_frames
from polypsight.networks.wrapper import OUTSIDE_OFFSET, NetworkWrapper
from polypsight.training.examples import POLYP, PackedExample
from polypsight.training.sampling import select_evenly

_MIN_POLYP_COUNT = 100  # with fewer, the starting model's whitening is kept, or there is none
_INPUTS = {"appearance": "appearance", "outside": "scene", "outside_offset": "scene_logits"}
_APPEARANCE_WIDTH = 96
_WHITENING_FLOOR = 0.3
# Logits between 0 and the highest-scoring frame of endoscopy: for a scene head, and for the
# linear `outside` layer that a model without one inherits.
_HEAD_MARGIN, _LINEAR_MARGIN = 1.0, 2.5
_LINEAR_CHECK_FRAME_COUNT = 300


@torch.no_grad()
def fit_probes(
    model: NetworkWrapper,
    train: Sequence[PackedExample],
    val: Sequence[PackedExample],
    inherited: dict[str, Tensor],
    progress: Progress,
) -> dict[str, Tensor]:
    """Return the probe weights that the network and the examples allow.

    `inherited` holds those of the model that the run started from, kept where none is fitted.
    """
    image = train[0].unpack().image
    outputs = model.eval()(_to_batch(model, image))
    weights = {
        name: value for name, value in inherited.items() if _INPUTS[name.split(".")[0]] in outputs
    }
    polyps = [example for example in train if example.has_polyp]
    if "appearance" in outputs and len(polyps) >= _MIN_POLYP_COUNT:
        weights |= _fit_whitening(_pool_embeddings(model, polyps, progress))
    if "scene_logits" in outputs:
        frames = [example for example in val if example.has_polyp]
        logits = _predict_endoscopy(model, "scene_logits", frames, len(image), progress)
        offset = -float(logits[:, SCENES.index("outside")].max()) - _HEAD_MARGIN
        weights[OUTSIDE_OFFSET] = weights.get(OUTSIDE_OFFSET, torch.zeros(1)).clamp(max=offset)
    elif "outside.weight" in weights:  # fine-tuning has moved the features under this linear layer
        frames = select_evenly([*train, *val], _LINEAR_CHECK_FRAME_COUNT)
        features = _predict_endoscopy(model, "scene", frames, len(image), progress)
        offset = -float((features * weights["outside.weight"]).sum(1).max()) - _LINEAR_MARGIN
        weights["outside.bias"] = weights["outside.bias"].clamp(max=offset)
    return weights


def _to_batch(model: NetworkWrapper, image: ImageArray) -> Tensor:
    return torch.tensor(image[None], device=model.gain.device)


def _pool_embeddings(
    model: NetworkWrapper, examples: Sequence[PackedExample], progress: Progress
) -> FloatArray:
    progress.start("Fitting the embedding", len(examples))
    embeddings = []
    for example in map(PackedExample.unpack, examples):
        features = model.extract_appearance(_to_batch(model, example.image))[0].float().cpu()
        mask = torch.from_numpy(example.target[None, ..., POLYP]) / 255
        coverage = F.adaptive_avg_pool2d(mask, (features.shape[1], features.shape[2]))
        embeddings.append(((features * coverage).sum((1, 2)) / coverage.sum()).numpy())
        progress.advance()
    return np.array(embeddings)


def _predict_endoscopy(
    model: NetworkWrapper,
    name: str,
    examples: Sequence[PackedExample],
    image_size: int,
    progress: Progress,
) -> Tensor:
    """Return the (n, c) output `name` for `examples` and for frames of the drawn colon."""
    images = [example.unpack().image for example in examples]
    images += [
        resize_antialiased(frame[VIEW_BOX.slices], (image_size, image_size))
        for frame, _ in generate_synthetic_frames(8, seed=5)
    ]

    def predict_image(image: ImageArray) -> Tensor:
        return torch.as_tensor(model(_to_batch(model, image))[name]).float().cpu()

    task = "Checking the out-of-body classifier"
    return torch.cat(map_with_progress(predict_image, images, 1, progress, task))


def _fit_whitening(polyps: FloatArray) -> dict[str, Tensor]:
    mean, deviation = polyps.mean(axis=0), polyps.std(axis=0) + 1e-3
    variances, axes = np.linalg.eigh(np.cov(((polyps - mean) / deviation).T))
    weight = (axes / np.sqrt(variances + _WHITENING_FLOOR)).T[-_APPEARANCE_WIDTH:] / deviation
    return {
        "appearance.weight": torch.tensor(weight[..., None, None]),
        "appearance.bias": torch.tensor(-weight @ mean),
    }
