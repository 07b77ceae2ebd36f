"""Accelerate's set-up: the device, its precision, and the processes that `torchrun` starts."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch import Tensor, distributed, nn

from polypsight.inference.loading import select_device

_PROCESS_TIMEOUT = timedelta(hours=6)  # the other processes wait while the main one exports
_MAX_CACHE_BYTES = 4 * 2**30


def create_accelerator(device: str, is_mixed_precision: bool) -> Accelerator:
    """Return an accelerator for `device`, which is `auto`, `cpu` or `cuda`."""
    is_cuda = select_device(device) == "cuda"
    # Accelerate keeps its first settings for the life of the process, unless they are cleared.
    AcceleratorState._reset_state(reset_partial_state=True)
    handlers = [
        DistributedDataParallelKwargs(find_unused_parameters=True),  # an encoder's last layers
        InitProcessGroupKwargs(backend=None, timeout=_PROCESS_TIMEOUT),
    ]
    precision = _choose_precision(is_cuda) if is_mixed_precision else "no"
    return Accelerator(cpu=not is_cuda, mixed_precision=precision, kwargs_handlers=handlers)


def describe_hardware(accelerator: Accelerator, thread_count: int) -> str:
    """Return the device, its count and the precision, for a model card."""
    precision = accelerator.mixed_precision.replace("no", "fp32")
    count = f"{accelerator.num_processes} x " * (accelerator.num_processes > 1)
    if accelerator.device.type == "cuda":
        return f"{count}{torch.cuda.get_device_name(accelerator.device)}, {precision}"
    return f"{count}CPU, {thread_count} thread{'s' * (thread_count > 1)}, {precision}"


def get_cache_budget() -> int:
    """Return the bytes that caches may use. The cap is for containers, which see the host's RAM."""
    return min(int(psutil.virtual_memory().available) // 4, _MAX_CACHE_BYTES)


def avoid_slow_bfloat16(network: nn.Module, accelerator: Accelerator) -> None:
    """Disable fused attention and bfloat16 depthwise convolutions, which are slow on CPUs."""
    if accelerator.device.type != "cpu" or accelerator.mixed_precision == "no":
        return
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1:
            module.forward = partial(_convolve_in_float32, module)  # type: ignore[method-assign]
        if hasattr(module, "fused_attn"):  # timm's switch
            vars(module)["fused_attn"] = False


def is_main_process() -> bool:
    """Return whether this process reports and writes. True if there is only one."""
    return os.environ.get("RANK", "0") == "0"


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process, and return its result in every process."""
    if not distributed.is_initialized():
        return function()
    objects: list[Any] = [function() if is_main_process() else None]
    distributed.broadcast_object_list(objects)
    result: Result = objects[0]
    return result


def _choose_precision(is_cuda: bool) -> str:
    """Return Accelerate's name for it. Emulated bfloat16 is slower than float32."""
    if is_cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "no"


def _convolve_in_float32(convolution: nn.Conv2d, features: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return type(convolution).forward(convolution, features.float()).to(features.dtype)
