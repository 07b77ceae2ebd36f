"""Build report tables from the scores of an evaluation, comparison, ranking or benchmark."""

from collections.abc import Iterator, Mapping

from polypsight.reports.formatting import (
    DETECTION_METRICS,
    METRIC_NAMES,
    MISSING_VALUE,
    SEGMENTATION_METRICS,
    SHORT_METRIC_NAMES,
    JsonObject,
    format_ground_truth,
    format_interval,
    format_metric,
    format_number,
    format_protocol,
    format_summary_cells,
    format_summary_headings,
    get_mean_scores,
    select_main_metrics,
)
from polypsight.reports.rendering import Report, Table

_REQUIRED_METRICS = ("polyp_dice", "false_alarms")  # listed even without a value
_EVENT_NAMES = {
    "false_alerts": "False alerts",
    "false_findings": "False findings",
    "flickers": "Flicker",
}
_STABILITY_HEADINGS = ["Keeps rank", "Ranks first", "95% of ranks"]
_PAIRWISE_METRICS = ("jaccard", "precision", "recall", "nsd")  # added for exactly two methods
_SETTING_TITLES = {
    "same-dataset": "Same dataset: trained on the test set's dataset alone",
    "mixed": "Mixed: trained on several datasets",
    "cross-dataset": "Cross-dataset: trained on another dataset",
    "unknown": "Models whose cards name no training data",
}


def build_report(content: JsonObject) -> Report:
    """Build the report for `content`, a result of `evaluate`, `compare`, `rank` or `benchmark`."""
    builders = {
        "evaluation": _build_evaluation_report,
        "comparison": _build_comparison_report,
        "ranking": _build_ranking_report,
        "benchmark": _build_benchmark_report,
    }
    return builders[content["kind"]](content)


def _build_evaluation_report(content: JsonObject) -> Report:
    preamble = [
        format_protocol(content),
        f"Predictions: {content['predictions']}.",
        format_ground_truth(content["truth"]),
        f"Frames: {content['frames']}, of which {content['empty_frames']} hold no polyp. "
        f"Intervals resample {content['resampled_units']} whole sequences or stills.",
    ]
    tables = list(_iter_evaluation_tables(content))
    return Report(f"Scores of {content['name']}", preamble, tables, content["notes"])


def _iter_evaluation_tables(content: JsonObject) -> Iterator[Table]:
    protocol, metrics = content["protocol"], select_main_metrics([content])
    if content["segmentation"]:
        note = (
            f"NSD's tolerance is {protocol['nsd_tolerance']:g} px. "
            "If only one mask is empty, a distance is the frame's diagonal."
        )
        yield _build_metric_table("Segmentation", SEGMENTATION_METRICS, content, note)
    small, large = protocol["size_sides"]
    note = f"Small boxes are under {small}x{small} px in area, and large ones over {large}x{large}."
    duplicate = "box_false_alarms" if content["segmentation"] else ""
    names = {metric: name for metric, name in DETECTION_METRICS.items() if metric != duplicate}
    if content["polyp_frames"] or not content["segmentation"]:
        yield _build_metric_table("Detection", names, content, note)
    if content["video"]:
        yield _build_video_table({"Value": content["video"]})
    for column, groups in content["breakdowns"].items():
        name = "polyp size" if column == "size" else column
        rows = [[group["group"], *format_summary_cells(group, metrics)] for group in groups]
        yield Table(f"By {name}", [name.capitalize(), *format_summary_headings(metrics)], rows)
    if content["video"] and "sequence" in content["breakdowns"]:
        yield _build_sequence_table(content["video"])
    if content["generalisation"]:
        yield _build_generalisation_table(content["generalisation"])


def _build_metric_table(
    title: str, names: Mapping[str, str], content: JsonObject, note: str
) -> Table:
    means, rows = get_mean_scores(content), []
    for metric, name in names.items():
        spread = content["spread"].get(metric, {})
        if means[metric] is not None or metric in _REQUIRED_METRICS:
            cells = (format_metric(value, metric) for value in (means[metric], spread.get("sd")))
            rows.append([name, *cells, format_interval(spread.get("interval"), metric)])
    return Table(title, ["Measure", "Mean", "SD", "95% interval"], rows, notes=[note])


def _build_video_table(methods: Mapping[str, JsonObject]) -> Table:
    """Build a table of video metrics with one column for each of `methods`."""
    columns = [_format_video_cells(video) for video in methods.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    notes = []
    if any(video["minutes"] is None for video in methods.values()):
        notes.append(
            "These frames have no times; --frame-rate gives figures in seconds and minutes."
        )
    rows = [row for row in rows if set(row[1:]) != {MISSING_VALUE}]
    return Table("Video", ["Measure", *methods], rows, notes=notes)


def _format_video_cells(video: JsonObject) -> dict[str, str]:
    cells = {
        "Sequences": format_number(video["sequences"]),
        "Polyps found": "{polyps_found} of {polyps}".format_map(video),
        "Appearances found": "{appearances_found} of {appearances}".format_map(video),
        "Frames to first detection, median": format_number(video["frames_to_first_detection"], 1),
        "Seconds to first detection, median": format_number(video["seconds_to_first_detection"], 2),
        "Empty frames alerted": format_metric(video["empty_frames_alerted"], "false_alarms"),
    }
    for event, name in _EVENT_NAMES.items():
        cells[name] = format_number(video[event])
        cells[f"{name} in 100 frames"] = format_number(video[f"{event}_per_100_frames"], 2)
        cells[f"{name} a minute"] = format_number(video[f"{event}_per_minute"], 2)
    cells["Id switches"] = format_number(video["id_switches"])
    cells["Findings for each polyp found"] = format_number(video["findings_per_polyp"], 2)
    return cells


def _build_sequence_table(video: JsonObject) -> Table:
    columns = {"Found": "Polyps found", "Delay, frames": "Frames to first detection, median"}
    columns |= {name: name for name in (*_EVENT_NAMES.values(), "Id switches")}
    rows = [
        [sequence["sequence"], *map(_format_video_cells(sequence).__getitem__, columns.values())]
        for sequence in video["by_sequence"]
    ]
    return Table("Video by sequence", ["Sequence", *columns], rows)


def _build_generalisation_table(generalisation: JsonObject, title: str = "Generalisation") -> Table:
    """Build a table that compares seen and unseen centres."""
    group_means = [get_mean_scores(generalisation[group]) for group in ("seen", "unseen")]
    rows = [
        [
            METRIC_NAMES[metric],
            *(format_metric(means[metric], metric) for means in group_means),
            format_metric(gap["difference"], metric, signed=True),
            format_interval(gap["interval"], metric, signed=True),
        ]
        for metric, gap in generalisation["gap"].items()
    ]
    note = f"Unseen: {', '.join(generalisation['unseen_names'])}."
    if generalisation["deviation"] is not None:
        note += f" EndoCV2021's deviation score is {generalisation['deviation']:.3f}."
    return Table(title, ["Measure", "Seen", "Unseen", "Gap", "95% interval"], rows, notes=[note])


def _build_comparison_report(content: JsonObject) -> Report:
    methods = content["methods"]
    preamble = [format_protocol(content), format_ground_truth(methods[0]["truth"])]
    preamble += [f"Predictions of {method['name']}: {method['predictions']}." for method in methods]
    notes = [
        note if all(note in other["notes"] for other in methods) else f"{method['name']}: {note}"
        for method in methods
        for note in method["notes"]
    ]
    tables = list(_iter_comparison_tables(content))
    title = f"Comparison of {len(methods)} methods"
    return Report(title, preamble, tables, [*dict.fromkeys(notes)])


def _iter_comparison_tables(content: JsonObject) -> Iterator[Table]:
    methods = content["methods"]
    metrics = select_main_metrics(methods)
    ranked = sorted(methods, key=lambda method: method["rank"])
    rows = [[method["name"], *format_summary_cells(method, metrics)] for method in ranked]
    yield Table("Scores", ["Method", *format_summary_headings(metrics)], rows)
    rows = [
        [
            f"{pair['method']} - {pair['baseline']}",
            SHORT_METRIC_NAMES[pair["measure"]],
            format_metric(pair["difference"], pair["measure"], signed=True),
            format_interval(pair["interval"], pair["measure"], signed=True),
            "yes" if pair["is_clear"] else "no",
        ]
        for pair in content["differences"]
        if pair["measure"] in (*metrics, *(_PAIRWISE_METRICS if len(methods) == 2 else ()))
    ]
    note = "Clear: the interval excludes 0, with no allowance for the number of comparisons."
    headings = ["Methods", "Measure", "Difference", "95% interval", "Clear"]
    yield Table("Paired differences", headings, rows, 2, [note])
    if methods[0]["stability"]:
        rows = [_format_stability_row(method["name"], method) for method in ranked]
        title = f"Order by {METRIC_NAMES[content['ranked_by']]}, under resampling"
        yield Table(title, ["Method", "Rank", *_STABILITY_HEADINGS], rows)
    if videos := {method["name"]: method["video"] for method in methods if method["video"]}:
        yield _build_video_table(videos)
    for column, groups in methods[0]["breakdowns"].items():
        by_group = zip(*(method["breakdowns"][column] for method in methods), strict=True)
        rows = [
            [group["group"], str(group["frames"])]
            + [format_metric(get_mean_scores(summary).get(metrics[0])) for summary in summaries]
            for group, summaries in zip(groups, by_group, strict=True)
        ]
        headings = [column.capitalize(), "Frames", *(method["name"] for method in methods)]
        yield Table(f"{METRIC_NAMES[metrics[0]]} by {column}", headings, rows)
    for method in methods:
        if method["generalisation"]:
            title = f"Generalisation of {method['name']}"
            yield _build_generalisation_table(method["generalisation"], title)


def _format_stability_row(name: str, entry: JsonObject) -> list[str]:
    stability = entry["stability"]
    best, worst = stability["rank_interval"]
    fractions = (f"{stability[key]:.0%}" for key in ("keeps_rank", "ranks_first"))
    return [name, str(entry["rank"]), *fractions, f"{best} to {worst}"]


def _build_ranking_report(content: JsonObject) -> Report:
    weight, teams = content["time_weight"], content["teams"]
    has_stability = "stability" in teams[0]
    headings = ["Rank", "Team", "Score", "fps", "Accuracy rank", "Time rank", "Weighted"]
    rows = [
        [f"{team['rank']}{'=' * team['tied']}", team["team"]]
        + [f"{team[key]:g}" for key in ("score", "fps", "accuracy_rank", "time_rank")]
        + [f"{team['weighted_rank']:.2f}"]
        for team in teams
    ]
    tables = [Table("Ranking", headings, rows, 2, ["Ties share the better rank, marked =."])]
    if has_stability:
        rows = [_format_stability_row(team["team"], team) for team in teams]
        note = "Whole sequences are resampled; speeds are held as given."
        headings = ["Team", "Rank", *_STABILITY_HEADINGS]
        tables.append(Table("Stability", headings, rows, notes=[note]))
    rule = f"Protocol: {weight:g} x time rank + {1 - weight:g} x accuracy rank; lower is better."
    return Report(f"Ranking of {len(teams)} teams", [rule], tables)


def _build_benchmark_report(content: JsonObject) -> Report:
    models, cells = content["models"], content["cells"]
    first_model_cells = [cell for cell in cells if cell["model"] == models[0]["model"]]
    subsets = [subset for cell in first_model_cells for subset in cell["truth"]]
    speed = (
        f"Speed is of one frame at a time, without decoding, on {content['machine']} "
        f"(threads: {models[0]['threads']}). Sequences ran "
        f"{'with' if content['temporal'] else 'without'} the use of earlier frames."
    )
    tables = [
        _build_setting_table(title, setting_cells, content["protocol"]["iou"])
        for setting, title in _SETTING_TITLES.items()
        if (setting_cells := [cell for cell in cells if cell["setting"] == setting])
    ]
    rows = [
        [model["model"], f"{model['parameters'] / 1e6:.2f}M"]
        + [format_number(model[key], 1) for key in ("fps", "milliseconds_95")]
        + [format_metric(model[key]) for key in ("seen_dice", "unseen_dice")]
        + [format_metric(model["gap"], signed=True)]
        for model in models
    ]
    notes = [
        "Seen and unseen: Dice on polyp frames, averaged over the datasets that are not flagged."
    ]
    notes += [
        f"{model['model']} trained on {', '.join(model['trained_on'])}."
        for model in models
        if model["trained_on"]
    ]
    headings = ["Model", "Parameters", "fps", "95th pct, ms", "Seen", "Unseen", "Gap"]
    tables.append(Table("Models", headings, rows, notes=notes))
    preamble = [format_protocol(content), format_ground_truth(subsets), speed]
    return Report("Benchmark", preamble, tables, content["notes"])


def _build_setting_table(title: str, cells: list[JsonObject], iou_metric: str) -> Table:
    metrics = select_main_metrics(cells)
    if "dice" in metrics:
        metrics[3:3] = [iou_metric, "recall", "precision"]
    rows = [
        [
            cell["dataset"],
            cell["model"] + " (!)" * bool(cell["leak"]),
            "yes" if cell["is_seen"] else "?" if cell["setting"] == "unknown" else "no",
            *format_summary_cells(cell, metrics),
            format_number(cell["fps"], 1),
        ]
        for cell in sorted(cells, key=lambda cell: cell["dataset"])
    ]
    notes = ["(!) {model} on {dataset}: {leak}.".format_map(cell) for cell in cells if cell["leak"]]
    headings = ["Test set", "Model", "Seen", *format_summary_headings(metrics), "fps"]
    return Table(title, headings, rows, 3, notes)
