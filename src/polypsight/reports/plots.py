"""Draw ROC, precision-recall and speed plots as SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from polypsight.reports.formatting import (
    METRIC_NAMES,
    JsonObject,
    get_mean_scores,
    select_main_metrics,
)

# The Okabe-Ito palette, which is distinguishable with every common colour vision deficiency.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv"
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a name must not start mathtext
    "svg.hashsalt": "polypsight",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
Curve = tuple[str, Sequence[float], Sequence[float]]
Point = tuple[str, float, float]


def draw_plots(content: JsonObject) -> list[tuple[str, bytes]]:
    """Return the title and SVG bytes of each plot that the scores in `content` have data for."""
    with rc_context(_RC_PARAMS):
        return [(title, _encode_svg(axes)) for title, axes in _iter_plots(content)]


def _iter_plots(content: JsonObject) -> Iterator[tuple[str, Axes]]:
    entries: Mapping[str, JsonObject] = {}
    if content["kind"] == "evaluation":
        entries = {content["name"]: content}
    elif content["kind"] == "comparison":
        entries = {method["name"]: method for method in content["methods"]}
    elif content["kind"] == "benchmark":
        entries = {f"{cell['model']} on {cell['dataset']}": cell for cell in content["cells"]}
    if curves := list(_iter_roc_curves(entries)):
        axes = _plot_curves(curves, "False positive rate", "True positive rate")
        yield "ROC curve, over all pixels", axes
    if curves := list(_iter_precision_curves(entries)):
        yield "Precision and recall of boxes", _plot_curves(curves, "Recall", "Precision")
    metric = select_main_metrics(list(entries.values()))[0]
    points = [
        (name, entry["fps"], score)
        for name, entry in entries.items()
        if entry.get("fps") and (score := get_mean_scores(entry).get(metric)) is not None
    ]
    points += [(team["team"], team["fps"], team["score"]) for team in content.get("teams", ())]
    if points:
        y_label = METRIC_NAMES[metric] if entries else "Score"
        yield "Accuracy against speed", _plot_speed_scatter(points, y_label)


def _iter_roc_curves(entries: Mapping[str, JsonObject]) -> Iterator[Curve]:
    for name, entry in entries.items():
        if roc := entry["curves"]["roc"]:
            label = f"{name}, AUC {entry['segmentation']['roc_auc']:.3f}"
            yield label, roc["false_positive_rate"], roc["true_positive_rate"]


def _iter_precision_curves(entries: Mapping[str, JsonObject]) -> Iterator[Curve]:
    for name, entry in entries.items():
        for metric, precision in (entry["curves"]["precision_recall"] or {}).items():
            if len(entries) == 1 or metric == "ap50":
                label = f"{METRIC_NAMES[metric]} = {entry['detection'][metric]:.3f}"
                recall = np.linspace(0, 1, len(precision)).tolist()
                yield f"{name}, {label}" if len(entries) > 1 else label, recall, precision


def _create_axes(x_label: str, y_label: str, legend_rows: int) -> Axes:
    axes = Figure((4.4, 3.3 + 0.19 * legend_rows), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return axes


def _plot_curves(curves: Sequence[Curve], x_label: str, y_label: str) -> Axes:
    axes = _create_axes(x_label, y_label, len(curves))
    for index, (_, x, y) in enumerate(curves):
        style_index, colour_index = divmod(index, len(_COLOURS))
        line_style = _LINE_STYLES[style_index % len(_LINE_STYLES)]
        axes.plot(x, y, color=_COLOURS[colour_index], linestyle=line_style)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return _add_legend(axes, [curve[0] for curve in curves])


def _plot_speed_scatter(points: Sequence[Point], y_label: str) -> Axes:
    axes = _create_axes("Frames a second", y_label, len(points))
    for index, (_, speed, score) in enumerate(points):
        style_index, colour_index = divmod(index, len(_COLOURS))
        marker = _MARKERS[style_index % len(_MARKERS)]
        axes.plot(speed, score, marker, color=_COLOURS[colour_index], markersize=7)
    speeds = [point[1] for point in points]
    if max(speeds) > 10 * min(speeds):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.15 * max(speeds))
    axes.margins(y=0.15)
    return _add_legend(axes, [point[0] for point in points])


def _add_legend(axes: Axes, names: Sequence[str]) -> Axes:
    axes.figure.legend(axes.lines, names, loc="outside lower left", frameon=False)
    return axes


def _encode_svg(axes: Axes) -> bytes:
    figure, buffer = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
