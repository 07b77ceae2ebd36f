"""Device selection, and loading a model directory as the `Model` that its card describes."""

import ctypes
import importlib.util
import sys
from pathlib import Path
from typing import Literal

from polypsight.core.errors import PolypsightError, format_unknown_name
from polypsight.formats.card import WEIGHTS_NAME, Card, list_member_directories, read_card
from polypsight.inference.ensemble import Ensemble
from polypsight.inference.model import DetectionModel, Model, SegmentationModel, Stages
from polypsight.inference.onnx_backend import OnnxBackend
from polypsight.networks import NETWORKS

Device = Literal["cpu", "cuda"]
GPU_BATCH_SIZE = 32
_GPU_DEPENDENCIES = ("torch", "torchvision", "timm", "onnx")


def load_model(
    directory: Path,
    card: Card | None = None,
    threads: int = 1,
    device: Device = "cpu",
    batched: bool = False,
) -> Model:
    """Return the model in `directory`, whose weights load on first use. `card` overrides its card.

    On a GPU, `batched` raises the throughput for many frames and the latency for one.
    """
    card = card or read_card(directory)
    stages = Stages.from_card(card, directory)
    if card.members:
        paths = list_member_directories(directory, card)
        return Ensemble(card, [load_model(path, None, threads, device) for path in paths], stages)
    model_class = DetectionModel if card.boxes else SegmentationModel
    if device == "cpu":
        return model_class(card, OnnxBackend(directory / WEIGHTS_NAME, threads), stages)
    from polypsight.inference.torch_backend import TorchBackend

    batch_size = GPU_BATCH_SIZE if batched and not (card.boxes or card.has_memory) else 1
    return model_class(card, TorchBackend(directory, card, batch_size), stages)


def select_device(requested: str, model_directory: Path | None = None) -> Device:
    """Resolve `requested`: `auto`, `cpu` or `cuda`. An unusable GPU is an error only for `cuda`."""
    name, valid_names = requested.strip().lower(), ("auto", "cpu", "cuda")
    if name not in valid_names:
        raise PolypsightError(format_unknown_name("device", requested, valid_names))
    if name == "cpu":
        return "cpu"
    reason = model_directory and find_gpu_incompatibility(
        model_directory, read_card(model_directory)
    )
    reason = reason or _find_missing_gpu_requirement()
    if reason and name == "cuda":
        raise PolypsightError(f"CUDA was requested, but {reason}")
    return "cpu" if reason else "cuda"


def find_gpu_incompatibility(directory: Path, card: Card) -> str | None:
    """Return why the model in `directory` cannot run on a GPU, or None if it can.

    The GPU backend rebuilds the network, and `card` must never trigger an import or a download.
    """
    if card.members:
        paths = list_member_directories(directory, card)
        reasons = (find_gpu_incompatibility(path, read_card(path)) for path in paths)
        return next(filter(None, reasons), None)
    network = card.recipe.get("network")
    if not (isinstance(network, dict) and str(network.get("name")).lower() in NETWORKS):
        return f"{directory} is not one of the built-in networks, so it runs only on the CPU"
    if any(":" in str(option) for option in network.values()):
        return f"{directory} names an encoder from outside timm, so it runs only on the CPU"
    return None


def _find_missing_gpu_requirement() -> str | None:
    try:  # checked first, since PyTorch takes seconds to import
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    for module in _GPU_DEPENDENCIES:
        if importlib.util.find_spec(module) is None:
            return f'{module} is missing; in the checkout: pip install ".[gpu]"'
    from polypsight.inference.torch_backend import has_gpu

    return None if has_gpu() else "PyTorch finds no CUDA device"
