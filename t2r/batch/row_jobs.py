"""`t2r predict` and `t2r transform`: jobs that map files of rows to one output file."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, override

from t2r.batch import record_output
from t2r.batch.chunk_reader import read_chunks
from t2r.batch.csv_rows import resolve_csv_columns
from t2r.batch.jobs import Job, Runner, run_in_process
from t2r.batch.models import (
    ModelFactory,
    PreprocessorSource,
    create_export_factory,
    create_preprocessor_factory,
)
from t2r.batch.request import RowRequest
from t2r.batch.row_mapper import ColumnsByFeature, MappedChunk, RowMapper, convert_to_list
from t2r.batch.rows import BadRow, Chunk
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.csv.reader import CsvFile
from t2r.io.file_patterns import FilePatterns, split_patterns
from t2r.io.filesystem import PathLike
from t2r.io.json_lines import format_json, format_json_lines
from t2r.io.outputs import open_atomic_output, validate_output_paths
from t2r.io.row_files import find_row_files, is_csv, is_json_lines
from t2r.progress import create_progress_bar
from t2r.schema.auxiliary_keys import Auxiliary

_OUTPUT_NAME = re.compile(r"(?i).*\.(?P<format>jsonl|tfrecord)(?-i:\.gz)?")


class RowJobOptions(TypedDict, total=False):
    """The optional arguments of `predict` and `transform`."""

    errors: PathLike | None
    passthrough: Sequence[str]
    columns: ColumnsByFeature | None
    batch_size: int | None
    encoding: str
    overwrite: bool
    runner: Runner
    read_options: Mapping[str, Any] | None


class RowCounts(TypedDict):
    """The result of a row job, in which `rows_in` equals `rows_out + errors`."""

    rows_in: int
    rows_out: int
    errors: int
    output: str
    errors_file: str | None


def predict(
    export_dir: PathLike, input: FilePatterns, output: PathLike, **options: Unpack[RowJobOptions]
) -> RowCounts:
    """Runs an export over rows, and writes one output row per valid input row, in input order.

    Args:
        export_dir: An export, a directory of exports, or a run. A URL must name one export.
        input: Records, CSV or JSON Lines: files, globs or directories, in a list or a
            comma-separated string. Or one dataset of episodes, which has a row per step.
        output: A `.jsonl` or `.tfrecord` file, optionally with `.gz`.
        **options: Any of the following.
            errors: A JSON Lines file for the bad rows. Without it, a bad row fails the job.
            passthrough: Input columns to copy to the output. 'new=old' renames a column.
            columns: The input columns by feature key, if they differ from the spec's name and key.
            batch_size: The maximum number of rows per model call. The default is about a million
                values, and at most 16,384 rows.
            encoding: The encoding of CSV and JSON Lines. The default is UTF-8.
            overwrite: Whether `output` and `errors` may replace existing files.
            runner: Executes the job, such as a `BeamRunner`. The default is this process.
            read_options: For episodes, the keyword arguments of `open_episodes`.

    Returns:
        The counts `rows_in`, `rows_out` and `errors`, and the paths `output` and `errors_file`.

    Raises:
        T2RError: An input cannot be read, an output exists, or a row is bad and `errors` is unset.
    """
    return map_rows(create_export_factory(export_dir), input, output, **options)


def transform(
    preprocessor: PreprocessorSource,
    input: FilePatterns,
    output: PathLike,
    with_labels: bool = False,
    **options: Unpack[RowJobOptions],
) -> RowCounts:
    """Like `predict`, but runs only a preprocessor. The output columns are its out-specs' keys.

    Args:
        preprocessor: An export, or a function that returns a preprocessor with its statistics.
        input: As for `predict`.
        output: As for `predict`.
        with_labels: Whether to read and write the labels too, as in evaluation. It requires that
            `preprocessor` is a function.
        **options: As for `predict`.
    """
    return map_rows(
        create_preprocessor_factory(preprocessor, with_labels), input, output, **options
    )


def map_rows(
    model_factory: ModelFactory,
    input: FilePatterns,
    output: PathLike,
    errors: PathLike | None = None,
    passthrough: Sequence[str] = (),
    columns: ColumnsByFeature | None = None,
    batch_size: int | None = None,
    encoding: str = "utf-8",
    overwrite: bool = False,
    runner: Runner = run_in_process,
    read_options: Mapping[str, Any] | None = None,
) -> RowCounts:
    """Implements `predict`, which documents the arguments, for the model of `model_factory`."""
    output_path = os.fspath(output)
    errors_path = os.fspath(errors) if errors else None
    name_match = _OUTPUT_NAME.fullmatch(output_path)
    if not name_match:
        raise T2RError(f"output must end in .jsonl or .tfrecord, got {output_path}.")
    mapper = RowMapper(model_factory, passthrough, columns, batch_size)
    patterns = split_patterns(input)
    if _is_episode_input(patterns, mapper.request, encoding, read_options):
        paths, read_options = patterns, read_options or {}
    else:
        paths, read_options = find_row_files(input), None
        for path in filter(is_csv, paths):  # An invalid header must fail before hours of work.
            resolve_csv_columns(CsvFile(path, encoding), mapper.request)
    validate_output_paths(list(filter(None, [output_path, errors_path])), paths, overwrite)
    output_format = name_match["format"].lower()
    job = _RowJob(
        mapper, paths, mapper.batch_size, encoding, output_format, bool(errors_path), read_options
    )

    row_count = error_count = 0
    first_bad_row = None
    with contextlib.ExitStack() as stack:
        # The output is opened first, so that it is committed last.
        output_file = stack.enter_context(open_atomic_output(output_path, overwrite))
        if errors_path:
            errors_file = stack.enter_context(open_atomic_output(errors_path, overwrite))
        progress_bar = stack.enter_context(create_progress_bar("Running", "rows"))
        for chunk in stack.enter_context(contextlib.closing(runner(job))):
            output_file.write(chunk.data)
            if chunk.bad_rows:
                lines = (f"{format_json(row._asdict())}\n" for row in chunk.bad_rows)
                errors_file.write("".join(lines).encode())
                first_bad_row = first_bad_row or chunk.bad_rows[0]
            row_count += chunk.row_count
            error_count += len(chunk.bad_rows)
            progress_bar.update(chunk.row_count + len(chunk.bad_rows))
    if not row_count:
        cause = f"First error: {first_bad_row.reason}" if first_bad_row else "The input has none."
        logging.getLogger("t2r").warning(f"The output has no rows. {cause}")
    return RowCounts(
        rows_in=row_count + error_count,
        rows_out=row_count,
        errors=error_count,
        output=output_path,
        errors_file=errors_path,
    )


def _is_episode_input(
    patterns: list[str], request: RowRequest, encoding: str, read_options: Mapping[str, Any] | None
) -> bool:
    """CSV files are episodes only if they have no columns for the model's windows or renames."""
    if read_options:
        if len(patterns) != 1:
            raise T2RError(f"{min(read_options)} applies to a single dataset of episodes.")
        return True
    if len(patterns) != 1:
        return False
    with contextlib.suppress(T2RError):
        path = find_row_files(patterns)[0]
        if is_json_lines(path) and not filesystem.is_directory(patterns[0]):
            return False
        if is_csv(path):
            manifest = request.manifest
            has_windows = any(spec.window for spec in manifest.features.values())
            if not has_windows and not manifest.dataset_description.get("renames"):
                return False
            resolve_csv_columns(CsvFile(path, encoding), request)
            return False
    from t2r.batch.episode_rows import has_episodes  # It imports TensorFlow.

    return has_episodes(patterns[0], request)


class _EncodedChunk(NamedTuple):
    data: bytes
    row_count: int
    bad_rows: list[BadRow]


@dataclasses.dataclass
class _RowJob(Job[str, Chunk, _EncodedChunk]):
    """Maps each chunk of each file, and encodes the result in `output_format`."""

    mapper: RowMapper
    paths: list[str]
    max_rows: int
    encoding: str
    output_format: str
    allows_bad_rows: bool
    read_options: Mapping[str, Any] | None  # None unless the input is episodes.

    @override
    def list_sources(self) -> list[str]:
        return self.paths

    @override
    def create_tasks(self, source: str) -> Iterator[Chunk]:
        if self.read_options is None:
            return read_chunks(source, self.max_rows, self.encoding)
        from t2r.batch.episode_rows import read_episode_chunks

        return read_episode_chunks(source, self.mapper.request, self.max_rows, self.read_options)

    @override
    def run_task(self, task: Chunk) -> Iterator[_EncodedChunk]:
        result = self.mapper.map_chunk(task)
        if result.bad_rows and not self.allows_bad_rows:
            source, position, reason = result.bad_rows[0]
            raise T2RError(
                f"{source}, {task.position_unit} {position}: {reason}\n"
                "To skip bad rows, pass --errors=FILE."
            )
        yield _EncodedChunk(self._encode_rows(result), result.row_count, result.bad_rows)

    def _encode_rows(self, result: MappedChunk) -> bytes:
        if not result.row_count:
            return b""
        if self.output_format == "jsonl":
            return format_json_lines(result.merge_columns())
        specs = self.mapper.request.manifest.outputs
        columns = {
            name: list(map(record_output.convert_passthrough_value, convert_to_list(column)))
            for name, column in result.passthrough.items()
        }
        for key, column in result.outputs.items():
            has_step_lengths = Auxiliary.STEP_LENGTH.build_key(key) in specs
            is_sequence = has_step_lengths or (key in specs and specs[key].is_sequence)
            columns[key] = record_output.convert_output_column(column, is_sequence)
        return record_output.encode_records(columns)
