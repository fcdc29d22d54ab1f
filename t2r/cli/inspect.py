"""`t2r inspect`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser
from t2r.cli.formatting import format_count, format_range, format_table
from t2r.errors import T2RError
from t2r.progress import write_status

_MAX_LISTED_ERRORS = 20


def _add_flags(parser: CommandParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="Record files, or one dataset of episodes."
    )
    flags.add_max_records_flag(parser)
    parser.add_flag("picture", "FILE", "Save a plot of sample images and histograms.")
    flags.add_overwrite_flag(parser)
    flags.add_episode_flags(parser)


def _run_inspection(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.episodes import is_episodic, open_episodes
    from t2r.io.outputs import validate_output_paths
    from t2r.records.inspection import Inspection, inspect_records
    from t2r.reports.episode_inspection import inspect_episodes
    from t2r.reports.inspection_plot import draw_inspection

    paths = arguments.paths
    if arguments.picture:
        validate_output_paths([arguments.picture], paths, arguments.overwrite)
    inspection: Inspection
    read_options = flags.get_read_options(arguments)
    if len(paths) == 1 and (read_options or is_episodic(paths[0])):
        reader = open_episodes(paths[0], **read_options)
        inspection = inspect_episodes(reader, arguments.max_records)
    elif read_options:
        raise T2RError(f"--{min(read_options)} applies to a single dataset of episodes.")
    else:
        patterns = [pattern for path in paths for pattern in _expand_splits(path)]
        inspection = inspect_records(patterns, arguments.max_records)
    if arguments.picture:
        draw_inspection(inspection, arguments.picture)
        write_status(f"Saved {arguments.picture}.")
    entries = [f"    {name!r}: {spec}," for name, spec in inspection.specs.items()]
    return inspection.to_json() | {"spec": "\n".join(["TensorSpecStruct({", *entries, "})"])}


def _expand_splits(path: str) -> list[str]:
    """Returns the split directories of a RecordWriter's dataset, or else `path` itself."""
    from t2r.records.writer import list_splits

    splits = list_splits(path).values()
    return [split.directory for split in splits if not split.is_overlapping] or [path]


def _format_result(result: Mapping[str, Any]) -> str:
    return _format_episodes(result) if "format" in result else _format_records(result)


def _format_episodes(result: Mapping[str, Any]) -> str:
    rows = [["key", "type", "shape", "encoding", "range"]]
    for key, feature in result["features"].items():
        value_range = _format_value_range(feature["range"], feature["not_finite"])
        shape = str(tuple(feature["shape"]))
        rows.append([key, feature["type"], shape, feature["encoding"], value_range])
    heading = (
        f"{result['format']}: {format_count(result['episodes'], 'episode')} of "
        f"{format_range(result['episode_length'])} steps, {result['steps']:,} steps in all"
    )
    if "train" in (result["splits"] or ()):
        heading += " in train"
    if result["splits"]:
        heading += f" (splits: {', '.join(result['splits'])})"
    if result["frame_rate"]:
        heading += f"\nFrame rate: {result['frame_rate']:g} Hz"
    if result["boundaries"]:
        heading += f"\nEpisode boundaries: {result['boundaries']}"
    for item, reason in result["omissions"].items():
        heading += f"\nOmitted {item}: {reason}"
    errors = [*result["unreadable"].values(), *result["episode_errors"][:_MAX_LISTED_ERRORS]]
    if (omitted_count := len(result["episode_errors"]) - _MAX_LISTED_ERRORS) > 0:
        errors.append(f"... {omitted_count:,} more errors with --json")
    read_errors = "\n".join(errors)
    return "\n\n".join(filter(None, [heading, format_table(rows), read_errors, result["spec"]]))


def _format_records(result: Mapping[str, Any]) -> str:
    rows = [["feature", "type", "shape", "encoding", "missing", "range"]]
    for name, feature in result["features"].items():
        shape = "?" if feature["shape"] is None else str(tuple(feature["shape"]))
        if feature["values"] and "None" in shape and feature["encoding"] == "list":
            shape += f" of {format_range(feature['values'])}"
        if feature["steps"]:
            shape = f"{format_range(feature['steps'])} steps of {shape}"
        dtype = feature["type"] or "empty"
        missing_percent = f"{100 * feature['missing']:.3g}%"
        value_range = _format_value_range(feature["range"], feature["not_finite"])
        rows.append([name, dtype, shape, feature["encoding"], missing_percent, value_range])
    heading = (
        f"{result['records']:,} {result['record_type']} records in "
        f"{format_count(result['files'], 'file')} (compression: {', '.join(result['compression'])})"
    )
    return "\n\n".join([heading, format_table(rows), result["spec"]])


def _format_value_range(bounds: list[float] | None, non_finite_count: int) -> str:
    text = format_range(bounds or [])
    return f"{text}, {non_finite_count} not finite" if non_finite_count else text


COMMAND = Command(
    name="inspect",
    summary="Show the features of records or episodes, and specs to read them.",
    example="t2r inspect data/ --picture=data.png",
    add_flags=_add_flags,
    run=_run_inspection,
    format_result=_format_result,
)
