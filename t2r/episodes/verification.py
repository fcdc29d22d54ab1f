"""Verifies that the files of each episode exist and are long enough, without reading all steps."""

from collections.abc import Iterable

from t2r.episodes.columns import Column, is_image_shape
from t2r.episodes.reader import Episode
from t2r.errors import T2RError


def find_read_errors(episode: Episode, columns: Iterable[Column]) -> list[str]:
    """Reads the first and the last step of each column, and returns the error messages."""
    errors = []
    for column in columns:
        try:
            for step in dict.fromkeys((0, episode.length - 1)):
                values = column.read(episode, step, step + 1)
                if column.is_encoded and not all(values):
                    raise T2RError(f"{episode.location}: an image of '{column.name}' is empty.")
            if episode.verify_files and is_image_shape(column.spec):
                for key in column.stored_keys:
                    episode.verify_files(key)
        except T2RError as error:
            errors.append(str(error))
    return errors
