"""Order several methods: `compare` from their predictions, `rank` from a table of their scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress
from polypsight.evaluation.aggregation import flatten_means
from polypsight.evaluation.evaluate import SCORES_VERSION, Scores, describe_protocol, score_methods
from polypsight.evaluation.protocols import PathLike, ScoringOptions
from polypsight.formats.tables import Table, normalise_column_name, read_table
from polypsight.metrics import Float64Array
from polypsight.metrics.bootstrap import assign_cluster_ids, bootstrap_means, compute_interval
from polypsight.metrics.ranking import (
    TIME_WEIGHT,
    Ranks,
    compute_rank_stability,
    compute_ranks,
    compute_weighted_ranks,
)

_RANKING_METRICS = ("dice", "ap", "box_false_alarms")  # the first that all methods have is used
_COLUMN_ALIASES = {"teams": "team", "frames_per_second": "fps", "inference_(fps)": "fps"}
_SUMMARY_ROW_NAMES = ("total", "totals", "grand total", "sum", "average", "mean", "median")
_PERCENTAGE_THRESHOLD = 5  # among fractions, a score above this is a percentage
_FrameKey = tuple[str, str, str, int]  # dataset, sequence, frame name, occurrence of that name


def compare(
    predictions: Sequence[PathLike] | Mapping[str, PathLike],
    truth: PathLike,
    *,
    speeds: Sequence[float] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Scores:
    """Score `predictions` on the same frames of `truth`, with paired bootstrap differences.

    `speeds` are frames per second, for the report's plot. `options` are those of `evaluate`.
    """
    paths = predictions if isinstance(predictions, Mapping) else name_paths(predictions)
    if len(paths) < 2:
        raise InputError("give two or more sets of predictions, and then the truth")
    if speeds and (len(speeds) != len(paths) or not all(0 < fps < np.inf for fps in speeds)):
        raise InputError(f"give a speed above 0 for each of the {len(paths)} methods, or none")
    scoring_options = ScoringOptions(**options)
    methods, descriptions = score_methods(paths, truth, scoring_options, progress or Progress())
    means = {name: flatten_means(description) for name, description in descriptions.items()}
    # All methods share the coarsest clustering, so that their resamples are paired.
    cluster_ids = min((m.get_cluster_ids(m.indices) for m in methods.values()), key=np.max)
    resampled = {
        name: scored.bootstrap_metrics(scored.indices, scoring_options.seed, cluster_ids)
        for name, scored in methods.items()
    }
    ranked_by = next(key for key in _RANKING_METRICS if all(key in row for row in means.values()))
    sign = -1 if ranked_by == "box_false_alarms" else 1
    ranks = compute_ranks(np.array([sign * row[ranked_by] for row in means.values()]))
    values = sign * np.column_stack([row[ranked_by] for row in resampled.values()])
    values = values[~np.isnan(values).any(axis=1)]
    stability = compute_rank_stability(ranks, compute_ranks(values)) if len(values) else None
    for index, description in enumerate(descriptions.values()):
        description["rank"] = int(ranks[index])
        description["stability"] = stability and stability[index]
        description["fps"] = speeds[index] if speeds else None
    differences = [
        {"method": method, "baseline": baseline, "measure": metric}
        | _describe_difference(
            means[method][metric] - means[baseline][metric],
            resampled[method][metric] - resampled[baseline][metric],
        )
        for baseline, method in combinations(paths, 2)
        for metric in means[baseline]
        if metric in means[method] and metric in resampled[method] and metric != "found_masd"
    ]
    content = {
        "protocol": describe_protocol(scoring_options),
        "frames": next(iter(descriptions.values()))["frames"],
        "ranked_by": ranked_by,
        "methods": list(descriptions.values()),
        "differences": differences,
    }
    return Scores("comparison", content, methods)


def name_paths(paths: Sequence[PathLike]) -> dict[str, PathLike]:
    """Key `paths` by the fewest trailing components that make all keys unique."""
    components = [Path(path).resolve().parts for path in paths]
    for depth in range(1, max(map(len, components), default=0) + 1):
        names = ["/".join(parts[-depth:]) for parts in components]
        if len(set(names)) == len(names):
            return dict(zip(names, paths, strict=True))
    return {f"{components[index][-1]} ({index + 1})": path for index, path in enumerate(paths)}


def _describe_difference(difference: float, resampled: Float64Array) -> dict[str, Any]:
    bounds = compute_interval(resampled)
    is_significant = bounds is not None and (bounds[0] > 0 or bounds[1] < 0)
    return {"difference": difference, "interval": bounds, "is_clear": is_significant}


def rank(
    table: PathLike, *, time_weight: float = TIME_WEIGHT, measure: str = "dice", seed: int = 0
) -> Scores:
    """Rank the teams of the CSV file `table`, which has the columns team, score and fps.

    An optional column, frames, names each team's table of per-frame scores. Its column `measure`
    is then bootstrapped with `seed` to estimate the stability of the ranks.
    """
    if not 0 <= time_weight <= 1:
        raise InputError(f"the time weight must be from 0 to 1, not {time_weight}")
    teams = read_table(Path(table), ["team", "score", "fps"], _COLUMN_ALIASES)
    if not teams.rows:
        raise InputError(f"{table}: lists no team")
    _check_team_names(teams)
    scores, speeds = _parse_required_column(teams, "score"), _parse_required_column(teams, "fps")
    if speeds.min() <= 0:
        raise teams.create_row_error(int(speeds.argmin()), "fps must be above 0")
    if 0 < np.median(scores) <= 1 and scores.max() > _PERCENTAGE_THRESHOLD:
        message = "score is a percentage where the others are fractions; use one scale"
        raise teams.create_row_error(int(scores.argmax()), message)
    weighted_ranks = compute_weighted_ranks(scores, speeds, time_weight)
    ranks, accuracy_ranks, time_ranks = map(compute_ranks, (-weighted_ranks, scores, speeds))
    team_counts = np.bincount(ranks)
    rows: list[dict[str, Any]] = [
        {
            "team": row["team"],
            "rank": int(ranks[index]),
            "tied": bool(team_counts[ranks[index]] > 1),
            "weighted_rank": round(float(weighted_ranks[index]), 9),
            "accuracy_rank": int(accuracy_ranks[index]),
            "time_rank": int(time_ranks[index]),
            "score": float(scores[index]),
            "fps": float(speeds[index]),
        }
        for index, row in enumerate(teams.rows)
    ]
    if any(row.get("frames") for row in teams.rows):
        resampled = _bootstrap_team_scores(
            teams, normalise_column_name(measure), accuracy_ranks, seed
        )
        resampled_ranks = compute_ranks(-compute_weighted_ranks(resampled, speeds, time_weight))
        for row, stability in zip(
            rows, compute_rank_stability(ranks, resampled_ranks), strict=True
        ):
            row["stability"] = stability
    rows.sort(key=lambda row: (row["rank"], row["accuracy_rank"]))
    return Scores("ranking", {"time_weight": time_weight, "teams": rows}, {})


def _check_team_names(teams: Table) -> None:
    seen: set[str] = set()
    for index, row in enumerate(teams.rows):
        if not (name := row["team"]):
            raise teams.create_row_error(index, "the team has no name")
        if name.casefold().rstrip(":") in _SUMMARY_ROW_NAMES:
            raise teams.create_row_error(
                index, f"'{name}' looks like a summary; delete or rename it"
            )
        if name.casefold() in seen:
            raise teams.create_row_error(index, f"team '{name}' is listed twice")
        seen.add(name.casefold())


def _parse_required_column(table: Table, column: str) -> Float64Array:
    values = table.parse_numbers(column)
    if None in values:
        raise table.create_row_error(values.index(None), f"{column} is blank")
    return np.array(values, float)


def _bootstrap_team_scores(teams: Table, metric: str, ranks: Ranks, seed: int) -> Float64Array:
    """Return (resamples, teams) means of `metric`, whose order must agree with `ranks`."""
    scores, protocols = [], set()
    for index, row in enumerate(teams.rows):
        if not row["frames"]:
            raise teams.create_row_error(
                index, "frames is blank, though other teams have per-frame scores"
            )
        path = teams.path.parent / row["frames"].replace("\\", "/")
        table = read_table(path / "frames.csv" if path.is_dir() else path, ["frame", metric])
        scores.append(_parse_frame_scores(table, metric, row["team"]))
        protocols |= {frame_row["protocol"] for frame_row in table.rows if "protocol" in frame_row}
        if scores[-1].keys() != scores[0].keys() or len(protocols) > 1:
            mismatch = "protocol" if len(protocols) > 1 else "frames"
            message = f"{path.name} does not have the same {mismatch} as the first team's"
            raise teams.create_row_error(index, message)
    keys = sorted(scores[0])
    values = np.array([[team_scores[key] for team_scores in scores] for key in keys])
    cluster_ids = assign_cluster_ids(key[:2] if key[1] else key for key in keys)
    if not cluster_ids.any():
        raise InputError(f"{teams.path}: stability needs {metric} in two sequences or stills")
    means = values.mean(axis=0)
    if ((ranks[:, None] < ranks) & (means[:, None] < means - 1e-9)).any():
        raise InputError(
            f"{teams.path}: the teams' per-frame {metric} puts them in another order than "
            "their scores do; name the right column with --measure"
        )
    return bootstrap_means(values, cluster_ids, seed)


def _parse_frame_scores(table: Table, metric: str, team: str) -> dict[_FrameKey, float]:
    """Return `metric` by frame. If `table` has several methods, only the rows of `team` count."""
    is_versioned = "format_version" in table.columns
    if is_versioned and _parse_required_column(table, "format_version").max() > SCORES_VERSION:
        raise InputError(f"{table.path}: needs a newer polypsight")
    is_single_method = len({row.get("method") for row in table.rows}) <= 1
    scores, occurrences = {}, Counter[tuple[str, str, str]]()
    for row, value in zip(table.rows, table.parse_numbers(metric), strict=True):
        if value is not None and (is_single_method or row["method"].casefold() == team.casefold()):
            key = row.get("dataset", ""), row.get("sequence", ""), row["frame"]
            occurrences[key] += 1
            scores[(*key, occurrences[key])] = value
    return scores
