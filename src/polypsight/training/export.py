"""Export a network to ONNX under its PyTorch weight names, and quantise its linear layers."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from polypsight.core.errors import ModelError
from polypsight.core.geometry import ImageArray
from polypsight.formats.card import (
    INPUT_NAME,
    MEMORY_NAME,
    NEXT_MEMORY_NAME,
)
from polypsight.inference.onnx_backend import OnnxBackend
from polypsight.networks.onnx_weights import CODES, SCALES
from polypsight.networks.wrapper import ExportWrapper, NetworkWrapper

_OPSET = 18
_CHECKED_BOX_COUNT = 3
_MAX_DIFFERENCE = 2e-3  # in probability
# Seven bits, because x86 processors without VNNI saturate when they add two 8-bit products.
_MAX_CODE = 63
_LAST_AXIS, _EPSILON = "quantise.last_axis", "quantise.tiny"


class ExportResult(NamedTuple):
    max_difference: float  # from PyTorch's probabilities
    has_memory: bool


@torch.no_grad()
def export_onnx(
    model: NetworkWrapper,
    probes: nn.ModuleDict,
    images: ImageArray,
    path: Path,
    has_types: bool,
    scenes: Sequence[str] = (),
) -> ExportResult:
    """Write the ONNX file, and check it against PyTorch on `images`.

    `scenes` names the scene head's outputs to export.
    """
    first = torch.from_numpy(images[:1])
    outputs = model.eval()(first)
    names = ["boxes" if model.is_detector else "probability", *scenes]
    names += [name for name in probes if name != "outside_offset"]
    names += ["neoplastic"] * (has_types and "neoplastic" in outputs)
    inputs = {INPUT_NAME: first}
    if "memory" in outputs:
        inputs[MEMORY_NAME] = torch.zeros_like(outputs["memory"])
        names.append(NEXT_MEMORY_NAME)
    wrapper = ExportWrapper(model, probes, names).eval()
    # Detectors loop over a batch's images, which tracing would unroll.
    batched = [] if model.is_detector else [*inputs, *names]
    torch.backends.mha.set_fastpath_enabled(False)  # its fused layers have no ONNX form
    with warnings.catch_warnings(action="ignore"):  # tracing warns of every size that it fixes
        torch.onnx.export(
            wrapper,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=names,
            dynamic_axes={name: {0: "batch"} for name in batched},
            opset_version=_OPSET,
            do_constant_folding=False,  # folding would merge weights and lose their names
            dynamo=False,
        )
    difference = _measure_difference(wrapper, OnnxBackend(path), images)
    if not difference <= _MAX_DIFFERENCE:
        raise ModelError(f"ONNX and PyTorch differ by {difference:.2g} in probability")
    return ExportResult(difference, MEMORY_NAME in inputs)


def _measure_difference(wrapper: ExportWrapper, network: OnnxBackend, images: ImageArray) -> float:
    """Return the largest difference on one frame, and on a second if there is a memory."""
    differences, memory = [], None
    for batch in (images, np.roll(images, 1, 0))[: 1 + (NEXT_MEMORY_NAME in wrapper.names)]:
        torch_outputs = wrapper(
            torch.from_numpy(batch), None if memory is None else torch.tensor(memory)
        )
        onnx_outputs = network(batch, memory)
        expected, actual = torch_outputs[0].numpy(), onnx_outputs[wrapper.names[0]]
        if wrapper.segmenter.is_detector:  # boxes that tie may swap, so match the best ones
            distances = np.abs(expected[:, :_CHECKED_BOX_COUNT, None] - actual[:, None]).max(axis=3)
            # A box that scores next to nothing ties with every other such box.
            differences.append(
                np.minimum(distances.min(axis=2), expected[:, :_CHECKED_BOX_COUNT, 4]).max()
            )
        else:
            differences.append(np.abs(expected - actual).max())
        memory = onnx_outputs.get(NEXT_MEMORY_NAME)
    return float(np.max(differences))


def quantise_linear_layers(path: Path) -> None:
    """Rewrite an ONNX file so that its linear layers multiply integers, with standard operators."""
    model = onnx.load(path)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    uses = Counter(name for node in graph.node for name in node.input)
    # The exporter writes a linear layer as Transpose(weight), then MatMul.
    transposed = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Transpose"
        and node.input[0] in weights
        and uses[node.input[0]] == uses[node.output[0]] == 1
    }
    layers = {node.input[1] for node in graph.node if node.op_type == "MatMul"} & transposed.keys()
    nodes = []
    added: dict[str, np.ndarray] = {
        _LAST_AXIS: np.array([-1]),
        _EPSILON: np.array(1e-6, np.float32),
    }
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in layers:
            name = transposed[node.input[1]]
            values = numpy_helper.to_array(weights[name]).T
            graph.initializer.remove(weights[name])
            scales = np.maximum(np.abs(values).max(axis=0), 1e-12) / np.float32(_MAX_CODE)
            added |= {
                name + CODES: np.rint(values / scales).astype(np.int8),
                name + SCALES: scales,
            }
            nodes += _create_integer_matmul(node.input[0], name, node.output[0])
        elif node.output[0] not in layers:
            nodes.append(node)
    if layers:
        graph.ClearField("node")
        graph.node.extend(nodes)
        graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in added.items()
        )
        onnx.save(model, path)


def _create_integer_matmul(source: str, weight: str, result: str) -> list[onnx.NodeProto]:
    """Each token is scaled by its own peak, so outlier tokens cost the others no precision."""
    steps = [
        ("Abs", [source], ["size"]),
        ("ReduceMax", ["size", _LAST_AXIS], ["largest"]),
        ("Add", ["largest", _EPSILON], ["peak"]),
        ("Div", [source, "peak"], ["unit"]),
        ("DynamicQuantizeLinear", ["unit"], ["codes", "scale", "zero"]),
        ("MatMulInteger", ["codes", weight + CODES, "zero"], ["whole"]),
        ("Cast", ["whole"], ["real"]),
        ("Mul", ["scale", weight + SCALES], ["scales"]),
        ("Mul", ["real", "scales"], ["product"]),
        ("Mul", ["product", "peak"], [result]),
    ]
    local_names = {name: f"{result}/{name}" for _, _, outputs in steps[:-1] for name in outputs}
    return [
        helper.make_node(
            operator,
            [local_names.get(name, name) for name in inputs],
            [local_names.get(name, name) for name in outputs],
            to=onnx.TensorProto.FLOAT if operator == "Cast" else None,
        )
        for operator, inputs, outputs in steps
    ]
