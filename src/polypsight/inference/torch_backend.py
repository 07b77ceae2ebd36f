"""The GPU backend: PyTorch, batched and in half precision. Import it lazily, as it is optional."""

import threading
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polypsight.core.errors import ModelError, format_error
from polypsight.core.geometry import FloatArray, ImageArray
from polypsight.core.image import PlanarCrop
from polypsight.field_of_view.preprocessing import detect_insets
from polypsight.formats.card import WEIGHTS_NAME, Card, Preprocessing
from polypsight.networks.onnx_weights import load_export_wrapper
from polypsight.networks.wrapper import ExportWrapper

DEVICE, AUTOCAST_DTYPE = "cuda", torch.float16


def has_gpu() -> bool:
    return bool(torch.get_device_module(DEVICE).is_available())


class TorchBackend:
    """Rebuilds the network of a model `directory` in PyTorch on first use. Thread-safe."""

    is_gpu = True

    def __init__(self, directory: Path, card: Card, batch_size: int) -> None:
        self.path, self.batch_size, self._card = directory / WEIGHTS_NAME, batch_size, card
        self._use_autocast = card.recipe.get("schedule", {}).get("precision") != "full"
        self._module: ExportWrapper | None = None
        self._module_lock = threading.Lock()

    @torch.inference_mode()
    def __call__(self, images: Tensor, memory: FloatArray | None = None) -> dict[str, FloatArray]:
        """Return every output by name, one row per view, for (n, views, size, size, 3) `images`."""
        module = self._load_module()
        try:
            # Rounding depends on the batch size. Padding to a fixed one keeps a resumed run
            # identical to an uninterrupted one.
            padded = F.pad(images, (0,) * 9 + (max(self.batch_size - len(images), 0),))
            device_memory = None if memory is None else torch.tensor(memory, device=DEVICE)
            use_autocast = self._use_autocast and AUTOCAST_DTYPE.itemsize == 2
            with torch.autocast(DEVICE, AUTOCAST_DTYPE, use_autocast):
                outputs = module(padded.flatten(0, 1), device_memory)
            row_count = images.shape[0] * images.shape[1]
            arrays = [_download_async(output[:row_count].float()) for output in outputs]
            torch.get_device_module(DEVICE).synchronize()
        except RuntimeError as error:
            raise ModelError(
                f"{self.path}: cannot be run on the GPU: {format_error(error)}"
            ) from error
        return dict(zip(module.names, arrays, strict=True))

    def _load_module(self) -> ExportWrapper:
        with self._module_lock, torch.inference_mode(False):
            if self._module is None:
                module = load_export_wrapper(self.path.parent, self._card)
                self._module = module.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
            return self._module


@torch.inference_mode()
def preprocess_on_device(
    crops: Sequence[PlanarCrop], config: Preprocessing, tta: bool
) -> tuple[ImageArray, Tensor]:
    """Apply `preprocess` to unscaled `crops` on the GPU, and `stack_flips` too if `tta`.

    Return a host copy of the (n, size, size, 3) images, and the input for `TorchBackend`. The
    copy is asynchronous, and valid only once that backend call has synchronised the device.
    """
    try:
        groups = groupby(crops, _get_crop_layout)
        images = torch.cat([_convert_crops(list(group), config.side) for _, group in groups])
        if config.blank_insets:
            for index, image in enumerate(images.contiguous().cpu().numpy()):
                for inset in detect_insets(image):
                    images[index][inset.slices] = 0
        views = torch.stack([images, images.flip(2), images.flip(1)], 1) if tta else images[:, None]
        return _download_async(images), views
    except RuntimeError as error:
        raise ModelError(f"frames cannot be resized on the GPU: {format_error(error)}") from error


def _get_crop_layout(crop: PlanarCrop) -> object:
    colour_matrix = None if crop.to_rgb is None else crop.to_rgb.tobytes()
    return [(plane.shape, plane.dtype) for plane in crop.parts], colour_matrix


def _convert_crops(crops: Sequence[PlanarCrop], size: int) -> Tensor:
    """Convert `crops` of one layout to (n, size, size, 3) RGB, as the CPU does up to rounding."""
    plane_groups = zip(*(crop.parts for crop in crops), strict=True)
    pixels = torch.cat([_resize_planes(_upload_planes(group), size) for group in plane_groups], 1)
    pixels = pixels.permute(0, 2, 3, 1)
    if crops[0].to_rgb is not None:
        colour_matrix = pixels.new_tensor(crops[0].to_rgb)
        pixels = pixels @ colour_matrix[:, :3].T + colour_matrix[:, 3:].sum(1)
    return pixels.round().clamp(0, 255).to(torch.uint8)


def _upload_planes(planes: Sequence[ImageArray]) -> Tensor:
    """Copy `planes` of one shape through pinned memory to a (n, channels, height, width) tensor."""
    dtype = torch.uint8 if planes[0].dtype == np.uint8 else torch.uint16
    staging = torch.empty(len(planes), *planes[0].shape, dtype=dtype, pin_memory=DEVICE != "cpu")
    np.stack(planes, out=staging.numpy())
    pixels = staging.to(DEVICE, non_blocking=True).float()
    return pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)


def _resize_planes(pixels: Tensor, size: int) -> Tensor:
    while min(pixels.shape[2:]) >= 2 * size:
        pixels = F.avg_pool2d(pixels, 2)
    return F.interpolate(pixels, (size, size), mode="bilinear")


def _download_async(tensor: Tensor) -> FloatArray:
    """Start a copy to the host. The array is valid after the next device synchronisation."""
    return tensor.contiguous().to("cpu", non_blocking=True).numpy()
