"""The steps of the batch jobs, as transforms for custom pipelines."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, override

import apache_beam as beam

from t2r.batch.beam.tasks import distribute_tasks, run_task
from t2r.batch.chunk_reader import read_chunks
from t2r.batch.models import PreprocessorSource, create_export_factory, create_preprocessor_factory
from t2r.batch.object_rows import ObjectChunk
from t2r.batch.row_mapper import ColumnsByFeature, RowMapper, ensure_list
from t2r.batch.rows import Chunk
from t2r.io.file_patterns import FilePatterns
from t2r.io.filesystem import PathLike
from t2r.io.row_files import find_row_files


class ReadRows(beam.PTransform):
    """Reads files into chunks of rows, which `Predict` and `Transform` accept.

    Args:
        input: Records, CSV or JSON Lines: files, globs or directories.
        max_rows: The maximum number of rows per chunk.
        encoding: The encoding of CSV and JSON Lines.
    """

    def __init__(self, input: FilePatterns, max_rows: int = 1024, encoding: str = "utf-8") -> None:
        super().__init__()
        self._paths = find_row_files(input)
        self._read_chunks = functools.partial(read_chunks, max_rows=max_rows, encoding=encoding)

    @override
    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        tasks = distribute_tasks(pipeline, self._paths, self._read_chunks)
        return tasks | beam.MapTuple(lambda _, chunk: chunk)


class _MapRows(beam.PTransform):
    def __init__(self, mapper: RowMapper) -> None:
        super().__init__()
        self._mapper = mapper

    @override
    def expand(self, elements: beam.PCollection) -> dict[str, beam.PCollection]:
        chunks = elements | "Chunks" >> beam.Filter(lambda element: isinstance(element, Chunk))
        rows = elements | "Rows" >> beam.Filter(lambda element: not isinstance(element, Chunk))
        batches = rows | beam.BatchElements(max_batch_size=self._mapper.batch_size)
        results = (
            (batches, chunks | beam.Map(lambda chunk: [chunk]))
            | beam.Flatten()
            | beam.FlatMap(_map_elements, self._mapper).with_outputs("errors", main="rows")
        )
        return {"rows": results.rows, "errors": results.errors}


class Predict(_MapRows):
    """Runs an export over dicts, serialized records, or the chunks of `ReadRows`.

    The result has two collections of dicts. 'rows' has the outputs as Python lists. 'errors' has a
    `reason`, and either the `source` and `position` in a file or the `row` itself.

    Args:
        export_dir: An export, a directory of exports, or a run.
        passthrough: Input columns to copy to the output. 'new=old' renames a column.
        columns: The input columns by feature key, if they differ from the spec's name and key.
        batch_size: The maximum number of rows per model call. The default depends on the specs.
    """

    def __init__(
        self,
        export_dir: PathLike,
        passthrough: Sequence[str] = (),
        columns: ColumnsByFeature | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(
            RowMapper(create_export_factory(export_dir), passthrough, columns, batch_size)
        )


class Transform(_MapRows):
    """Like `Predict`, but runs only a preprocessor.

    Args:
        preprocessor: An export, or a function that returns a preprocessor with its statistics.
        with_labels: Whether to read and write the labels too, as in evaluation.
        passthrough: As for `Predict`.
        columns: As for `Predict`.
        batch_size: As for `Predict`.
    """

    def __init__(
        self,
        preprocessor: PreprocessorSource,
        with_labels: bool = False,
        passthrough: Sequence[str] = (),
        columns: ColumnsByFeature | None = None,
        batch_size: int | None = None,
    ) -> None:
        model_factory = create_preprocessor_factory(preprocessor, with_labels)
        super().__init__(RowMapper(model_factory, passthrough, columns, batch_size))


class ComputeStatistics(beam.PTransform):
    """Reduces dicts of numbers to one dict of statistics, in the format of `t2r stats`.

    Args:
        keys: The keys whose statistics to compute, along the last axis. A row may lack a key.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self._keys = ensure_list(keys)

    @override
    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        from t2r.batch.beam.statistics_combiner import StatisticsCombiner

        return rows | beam.BatchElements() | beam.CombineGlobally(StatisticsCombiner(self._keys))


class ConvertEpisodes(beam.PTransform):
    """Reads episodes of any format, and produces `(split, steps, record)` for each episode.

    Args:
        path: The dataset.
        keys: The keys to keep. The default is all keys.
        split: One stored split, which keeps its name. The default is all episodes and splits.
        image_format: 'png' or 'jpeg', for images that are not encoded already.
        read_options: The keyword arguments of `open_episodes`.

    Attributes:
        specs: The specs of the records.
    """

    def __init__(
        self,
        path: PathLike,
        keys: Sequence[str] | None = None,
        split: str | None = None,
        image_format: str = "png",
        read_options: Mapping[str, object] | None = None,
    ) -> None:
        from t2r.batch.conversion import ConversionJob  # It imports TensorFlow.

        super().__init__()
        self._job = ConversionJob(path, keys, split, image_format, read_options)
        self.specs = self._job.converter.specs

    @override
    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        job = self._job
        tasks = distribute_tasks(pipeline, job.list_sources(), job.create_tasks)
        return tasks | beam.FlatMapTuple(lambda _, task: run_task(task, job))


def _map_elements(elements: list[Any], mapper: RowMapper) -> Iterator[Any]:
    chunk = _create_chunk(elements)
    result = mapper.map_chunk(chunk)
    yield from result.iterate_rows()
    for bad_row in result.bad_rows:
        error = bad_row._asdict() if chunk.source else {"row": elements[bad_row.position]}
        yield beam.pvalue.TaggedOutput("errors", error | {"reason": bad_row.reason})


def _create_chunk(elements: list[object]) -> Chunk:
    """`elements` is one chunk, or a batch of dicts or of serialized records."""
    if isinstance(elements[0], Chunk):
        return elements[0]
    records = [element for element in elements if isinstance(element, bytes)]
    if len(records) < len(elements):
        return ObjectChunk(elements)
    from t2r.batch.record_rows import RecordChunk  # It imports TensorFlow.

    return RecordChunk(records)
