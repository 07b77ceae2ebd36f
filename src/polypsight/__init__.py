"""Detect, segment and track polyps in colonoscopy images and video.

import polypsight

detector = polypsight.load()
for polyp in detector("frame.jpg").polyps:
    print(polyp.box, polyp.score)
"""

import importlib
from typing import TYPE_CHECKING, Any

from polypsight.core.version import VERSION

if TYPE_CHECKING:
    import os

    from polypsight.core.errors import DamagedInputError as DamagedInputError
    from polypsight.core.errors import InputError as InputError
    from polypsight.core.errors import PolypsightError as PolypsightError
    from polypsight.core.execution import Progress as Progress
    from polypsight.core.finding import Finding as Finding
    from polypsight.core.frame import FrameStatus as FrameStatus
    from polypsight.core.geometry import Box as Box
    from polypsight.core.polyp import Polyp as Polyp
    from polypsight.core.result import FrameResult as FrameResult
    from polypsight.evaluation.benchmark import benchmark as benchmark
    from polypsight.evaluation.compare import compare as compare
    from polypsight.evaluation.compare import rank as rank
    from polypsight.evaluation.evaluate import evaluate as evaluate
    from polypsight.exports.export import export_results as export_results
    from polypsight.formats.inputs import Settings as Settings
    from polypsight.formats.results import read_findings as read_findings
    from polypsight.formats.results import read_frames as read_frames
    from polypsight.formats.results import read_run as read_run
    from polypsight.inference.ensemble import make_ensemble as make_ensemble
    from polypsight.pipeline.detector import Detector as Detector
    from polypsight.pipeline.detector import Stream as Stream
    from polypsight.pipeline.live import Live as Live
    from polypsight.pipeline.live import LiveEvent as LiveEvent
    from polypsight.pipeline.result_writer import Outcome as Outcome
    from polypsight.reports.procedure import write_reports as write_reports
    from polypsight.reports.saving import save_report as save_report

__version__ = VERSION

# The module of each export. It is imported on first use, so that each command loads only
# the libraries that it needs.
_HOMES = {
    "Box": "core.geometry",
    "DamagedInputError": "core.errors",
    "Detector": "pipeline.detector",
    "Finding": "core.finding",
    "FrameResult": "core.result",
    "FrameStatus": "core.frame",
    "InputError": "core.errors",
    "Live": "pipeline.live",
    "LiveEvent": "pipeline.live",
    "Outcome": "pipeline.result_writer",
    "Polyp": "core.polyp",
    "PolypsightError": "core.errors",
    "Progress": "core.execution",
    "Settings": "formats.inputs",
    "Stream": "pipeline.detector",
    "benchmark": "evaluation.benchmark",
    "compare": "evaluation.compare",
    "evaluate": "evaluation.evaluate",
    "export_results": "exports.export",
    "make_ensemble": "inference.ensemble",
    "rank": "evaluation.compare",
    "read_findings": "formats.results",
    "read_frames": "formats.results",
    "read_run": "formats.results",
    "save_report": "reports.saving",
    "write_reports": "reports.procedure",
}


def load(
    model: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    sensitivity: float = 0.5,
    *,
    tta: bool | None = None,
    crf: bool | str | None = None,
    device: str = "auto",
) -> Detector:
    """Load `model`, a shipped model's name or a model directory, limited to `threads` threads.

    With no `model`, videos and streams use `fast`, and stills use `accurate`.
    A `sensitivity` above 0.5 gives more true and more false positives.
    `tta` and `crf` enable or disable those stages; None uses the model card's default.
    `device` is `cpu`, `cuda`, or `auto` for a GPU if one can run the model.
    """
    from polypsight.pipeline.detector import Detector

    return Detector(model, threads, sensitivity, tta=tta, crf=crf, device=device)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'polypsight' has no attribute '{name}'")
    return getattr(importlib.import_module(f"polypsight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "load", "__version__"])
