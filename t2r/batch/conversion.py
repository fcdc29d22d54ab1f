"""`t2r convert`: the runner encodes partitions of the episodes, and this process writes them."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import override

from t2r.batch.episode_converter import EpisodeConverter, EpisodeRecord
from t2r.batch.jobs import Job, Runner, run_in_process
from t2r.batch.per_process import PerProcess
from t2r.io.filesystem import PathLike
from t2r.progress import create_progress_bar
from t2r.records.writer import RecordWriter

_MIN_PARTITION_STEPS = 1024

_Partition = tuple[str, slice]  # An output split, and a partition of its selection.


def convert_dataset(
    input: PathLike,
    output: PathLike,
    num_shards: int = 1,
    runner: Runner = run_in_process,
    keys: Sequence[str] | None = None,
    split: str | None = None,
    image_format: str = "png",
    read_options: Mapping[str, object] | None = None,
) -> dict[str, object]:
    """Writes episodes of any format as records.

    Args:
        input: The dataset.
        output: A new or empty directory.
        num_shards: The number of files per split.
        runner: Executes the job.
        keys: As for `EpisodeConverter`.
        split: As for `EpisodeConverter`.
        image_format: As for `EpisodeConverter`.
        read_options: The keyword arguments of `open_episodes`.

    Returns:
        The `output` path, the counts of `episodes` and `steps`, the episode counts of the `splits`,
        and in `left_out` the reason for each omitted key, split or other stored item.
    """
    job = ConversionJob(input, keys, split, image_format, read_options)
    converter = job.converter
    step_count = 0
    with (
        contextlib.closing(runner(job)) as episodes,
        RecordWriter(
            output, converter.specs, num_shards, overlapping_splits=converter.overlapping_splits
        ) as writer,
        create_progress_bar("Converting", "episodes") as progress_bar,
    ):
        for episode in episodes:
            writer.write_record(episode.record, episode.split)
            step_count += episode.steps
            progress_bar.update()
    return {
        "output": writer.directory,
        "episodes": sum(writer.record_counts.values()),
        "steps": step_count,
        "splits": writer.record_counts,
        "left_out": converter.omissions,
    }


class ConversionJob(Job[_Partition, _Partition, EpisodeRecord]):
    """Produces an `EpisodeRecord` per episode. The arguments are those of `EpisodeConverter`."""

    is_thread_safe = False

    def __init__(
        self,
        path: PathLike,
        keys: Sequence[str] | None,
        split: str | None,
        image_format: str,
        read_options: Mapping[str, object] | None = None,
    ) -> None:
        self._converter = PerProcess(
            functools.partial(EpisodeConverter, path, keys, split, image_format, read_options)
        )

    @property
    def converter(self) -> EpisodeConverter:
        """The converter of this process."""
        return self._converter.get_value()

    @override
    def list_sources(self) -> list[_Partition]:
        return [
            (split, partition)
            for split, selection in self.converter.selections.items()
            for partition in selection.list_partitions(min_bytes=1, min_steps=_MIN_PARTITION_STEPS)
        ]

    @override
    def run_task(self, task: _Partition) -> Iterator[EpisodeRecord]:
        return self.converter.encode_partition(*task)
