"""Build and save the reports of `polypsight reproduce`: measured scores beside published ones."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polypsight.formats.tables import write_table
from polypsight.media.filesystem import write_atomically
from polypsight.reports.formatting import (
    MISSING_VALUE,
    SHORT_METRIC_NAMES,
    JsonObject,
    format_ground_truth,
    format_interval,
    format_metric,
    format_number,
    format_protocol,
    get_mean_scores,
)
from polypsight.reports.plots import draw_plots
from polypsight.reports.rendering import Report, Table, render_html, render_latex, render_markdown

PAGE_NAME = "report.html"
_CSV_COLUMNS = "format_version protocol table method measure mean sd published".split()
_PAPER_METRIC_NAMES = SHORT_METRIC_NAMES | {"mean_iou": "mIoU", "jaccard": "Polyp IoU"}
_EMPTY_FRAME_METRICS = ("polyp_dice", "false_alarms")  # added if a test set has empty frames
RANKING_METRICS = {"detection": "ap", "segmentation": "dice"}  # by task
_DETECTION_COLUMNS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")
_SEGMENTATION_COLUMNS = (
    *("dice", "polyp_dice", "false_alarms", "jaccard", "f2", "precision", "recall", "accuracy"),
    *("nsd", "masd", "normalised_hausdorff"),
)
_MASK_BOXES_NOTE = (
    "* Its boxes come from masks. The challenge scored such entries, but did not rank them."
)
_SHIPPED_MODELS_NOTE = (
    "The shipped models had their own, longer training, and steady their results over time."
)


def save_reproduction(content: JsonObject, cases: Iterable[JsonObject], directory: Path) -> None:
    """Write `content` in every format into `directory`, replacing an earlier report.

    `cases` holds the example images of the HTML page, as for `render_html`.
    """
    report = build_reproduction_report(content)
    records = (
        [table["title"], row["name"], name, mean, row["sd"].get(name), row["published"].get(name)]
        for table in content["tables"]
        for row in table["rows"]
        for name, mean in row["mean"].items()
    )
    page = render_html(report, list(_iter_roc_plots(content)), cases)
    _write_report_files(content, report, page, records, directory)


def save_challenge(content: JsonObject, strips: Iterable[JsonObject], directory: Path) -> None:
    """Like `save_reproduction`, for a challenge. `strips` is passed to `render_html`."""
    report = build_challenge_report(content)
    records = (
        [task, entry["name"], metric, value, None, entry.get("published", {}).get(metric)]
        for entry in content["entries"]
        for task in RANKING_METRICS
        for metric, value in ((entry[task] or {}) | {"fps": entry["fps"]}).items()
    )
    page = render_html(report, list(_iter_speed_plots(content)), (), strips)
    _write_report_files(content, report, page, records, directory)


def _write_report_files(
    content: JsonObject, report: Report, page: str, records: Iterable[list[object]], directory: Path
) -> None:
    """Each of `records` is a row of scores.csv, from the `table` column on."""
    for name, text in (
        (PAGE_NAME, page),
        ("scores.json", json.dumps(content, indent=2, allow_nan=False) + "\n"),
        ("scores.md", render_markdown(report)),
        ("scores.tex", render_latex(report)),
    ):
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="replace")
    prefix = content["format_version"], content["protocol"]["name"]
    write_table(directory / "scores.csv", _CSV_COLUMNS, ([*prefix, *record] for record in records))


def _iter_roc_plots(content: JsonObject) -> Iterator[tuple[str, bytes]]:
    for table in content["tables"]:
        methods = [
            {
                "name": row["name"],
                "segmentation": row["seeds"][0],
                "curves": {"roc": row["roc"], "precision_recall": None},
            }
            for row in table["rows"]
            if row["is_main"]
        ]
        for _, svg in draw_plots({"kind": "comparison", "methods": methods}):
            yield f"ROC, {table['title']}", svg


def build_reproduction_report(content: JsonObject) -> Report:
    """Build a table for each test set in `content`, and one that lists the skipped ones."""
    tables = [_build_test_set_table(table, content) for table in content["tables"]]
    if content["skipped"]:
        rows = [[table["title"], table["needs"]] for table in content["skipped"]]
        tables.append(Table("Skipped for lack of data", ["Table", "Needs"], rows, text_columns=2))
    notes = list(content["notes"])
    if budget := _format_budget(content):
        notes.insert(0, f"A reduced run ({budget}): the published figures are for full training.")
    return Report(content["title"], list(_iter_preamble(content)), tables, notes)


def _format_budget(content: JsonObject) -> str:
    """Describe the reduced training budget, or return an empty string for a full run."""
    parts = ["small networks"] * content["small"]
    parts += [f"{content[unit]:g} {unit} a model" for unit in ("steps", "minutes") if content[unit]]
    return ", ".join(parts)


def _iter_preamble(content: JsonObject) -> Iterator[str]:
    yield format_protocol(content)
    if content["crf"]:
        yield f"The CRF is the {content['crf']} form."
    if content["seeds"] > 1:
        yield (
            f"Mean ± standard deviation over {content['seeds']} seeds, which also redraw any "
            "random split. Counts of frames, curves and cases are the first seed's."
        )
    else:
        yield "One seed. The interval is for the choice of test frames, not for training's luck."


def _build_test_set_table(table: JsonObject, content: JsonObject) -> Table:
    metrics = list(content["measures"])
    metrics += [name for name in _EMPTY_FRAME_METRICS if table["empty_frames"]]
    rows = table["rows"] + [
        {"name": name, "published": scores, "mean": {}, "sd": {}, "dice_interval": None}
        for name, scores in table["other_published"].items()
    ]
    columns = [("Method", [row["name"] for row in rows])]
    for metric in dict.fromkeys(metrics):
        columns.append((_PAPER_METRIC_NAMES[metric], [_format_mean(row, metric) for row in rows]))
        if metric == "dice" and content["seeds"] == 1:
            intervals = [format_interval(row["dice_interval"]) for row in rows]
            columns.append(("95% interval", intervals))
        published = [format_metric(row["published"].get(metric), metric) for row in rows]
        if set(published) != {MISSING_VALUE}:
            columns.append(("Paper", published))
    headings, cells = zip(*columns, strict=True)
    lines = [list(line) for line in zip(*cells, strict=True)]
    notes = list(_iter_table_notes(table, content))
    return Table(table["title"], list(headings), lines, notes=notes)


def _format_mean(row: JsonObject, metric: str) -> str:
    mean, deviation = row["mean"].get(metric), row["sd"].get(metric)
    suffix = "" if deviation is None else f" ± {format_metric(deviation, metric)}"
    return format_metric(mean, metric) + suffix


def _iter_table_notes(table: JsonObject, content: JsonObject) -> Iterator[str]:
    ratios = ":".join(map(str, content["shares"]))
    unit = "video" if content["keep_videos"] else "frame"
    subset = {
        "random": f"a random {ratios} split, by {unit}, of",
        "whole": "all of",
        "given": "the given training frames of",
    }[table["split"]]
    yield (
        f"Trained on {subset} {' and '.join(table['train'])}; "
        f"tested on {table['frames']} frames of {table['dataset']}."
    )
    if table["kin_frames"]:
        hint = " --keep-videos splits without that." * (table["split"] == "random")
        yield (
            f"These scores flatter: {table['kin_frames']} of the test frames have a frame of "
            f"their own video, or a near copy, in training.{hint}"
        )
    if table["trained_frames"]:
        yield f"{table['trained_frames']} of the test images are exact copies of training images."
    if table["empty_frames"]:
        yield f"{table['empty_frames']} frames hold no polyp; Polyp Dice leaves them out."


def build_challenge_report(content: JsonObject) -> Report:
    """Build the paper's Tables 2 to 4 from `content`, and a table of the temporal ablation."""
    entries = content["entries"]
    with_masks = [entry for entry in entries if entry["segmentation"]]
    tables = [
        _build_task_table("Table 2: detection", entries, _DETECTION_COLUMNS, [_MASK_BOXES_NOTE])
    ]
    tables += [_build_task_table("Table 3: segmentation", with_masks, _SEGMENTATION_COLUMNS, [])]
    tables += [_build_ranking_table(task, content) for task in RANKING_METRICS]
    tables += [_build_temporal_ablation_table(entries)]
    preamble = [format_protocol(content), format_ground_truth(entries[0]["truth"])]
    preamble += [
        "Speed is of one frame at a time, on {machine}; threads: {threads}.".format_map(content)
    ]
    notes = [f"A reduced run ({budget})."] if (budget := _format_budget(content)) else []
    notes += [_SHIPPED_MODELS_NOTE] * any(entry["is_shipped"] for entry in entries)
    notes += [
        f"{entry['name']} is flattered: {entry['leak']}." for entry in entries if entry["leak"]
    ]
    tables = [table for table in tables if table.rows]
    return Report(content["title"], preamble, tables, notes + content["notes"])


def _format_entry_name(entry: JsonObject, metric: str) -> str:
    return f"{entry['name']}{'*' * (metric == 'ap' and entry['boxes_from_masks'])}"


def _build_task_table(
    title: str, entries: Sequence[JsonObject], metrics: Sequence[str], notes: list[str]
) -> Table:
    first, *others = metrics
    rows = [
        [
            _format_entry_name(entry, first),
            entry.get("team") or MISSING_VALUE,
            format_metric(get_mean_scores(entry)[first]),
            format_interval(entry["spread"][first]["interval"]),
            format_metric(entry.get("published", {}).get(first)),
            *(format_metric(get_mean_scores(entry).get(metric), metric) for metric in others),
        ]
        for entry in entries
    ]
    headings = ["Entry", "Team", SHORT_METRIC_NAMES[first], "95% interval", "Paper"]
    return Table(title, headings + [SHORT_METRIC_NAMES[name] for name in others], rows, 2, notes)


def _build_ranking_table(task: str, content: JsonObject) -> Table:
    entries, metric = {entry["name"]: entry for entry in content["entries"]}, RANKING_METRICS[task]
    rows = [
        [
            _format_entry_name(entry := entries[ranking["name"]], metric),
            format_metric(get_mean_scores(entry)[metric]),
            format_number(entry["training_minutes"], 1),
            format_number(entry["fps"], 1),
            *(str(ranking[name]) for name in ("time_rank", "accuracy_rank", "rank")),
        ]
        for ranking in content["rankings"][task]
    ]
    metric_name = SHORT_METRIC_NAMES[metric]
    headings = ["Entry", metric_name, "Training, min", "fps", "Time", "Accuracy", "Rank"]
    return Table(f"Table 4: ranks in {task}", headings, rows)


def _build_temporal_ablation_table(entries: Sequence[JsonObject]) -> Table:
    rows = []
    for entry in (entry for entry in entries if entry["uses_time"]):
        metric = "dice" if entry["segmentation"] else "ap"
        temporal, single_frame = get_mean_scores(entry)[metric], entry["without_time"][metric]
        gain = None if temporal is None else temporal - single_frame
        cells = format_metric(temporal), format_metric(single_frame)
        name = SHORT_METRIC_NAMES[metric]
        rows.append([entry["name"], name, *cells, format_metric(gain, signed=True)])
    headings = ["Entry", "Measure", "With earlier frames", "Without", "Gain"]
    return Table("What earlier frames add", headings, rows, 2)


def _iter_speed_plots(content: JsonObject) -> Iterator[tuple[str, bytes]]:
    for task, metric in RANKING_METRICS.items():
        teams = [
            {"team": _format_entry_name(entry, metric), "fps": entry["fps"], "score": score}
            for entry in content["entries"]
            if (score := get_mean_scores(entry).get(metric)) is not None
        ]
        for _, svg in draw_plots({"kind": "ranking", "teams": teams}):
            yield f"{SHORT_METRIC_NAMES[metric]} against speed, in {task}", svg
