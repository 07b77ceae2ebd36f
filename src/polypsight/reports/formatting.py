"""Display names of the metrics, and the formatting of their values in reports."""

from collections.abc import Mapping, Sequence
from typing import Any

JsonObject = Mapping[str, Any]

SEGMENTATION_METRICS = {
    "dice": "Dice",
    "polyp_dice": "Dice, polyp frames",
    "false_alarms": "False alarms, empty frames",
    "jaccard": "Jaccard",
    "f2": "F2",
    "precision": "Precision",
    "recall": "Recall",
    "accuracy": "Accuracy",
    "mean_iou": "Mean IoU",
    "roc_auc": "ROC-AUC",
    "nsd": "NSD",
    "masd": "MASD, px",
    "found_masd": "MASD where found, px",
    "hausdorff": "Average Hausdorff, px",
    "normalised_hausdorff": "Average Hausdorff, normalised",
    "s_measure": "S-measure",
    "weighted_f": "Weighted F-measure",
    "e_measure": "E-measure, mean",
    "max_e_measure": "E-measure, max",
    "mae": "MAE",
}
DETECTION_METRICS = {
    "ap": "AP .50:.95",
    "ap25": "AP .25",
    "ap50": "AP .50",
    "ap75": "AP .75",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
    "box_iou": "Box IoU",
    "box_false_alarms": "False alarms, empty frames",
}
METRIC_NAMES = SEGMENTATION_METRICS | DETECTION_METRICS
SHORT_METRIC_NAMES = METRIC_NAMES | {
    "polyp_dice": "Polyp Dice",
    "false_alarms": "False alarms",
    "box_false_alarms": "False alarms",
    "ap": "AP",
}
_PIXEL_METRICS = ("masd", "found_masd", "hausdorff")
MISSING_VALUE = "-"


def get_mean_scores(summary: JsonObject) -> dict[str, Any]:
    """Return the segmentation and detection means of `summary`, by metric."""
    return {**(summary["segmentation"] or {}), **summary["detection"]}


def select_main_metrics(summaries: Sequence[JsonObject]) -> list[str]:
    """Return the headline metrics for `summaries`: box metrics if none has masks."""
    if any(summary["segmentation"] for summary in summaries):
        return ["dice", "polyp_dice", "false_alarms", "ap"]
    return ["ap", "ap50", "box_iou", "box_false_alarms"]


def format_metric(value: float | None, metric: str = "", signed: bool = False) -> str:
    """Format `value` as `metric` requires, or None as a dash. `signed` forces a sign."""
    if value is None:
        return MISSING_VALUE
    spec = ".2f" if metric in _PIXEL_METRICS else ".3f"
    return format(value, "+" * signed + (".1%" if metric.endswith("false_alarms") else spec))


def format_interval(bounds: Sequence[float] | None, metric: str = "", signed: bool = False) -> str:
    """Format the (low, high) `bounds` with `format_metric`, or None as a dash."""
    values: Sequence[float | None] = bounds or [None]
    return " to ".join(format_metric(value, metric, signed) for value in values)


def format_number(value: float | None, decimals: int = 0) -> str:
    """Format a count or a rate with `decimals` digits, or None as a dash."""
    return MISSING_VALUE if value is None else f"{value:.{decimals}f}"


def format_summary_headings(metrics: Sequence[str]) -> list[str]:
    """Return the column headings for `format_summary_cells` with the same `metrics`."""
    first, *rest = (SHORT_METRIC_NAMES[metric] for metric in metrics)
    return ["Frames", first, "95% interval", *rest]


def format_summary_cells(summary: JsonObject, metrics: Sequence[str]) -> list[str]:
    """Format `summary`'s frame count, the first of `metrics` with its interval, and the rest."""
    means = get_mean_scores(summary)
    first, *rest = (format_metric(means.get(metric), metric) for metric in metrics)
    bounds = summary["spread"].get(metrics[0], {}).get("interval")
    return [str(summary["frames"]), first, format_interval(bounds), *rest]


def format_protocol(content: JsonObject) -> str:
    """Return a sentence that names the scoring protocol of `content`."""
    return "Protocol {name}: {description}.".format_map(content["protocol"])


def format_ground_truth(subsets: Sequence[JsonObject]) -> str:
    """Return a sentence with the dataset, split, frame count and label type of `subsets`."""
    descriptions = (
        "{dataset} {split}".format_map(subset).strip() + " ({frames}, {labels})".format_map(subset)
        for subset in subsets
    )
    return f"Truth: {'; '.join(descriptions)}."
