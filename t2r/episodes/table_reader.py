"""The base class of readers whose files contain tables."""

import abc
from collections.abc import Iterable, Sequence

from t2r.episodes.boundaries import BoundaryRule
from t2r.episodes.paths import reject_lfs_pointer
from t2r.episodes.reader import Episode, IndexedReader
from t2r.episodes.table import Table
from t2r.episodes.table_episodes import split_table
from t2r.errors import T2RError, wrap_errors
from t2r.progress import create_progress_bar


class TableReader(IndexedReader):
    """Reads files of tables as one dataset. Subclasses implement `_open_tables`.

    The keys are those of the first table. An unreadable file or table is an error only if it is
    selected.

    Args:
        path: The location of the dataset.
        files: Its files, in order.
        boundaries: The rule that divides a table into episodes. By default it is detected.
    """

    def __init__(self, path: str, files: Sequence[str], boundaries: BoundaryRule = None) -> None:
        episodes: list[Episode] = []
        keys: list[str] = []
        rules: dict[str, None] = {}
        for file in create_progress_bar("Opening", "files", iterable=files):
            try:
                with wrap_errors(file):
                    reject_lfs_pointer(file)
                    tables = list(self._open_tables(file))
            except T2RError as error:
                episodes.append(Episode.from_error(len(episodes), file, error))
                continue
            for table in tables:
                try:
                    with wrap_errors(table.location):
                        result = split_table(table, boundaries, len(episodes))
                        keys = keys or [key for key in table.shapes if key != result.index_key]
                except T2RError as error:
                    episodes.append(Episode.from_error(len(episodes), table.location, error))
                    continue
                episodes += result.episodes
                rules[result.rule] = None
        if episodes and all(episode.error for episode in episodes):
            raise T2RError(episodes[0].error)
        self.boundary_rule = "; ".join(filter(None, rules))
        super().__init__(path, keys, episodes)

    @abc.abstractmethod
    def _open_tables(self, file: str) -> Iterable[Table]:
        """Returns the tables of one file. It should read only metadata."""
