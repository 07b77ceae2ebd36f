"""From a model directory's ONNX file back to PyTorch, by the names of its weights."""

from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from polypsight.core.errors import ModelError, format_error
from polypsight.formats.card import WEIGHTS_NAME, Card, read_card
from polypsight.formats.documents import validate_document
from polypsight.formats.recipe import Recipe
from polypsight.networks.wrapper import ExportWrapper, NetworkWrapper, create_probe_layers

CODES, SCALES = ".codes", ".scales"  # the two parts of a quantised weight


class OnnxWeights:
    """An exported file's weights, as they were before quantising, to within its rounding."""

    def __init__(self, path: Path) -> None:
        try:
            graph = onnx.load(path, load_external_data=False).graph
            stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
            for name in [key.removesuffix(CODES) for key in stored if key.endswith(CODES)]:
                stored[name] = (stored.pop(name + CODES) * stored.pop(name + SCALES)).T
        except Exception as error:  # protobuf's errors share no narrower base
            raise ModelError(f"{path}: cannot be read: {format_error(error)}") from error
        # The exporter stores equal tensors once, and copies them with an Identity node.
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in stored:
                stored[node.output[0]] = stored[node.input[0]]
        self.path, self._arrays = path, stored
        self.output_names = [output.name for output in graph.output]

    def get_probe_weights(self) -> dict[str, Tensor]:
        """Return the weights for `create_probe_layers`."""
        return self._select_weights("probes.")

    def load_into(self, model: NetworkWrapper) -> None:
        """Set a network's weights. Heads that the file left out keep theirs."""
        weights = self._select_weights("segmenter.network.")
        mismatch = ModelError(f"{self.path}: its weights do not fit the recipe's network")
        try:
            unused = model.network.load_state_dict(weights, strict=False).unexpected_keys
        except RuntimeError as error:  # a weight of another shape
            raise mismatch from error
        if unused or not weights:
            raise mismatch

    def _select_weights(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): torch.tensor(values)
            for name, values in self._arrays.items()
            if name.startswith(prefix)
        }


def load_export_wrapper(directory: Path, card: Card | None = None) -> ExportWrapper:
    """Rebuild a model directory's network in PyTorch. `card` replaces the directory's own."""
    recipe = validate_document(Recipe, (card or read_card(directory)).recipe, directory, ModelError)
    stored, model = OnnxWeights(directory / WEIGHTS_NAME), NetworkWrapper(recipe, pretrained=False)
    stored.load_into(model)
    return ExportWrapper(
        model, create_probe_layers(stored.get_probe_weights()), stored.output_names
    ).eval()
